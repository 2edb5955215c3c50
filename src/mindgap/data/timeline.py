"""Where a step lies in the task sequence, and at which steps to look."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Position(NamedTuple):
    """An update's place: `task` counts from 1, and `step` of the task's `length` updates are already done."""

    task: int
    step: int
    length: int

    @property
    def progress(self) -> float:
        return self.step / self.length if self.length else 1.0


class Timeline:
    """Tasks of `steps` updates each. A global step counts finished updates."""

    def __init__(self, steps: Sequence[int]) -> None:
        self.steps = list(steps)
        self.ends = list(accumulate(steps))
        self.starts = [0, *self.ends[:-1]]
        self.total = self.ends[-1]
        self.known = self.ends.count(0)  # leading tasks of 0 steps, which stand for what a loaded model knows
        self.switches = sorted({end for end in self.ends if end < self.total})

    def before(self, step: int) -> Position:
        """The position of the update that follows `step` finished ones."""
        index = bisect_right(self.ends, step)
        return Position(index + 1, step - self.starts[index], self.steps[index])

    def after(self, step: int) -> Position:
        """The position once `step` updates are finished. A task's last step belongs to that task."""
        if step == 0:
            task = max(1, self.known)
            return Position(task, 0, self.steps[task - 1])
        task, done, length = self.before(step - 1)
        return Position(task, done + 1, length)

    def looks(self, every: int, dense: int | Sequence[int]) -> list[int]:
        """Steps to evaluate at: every k-th, each task's last, and after a switch the first `dense` or those listed."""
        offsets = range(1, dense + 1) if isinstance(dense, int) else dense
        after_switch = (end + offset for end in self.switches for offset in offsets)
        steps = {*range(every, self.total, every), *after_switch, *self.ends}
        return sorted(step for step in steps if step <= self.total)
