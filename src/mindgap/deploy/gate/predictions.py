"""What two models answered on the same rows, and how an update's accuracies went between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mindgap.metrics.history import HistoryRow
from mindgap.store.predictions import Prediction
from mindgap.store.summary import Summary

UNKNOWN = -1  # a Watcher need not score its last task beforehand


@dataclass(frozen=True)
class Answers:
    rows: Sequence[str]  # their names
    tasks: np.ndarray  # from 1
    labels: np.ndarray  # this and the next two are places in `classes`
    before: np.ndarray
    after: np.ndarray
    classes: list[str]  # all that a row has, or that either model can answer

    @classmethod
    def of(cls, predictions: Sequence[Prediction], classes: Sequence[str]) -> "Answers":
        """The `classes` keep their places."""
        tasks, rows, *columns = zip(*predictions, strict=True)
        names = list(dict.fromkeys(name for column in (classes, *columns) for name in column if name))
        places = {name: place for place, name in enumerate(names)} | {"": UNKNOWN}
        labels, before, after = (np.array([places[name] for name in column]) for column in columns)
        return cls(rows, np.array(tasks), labels, before, after, names)

    def predictions(self) -> list[Prediction]:
        names = np.array([*self.classes, ""], object)
        columns = (names[own] for own in (self.labels, self.before, self.after))
        return list(map(Prediction, self.tasks.tolist(), self.rows, *columns))


class UpdateHistory:
    """A run's last task, as its served read-out was scored."""

    def __init__(self, summary: Summary, history: list[HistoryRow]) -> None:
        self.summary, self.history = summary, history
        self.start, self.end = sum(summary["steps"][:-1]), sum(summary["steps"])
        self.right: dict[int, dict[int, int]] = defaultdict(dict)  # by task, then step
        self.rows: dict[int, int] = {}
        for row in history:
            if row.readout == summary["readout"]:
                self.right[row.eval_task][row.step], self.rows[row.eval_task] = row.correct, row.total

    def below_best(self, task: int, step: int) -> float:
        """How many points the task is below its best at any task's end so far, in this run or in its chain."""
        right, inherited = self.right[task], self.summary.get("below_best", [])
        ends = [end for end in np.cumsum(self.summary["steps"])[task - 1 :].tolist() if end <= step and end in right]
        levels = [100 * (right[end] - right[step]) / self.rows[task] for end in ends]
        return max(0.0, *levels, *(levels[0] + points for points in inherited[task - 1 : task]))
