"""Which task was in training at each look of a log."""

from collections.abc import Sequence

import numpy as np

from mindgap.metrics.history import Curves
from mindgap.support.console import notice
from mindgap.support.errors import UserError

_REMEDY = "Pass switches=[...] or --switches, the last step of each task but the last, or log train_task at each look."
_DENSER = 3  # looks that come this many times as often are taken to follow a switch
_FALL = 5  # points that a task rarely loses while it is in training


def tasks_in_training(
    steps: np.ndarray, tasks: np.ndarray, told: np.ndarray, first: float, switches: Sequence[int] | None, source: object
) -> np.ndarray:
    """For scores sorted by step, counting from 1 as `tasks` does. `told` is the log's own train_task, with NaN where
    it leaves that open, and `first` is the log's number for its first evaluated task."""
    if switches is not None:
        training = np.searchsorted(sorted(switches), steps) + 1
    elif np.isnan(told).any():
        training = _by_first_scores(steps, tasks, told, source)
    elif told.min() == 1 - first and np.ptp(told) + 1 == tasks.max():
        notice(f"{source}: the tasks in training are taken to count from {1 - first:g}, the evaluated from {first:g}.")
        training = told + first
    else:
        training = told + 1 - first
    if (np.diff(training) < 0).any() or (np.diff(np.unique(training), prepend=0) != 1).any():
        problem = f"the tasks in training have to count up from {first:g}, as the evaluated ones do"
        raise UserError(f"{source}: {problem}, with a look in each.")
    return training


def _by_first_scores(steps: np.ndarray, tasks: np.ndarray, told: np.ndarray, source: object) -> np.ndarray:
    """The highest task scored so far. That only fills the gaps in a train_task that agrees with it."""
    newest = np.maximum.accumulate(tasks)[np.searchsorted(steps, steps, side="right") - 1]
    offsets = np.unique((newest - told)[~np.isnan(told)])
    if newest[0] > 1 or len(offsets) > 1:
        raise UserError(f"{source} does not show when the tasks switch. {_REMEDY}")
    if newest[-1] > 1 and not len(offsets):
        likely = steps[np.flatnonzero(np.diff(newest))].astype(np.int64).tolist()
        raise UserError(
            f"{source} does not show when the tasks switch. "
            f"Each task's first score suggests switches={likely}. {_REMEDY}"
        )
    return newest


def check_filled_gaps(curves: Curves, source: object) -> None:
    """Where train_task has gaps: say where the switches were put, and refuse a log whose looks speak for others."""
    ends = curves.ends[:-1]
    if not len(ends):
        return
    steps, trained = curves.steps, curves.accuracy[np.arange(len(curves.steps)), curves.train_task - 1]
    if (look := _rival_switch(curves, trained)) is not None:
        nearest = steps[ends][np.abs(steps[ends] - steps[look]).argmin()]
        raise UserError(
            f"{source} does not show when the tasks switch: a new task is first scored after step {nearest}, "
            f"but the looks become dense after step {steps[look]}. {_REMEDY}"
        )
    fallen = [
        end
        for end in ends
        if np.nanmax(trained[curves.train_task == curves.train_task[end]], initial=0) - trained[end] > _FALL
    ]
    doubt = (
        f" By step {steps[fallen[0]]} the accuracy has already fallen, so that switch may be earlier." if fallen else ""
    )
    notice(
        f"{source} does not say at each look which task is in training. Guessing from each task's first score: "
        f"switches={steps[ends].tolist()}.{doubt} To be sure: {_REMEDY[0].lower()}{_REMEDY[1:]}"
    )


def _rival_switch(curves: Curves, trained: np.ndarray) -> int | None:
    """A look that is no guessed switch, although the looks become dense after it as they do after one."""
    ends, gaps = curves.ends, np.diff(curves.steps)
    before = np.diff(curves.steps, prepend=0)[:-1]
    for look in np.setdiff1d(np.flatnonzero(gaps * _DENSER <= before), ends):
        last, end = look + 1, ends[curves.train_task[look] - 1]
        while last < len(gaps) and gaps[last] <= gaps[look]:
            last += 1
        if look - 1 in ends and look + 1 < end:  # the new task was scored once before its training began
            return look
        if end == ends[-1] or (look == 0 and last > end):
            continue
        # Else the dense looks may have scored only the old tasks. Some loops also look closely just before a switch.
        fell = trained[look] - np.fmin.reduce(trained[look : end + 1]) > _FALL
        if fell or (look + 2 <= last <= end and (look > 0 or gaps[last:end].max(initial=gaps[end]) > gaps[look])):
            return look
    return None
