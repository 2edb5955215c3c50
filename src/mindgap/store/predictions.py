"""`predictions.csv`: each test row's answer before the last task, and after it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import isclose
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mindgap.metrics.history import HistoryRow
from mindgap.support.errors import UserError
from mindgap.support.files import as_cell, from_cell, read_csv, write_csv

if TYPE_CHECKING:
    from mindgap.store.folder import RunFolder


class Prediction(NamedTuple):
    task: int  # its `eval_task`
    row: str  # the file's path within its data, or its number
    label: str  # this and the next two are class names
    before: str
    after: str


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    write_csv(path, Prediction._fields, ((task, *map(as_cell, texts)) for task, *texts in predictions))


def read_predictions(path: Path) -> list[Prediction]:
    """The lines as they stand. Whatever relies on them takes `verified_predictions`."""

    def prediction(cells: list[str]) -> Prediction:
        task, row, label, before, after = map(from_cell, cells)
        return Prediction(int(task), row, label, before, after)

    return read_csv(path, Prediction._fields, prediction)


def verified_predictions(folder: "RunFolder", history: Sequence[HistoryRow] | None = None) -> list[Prediction]:
    """A finished run's predictions, or none if it has no such file. Raises unless they give the run's own figures.

    `history` saves reading that again. A folder without one is held to its summary alone."""
    if not (path := folder / "predictions.csv").exists():
        return []
    summary, predictions = folder.finished(), read_predictions(path)
    if history is None:
        history = folder.history() if (folder / "history.csv").exists() else []
    start, end = sum(summary["steps"][:-1]), sum(summary["steps"])
    served = (row for row in history if row.readout == summary["readout"] and row.step in (start, end))
    looks = {(row.eval_task, row.step): (row.correct, row.total) for row in served}
    finals = dict(enumerate(summary["metrics"]["final_acc_per_task"] or [], start=1))
    by_task = defaultdict(list)
    for prediction in predictions:
        by_task[prediction.task].append(prediction)

    def agrees(task: int) -> bool:
        own, final = by_task[task], finals.get(task)
        right = {end: sum(p.after == p.label for p in own)}
        if task < len(finals) or any(p.before for p in own):  # a Watcher need not score the last task beforehand
            right.setdefault(start, sum(p.before == p.label for p in own))
        if not own or final is None or not isclose(100 * right[end] / len(own), final):
            return False
        return all(looks[task, step] == (count, len(own)) for step, count in right.items() if (task, step) in looks)

    for task in sorted({*finals, *by_task}):
        if not agrees(task):
            raise UserError(
                f"{path} does not give the run's accuracies on task {task}: it was cut short or edited. "
                "Copy the run's folder again."
            )
    return predictions
