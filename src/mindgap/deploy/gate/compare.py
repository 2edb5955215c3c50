"""Any two models, or tables of their answers, on the same labelled rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from mindgap.data.dataset import Dataset
from mindgap.data.labels import task_order
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.prediction_tables import Column, encode, is_table, read_column
from mindgap.deploy.gate.predictions import Answers
from mindgap.metrics.accuracy import has_collapsed
from mindgap.support.console import listed
from mindgap.support.errors import UserError


@dataclass(frozen=True)
class Side:
    answers: Column
    classes: Sequence[str] = ()  # all that a model can answer
    dataset: Dataset | None = None  # as the model got it
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # the keys of rows that it learned


def compare(old: Path, new: Path, data: Path, limits: Limits, side_of_model: Callable[[str, Path], Side]) -> Judgement:
    """`side_of_model` runs the `old` or the `new` one on the data."""
    for path in (path for path in (old, new, data) if not path.exists()):
        raise UserError(f"{path} does not exist.")
    if data.samefile(old) or data.samefile(new):
        raise UserError(f"{data} cannot be both a model's answers and the labels.")
    sides = [
        Side(read_column(path, "prediction")) if is_table(path) else side_of_model(name, path)
        for name, path in (("old", old), ("new", new))
    ]
    dataset = sides[1].dataset or sides[0].dataset
    if not dataset and not is_table(data):
        raise UserError(f"{data} is no table. Two tables of answers need one with the columns id and label.")
    labels = _labels_of(dataset, data) if dataset else read_column(data, "label")
    columns = [labels.values, *(side.answers.in_order_of(labels) for side in sides)]
    rows = np.arange(len(labels.ids))
    if dataset:
        rows = rows[~np.isin(dataset.row_keys(), np.concatenate([side.trained for side in sides]))]
    if not len(rows):
        raise UserError(f"The models were trained on all rows of {data}. Give rows that neither has seen.")
    (truth, *given), classes = encode([column[rows] for column in columns], [*sides[0].classes, *sides[1].classes])
    for side, answers in zip(sides, given, strict=True):
        is_outgrown = side is sides[0] and set(side.classes) & set(sides[1].classes)  # the data have only later classes
        if answers.min() > truth.max() and not is_outgrown:  # the labels' classes come first
            found, wanted = ([classes[place] for place in np.unique(own)] for own in (answers, truth))
            raise UserError(
                f"{side.answers.source} answers {listed(found)}, and the labels are {listed(wanted)}. "
                "Name the classes alike."
            )
    tasks, names = _tasks(labels, rows)
    judgement = judge(Evidence(names, Answers(labels.ids[rows], tasks, truth, given[0], given[1], classes)), limits)
    if has_collapsed(given[1], truth):
        judgement.failures.insert(0, "the new model gives one answer for nearly all rows")
    judgement.notes.append(f"The old model is {old.name}, and the new one is {new.name}.")
    if left_out := len(labels.ids) - len(rows):
        judgement.notes.append(f"{left_out:,} rows are not scored, because a model was trained on them.")
    if dataset:
        judgement.inputs = lambda place: dataset.inputs[rows[place]]
    return judgement


def ids_of(dataset: Dataset) -> pd.Index:
    """The rows' names. An image that a list has in several tasks is told apart by a number."""
    names = pd.Series(list(dataset.names or map(str, range(len(dataset.labels)))), dtype=object)
    again = names.groupby(names).cumcount()
    return pd.Index(names.where(again == 0, names + " (" + (again + 1).astype(str) + ")"), dtype=object)


def _labels_of(dataset: Dataset, data: Path) -> Column:
    tasks = None if dataset.domains is None else np.array(dataset.domain_names, object)[dataset.domains]
    return Column(data, ids_of(dataset), np.array(dataset.classes, object)[dataset.labels], tasks)


def _tasks(labels: Column, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    if labels.tasks is None:
        return np.ones(len(rows), int), [labels.source.name if labels.source.is_dir() else labels.source.stem]
    names = task_order(pd.unique(labels.tasks[rows]))
    return pd.Index(names).get_indexer(labels.tasks[rows]) + 1, names
