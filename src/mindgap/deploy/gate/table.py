"""The table of evidence: for each test example its id, task, slices and label, and what both models predicted.

There is a class for each kind of prediction: one class, several labels, a number, an answer that is already marked,
or the tokens of a text.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mindgap.data.dataset import group_indices
from mindgap.metrics.guessing import beats_guessing, beats_shuffled_predictions, ranks_better_than_guessing
from mindgap.store.predictions import Prediction

# The class index of a prediction that was not recorded. A Watcher need not evaluate its last task beforehand.
NOT_RECORDED = -1
MIN_ERROR_REDUCTION = 0.05  # the share of a constant prediction's error that a useful model avoids


class Slices(NamedTuple):
    """One column that cuts the examples into slices. `codes` gives each example's value, as an index into `values`."""

    codes: np.ndarray
    values: list[str]


class Scores(NamedTuple):
    """The old and the new model's scores, each of shape (examples, scored classes), and the indices of those classes.

    A binary classifier has one column, for its positive class.
    """

    before: np.ndarray
    after: np.ndarray
    classes: list[int]


class ClassMembers(NamedTuple):
    """The sorted indices of the examples that belong to one class, and of those that each model assigns to it."""

    name: str
    labelled: np.ndarray
    predicted_before: np.ndarray
    predicted_after: np.ndarray


@dataclass(frozen=True)
class EvidenceTable:
    """The columns that every table of evidence has.

    Attributes:
        example_names: The id of each example, such as its file path.
        tasks: The number of each example's task, counting from 1.
        slices: The columns whose values are judged one by one, by their headings.
    """

    example_names: Sequence[str]
    tasks: np.ndarray
    slices: Mapping[str, Slices] = field(default_factory=dict, kw_only=True)

    def old_model_beats_guessing(self, is_selected: np.ndarray) -> bool:
        """Return whether the old model is clearly better than guessing on the examples that the mask selects."""
        raise NotImplementedError


@dataclass(frozen=True)
class PairedNumbers(EvidenceTable):
    """A regression's true values, with the old and the new model's predictions."""

    labels: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def old_model_beats_guessing(self, is_selected: np.ndarray) -> bool:
        """Return whether the old model's absolute or squared error is clearly below that of the best constant."""
        labels = self.labels[is_selected]
        errors = self.before[is_selected] - labels
        share_left = 1 - MIN_ERROR_REDUCTION
        beats_median = np.abs(errors).mean() < share_left * np.abs(labels - np.median(labels)).mean()
        beats_mean = math.sqrt(np.square(errors).mean()) < share_left * labels.std()
        return bool(beats_median or beats_mean)


@dataclass(frozen=True)
class PairedTexts(EvidenceTable):
    """Two language models' results on each text. A token is right if it is the one that a model finds likeliest.

    Attributes:
        token_counts: The number of tokens in each text that the models are scored on.
        right_before: How many of those the old model gets right.
        right_after: How many the new model gets right.
        turned_wrong: How many only the old model gets right.
        loss_before: The sum of the old model's losses on those tokens, in nats.
        loss_after: The same for the new model.
        vocabulary_size: The number of tokens to choose from.
    """

    token_counts: np.ndarray
    right_before: np.ndarray
    right_after: np.ndarray
    turned_wrong: np.ndarray
    loss_before: np.ndarray
    loss_after: np.ndarray
    vocabulary_size: int

    def old_model_beats_guessing(self, is_selected: np.ndarray) -> bool:
        """Return whether the old model's loss is clearly below that of finding all tokens equally likely."""
        mean_loss = self.loss_before[is_selected].sum() / self.token_counts[is_selected].sum()
        return bool(mean_loss < (1 - MIN_ERROR_REDUCTION) * math.log(self.vocabulary_size))


