"""The counts of every evaluation, from which all metrics and figures follow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

LIVE = "head"  # the read-out of the live network, which every run records


class HistoryRow(NamedTuple):
    step: int
    train_task: int
    eval_task: int
    readout: str
    correct: int
    total: int


@dataclass(frozen=True)
class Curves:
    """One read-out's accuracy in percent: `accuracy[j, i]` is that of task i + 1 at `steps[j]`, or NaN."""

    steps: np.ndarray  # (looks,)
    train_task: np.ndarray  # (looks,)
    accuracy: np.ndarray  # (looks, tasks)
    lows: Sequence[int] = ()  # the steps that were evaluated because the search found a new low there

    @classmethod
    def from_columns(
        cls, step: np.ndarray, train_task: np.ndarray, eval_task: np.ndarray, accuracy: np.ndarray
    ) -> "Curves":
        steps, first, look = np.unique(step, return_index=True, return_inverse=True)
        seen = eval_task <= train_task
        table = np.full((len(steps), train_task.max(initial=0)), np.nan)
        table[look[seen], eval_task[seen] - 1] = accuracy[seen]
        return cls(steps, train_task[first], table)

    def without_lows(self) -> "Curves":
        """Leave out the search's lows. They were chosen for being low, so they would pull a mean or a line down."""
        kept = ~np.isin(self.steps, self.lows)
        return Curves(self.steps[kept], self.train_task[kept], self.accuracy[kept])

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The accuracies at other steps, straight between the looks."""
        if np.array_equal(steps, self.steps):
            return self.accuracy
        return np.stack([np.interp(steps, self.steps, task, left=np.nan) for task in self.accuracy.T], axis=1)

    @property
    def ends(self) -> np.ndarray:
        """For each task, the index of its last look. Leading tasks of 0 steps share the first one."""
        looks = np.searchsorted(self.train_task, np.arange(1, self.accuracy.shape[1] + 1), side="right") - 1
        return np.maximum(looks, 0)


def curves(rows: Iterable[HistoryRow], readout: str, lows: Sequence[int] = ()) -> Curves:
    numbers = [(r.step, r.train_task, r.eval_task, r.correct, r.total) for r in rows if r.readout == readout]
    step, train_task, eval_task, correct, total = np.array(numbers, dtype=np.int64).reshape(-1, 5).T
    return replace(Curves.from_columns(step, train_task, eval_task, 100 * correct / total), lows=lows)
