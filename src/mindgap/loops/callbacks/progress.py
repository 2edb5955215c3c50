"""Telling from a trainer's count of updates where each task ends."""

from collections.abc import Sequence

from mindgap.loops.arguments import parse_int
from mindgap.support.errors import UserError


class TaskProgress:
    """Counts a callback's updates and tasks. A task ends at each switch, and whenever one of the trainer's runs ends.

    Attributes:
        switches: The numbers of the updates after which a task ends, in ascending order. Each 0 stands for a task that
            the model knew before any training.
        task_count: The number of tasks.
        updates: The number of updates so far, over all of the trainer's runs.
        tasks_ended: The number of tasks that have ended.
    """

    def __init__(self, switches: Sequence[int] | None, task_count: int) -> None:
        self.switches = [] if switches is None else sorted(parse_int("switches", step) for step in switches)
        if min(self.switches, default=0) < 0:
            raise UserError(f"switches={self.switches}: these count updates, so none can be below 0.")
        if len(self.switches) > task_count:
            raise UserError(f"switches={self.switches}: there are only {task_count} test sets. Give one for each task.")
        self.task_count = task_count
        self.updates = 0
        self.tasks_ended = 0

    @property
    def known_task_count(self) -> int:
        """The number of tasks that the model knew before any training. The last task is never among them."""
        return min(self.switches.count(0), self.task_count - 1)

    @property
    def needs_several_runs(self) -> bool:
        """Whether there are too few switches for a single run of the trainer to cover all tasks."""
        return self.task_count > len(self.switches) + 1

    def updates_left_in_task(self, updates_left_in_run: int) -> int:
        """Return the number of updates until the next switch or the end of the run, whichever comes first."""
        until_switches = [switch - self.updates for switch in self.switches if switch > self.updates]
        return min([updates_left_in_run, *until_switches])

    def is_at_switch(self) -> bool:
        """Return whether the latest update ends a task other than the last.

        The last task ends only when the trainer stops, since the trainer may still load its best checkpoint.
        """
        return self.updates in self.switches and self.tasks_ended < self.task_count - 1

    def stopping_ends_task(self) -> bool:
        """Return whether the current task ends if the trainer stops at this update.

        It does not if a switch has just ended a task. Nor does it if the switches still to come cover all remaining
        tasks, because the run was then interrupted.
        """
        switches_to_come = sum(switch > self.updates for switch in self.switches)
        was_interrupted = switches_to_come > 0 and self.tasks_ended + switches_to_come >= self.task_count - 1
        has_just_switched = self.updates in self.switches[: self.task_count - 1]
        return not (was_interrupted or has_just_switched)