@dataclass(frozen=True)
class RightOrWrong(EvidenceTable):
    """The base class of the tables in which each prediction is either right or wrong, and so there is an accuracy."""

    @property
    def was_right(self) -> np.ndarray:
        """Whether the old model got each example right."""
        raise NotImplementedError

    @property
    def is_right(self) -> np.ndarray:
        """Whether the new model gets each example right."""
        raise NotImplementedError

    @property
    def was_evaluated_before(self) -> np.ndarray:
        """Whether the old model's prediction for each example is known."""
        return np.ones(len(self.tasks), bool)

    @property
    def members(self) -> list[ClassMembers]:
        """The examples of each class. The list is empty if the predictions are not classes."""
        return []

    def describe_example(self, index: int) -> tuple[str, str]:
        """Return an example's label and the new model's prediction, in words."""
        raise NotImplementedError

    def flipped(self, indices: np.ndarray) -> np.ndarray:
        """Return those of the example `indices` that the old model got right and the new model gets wrong."""
        return indices[self.was_right[indices] & ~self.is_right[indices]]

    def old_model_beats_guessing(self, is_selected: np.ndarray) -> bool:
        """Return whether the old model is clearly better than its own predictions would be in a random order."""
        labelled = [members.labelled[is_selected[members.labelled]] for members in self.members]
        predicted = [members.predicted_before[is_selected[members.predicted_before]] for members in self.members]
        hits = sum(len(np.intersect1d(*pair, assume_unique=True)) for pair in zip(labelled, predicted, strict=True))
        label_counts = np.array([len(indices) for indices in labelled])
        prediction_counts = np.array([len(indices) for indices in predicted])
        return beats_shuffled_predictions(hits, label_counts, prediction_counts, int(is_selected.sum()))


@dataclass(frozen=True)
class PairedPredictions(RightOrWrong):
    """One true class for each example, with the classes that the old and the new model predict.

    Attributes:
        labels: Each example's true class, as an index into `classes`.
        before: The old model's prediction for each example, as an index into `classes`, or `NOT_RECORDED`.
        after: The new model's prediction for each example, as an index into `classes`.
        classes: The name of every class that is a label, or that either model can predict.
        scores: The models' probabilities or other scores, if they are known.
    """

    labels: np.ndarray
    before: np.ndarray
    after: np.ndarray
    classes: list[str]
    scores: Scores | None = field(default=None, kw_only=True)

    @classmethod
    def from_records(cls, records: Sequence[Prediction], model_classes: Sequence[str]) -> "PairedPredictions":
        """Convert the lines of `predictions.csv`, which hold class names, to arrays of class indices.

        The `model_classes` keep their indices, and any other class is numbered after them.
        """
        tasks, example_names, labels, before, after = zip(*records, strict=True)
        distinct_names = dict.fromkeys((*model_classes, *labels, *before, *after))
        classes = [name for name in distinct_names if name]
        index_of = {name: index for index, name in enumerate(classes)}
        index_of[""] = NOT_RECORDED

        def to_indices(names: Sequence[str]) -> np.ndarray:
            return np.array([index_of[name] for name in names])

        return cls(example_names, np.array(tasks), to_indices(labels), to_indices(before), to_indices(after), classes)

    def to_records(self) -> list[Prediction]:
        """Return the lines of `predictions.csv`, with class names in place of indices."""
        names = np.array([*self.classes, ""], object)  # NOT_RECORDED is -1, so it selects the empty name
        columns = self.tasks.tolist(), self.example_names, names[self.labels], names[self.before], names[self.after]
        return list(map(Prediction, *columns))

    @cached_property
    def was_right(self) -> np.ndarray:
        """Whether the old model got each example right."""
        return self.before == self.labels

    @cached_property
    def is_right(self) -> np.ndarray:
        """Whether the new model gets each example right."""
        return self.after == self.labels

    @cached_property
    def was_evaluated_before(self) -> np.ndarray:
        """Whether the old model's prediction for each example is known."""
        return self.before != NOT_RECORDED

    @cached_property
    def members(self) -> list[ClassMembers]:
        """The examples of each class, in the order of `classes`."""
        columns = [_indices_by_code(codes, len(self.classes)) for codes in (self.labels, self.before, self.after)]
        return list(map(ClassMembers, self.classes, *columns))

    @property
    def has_one_label_each(self) -> bool:
        """Whether every example belongs to exactly one class."""
        labelled = np.concatenate([members.labelled for members in self.members])
        return len(labelled) == len(self.tasks) == len(np.unique(labelled))

    @cached_property
    def old_scores_beat_guessing(self) -> bool:
        """Whether the old model's scores clearly rank the examples of most scored classes above the others."""
        if self.scores is None:
            return False
        results = []
        for values, index in zip(self.scores.before.T, self.scores.classes, strict=True):
            if len(members := self.members[index].labelled):
                results.append(ranks_better_than_guessing(values[members], np.delete(values, members)))
        return 2 * sum(results) > len(results)

    def describe_example(self, index: int) -> tuple[str, str]:
        """Return an example's class and the class that the new model predicts."""
        return self.classes[self.labels[index]], self.classes[self.after[index]]


