"""A run's history: the number of right predictions at every evaluation, from which all metrics and figures follow.

A *read-out* is one way of predicting with the network, such as its own head, averaged weights or class means.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

LIVE = "head"  # The read-out of the live network, which is the one being trained. Every run records it.


class HistoryRow(NamedTuple):
    """One row of history.csv: how one read-out scored on one task's test set after `step` updates."""

    step: int
    train_task: int  # the task that was being trained, counted from 1
    eval_task: int  # the task that was scored, counted from 1
    readout: str
    correct: int
    total: int


@dataclass(frozen=True)
class Curves:
    """One read-out's accuracy on every task, at every evaluation of a run.

    Attributes:
        steps: The step of each evaluation, in rising order.
        train_task: The task that was being trained at each evaluation, counted from 1.
        accuracy: Percentages of shape (evaluations, tasks). A task that was not scored at an evaluation has NaN.
            The curves of another measure, such as the loss, hold that measure's values here.
        lows: The steps that were evaluated only because the search for minima found a new low there.
    """

    steps: np.ndarray
    train_task: np.ndarray
    accuracy: np.ndarray
    lows: Sequence[int] = ()

    @classmethod
    def from_columns(
        cls, step: np.ndarray, train_task: np.ndarray, eval_task: np.ndarray, accuracy: np.ndarray
    ) -> "Curves":
        """Build curves from the columns of a table that has a row for each step and scored task.

        Scores of tasks whose training has not started are left out.
        """
        steps, first_rows, evaluation_index = np.unique(step, return_index=True, return_inverse=True)
        has_started = eval_task <= train_task
        table = np.full((len(steps), train_task.max(initial=0)), np.nan)
        table[evaluation_index[has_started], eval_task[has_started] - 1] = accuracy[has_started]
        return cls(steps, train_task[first_rows], table)

    def without_lows(self) -> "Curves":
        """Return only the scheduled evaluations.

        The steps that the search found were chosen for being low, so they would pull a mean or a plotted line down.
        """
        is_scheduled = ~np.isin(self.steps, self.lows)
        return Curves(self.steps[is_scheduled], self.train_task[is_scheduled], self.accuracy[is_scheduled])

    def stretched_to(self, other: "Curves") -> "Curves":
        """Return the curves with each task stretched to its length in `other`. Under `epochs`, seeds differ."""
        own_ends = np.append(0, self.steps[self.task_end_indices])
        other_ends = np.append(0, other.steps[other.task_end_indices])
        if own_ends.shape != other_ends.shape or np.array_equal(own_ends, other_ends):
            return self
        lows = np.interp(self.lows, own_ends, other_ends).tolist()
        return replace(self, steps=np.interp(self.steps, own_ends, other_ends), lows=lows)

    def interpolate_at(self, steps: np.ndarray) -> np.ndarray:
        """Return the accuracies at `steps`, of shape (steps, tasks), interpolated linearly between evaluations."""
        if np.array_equal(steps, self.steps):
            return self.accuracy
        per_task = [np.interp(steps, self.steps, task_accuracy, left=np.nan) for task_accuracy in self.accuracy.T]
        return np.stack(per_task, axis=1)

    @property
    def task_end_indices(self) -> np.ndarray:
        """For each task, the index of the last evaluation during its training.

        Leading tasks of 0 steps, which stand for what a loaded model already knows, share the first evaluation.
        """
        tasks = np.arange(1, self.accuracy.shape[1] + 1)
        last_evaluations = np.searchsorted(self.train_task, tasks, side="right") - 1
        return np.maximum(last_evaluations, 0)


def curves_from_history(rows: Iterable[HistoryRow], readout: str, lows: Sequence[int] = ()) -> Curves:
    """Return one read-out's accuracy curves from a history. `lows` are the steps that the search for minima added."""
    numbers = [
        (row.step, row.train_task, row.eval_task, row.correct, row.total) for row in rows if row.readout == readout
    ]
    step, train_task, eval_task, correct, total = np.array(numbers, dtype=np.int64).reshape(-1, 5).T
    accuracy = 100 * correct / total
    return replace(Curves.from_columns(step, train_task, eval_task, accuracy), lows=lows)
