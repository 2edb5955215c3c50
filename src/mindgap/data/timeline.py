"""Where each training step lies in the sequence of tasks, and at which steps to evaluate."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mindgap.metrics.schedule import is_scheduled


class Position(NamedTuple):
    """A point in training, relative to the current task. A plugin gets it as `batch.position`.

    The first update of a second task of 100 steps is at `Position(task=2, step=0, length=100)`.

    Attributes:
        task: The current task, counting from 1.
        step: How many of this task's updates are finished. It starts again from 0 in each task.
        length: How many updates this task has in all.
    """

    task: int
    step: int
    length: int

    @property
    def progress(self) -> float:
        """The share of this task's updates that are finished, from 0 to 1. It is 1 for a task of 0 steps."""
        return self.step / self.length if self.length else 1.0


class Timeline:
    """The lengths of a run's tasks, and where they start and end. A plugin gets it as `context.order.timeline`.

    A *global step* is the number of updates that the run has finished, over all tasks. `Timeline([100, 50])` has
    `starts == [0, 100]`, `ends == [100, 150]` and `switches == [100]`. Tasks count from 1, so task k is at index
    k - 1 of these lists.

    Args:
        steps: The number of updates in each task.

    Attributes:
        steps: The number of updates in each task.
        starts: The global step at which each task starts.
        ends: The global step at which each task ends.
        total: The number of updates in the whole run.
        known_task_count: The number of leading tasks with 0 steps. They stand for what a loaded model has learned
            already.
        switches: The global steps at which one task has ended and training goes on with another.
    """

    def __init__(self, steps: Sequence[int]) -> None:
        self.steps = list(steps)
        self.ends = list(accumulate(steps))
        self.starts = [0, *self.ends[:-1]]
        self.total = self.ends[-1]
        self.known_task_count = self.ends.count(0)
        self.switches = sorted({end for end in self.ends if end < self.total})

    def before(self, step: int) -> Position:
        """Return the position of the update that is about to be made.

        Args:
            step: The number of finished updates, which must be below `total`.

        Returns:
            The position. At a switch, it is the start of the new task.
        """
        task_index = bisect_right(self.ends, step)
        return Position(task_index + 1, step - self.starts[task_index], self.steps[task_index])

    def after(self, step: int) -> Position:
        """Return the position that the latest update has reached.

        Args:
            step: The number of finished updates.

        Returns:
            The position. At a switch, it is the end of the old task. At step 0, it is in the last task that a loaded
            model knows, or else in task 1.
        """
        if step == 0:
            task = max(1, self.known_task_count)
            return Position(task, 0, self.steps[task - 1])
        previous = self.before(step - 1)
        return Position(previous.task, previous.step + 1, previous.length)

    def evaluation_steps(self, every: int, dense: int | Sequence[int]) -> list[int]:
        """Return the global steps at which to evaluate. They always include the end of each task.

        Args:
            every: Evaluate at every multiple of this many steps.
            dense: Also evaluate at each of this many steps after a switch. A list gives those offsets explicitly.

        Returns:
            The steps in increasing order.
        """
        scheduled = {step for step in range(1, self.total) if is_scheduled(step, self.switches, every, dense)}
        return sorted(scheduled | set(self.ends))
