"""The figures that a verdict rests on."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mindgap.data.dataset import groups
from mindgap.deploy.gate.predictions import UNKNOWN, Answers, UpdateHistory
from mindgap.metrics.statistics import Interval, beyond_chance, paired_loss, share, unpaired_loss
from mindgap.store.folder import RunFolder
from mindgap.store.migrations import wrote_predictions
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


@dataclass(frozen=True, eq=False)
class Quantity:
    """A number about some test rows."""

    subject: str
    interval: Interval
    rows: int
    before: int | None  # how many of them were right
    after: int
    members: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # places in the answers, if there are any
    lost: int = 0  # rows that went from right to wrong
    by_chance: bool = False  # whether it cannot fail a limit, since chance explains it
    detail: str = ""

    @property
    def counts(self) -> str:
        before = "" if self.before is None else f"{self.before:,} to "
        return self.detail or f"{before}{self.after:,} right of {self.rows:,} rows"


@dataclass(frozen=True)
class Evidence:
    """Of an update, whose last task is new, or of two models on the same tasks. Those have no `course`."""

    names: list[str]  # of the tasks
    answers: Answers | None
    course: UpdateHistory | None = None

    @classmethod
    def of_run(cls, folder: RunFolder, summary: Summary) -> "Evidence":
        steps = summary["steps"]
        require_update(folder, summary)
        history = folder.history()
        if not (predictions := verified_predictions(folder, history)) and wrote_predictions(summary):
            raise UserError(f"{folder / 'predictions.csv'} is missing. Copy the whole folder again.")
        answers = Answers.of(predictions, summary.get("classes", ())) if predictions else None
        return cls(
            summary["task_names"] or [f"#{k + 1}" for k in range(len(steps))], answers, UpdateHistory(summary, history)
        )

    def with_answers(self, after: np.ndarray) -> "Evidence":
        assert self.answers
        return replace(self, answers=replace(self.answers, after=after))

    @property
    def earlier(self) -> range:
        return range(1, len(self.names) + (self.course is None))

    @cached_property
    def drops(self) -> list[Quantity]:
        """Each earlier task's final loss."""
        return [self._task(task) for task in self.earlier]

    @cached_property
    def total_drops(self) -> list[Quantity]:
        """The same from each task's best."""
        if not (course := self.course):
            return []
        figures = []
        for task, drop in zip(self.earlier, self.drops, strict=True):
            sunk = course.below_best(task, course.start)
            best, now = sunk + 100 * (drop.before or 0) / drop.rows, 100 * drop.after / drop.rows
            interval = Interval(*(points + sunk for points in drop.interval))
            figures.append(replace(drop, interval=interval, detail=f"from {best:.2f}% to {now:.2f}%"))
        return figures

    @cached_property
    def dips(self) -> list[Quantity]:
        """Each earlier task's loss at its lowest look."""
        if not (course := self.course):
            return []
        figures = []
        for task, drop in zip(self.earlier, self.drops, strict=True):
            right = course.right[task]
            step = min((step for step in right if step > course.start), key=right.__getitem__)
            dip = replace(drop, interval=unpaired_loss(right[course.start], right[step], drop.rows), after=right[step])
            figures.append(replace(dip, detail=f"{dip.counts}, at step {step - course.start}"))
        return figures

    @cached_property
    def class_drops(self) -> list[Quantity]:
        """Each class over all earlier tasks' rows, the worst first. One that has none there takes the new task's."""
        if not (answers := self.answers):
            return []
        only_new = ~np.isin(answers.labels, answers.labels[self._is_earlier]) & (answers.before != UNKNOWN)
        figures = self._classes(self._is_earlier | (only_new & ~np.isin(answers.labels, self._new_labels)))
        lost, net = np.array([(own.lost, (own.before or 0) - own.after) for own in figures]).T
        real = beyond_chance(lost, lost - net)
        figures = [replace(own, by_chance=not flag) for own, flag in zip(figures, real, strict=True)]
        return sorted(figures, key=lambda own: (own.by_chance, -own.interval.value, own.subject))

    @cached_property
    def flips(self) -> list[Quantity]:
        if self.answers:
            own = self._loss("earlier tasks" if self.course else "all tasks", np.flatnonzero(self._is_earlier))
        elif self.course and (rate := (self.course.summary["metrics"]["flips_per_switch"] or [None])[-1]) is not None:
            rows, before, after = np.sum(
                [(own.rows, own.before or 0, own.after) for own in self.drops], axis=0
            ).tolist()
            own = Quantity("earlier tasks", share(0, rows), rows, before, after, lost=round(rate * rows / 100))
        else:
            return []
        return [replace(own, interval=share(own.lost, own.rows), detail=f"{own.lost:,} of {own.rows:,} rows")]

    @cached_property
    def new(self) -> list[Quantity]:
        """The new task's accuracy."""
        return [_as_accuracy(self._task(len(self.names)))] if self.course else []

    @cached_property
    def new_classes(self) -> list[Quantity]:
        """The accuracy of each class that the new task brought."""
        brought = self._classes(np.isin(self.answers.labels, self._new_labels)) if self.answers else []
        return list(map(_as_accuracy, brought))

    @property
    def uncovered(self) -> list[str]:
        """The classes that a model answers, and that no row has."""
        if not (answers := self.answers):
            return []
        rows = np.bincount(answers.labels, minlength=len(answers.classes))
        return [answers.classes[label] for label in np.flatnonzero(rows == 0)]

    def flipped(self, members: np.ndarray) -> np.ndarray:
        assert self.answers
        labels = self.answers.labels[members]
        return members[(self.answers.before[members] == labels) & (self.answers.after[members] != labels)]

    @cached_property
    def _is_earlier(self) -> np.ndarray:
        assert self.answers
        return self.answers.tasks < self.earlier.stop

    @cached_property
    def _new_labels(self) -> np.ndarray:
        """Those that no earlier row has, and that the earlier model never gave."""
        assert self.answers
        known = np.concatenate([self.answers.labels[self._is_earlier], self.answers.before])
        return np.setdiff1d(self.answers.labels, known)

    @cached_property
    def _rows_by_task(self) -> list[np.ndarray]:
        assert self.answers
        return groups(self.answers.tasks)

    def _task(self, task: int) -> Quantity:
        if self.answers:
            return self._loss(self.names[task - 1], self._rows_by_task[task - 1])
        assert self.course
        right, rows = self.course.right[task], self.course.rows[task]
        before, after = right.get(self.course.start), right[self.course.end]
        return Quantity(self.names[task - 1], unpaired_loss(before or 0, after, rows), rows, before, after)

    def _classes(self, chosen: np.ndarray) -> list[Quantity]:
        assert self.answers
        rows, labels = np.flatnonzero(chosen), self.answers.labels
        return [self._loss(self.answers.classes[labels[rows[own[0]]]], rows[own]) for own in groups(labels[rows])]

    def _loss(self, subject: str, members: np.ndarray) -> Quantity:
        assert self.answers
        labels, then = self.answers.labels[members], self.answers.before[members]
        before, after = int((then == labels).sum()), int((self.answers.after[members] == labels).sum())
        lost, rows = len(self.flipped(members)), len(members)
        interval = paired_loss(lost, lost - before + after, rows)
        return Quantity(subject, interval, rows, None if (then == UNKNOWN).all() else before, after, members, lost)


def require_update(folder: RunFolder, summary: Summary) -> None:
    if len(summary["steps"]) < 2 or not summary["steps"][-1]:
        raise UserError(f"{folder.path} learned no task after another, so there is no update to check.")


def _as_accuracy(figure: Quantity) -> Quantity:
    return replace(figure, interval=share(figure.after, figure.rows))
