"""The statistics that a verdict rests on: drops in accuracy, flipped predictions and the new task's accuracy."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mindgap.data.dataset import group_indices
from mindgap.deploy.gate.predictions import NOT_RECORDED, PairedPredictions
from mindgap.deploy.gate.update_history import UpdateHistory
from mindgap.metrics.statistics import (
    Interval,
    dropped_beyond_chance,
    paired_drop_interval,
    percentage_interval,
    unpaired_drop_interval,
)
from mindgap.store.folder import RunFolder
from mindgap.store.migrations import wrote_predictions
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


@dataclass(frozen=True, eq=False)
class Statistic:
    """A number that was measured on a group of test examples, such as one task's drop in accuracy.

    Attributes:
        subject: The name of the group: a task, a class, "earlier tasks" or "all tasks".
        interval: The number with its 95% confidence interval, in points for a drop and otherwise in percent.
        total: The number of examples in the group.
        correct_before: How many of them the old model got right, or None if it was not evaluated on them.
        correct_after: How many of them the new model gets right.
        indices: The examples' positions in the predictions. Empty if only counts were recorded.
        turned_wrong: How many examples were right before and are wrong now.
        by_chance: Whether chance explains the drop, so that it cannot fail a limit. Only classes are tested for this.
        step: For a worst drop, how many steps into the update it was measured.
    """

    subject: str
    interval: Interval
    total: int
    correct_before: int | None
    correct_after: int
    indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    turned_wrong: int = 0
    by_chance: bool = False
    step: int | None = None

    @property
    def value(self) -> float:
        """The measured number, without its confidence interval."""
        return self.interval.value

    @property
    def turned_right(self) -> int:
        """How many examples were wrong before and are right now."""
        return self.turned_wrong - (self.correct_before or 0) + self.correct_after

    @property
    def accuracy_before(self) -> float | None:
        """The old model's accuracy on the group in percent, or None if it was not evaluated on it."""
        return None if self.correct_before is None else 100 * self.correct_before / self.total

    @property
    def accuracy_after(self) -> float:
        """The new model's accuracy on the group, in percent."""
        return 100 * self.correct_after / self.total

    def as_accuracy(self) -> "Statistic":
        """Return a copy whose value is the new model's accuracy on the same examples."""
        return replace(self, interval=percentage_interval(self.correct_after, self.total))


