"""Finding which task was in training at each look, in a log that does not say."""

import numpy as np

from mindgap.metrics.history import Curves
from mindgap.support.console import notice
from mindgap.support.errors import UserError

REMEDY = "Add a train_task column, or pass switches=[...], the last step of each task but the last."
_DENSER = 3  # looks that come this many times as often are taken to follow a switch
_FALL = 5  # points that a task rarely loses while it is in training


def newest_task(steps: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """For entries sorted by step: the highest task evaluated so far."""
    return np.maximum.accumulate(tasks)[np.searchsorted(steps, steps, side="right") - 1]


def announce_guess(curves: Curves, source: object) -> None:
    """Say where the switches were put, and refuse a log whose own looks speak for other places."""
    ends = curves.ends[:-1]
    if not len(ends):
        return
    steps, trained = curves.steps, curves.accuracy[np.arange(len(curves.steps)), curves.train_task - 1]
    if (look := _rival_switch(curves, trained)) is not None:
        nearest = steps[ends][np.abs(steps[ends] - steps[look]).argmin()]
        raise UserError(
            f"{source} does not show when the tasks switch: a new task is first scored after step {nearest}, "
            f"but the looks become dense after step {steps[look]}. {REMEDY}"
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
        f"{source} does not say which task is in training. Guessing from each task's first score: "
        f"switches={steps[ends].tolist()}.{doubt} To be sure: {REMEDY[0].lower()}{REMEDY[1:]}"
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
