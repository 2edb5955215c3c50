"""Converting joined tables into the table of evidence, according to what their labels and predictions are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mindgap.data.labels import task_order
from mindgap.deploy.gate.inputs import headings
from mindgap.deploy.gate.inputs.classes import (
    ClassIndex,
    exact_spelling,
    require_classes,
    require_no_missing_cells,
    require_single_labels,
    require_some_known_class,
    require_unambiguous_names,
)
from mindgap.deploy.gate.inputs.column import Column, describe_ids, quote
from mindgap.deploy.gate.inputs.joining import JoinedTables, ModelOutputs
from mindgap.deploy.gate.inputs.label_sets import has_lists, split_cells
from mindgap.deploy.gate.inputs.options import EXACT_MATCH, TableOptions
from mindgap.deploy.gate.inputs.scores import choose_threshold, read_scores, require_agreement
from mindgap.deploy.gate.table import MarkedAnswers, PairedLabelSets, PairedNumbers, PairedPredictions, Scores, Slices
from mindgap.support.errors import UserError

MAX_SLICES_PER_COLUMN = 1000
NO_VALUE = "(empty)"

ConvertedTable = PairedPredictions | PairedNumbers | MarkedAnswers


def to_evidence_table(
    tables: JoinedTables, tasks: np.ndarray, options: TableOptions, model_classes: Sequence[Sequence[str]]
) -> ConvertedTable:
    """Return the table of evidence. `model_classes` has all classes of each model that mindgap ran itself."""
    table: ConvertedTable
    if options.is_regression:
        table = _to_numbers(tables, tasks, options)
    elif EXACT_MATCH in options.metrics:
        table = _to_marked_answers(tables, tasks, options)
    elif options.separator or any(map(has_lists, [*tables.labels, *_predictions(tables)])):
        table = _to_label_sets(tables, tasks, options)
    else:
        table = _to_classes(tables, tasks, options, model_classes)
    return replace(table, slices={column.heading: _to_slices(column) for column in tables.slices})


def number_tasks(tables: JoinedTables, default_name: str) -> tuple[np.ndarray, list[str]]:
    """Return the task number (from 1) of each example, and the names of the tasks. Without a column there is one."""
    if tables.task is None:
        return np.ones(len(tables.ids), int), [default_name]
    codes, values = _to_slices(tables.task)
    names = task_order(values)
    return pd.Index(names).get_indexer(values)[codes] + 1, names


def _to_slices(column: Column) -> Slices:
    """Return the groups of examples that have the same value in a column, whatever its letter case."""
    if len(column.texts.distinct) > MAX_SLICES_PER_COLUMN:
        raise UserError(
            f"{column.source}: {quote(column.heading)} has {len(column.texts.distinct):,} different values, which is "
            f"too many to judge one by one. Put them in at most {MAX_SLICES_PER_COLUMN:,} groups."
        )
    first_spellings: dict[str, str] = {}
    names = [exact_spelling(text) or NO_VALUE for text in column.texts.distinct]
    codes, values = pd.factorize(
        np.array([first_spellings.setdefault(name.casefold(), name) for name in names], object)
    )
    return Slices(codes[column.texts.codes], list(values))


def _to_numbers(tables: JoinedTables, tasks: np.ndarray, options: TableOptions) -> PairedNumbers:
    """Read the labels and the predictions as a regression's numbers."""
    labels = [column.numbers(tables.ids) for column in tables.labels]
    for column, repeated in zip(tables.labels, labels, strict=True):
        # One table may have been saved with fewer digits than another.
        _require_same_labels(tables, column, np.isclose(repeated, labels[0], rtol=1e-4, atol=1e-4 * labels[0].std()))
    before, after = (column.numbers(tables.ids) for column in _predictions(tables))
    _require_real_predictions(
        tables, options, np.allclose(before, labels[0], atol=0), np.allclose(after, labels[0], atol=0)
    )
    return PairedNumbers(tables.ids, tasks, labels[0], before, after)


