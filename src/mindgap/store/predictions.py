"""`predictions.csv`: each test row's answer before the last task, and after it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mindgap.support.files import as_cell, from_cell, read_csv, write_csv


class Prediction(NamedTuple):
    task: int  # its `eval_task`
    row: str  # the file's path within its data, or its number
    label: str  # this and the next two are class names
    before: str
    after: str


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    write_csv(path, Prediction._fields, ((task, *map(as_cell, texts)) for task, *texts in predictions))


def read_predictions(path: Path) -> list[Prediction]:
    def prediction(cells: list[str]) -> Prediction:
        task, row, label, before, after = map(from_cell, cells)
        return Prediction(int(task), row, label, before, after)

    return read_csv(path, Prediction._fields, prediction)