@dataclass(frozen=True)
class Evidence:
    """The test results of an old and a new model, and the statistics that follow from them.

    It describes one of two situations. In an update, the last task is new and the others are the "earlier tasks". In a
    comparison of any two models, no task is new, so all of them count as earlier tasks.

    Attributes:
        task_names: The names of the tasks, in order.
        predictions: Both models' predictions for each example, or None if the run recorded only counts.
        history: The evaluations during the update, or None for a comparison.
    """

    task_names: list[str]
    predictions: PairedPredictions | None
    history: UpdateHistory | None = None

    @classmethod
    def from_run(cls, folder: RunFolder, summary: Summary) -> "Evidence":
        """Read the evidence about a finished run's last task from its folder."""
        require_update(folder, summary)
        history = folder.history()
        records = verified_predictions(folder, history)
        if not records and wrote_predictions(summary):
            raise UserError(f"{folder / 'predictions.csv'} is missing. Copy the whole run folder again.")
        predictions = PairedPredictions.from_records(records, summary.get("classes", ())) if records else None
        task_names = summary["task_names"] or [f"#{index + 1}" for index in range(len(summary["steps"]))]
        return cls(task_names, predictions, UpdateHistory(summary, history))

    def with_new_predictions(self, after: np.ndarray) -> "Evidence":
        """Return the evidence for another new model, whose predicted class indices are `after`."""
        return replace(self, predictions=replace(self._predictions, after=after))

    @property
    def is_update(self) -> bool:
        """Whether the last task is new, which it is not in a comparison of two models."""
        return self.history is not None

    @property
    def is_language_model(self) -> bool:
        """Whether the model predicts tokens, in which case every count is a count of tokens."""
        return bool(self.history and self.history.summary.get("language"))

    @property
    def earlier_tasks(self) -> range:
        """The numbers, counting from 1, of the tasks on which the new model must not get worse."""
        count = len(self.task_names) - 1 if self.is_update else len(self.task_names)
        return range(1, count + 1)

    @cached_property
    def task_drops(self) -> list[Statistic]:
        """Each earlier task's drop in accuracy from the old model to the new one."""
        return [self._drop_on_task(task) for task in self.earlier_tasks]

    @cached_property
    def drops_from_best(self) -> list[Statistic]:
        """Each earlier task's drop from the best accuracy that it ever had. Empty for a comparison."""
        if not self.history:
            return []
        statistics = []
        for task, drop in zip(self.earlier_tasks, self.task_drops, strict=True):
            drop_before_update = self.history.points_below_best(task, self.history.start_step)
            interval = Interval(*(points + drop_before_update for points in drop.interval))
            statistics.append(replace(drop, interval=interval))
        return statistics

    @cached_property
    def worst_drops(self) -> list[Statistic]:
        """Each earlier task's drop at its lowest evaluation during the update. Empty for a comparison."""
        if not self.history:
            return []
        start = self.history.start_step
        statistics = []
        for task, drop in zip(self.earlier_tasks, self.task_drops, strict=True):
            correct_at = self.history.correct[task]
            update_steps = [step for step in correct_at if step > start]
            lowest = min(update_steps, key=correct_at.__getitem__)
            interval = unpaired_drop_interval(correct_at[start], correct_at[lowest], drop.total)
            statistics.append(replace(drop, interval=interval, correct_after=correct_at[lowest], step=lowest - start))
        return statistics

    @cached_property
    def class_drops(self) -> list[Statistic]:
        """Each old class's drop in accuracy, largest first, but with the drops that chance explains at the end.

        A class is measured on its examples in all earlier tasks together. A class that has no examples in those
        tasks, but that the old model predicted at least once, is measured on the new task's examples instead. The list
        is empty if the run recorded only counts.
        """
        if not self.predictions:
            return []
        labels = self.predictions.labels
        only_in_new_task = ~np.isin(labels, labels[self._is_in_earlier_task])
        was_evaluated_before = self.predictions.before != NOT_RECORDED
        is_old_class = ~np.isin(labels, self._new_labels)
        drops = self._drops_by_class(
            self._is_in_earlier_task | (only_in_new_task & was_evaluated_before & is_old_class)
        )

        turned_wrong = np.array([drop.turned_wrong for drop in drops])
        turned_right = np.array([drop.turned_right for drop in drops])
        is_significant = dropped_beyond_chance(turned_wrong, turned_right)
        drops = [replace(drop, by_chance=not is_real) for drop, is_real in zip(drops, is_significant, strict=True)]
        return sorted(drops, key=lambda drop: (drop.by_chance, -drop.value, drop.subject))

    @cached_property
    def flips(self) -> list[Statistic]:
        """The percentage of the earlier tasks' examples that went from right to wrong.

        The list has one item, or none if the run recorded neither its predictions nor that percentage.
        """
        pooled: Statistic | None
        if self.predictions:
            subject = "earlier tasks" if self.is_update else "all tasks"
            pooled = self._drop_on_examples(subject, np.flatnonzero(self._is_in_earlier_task))
        else:
            pooled = self._pooled_counts_from_summary()
        if pooled is None:
            return []
        return [replace(pooled, interval=percentage_interval(pooled.turned_wrong, pooled.total))]

    @cached_property
    def new_task(self) -> Statistic:
        """The new model's accuracy on the new task. Only an update has one."""
        assert self.is_update
        return self._drop_on_task(len(self.task_names)).as_accuracy()

    @cached_property
    def new_classes(self) -> list[Statistic]:
        """The new model's accuracy on each class that the new task introduced."""
        if not self.predictions:
            return []
        is_new_class = np.isin(self.predictions.labels, self._new_labels)
        return [drop.as_accuracy() for drop in self._drops_by_class(is_new_class)]

    @property
    def untested_classes(self) -> list[str]:
        """The names of the classes that a model can predict, but that no test example belongs to."""
        if not self.predictions:
            return []
        classes = self.predictions.classes
        example_counts = np.bincount(self.predictions.labels, minlength=len(classes))
        return [classes[label] for label in np.flatnonzero(example_counts == 0)]

    @property
    def _predictions(self) -> PairedPredictions:
        """The predictions, for code that runs only if they were recorded."""
        assert self.predictions
        return self.predictions

    @cached_property
    def _is_in_earlier_task(self) -> np.ndarray:
        """A boolean mask over the examples."""
        return self._predictions.tasks < self.earlier_tasks.stop

    @cached_property
    def _new_labels(self) -> np.ndarray:
        """The indices of the classes that occur in no earlier task, and that the old model never predicted."""
        labels = self._predictions.labels
        old_labels = np.concatenate([labels[self._is_in_earlier_task], self._predictions.before])
        return np.setdiff1d(labels, old_labels)

    @cached_property
    def _indices_by_task(self) -> list[np.ndarray]:
        """For each task in order, the indices of its examples."""
        return group_indices(self._predictions.tasks)

    def _drop_on_task(self, task: int) -> Statistic:
        """Return a task's drop in accuracy, from the predictions or else from the counts. Tasks count from 1."""
        name = self.task_names[task - 1]
        if self.predictions:
            return self._drop_on_examples(name, self._indices_by_task[task - 1])
        assert self.history
        total = self.history.totals[task]
        correct_before = self.history.correct[task].get(self.history.start_step)
        correct_after = self.history.correct[task][self.history.end_step]
        interval = unpaired_drop_interval(correct_before or 0, correct_after, total)
        return Statistic(name, interval, total, correct_before, correct_after)

    def _drops_by_class(self, is_selected: np.ndarray) -> list[Statistic]:
        """Return each class's drop in accuracy, on the examples that the boolean mask selects."""
        labels = self._predictions.labels
        selected = np.flatnonzero(is_selected)
        drops = []
        for positions in group_indices(labels[selected]):
            class_indices = selected[positions]
            class_name = self._predictions.classes[labels[class_indices[0]]]
            drops.append(self._drop_on_examples(class_name, class_indices))
        return drops

    def _drop_on_examples(self, subject: str, indices: np.ndarray) -> Statistic:
        """Return the drop in accuracy on the examples at `indices`, under the name `subject`."""
        labels = self._predictions.labels[indices]
        predicted_before = self._predictions.before[indices]
        correct_before = int((predicted_before == labels).sum())
        correct_after = int((self._predictions.after[indices] == labels).sum())
        turned_wrong = len(self._predictions.flipped(indices))
        turned_right = turned_wrong - correct_before + correct_after
        was_evaluated_before = (predicted_before != NOT_RECORDED).any()
        return Statistic(
            subject=subject,
            interval=paired_drop_interval(turned_wrong, turned_right, len(indices)),
            total=len(indices),
            correct_before=correct_before if was_evaluated_before else None,
            correct_after=correct_after,
            indices=indices,
            turned_wrong=turned_wrong,
        )

    def _pooled_counts_from_summary(self) -> Statistic | None:
        """Return the counts of all earlier tasks together, for a run that recorded no predictions.

        The number of examples that turned wrong comes from the percentage in the run's summary. Without that, the
        result is None.
        """
        if not self.history:
            return None
        flips_per_switch = self.history.summary["metrics"]["flips_per_switch"]
        flip_percentage = flips_per_switch[-1] if flips_per_switch else None
        if flip_percentage is None:
            return None
        total = sum(drop.total for drop in self.task_drops)
        correct_before = sum(drop.correct_before or 0 for drop in self.task_drops)
        correct_after = sum(drop.correct_after for drop in self.task_drops)
        return Statistic(
            subject="earlier tasks",
            interval=unpaired_drop_interval(correct_before, correct_after, total),
            total=total,
            correct_before=correct_before,
            correct_after=correct_after,
            turned_wrong=round(flip_percentage * total / 100),
        )


def require_update(folder: RunFolder, summary: Summary) -> None:
    """Raise unless the run trained on a last task that followed at least one earlier task."""
    if len(summary["steps"]) < 2 or not summary["steps"][-1]:
        raise UserError(f"{folder.path} did not train on a task after an earlier one, so there is no update to check.")