def _to_marked_answers(tables: JoinedTables, tasks: np.ndarray, options: TableOptions) -> MarkedAnswers:
    """Mark each answer as right if it equals its label, whatever its letter case. An empty answer is wrong."""
    code_of_answer: dict[str, int] = {}

    def encode(column: Column) -> np.ndarray:
        keys = [exact_spelling(text).casefold() for text in column.texts.distinct]
        return np.array([code_of_answer.setdefault(key, len(code_of_answer)) for key in keys])[column.texts.codes]

    require_no_missing_cells(tables.labels[0], tables.ids, "label")
    old_answers, new_answers = _predictions(tables)
    if has_lists(tables.labels[0]) and not has_lists(old_answers):
        raise UserError("The labels are lists, and the answers are not. exact_match needs one right answer an example.")
    labels, before, after = map(encode, (tables.labels[0], old_answers, new_answers))
    _require_valid_codes(tables, options, [encode(column) for column in tables.labels], before, after)
    chances = np.bincount(before, minlength=len(code_of_answer))[labels] / len(labels)
    targets = tables.labels[0].texts.cells().tolist()
    answers = new_answers.texts.cells().tolist()
    return MarkedAnswers(tables.ids, tasks, before == labels, after == labels, chances, targets, answers)


def _to_classes(
    tables: JoinedTables, tasks: np.ndarray, options: TableOptions, model_classes: Sequence[Sequence[str]]
) -> PairedPredictions:
    """Read one class for each example. The columns that mindgap made itself need no checks."""
    label_column = tables.labels[0]
    user_predictions = [model.prediction for model in _models(tables) if model.prediction and not model.is_from_mindgap]
    user_columns = user_predictions if model_classes else [label_column, *user_predictions]
    if not model_classes:  # This comes first, because an empty cell is normal among several labels.
        require_single_labels([label_column])
    for column in user_columns:
        require_no_missing_cells(column, tables.ids, "label" if column is label_column else "prediction")
    for column in user_predictions:
        require_classes(label_column, column)
    require_single_labels(user_columns)
    for column in user_columns:
        require_unambiguous_names(column, column.texts.distinct)

    columns = [label_column, *_predictions(tables)]
    classes = ClassIndex([*(column.texts.distinct for column in columns), *model_classes])
    labels = classes.encode(label_column)
    # If two models share a class, the data may simply hold only classes that the old one has not learned.
    old_is_confirmed = len(model_classes) == 2 and bool(set(model_classes[0]) & set(model_classes[1]))
    for model in [tables.new] if old_is_confirmed else _models(tables):
        if model.prediction:
            predicted = set(np.unique(classes.encode(model.prediction)).tolist())
            require_some_known_class(model.prediction, predicted, set(np.unique(labels).tolist()), classes)

    scores = read_scores(tables, classes, options.positive, has_label_sets=False) if options.score else None

    def predictions_of(model: ModelOutputs) -> np.ndarray:
        if model.prediction:
            return classes.encode(model.prediction)
        assert scores
        return _predict_classes(scores, scores.before if model is tables.old else scores.after, options.threshold)

    before, after = map(predictions_of, _models(tables))
    class_names = list(classes.names)
    if scores and len(scores.classes) == 1:
        (positive,) = scores.classes
        require_agreement(scores.before[:, 0], before == positive, tables.old.scores[""], class_names[positive])
        require_agreement(scores.after[:, 0], after == positive, tables.new.scores[""], class_names[positive])
    _require_valid_codes(tables, options, [classes.encode(column) for column in tables.labels], before, after)
    return PairedPredictions(tables.ids, tasks, labels, before, after, class_names, scores=scores)


