"""`predictions.csv`: each test row's answer before the last task, and after it."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mindgap.support.errors import UserError
from mindgap.support.files import as_cell, from_cell, write_csv


class Prediction(NamedTuple):
    task: int  # its `eval_task`
    row: str  # the file's path within its data, or its number
    label: str  # this and the next two are class names
    before: str
    after: str


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    write_csv(path, Prediction._fields, ((task, *map(as_cell, texts)) for task, *texts in predictions))


def read_predictions(path: Path) -> list[Prediction]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = csv.reader(file)
        try:
            if tuple(next(lines, ())) != Prediction._fields:
                raise ValueError(f"the header is not {','.join(Prediction._fields)}")
            return [Prediction(int(task), *map(from_cell, texts)) for task, *texts in lines]
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged at line {lines.line_num}: {error}.") from error
