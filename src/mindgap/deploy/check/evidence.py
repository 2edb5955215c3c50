"""What a run's folder shows of its last task: the update."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mindgap.metrics.history import Curves, curves
from mindgap.metrics.statistics import Interval, paired_loss, share, unpaired_loss
from mindgap.store.folder import RunFolder
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


@dataclass(frozen=True)
class Quantity:
    """A number about some test rows."""

    subject: str
    interval: Interval
    rows: int
    detail: str
    members: tuple[int, ...] = ()  # places in predictions.csv


@dataclass(frozen=True)
class ClassChange:
    loss: Quantity
    before: int  # rows that were right
    after: int
    mistaken_for: list[tuple[str, int]]  # the answers of the rows that flipped, the most common first


class Evidence:
    def __init__(self, folder: RunFolder, summary: Summary) -> None:
        self.folder, self.summary = folder, summary
        steps, names = summary["steps"], summary["task_names"]
        if len(steps) < 2 or not steps[-1]:
            raise UserError(f"{folder.path} learned no task after another, so there is no update to check.")
        self.start, self.end, self.earlier = sum(steps[:-1]), sum(steps), range(1, len(steps))
        self.names = dict(enumerate(names or [f"#{k + 1}" for k in range(len(steps))], start=1))
        self.history = folder.history()
        served = (row for row in self.history if row.readout == summary["readout"] and row.step >= self.start)
        self.counts: dict[int, dict[int, int]] = defaultdict(dict)  # by task, then step
        self.totals: dict[int, int] = {}
        for row in served:
            self.counts[row.eval_task][row.step], self.totals[row.eval_task] = row.correct, row.total
        self.predictions = verified_predictions(folder, self.history)

    def curves(self, readout: str) -> Curves:
        return curves(self.history, readout)

    @cached_property
    def earlier_rows(self) -> list[int]:
        return [place for place, prediction in enumerate(self.predictions) if prediction.task in self.earlier]

    def flipped(self, members: list[int] | tuple[int, ...]) -> list[int]:
        return [place for place in members if (p := self.predictions[place]).before == p.label != p.after]

    @cached_property
    def drops(self) -> list[Quantity]:
        """Each earlier task's final loss."""
        figures = []
        for task in self.earlier:
            before, after, rows = self.counts[task][self.start], self.counts[task][self.end], self.totals[task]
            members = self._rows_of(task)
            interval = self._loss(members, before - after) if members else unpaired_loss(before, after, rows)
            figures.append(Quantity(self.names[task], interval, rows, _from_to(before, after, rows), members))
        return figures

    @cached_property
    def dips(self) -> list[Quantity]:
        """Each earlier task's loss at its lowest look."""
        figures = []
        for task in self.earlier:
            counts, rows = self.counts[task], self.totals[task]
            step = min((step for step in counts if step > self.start), key=counts.__getitem__)
            detail = f"{_from_to(counts[self.start], counts[step], rows)}, at step {step - self.start}"
            interval = unpaired_loss(counts[self.start], counts[step], rows)
            figures.append(Quantity(self.names[task], interval, rows, detail, self._rows_of(task)))
        return figures

    @cached_property
    def classes(self) -> list[ClassChange]:
        """Each class over all earlier tasks' rows, the worst first."""
        by_class, changes = defaultdict(list), []
        for place in self.earlier_rows:
            by_class[self.predictions[place].label].append(place)
        for name, members in by_class.items():
            own = [self.predictions[place] for place in members]
            before, after = sum(p.before == name for p in own), sum(p.after == name for p in own)
            interval, detail = self._loss(tuple(members), before - after), _from_to(before, after, len(own))
            answers = Counter(self.predictions[place].after for place in self.flipped(members)).most_common()
            changes.append(
                ClassChange(Quantity(name, interval, len(own), detail, tuple(members)), before, after, answers)
            )
        return sorted(changes, key=lambda change: (-change.loss.interval.value, change.loss.subject))

    @property
    def class_drops(self) -> list[Quantity]:
        return [change.loss for change in self.classes]

    @cached_property
    def flips(self) -> list[Quantity]:
        if not self.earlier_rows:
            return []
        count, rows = len(self.flipped(self.earlier_rows)), len(self.earlier_rows)
        return [
            Quantity("earlier tasks", share(count, rows), rows, f"{count} of {rows} rows", tuple(self.earlier_rows))
        ]

    @cached_property
    def new(self) -> list[Quantity]:
        task = len(self.names)
        right, rows = self.counts[task][self.end], self.totals[task]
        return [Quantity(self.names[task], share(right, rows), rows, f"{right} of {rows} rows")]

    def _rows_of(self, task: int) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self._tasks == task).tolist())

    @cached_property
    def _tasks(self) -> np.ndarray:
        return np.array([prediction.task for prediction in self.predictions])

    def _loss(self, members: tuple[int, ...], net: int) -> Interval:
        lost = len(self.flipped(members))
        return paired_loss(lost, lost - net, len(members))


def _from_to(before: int, after: int, rows: int) -> str:
    return f"{before} to {after} right of {rows} rows"