def _predict_classes(scores: Scores, values: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return the class that one model's scores, `values`, predict for each example."""
    if len(scores.classes) == 1:
        (positive,) = scores.classes
        return np.where(values[:, 0] >= choose_threshold(scores, threshold), positive, 1 - positive)
    if threshold is not None:
        raise UserError("--threshold needs only the positive class's score, such as --score p_1.")
    return np.array(scores.classes)[values.argmax(axis=1)]


def _to_label_sets(tables: JoinedTables, tasks: np.ndarray, options: TableOptions) -> PairedLabelSets:
    """Read a set of labels for each example, and number the distinct sets."""
    label_column = tables.labels[0]
    columns = [label_column, *_predictions(tables)]
    for column in _predictions(tables):
        if column.has_fractions and has_lists(column) and not label_column.has_fractions:
            raise UserError(f"{column.source} has lists of scores, and not of labels. Add --score {column.heading}.")
    if not options.separator and len(set(map(has_lists, columns))) > 1:
        raise UserError(
            "Either the labels and the predictions are all lists, or none is. For a top-k list, keep only its first "
            "item. For several labels in a text, add --separator."
        )
    names_by_column = [
        list(dict.fromkeys(name for cell in split_cells(column, options.separator) for name in cell))
        for column in columns
    ]
    for column, names in zip(columns, names_by_column, strict=True):
        require_unambiguous_names(column, names)
    classes = ClassIndex(names_by_column)
    for column, names in zip(columns, names_by_column, strict=True):
        require_some_known_class(
            column, set(map(classes.add, names)), set(map(classes.add, names_by_column[0])), classes
        )
    scores = read_scores(tables, classes, None, has_label_sets=True) if options.score else None

    code_of_set: dict[frozenset[int], int] = {}

    def encode(column: Column) -> np.ndarray:
        label_sets = [frozenset(map(classes.add, cell)) for cell in split_cells(column, options.separator)]
        return np.array([code_of_set.setdefault(labels, len(code_of_set)) for labels in label_sets])[column.texts.codes]

    def predictions_of(model: ModelOutputs) -> np.ndarray:
        if model.prediction:
            return encode(model.prediction)
        assert scores
        values = scores.before if model is tables.old else scores.after
        if options.threshold is None and all(len(cell) == 1 for cell in split_cells(label_column, options.separator)):
            is_predicted = np.arange(values.shape[1]) == values.argmax(axis=1)[:, None]  # The labels are one-hot.
        else:
            is_predicted = values >= choose_threshold(scores, options.threshold)
        rows, codes = np.unique(is_predicted, axis=0, return_inverse=True)
        label_sets = [frozenset(np.array(scores.classes)[row].tolist()) for row in rows]
        return np.array([code_of_set.setdefault(labels, len(code_of_set)) for labels in label_sets])[codes.ravel()]

    labels = [encode(column) for column in tables.labels]
    before, after = map(predictions_of, _models(tables))
    _require_valid_codes(tables, options, labels, before, after)
    return PairedLabelSets(tables.ids, tasks, labels[0], before, after, classes.names, list(code_of_set), scores=scores)


def _models(tables: JoinedTables) -> list[ModelOutputs]:
    return [tables.old, tables.new]


def _predictions(tables: JoinedTables) -> list[Column]:
    """Return the old and the new model's columns of predictions. A model that has only scores is left out."""
    return [model.prediction for model in _models(tables) if model.prediction]


def _require_valid_codes(
    tables: JoinedTables, options: TableOptions, labels: list[np.ndarray], before: np.ndarray, after: np.ndarray
) -> None:
    """Raise unless all tables have the same labels, and the predictions are more than a copy of them."""
    for column, repeated in zip(tables.labels, labels, strict=True):
        _require_same_labels(tables, column, repeated == labels[0])
    _require_real_predictions(tables, options, np.array_equal(before, labels[0]), np.array_equal(after, labels[0]))


def _require_same_labels(tables: JoinedTables, column: Column, is_same: np.ndarray) -> None:
    if not is_same.all():
        raise UserError(
            f"The labels differ between {tables.labels[0]} and {column}, for {describe_ids(tables.ids[~is_same])}. "
            "Check that --id names the examples, and that both tables have the same version of the labels."
        )


def _require_real_predictions(
    tables: JoinedTables, options: TableOptions, old_is_perfect: bool, new_is_perfect: bool
) -> None:
    """Raise if a column that equals the labels may be a copy of them.

    A perfect model is believed on two of three signs: the user named its column, nothing else in its table could be
    the predictions, and the other model makes mistakes.
    """
    label_names = set(tables.labels[0].texts.distinct)
    for model, is_perfect in zip(_models(tables), (old_is_perfect, new_is_perfect), strict=True):
        if not is_perfect or model.is_from_mindgap:
            continue
        if not model.prediction:
            if not any(column.has_fractions for column in model.scores.values()):
                source = next(iter(model.scores.values())).source
                raise UserError(f"In {source}, the --score is a copy of the labels. Name the model's own scores.")
            continue
        has_rival = any(not options.has_classes or label_names & set(other.texts.distinct) for other in model.ignored)
        is_evident = headings.matches(model.prediction.heading, headings.PREDICTION) and not has_rival
        signs = [options.prediction is not None, is_evident, not (old_is_perfect and new_is_perfect)]
        if sum(signs) < 2:
            raise UserError(
                f"In {model.prediction.source}, {quote(model.prediction.heading)} equals the labels for every example, "
                "so it may be a copy of them. Name the model's own column with --prediction. If the model is really "
                "perfect, keep only its ids and a column called prediction, and add --prediction prediction."
            )
