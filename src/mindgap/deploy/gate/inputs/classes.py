"""Reading labels and predictions as classes, and refusing columns that hold something else."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mindgap.data.labels import classes_file, loose_name_key, normalise_name, read_confirmed_classes, without_point_zero
from mindgap.deploy.gate.inputs.column import Column, quote, quote_all
from mindgap.support.errors import UserError

MISSING_VALUES = ("", "nan", "null", "#n/a", "<na>")
# A few predicted classes may lack test examples. Many, among labels that rarely repeat, are free answers.
MAX_UNKNOWN_CLASSES = 10
MIN_EXAMPLES_PER_CLASS = 5
MAX_UNKNOWN_CLASSES_PER_EXAMPLE = 0.25
_SAME_AS_NUMBER = {"true": "1", "false": "0"}
_NOT_CLASSES = "For a regression, add --metric mae. For answers that are only right or wrong, add --metric exact_match."


class ClassIndex:
    """Numbers the classes of several columns. They are numbered and spelled as they first occur.

    "Cat" in one column is the same class as "cat" in another, unless some column has both spellings.

    Attributes:
        names: The name of each class so far.
    """

    def __init__(self, names_by_column: Sequence[Sequence[str]]) -> None:
        self.names: list[str] = []
        self._spelling_matters = any(_find_similar_names(names) for names in names_by_column)
        self._index_of_key: dict[str, int] = {}
        for names in names_by_column:
            for name in names:
                self.add(name)

    def add(self, name: str) -> int:
        """Return a class's index, after numbering the class if it is new."""
        index = self._index_of_key.setdefault(self._key(name), len(self.names))
        if index == len(self.names):
            self.names.append(exact_spelling(name))
        return index

    def find(self, name: str) -> int | None:
        """Return a class's index, or None if there is no such class."""
        return self._index_of_key.get(self._key(name))

    def encode(self, column: Column) -> np.ndarray:
        """Return the index of the class in each cell of a column."""
        return np.array([self.add(name) for name in column.texts.distinct], int)[column.texts.codes]

    def _key(self, name: str) -> str:
        key = exact_spelling(name) if self._spelling_matters else _loose_name(name)
        return _SAME_AS_NUMBER.get(key, key)


def exact_spelling(name: str) -> str:
    """Return a class name with its case and punctuation, but without invisible characters or a number's ".0"."""
    if re.fullmatch(r"-?\d\.\d+e\+\d\d", name):  # as numpy.savetxt writes a whole number
        name = str(float(name))
    return without_point_zero(normalise_name(name))


def require_no_missing_cells(column: Column, ids: pd.Index, noun: str) -> None:
    """Raise if a cell is empty, or says that its value is missing."""
    is_present = np.array([name.lower() not in MISSING_VALUES for name in column.texts.distinct])
    column.require_values(is_present[column.texts.codes], ids, noun)


def require_classes(labels: Column, predictions: Column) -> None:
    """Raise if a model's predictions are probabilities, a regression's numbers or free answers."""
    label_names = set(map(_loose_name, labels.texts.distinct))
    unknown = [name for name in predictions.texts.distinct if _loose_name(name) not in label_names]
    if not unknown:
        return
    example_count = len(labels.values)
    labels_rarely_repeat = example_count < MIN_EXAMPLES_PER_CLASS * len(label_names)
    if Column("", "", pd.Series(unknown[:1000])).has_fractions:
        advice = _NOT_CLASSES
        if not labels.has_fractions:
            advice = f"If they are probabilities or other scores, add --score {predictions.heading}. {advice}"
        raise UserError(
            f"{_capitalised(predictions)} has numbers that are not classes, such as {quote(unknown[0])}. {advice}"
        )
    is_mostly_unknown = len(unknown) > MAX_UNKNOWN_CLASSES_PER_EXAMPLE * example_count
    if len(unknown) > MAX_UNKNOWN_CLASSES and (labels_rarely_repeat or is_mostly_unknown):
        raise UserError(
            f"{_capitalised(predictions)} has {len(unknown):,} values that are not among the labels, such as "
            f"{quote(unknown[0])}, so they do not seem to be classes. {_NOT_CLASSES}"
        )


def require_unambiguous_names(column: Column, names: Sequence[str]) -> None:
    """Raise if two class names differ only in case or punctuation, unless the user's list of classes allows it."""
    for first_spelling, name in _find_similar_names(names):
        if name not in _confirmed_classes(column):
            raise UserError(
                f"{column.source}: {quote(first_spelling)} and {quote(name)} may be one class or two. If they are one, "
                f"spell them the same.{_how_to_confirm(column, 'If they are two, put each')}"
            )


def require_single_labels(columns: Sequence[Column]) -> None:
    """Raise if a cell seems to hold several labels, although no separator was given."""
    all_names = {name for column in columns for name in column.texts.distinct}
    first_with_words: dict[frozenset[str], str] = {}
    for column in columns:
        for name in column.texts.distinct:
            separator = re.search(r"[|;]", name) or re.search(r",|\s", name)
            if not separator:
                continue
            words = frozenset(word.strip() for word in name.split(separator[0]))
            has_other_order = first_with_words.setdefault(words, name) != name
            is_suspicious = separator[0] in "|;" or words <= all_names or has_other_order
            if is_suspicious and name not in _confirmed_classes(column):
                raise UserError(
                    f"{column.source}: {quote(name)} looks like several labels. If so, add --separator "
                    f"'{separator[0]}'.{_how_to_confirm(column, 'If it is one class, put it')}"
                )


def require_some_known_class(column: Column, predicted: set[int], labelled: set[int], classes: ClassIndex) -> None:
    """Raise if no predicted class is among the labels, which suggests that the two name their classes differently."""
    if predicted and not predicted & labelled:
        predicted_names = quote_all([classes.names[index] for index in sorted(predicted)], 3)
        label_names = quote_all([classes.names[index] for index in sorted(labelled)], 3)
        raise UserError(
            f"{column.source} predicts the classes {predicted_names} ({quote(column.heading)}), but the labels are "
            f"{label_names}. Use the same class names in both, or name another column with --prediction."
        )


def _find_similar_names(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of class names that differ only in case or punctuation."""
    first_spellings: dict[str, str] = {}
    pairs = []
    for name in dict.fromkeys(map(exact_spelling, names)):
        first_spelling = first_spellings.setdefault(loose_name_key(name), name)
        if first_spelling != name:
            pairs.append((first_spelling, name))
    return pairs


def _loose_name(name: str) -> str:
    return loose_name_key(exact_spelling(name))


def _confirmed_classes(column: Column) -> set[str]:
    return read_confirmed_classes(column.path) if column.path else set()


def _how_to_confirm(column: Column, opening: str) -> str:
    """Return a sentence on confirming a class in `classes.txt`, which needs the table to be a file."""
    place = classes_file(column.path) if column.path else "classes.txt, and save the tables as files beside that"
    return f" {opening} on a line of {place}."


def _capitalised(column: Column) -> str:
    return f"T{str(column)[1:]}"