@dataclass(frozen=True)
class PairedLabelSets(PairedPredictions):
    """Several labels for each example. An example is right if the whole set is, and each label counts as a class.

    Here `labels`, `before` and `after` are indices into `label_sets`, whose entries hold indices into `classes`.
    """

    label_sets: Sequence[Collection[int]]

    @cached_property
    def members(self) -> list[ClassMembers]:
        """The examples that have each label, in the order of `classes`."""
        columns = [self._examples_by_label(codes) for codes in (self.labels, self.before, self.after)]
        return list(map(ClassMembers, self.classes, *columns))

    def describe_example(self, index: int) -> tuple[str, str]:
        """Return an example's labels and those that the new model predicts."""

        def in_words(code: int) -> str:
            return ", ".join(sorted(self.classes[label] for label in self.label_sets[code])) or "no label"

        return in_words(self.labels[index]), in_words(self.after[index])

    def _examples_by_label(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return the sorted indices of the examples whose set has each label, given each example's set."""
        pieces: list[list[np.ndarray]] = [[np.empty(0, int)] for _ in self.classes]
        for label_set, indices in zip(self.label_sets, _indices_by_code(codes, len(self.label_sets)), strict=True):
            for label in label_set:
                pieces[label].append(indices)
        return [np.sort(np.concatenate(arrays)) for arrays in pieces]


@dataclass(frozen=True)
class MarkedAnswers(RightOrWrong):
    """Answers that are not classes, such as a language model's, each of which is marked as right or wrong.

    Attributes:
        marks_before: Whether the old model's answer to each example is right.
        marks_after: The same for the new model.
        chances: The probability that a guess is right, for each example.
        targets: The right answer to each example.
        answers: The new model's answer to each example.
    """

    marks_before: np.ndarray
    marks_after: np.ndarray
    chances: np.ndarray
    targets: Sequence[str]
    answers: Sequence[str]

    @property
    def was_right(self) -> np.ndarray:
        """Whether the old model got each example right."""
        return self.marks_before

    @property
    def is_right(self) -> np.ndarray:
        """Whether the new model gets each example right."""
        return self.marks_after

    def describe_example(self, index: int) -> tuple[str, str]:
        """Return an example's right answer and the new model's."""
        return self.targets[index], self.answers[index]

    def old_model_beats_guessing(self, is_selected: np.ndarray) -> bool:
        """Return whether the old model gets clearly more examples right than guessing does."""
        chances = self.chances[is_selected]
        variance = float((chances * (1 - chances)).sum())
        return beats_guessing(int(self.marks_before[is_selected].sum()), float(chances.sum()), variance, len(chances))


def _indices_by_code(codes: np.ndarray, code_count: int) -> list[np.ndarray]:
    """Return the sorted indices at which each code from 0 to `code_count` − 1 occurs."""
    found = {int(codes[indices[0]]): indices for indices in group_indices(codes)}
    return [found.get(code, np.empty(0, int)) for code in range(code_count)]
