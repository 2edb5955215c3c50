"""The statistics that a verdict rests on: the drops of tasks, classes and slices, flips, and what was learned."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mindgap.data.dataset import group_indices
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.statistic import Statistic, accuracy_drop, mark_chance_drops, precision_drop
from mindgap.deploy.gate.table import ClassMembers, EvidenceTable, PairedPredictions, PairedTexts, RightOrWrong
from mindgap.deploy.gate.text_statistics import token_accuracy_drop
from mindgap.deploy.gate.update_history import UpdateHistory
from mindgap.metrics.guessing import beats_guessing
from mindgap.store.summary import PromptReplies


@dataclass(frozen=True)
class Evidence:
    """All that is known about an old and a new model, and the statistics that follow from it.

    It describes one of two situations. In an update, the last task is new and the others are the "earlier tasks". In a
    comparison of any two models, no task is new, so all of them count as earlier tasks. Either way, drops and flips are
    measured on the *old examples*: those of the tasks and classes that the old model knew.

    Attributes:
        task_names: The names of the tasks, in order.
        table: Both models' predictions for each example, or None if only counts or measures were recorded.
        history: The evaluations during the update, or None if there were none.
        measures: The values of measures other than accuracy, for each task.
        old_classes: Classes that the old model is known to have, beside any that it predicts for some example.
        failures: A message for each event that fails the new model whatever the limits are, such as a collapse.
        gaps: A message for each gap in the evidence that was noticed while it was collected.
        notes: Remarks on where the evidence comes from, such as the columns that were read.
        has_one_unnamed_task: Whether the data have no tasks, so that the name of the only one tells a reader nothing.
        has_new_task: Whether the last task is new although there is no `history`, as for a model that was fine-tuned
            elsewhere.
        replies: A language model's replies to some prompts, before and after.
    """

    task_names: list[str]
    table: EvidenceTable | None
    history: UpdateHistory | None = None
    measures: Sequence[MeasureChange] = ()
    old_classes: Collection[str] = ()
    failures: Sequence[str] = ()
    gaps: Sequence[str] = ()
    notes: Sequence[str] = ()
    has_one_unnamed_task: bool = False
    has_new_task: bool = False
    replies: Sequence[PromptReplies] = ()

    def with_new_predictions(self, after: np.ndarray) -> "Evidence":
        """Return the evidence for another new model, of which only its predicted class indices `after` are known."""
        assert self.predictions
        return Evidence(self.task_names, replace(self.predictions, after=after), self.history)

    @property
    def predictions(self) -> PairedPredictions | None:
        """The table, if it holds classes."""
        return self.table if isinstance(self.table, PairedPredictions) else None

    @property
    def outcomes(self) -> RightOrWrong | None:
        """The table, if each prediction in it is right or wrong."""
        return self.table if isinstance(self.table, RightOrWrong) else None

    @property
    def texts(self) -> PairedTexts | None:
        """The table, if it holds a language model's results on texts."""
        return self.table if isinstance(self.table, PairedTexts) else None

    @property
    def has_accuracy(self) -> bool:
        """Whether the models have an accuracy, which those of a regression do not."""
        return bool(self.outcomes or self.texts or (self.history and self.history.totals))

    @property
    def is_update(self) -> bool:
        """Whether the last task is new, which it is not in a comparison of two models."""
        return self.has_new_task or self.history is not None

    @property
    def is_language_model(self) -> bool:
        """Whether the model predicts tokens, in which case every count is a count of tokens."""
        return bool(self.texts or (self.history and self.history.summary.get("language")))

    @property
    def measures_come_first(self) -> bool:
        """Whether the other measures matter more than accuracy, as for a language model or a regression."""
        return self.is_language_model or not self.has_accuracy

    @property
    def earlier_tasks(self) -> range:
        """The numbers, counting from 1, of the tasks on which the new model must not get worse."""
        count = len(self.task_names) - 1 if self.is_update else len(self.task_names)
        return range(1, count + 1)

    @cached_property
    def task_drops(self) -> list[Statistic]:
        """Each earlier task's drop in accuracy. A task that has only new classes is left out."""
        if self.table and self.has_accuracy:
            groups = self._group_old_examples(self.table.tasks)
            return [self._drop_on_examples(self.task_names[task - 1], indices) for task, indices in groups]
        if self.history and self.has_accuracy:
            return [self.history.final_drop(task, self.task_names[task - 1]) for task in self.earlier_tasks]
        return []

    @cached_property
    def drops_from_best(self) -> list[Statistic]:
        """Each earlier task's drop from the best accuracy that it ever had. Empty for a comparison."""
        if not self.history:
            return []
        return [
            drop.measured_from_best(self.history.points_below_best(task, self.history.start_step))
            for task, drop in enumerate(self.task_drops, start=1)
        ]

    @cached_property
    def worst_drops(self) -> list[Statistic]:
        """Each earlier task's drop at its lowest evaluation during the update. Empty for a comparison."""
        if not self.history:
            return []
        return [self.history.worst_drop(task, drop) for task, drop in enumerate(self.task_drops, start=1)]

    @cached_property
    def class_drops(self) -> list[Statistic]:
        """Each old class's drop in accuracy (its recall), largest first, but with those that chance explains last.

        A class is measured on its examples in all earlier tasks together. An old class that has no examples in those
        tasks is measured on the new task's examples instead.
        """
        drops = []
        for members in self._old_classes:
            assert self.outcomes
            indices = members.labelled[self._is_in_earlier_task[members.labelled]]
            if len(indices) == 0:
                indices = members.labelled[self.outcomes.was_evaluated_before[members.labelled]]
            if len(indices) > 0:
                drops.append(_recall_drop(members, indices))
        return mark_chance_drops(drops)

    @cached_property
    def precision_drops(self) -> list[Statistic]:
        """Each old class's drop in precision on the old examples, if both models predict that class for some."""
        if not self.outcomes:
            return []
        drops = self._precision_drops_on(self._is_old_example)
        if self._new_classes and not self.is_update:
            # The new model may also give an old class to the examples of new classes, more often than the old one did.
            worst = {drop.subject: drop for drop in drops}
            for drop in self._precision_drops_on(self._is_in_earlier_task):
                if drop.subject not in worst or drop.value > worst[drop.subject].value:
                    worst[drop.subject] = drop
            drops = list(worst.values())
        return mark_chance_drops(drops)

    @cached_property
    def class_drops_from_best(self) -> list[Statistic]:
        """The drops in accuracy and precision of the classes that earlier updates had left below their best."""
        if not self.history:
            return []
        drops = [self.history.add_earlier_losses(drop) for drop in (*self.class_drops, *self.precision_drops)]
        return mark_chance_drops([drop for drop in drops if drop.from_best])

    @cached_property
    def slice_drops(self) -> list[Statistic]:
        """The drop in accuracy on each slice, such as "country=FR", in the same order as `class_drops`."""
        if not self.outcomes:
            return []
        drops = []
        for heading, slices in self.outcomes.slices.items():
            for code, indices in self._group_old_examples(slices.codes):
                drops.append(self._drop_on_examples(f"{heading}={slices.values[code]}", indices))
        return mark_chance_drops(drops)

    @cached_property
    def flips(self) -> list[Statistic]:
        """The percentage of the old examples that went from right to wrong. The list has one item, if that is known."""
        if not self.task_drops:
            return []
        pooled: Statistic | None
        if self.table:
            subject = "earlier tasks" if self.is_update else "all tasks"
            pooled = self._drop_on_examples(subject, np.flatnonzero(self._is_old_example))
        else:
            assert self.history
            pooled = self.history.pooled_counts(self.task_drops)
        return [pooled.as_percentage(pooled.turned_wrong)] if pooled else []

    @cached_property
    def new_task(self) -> Statistic:
        """The new model's accuracy on the new task. Only an update that has an accuracy has one."""
        task = len(self.task_names)
        if self.table:
            drop = self._drop_on_examples(self.task_names[-1], np.flatnonzero(self.table.tasks == task))
        else:
            assert self.history
            drop = self.history.final_drop(task, self.task_names[-1])
        return drop.as_percentage(drop.correct_after)

    @property
    def gain(self) -> float:
        """What was learned of the new task: the rise of the accuracy in points, or the fall of the loss in nats."""
        if not self.texts:
            return self.new_task.value - (self.new_task.accuracy_before or 0)
        drop = self.measures[-1].drop
        return -math.inf if drop is None else -drop

    @cached_property
    def new_classes(self) -> list[Statistic]:
        """The new model's accuracy on each class that the old model did not know."""
        drops = [_recall_drop(members, members.labelled) for members in self._new_classes]
        return [drop.as_percentage(drop.correct_after) for drop in drops]

    @property
    def untested_classes(self) -> list[str]:
        """The names of the classes that a model can predict, but that no test example belongs to."""
        return [members.name for members in self._all_classes if len(members.labelled) == 0]

    @cached_property
    def old_model_beats_guessing(self) -> bool | None:
        """Whether the old model is clearly better than guessing on the old examples. None if that cannot be told."""
        if self.table:
            return bool(self._is_old_example.any()) and self.table.old_model_beats_guessing(self._is_old_example)
        class_count = len(self.history.summary.get("classes", ())) if self.history else 0
        if class_count < 2 or not self.task_drops:
            return None
        total = sum(drop.total for drop in self.task_drops)
        hits = sum(drop.correct_before or 0 for drop in self.task_drops)
        chance = 1 / class_count
        return beats_guessing(hits, total * chance, total * chance * (1 - chance), total)

    @property
    def _all_classes(self) -> list[ClassMembers]:
        return self.outcomes.members if self.outcomes else []

    @cached_property
    def _old_classes(self) -> list[ClassMembers]:
        """The classes that have examples, and that the old model knew."""
        return [members for members in self._all_classes if len(members.labelled) > 0 and self._was_known(members)]

    @cached_property
    def _new_classes(self) -> list[ClassMembers]:
        """The classes that have examples, and that the old model did not know."""
        return [members for members in self._all_classes if len(members.labelled) > 0 and not self._was_known(members)]

    def _was_known(self, members: ClassMembers) -> bool:
        """Return whether the old model had this class, predicted it, or had been trained on a task that has it."""
        if len(members.predicted_before) > 0 or members.name in self.old_classes:
            return True
        if self.old_classes:
            return False
        if self.is_update:
            return bool(self._is_in_earlier_task[members.labelled].any())
        # Tables do not list a model's classes. A class that neither model predicts is hard, and not new.
        return len(members.predicted_after) == 0

    @cached_property
    def _is_in_earlier_task(self) -> np.ndarray:
        assert self.table
        return self.table.tasks < self.earlier_tasks.stop

    @cached_property
    def _is_old_example(self) -> np.ndarray:
        """A boolean mask of the old examples. What a model gains on new classes must not hide what it has lost."""
        is_old = self._is_in_earlier_task.copy()
        for members in self._new_classes:
            is_old[members.labelled] = False
        return is_old

    def _precision_drops_on(self, is_selected: np.ndarray) -> list[Statistic]:
        """Return each old class's drop in precision on the examples that the mask selects."""
        drops = []
        for members in self._old_classes:
            before = members.predicted_before[is_selected[members.predicted_before]]
            after = members.predicted_after[is_selected[members.predicted_after]]
            if len(before) > 0 and len(after) > 0:
                drops.append(precision_drop(members.name, members.labelled, before, after))
        return drops

    def _group_old_examples(self, codes: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return each code that some old example has, with the indices of the old examples that have it."""
        old_indices = np.flatnonzero(self._is_old_example)
        groups = [old_indices[positions] for positions in group_indices(codes[old_indices])]
        return [(int(codes[indices[0]]), indices) for indices in groups]

    def _drop_on_examples(self, subject: str, indices: np.ndarray) -> Statistic:
        """Return the drop in accuracy on the examples at `indices`, under the name `subject`."""
        if self.texts:
            return token_accuracy_drop(subject, self.texts, indices)
        outcomes = self.outcomes
        assert outcomes
        drop = accuracy_drop(subject, indices, outcomes.was_right[indices], outcomes.is_right[indices])
        return drop if outcomes.was_evaluated_before[indices].any() else replace(drop, correct_before=None)


def _recall_drop(members: ClassMembers, indices: np.ndarray) -> Statistic:
    """Return a class's drop in accuracy on those of its examples that are at `indices`."""
    was_found = np.isin(indices, members.predicted_before, assume_unique=True)
    is_found = np.isin(indices, members.predicted_after, assume_unique=True)
    return accuracy_drop(members.name, indices, was_found, is_found)
