"""Choosing which switch of a run to explain. A switch is the moment when training moves on to the next task."""

from dataclasses import dataclass

import numpy as np

from mindgap.metrics.accuracy import drops_after_switches
from mindgap.metrics.history import Curves
from mindgap.support.errors import UserError

DENSE_STEPS = 10  # Each of this many steps after the switch is examined.
SPARSE_STEPS = 25  # So are about this many later steps, at growing intervals.
FINAL_STEPS = 4  # So are this many steps before the end, because an oscillation can hide between distant steps.


@dataclass(frozen=True)
class Switch:
    """One switch between tasks, and the training on the new task that follows it.

    Tasks count from 1, and steps count from the start of the run. The field names are keys in `explain.json`.

    Attributes:
        number: The switch leads from task `number` to task `number + 1`.
        start: The step at which the switch happens.
        lowest: The step at which the accuracy of `task` is lowest.
        end: The step at which the new task ends.
        task: The earlier task whose accuracy drops most.
    """

    number: int
    start: int
    lowest: int
    end: int
    task: int

    @property
    def steps_to_examine(self) -> list[int]:
        """The steps from `start` to `end` at which to evaluate, in order. They include `lowest`."""
        length = self.end - self.start
        dense_length = min(DENSE_STEPS, length)
        sparse_offsets = np.geomspace(dense_length, length, SPARSE_STEPS).round().astype(int).tolist()
        final_offsets = range(max(0, length - FINAL_STEPS), length)
        steps = {self.start + offset for offset in (*range(dense_length), *sparse_offsets, *final_offsets)}
        return sorted(steps | {self.lowest})


def choose_switch(curves: Curves, number: int | None) -> Switch:
    """Return the switch with this `number`, or if that is None, the one after which accuracy drops most.

    Raises:
        UserError: If the run has no such switch.
    """
    switches: dict[int, Switch] = {}
    worst_drops: dict[int, float] = {}
    # `drops` has a row for each evaluation after the switch, and a column for each earlier task.
    for candidate, (steps_since_switch, drops) in enumerate(drops_after_switches(curves), start=1):
        if not len(steps_since_switch):  # The run did not train on the next task.
            continue
        evaluation, task_index = np.unravel_index(np.nanargmax(drops), drops.shape)
        start = int(curves.steps[curves.task_end_indices[candidate - 1]])
        worst_drops[candidate] = drops[evaluation, task_index]
        switches[candidate] = Switch(
            number=candidate,
            start=start,
            lowest=start + int(steps_since_switch[evaluation]),
            end=start + int(steps_since_switch[-1]),
            task=int(task_index) + 1,
        )

    if not switches:
        raise UserError("This run has no switch to explain, because it never trains on a task after an earlier one.")
    if number is None:
        return switches[max(worst_drops, key=worst_drops.__getitem__)]
    if number not in switches:
        choices = ", ".join(map(str, switches))
        raise UserError(f"--switch {number}: must be one of {choices}. Switch K leads from task K to task K + 1.")
    return switches[number]
