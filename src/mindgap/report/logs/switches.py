"""Work out which task was being trained at each evaluation in a log.

The arrays in this module have one entry for each logged accuracy, and are sorted by step.
"""

from collections.abc import Sequence

import numpy as np

from mindgap.support.errors import UserError


def find_train_tasks(
    steps: np.ndarray,
    eval_tasks: np.ndarray,
    logged_train_tasks: np.ndarray,
    first_task_number: float,
    switches: Sequence[int] | None,
    source: str,
) -> np.ndarray:
    """Return the task that was being trained at each accuracy, counting from 1.

    Args:
        steps: The step of each accuracy.
        eval_tasks: The task that each accuracy is of, counting from 1.
        logged_train_tasks: The log's `train_task` in its own numbering, with NaN where the log leaves it open.
        first_task_number: What the log calls its first evaluated task: 0 or 1.
        switches: The last step of every task except the last one, if the user gave them.
        source: The files' names, for error messages.

    Raises:
        UserError: If the switches are unknown, or do not fit the log.
    """
    if switches is not None:
        train_tasks = _train_tasks_from_switches(steps, logged_train_tasks, switches, source)
    elif np.isnan(logged_train_tasks).all() and eval_tasks.max() == 1:  # a single task has no switch to find
        train_tasks = eval_tasks
    else:
        train_tasks = _train_tasks_from_log(steps, eval_tasks, logged_train_tasks, first_task_number, source)

    goes_back = (np.diff(train_tasks) < 0).any()
    skips_a_task = (np.diff(np.unique(train_tasks), prepend=0) != 1).any()
    if goes_back or skips_a_task:
        raise UserError(
            f"{source}: the tasks being trained have to count up from {first_task_number:g}, as the evaluated tasks "
            "do, and each needs at least one evaluation."
        )
    return train_tasks


def _train_tasks_from_switches(
    steps: np.ndarray, logged_train_tasks: np.ndarray, switches: Sequence[int], source: str
) -> np.ndarray:
    """Return the task being trained at each step, counting from 1, and raise if the log contradicts `switches`."""
    train_tasks = np.searchsorted(sorted(switches), steps) + 1
    if len(np.unique(train_tasks)) < len(switches) + 1:
        raise UserError(
            f"{source} has evaluations from step {steps[0]:.0f} to {steps[-1]:.0f}, "
            f"and switches={list(switches)} leaves a task without any."
        )
    # A log may assign the step of a switch to either task, so those steps prove nothing.
    is_comparable = ~np.isnan(logged_train_tasks) & ~np.isin(steps, [0, *switches])
    offsets = (logged_train_tasks - train_tasks)[is_comparable]  # all equal if the two differ only in their numbering
    if len(np.unique(offsets)) > 1:
        raise UserError(f"{source}: switches={list(switches)} disagrees with its train_task. Leave one of them out.")
    return train_tasks


def _train_tasks_from_log(
    steps: np.ndarray, eval_tasks: np.ndarray, logged_train_tasks: np.ndarray, first_task_number: float, source: str
) -> np.ndarray:
    """Return the log's `train_task`, renumbered to count from 1, and raise if it is incomplete or ambiguous."""
    if np.isnan(logged_train_tasks).any():
        raise _unknown_switches_error(steps, eval_tasks, source)

    # A log may count its trained tasks from 0 and its evaluated tasks from 1, or the other way round.
    starts_at_the_other_number = logged_train_tasks.min() == 1 - first_task_number
    covers_every_task = np.ptp(logged_train_tasks) + 1 == eval_tasks.max()
    if not (starts_at_the_other_number and covers_every_task):
        return logged_train_tasks + 1 - first_task_number

    # If train_task is 0 only at step 0, it could also mean "before any task".
    if first_task_number != 0 and not steps[logged_train_tasks == 0].any():
        raise _unknown_switches_error(steps, eval_tasks, source)
    return logged_train_tasks + first_task_number


def _unknown_switches_error(steps: np.ndarray, eval_tasks: np.ndarray, source: str) -> UserError:
    """Return the error for a log that does not show its switches.

    If the log starts with only task 1, the message suggests a switch just before each further task's first accuracy.
    """
    last_entry_of_step = np.searchsorted(steps, steps, side="right") - 1
    newest_task = np.maximum.accumulate(eval_tasks)[last_entry_of_step]
    likely_switches = steps[np.flatnonzero(np.diff(newest_task))].astype(np.int64).tolist()
    sentences = [f"{source} does not show when the tasks switch."]
    if likely_switches and newest_task[0] == 1:
        sentences.append(f"Each task's first accuracy suggests switches={likely_switches}.")
    sentences.append(
        "Pass switches=[...] or --switches with the last step of every task except the last one, "
        "or log train_task at each evaluation."
    )
    return UserError(" ".join(sentences))
