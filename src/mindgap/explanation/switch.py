"""Which switch of a run to explain, by its history."""

from dataclasses import dataclass

import numpy as np

from mindgap.metrics.accuracy import drops_after_switches
from mindgap.metrics.history import Curves
from mindgap.support.errors import UserError

DENSE, SPREAD = 10, 25  # steps to look at: each of the first, and others ever further apart


@dataclass(frozen=True)
class Switch:
    number: int  # from task `number` to the next
    start: int
    lowest: int  # the step at which the task that is hit hardest is furthest down
    end: int
    task: int  # that task

    @property
    def steps(self) -> list[int]:
        length = self.end - self.start
        since = {
            *range(min(DENSE, length)),
            *np.geomspace(min(DENSE, length), length, SPREAD).round().astype(int).tolist(),
        }
        return sorted({self.lowest, *(self.start + own for own in since)})


def choose_switch(curves: Curves, number: int | None) -> Switch:
    """Without a `number`, the one with the worst drop."""
    found = {}
    for own, (since, drops) in enumerate(drops_after_switches(curves), start=1):
        if len(since):
            look, task = np.unravel_index(np.nanargmax(drops), drops.shape)
            start = int(curves.steps[curves.ends[own - 1]])
            switch = Switch(own, start, start + int(since[look]), start + int(since[-1]), int(task) + 1)
            found[own] = drops[look, task], switch
    if not found:
        raise UserError("This run has no switch to explain: it never trains on a task after an earlier one.")
    if number is not None and number not in found:
        raise UserError(
            f"--switch {number}: must be one of {', '.join(map(str, found))}. Switch K leads into task K + 1."
        )
    return found[number][1] if number else max(found.values(), key=lambda pair: pair[0])[1]
