"""Which task was in training at each look of a log."""

from collections.abc import Sequence

import numpy as np

from mindgap.support.errors import UserError

_REMEDY = "Pass switches=[...] or --switches, the last step of each task but the last, or log train_task at each look."


def tasks_in_training(
    steps: np.ndarray, tasks: np.ndarray, told: np.ndarray, first: float, switches: Sequence[int] | None, source: object
) -> np.ndarray:
    """For scores sorted by step, counting from 1 as `tasks` does. `told` is the log's own train_task, with NaN where
    it leaves that open, and `first` is the log's number for its first evaluated task."""
    if switches is not None:
        training, given = np.searchsorted(sorted(switches), steps) + 1, f"switches={list(switches)}"
        if len(np.unique(training)) <= len(switches):
            span = f"from step {steps[0]:.0f} to {steps[-1]:.0f}"
            raise UserError(f"{source} has looks {span}, and {given} leaves a task without one.")
        within = ~np.isnan(told) & ~np.isin(steps, [0, *switches])  # a log may give a switch's own step to either task
        if len(np.unique((told - training)[within])) > 1:
            raise UserError(f"{source}: {given} disagrees with its train_task. Leave one of them out.")
    elif np.isnan(told).all() and tasks.max() == 1:
        training = tasks
    elif np.isnan(told).any():
        raise _open_switches(steps, tasks, source)
    elif told.min() == 1 - first and np.ptp(told) + 1 == tasks.max():  # one counts from 0, and the other from 1
        if not steps[told == 0].any() and first:  # or else 0 stands for "before any task"
            raise _open_switches(steps, tasks, source)
        training = told + first
    else:
        training = told + 1 - first
    if (np.diff(training) < 0).any() or (np.diff(np.unique(training), prepend=0) != 1).any():
        problem = f"the tasks in training have to count up from {first:g}, as the evaluated ones do"
        raise UserError(f"{source}: {problem}, with a look in each.")
    return training


def _open_switches(steps: np.ndarray, tasks: np.ndarray, source: object) -> UserError:
    newest = np.maximum.accumulate(tasks)[np.searchsorted(steps, steps, side="right") - 1]
    likely = steps[np.flatnonzero(np.diff(newest))].astype(np.int64).tolist()
    hint = f" Each task's first score suggests switches={likely}." if likely and newest[0] == 1 else ""
    return UserError(f"{source} does not show when the tasks switch.{hint} {_REMEDY}")
