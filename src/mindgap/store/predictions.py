"""Read, write and verify `predictions.csv`, which has each test example's prediction before and after the last task."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import isclose
from pathlib import Path

from mindgap.metrics.history import HistoryRow
from mindgap.store.csv_columns import Prediction
from mindgap.store.folder import RunFolder
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError
from mindgap.support.files import escape_formula, read_csv, unescape_formula, write_csv


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    """Write `predictions.csv`. File and class names are escaped, so that no spreadsheet runs one as a formula."""
    rows = ((task, *map(escape_formula, names)) for task, *names in predictions)
    write_csv(path, Prediction._fields, rows)


def read_predictions(path: Path) -> list[Prediction]:
    """Return the lines of a `predictions.csv`, unchecked. To rely on them, use `verified_predictions`."""

    def parse(cells: list[str]) -> Prediction:
        task, example_name, label, before, after = map(unescape_formula, cells)
        return Prediction(int(task), example_name, label, before, after)

    return read_csv(path, Prediction._fields, parse)


def verified_predictions(folder: RunFolder, history: Sequence[HistoryRow] | None = None) -> list[Prediction]:
    """Return a finished run's predictions, or an empty list if it has no `predictions.csv`.

    Args:
        folder: The run's folder.
        history: The run's history, if the caller has read it already. In a folder without `history.csv`, the
            predictions are compared with the summary alone.

    Raises:
        UserError: The predictions do not add up to the accuracies that the run recorded.
    """
    path = folder / "predictions.csv"
    if not path.exists():
        return []
    summary = folder.require_summary()
    predictions = read_predictions(path)
    if history is None:
        history = folder.history() if (folder / "history.csv").exists() else []

    last_switch = sum(summary["steps"][:-1])
    last_step = sum(summary["steps"])
    recorded_counts: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    for row in history:
        if row.readout == summary["readout"] and row.step in (last_switch, last_step):
            recorded_counts[row.eval_task][row.step] = (row.correct, row.total)
    predictions_by_task = defaultdict(list)
    for prediction in predictions:
        predictions_by_task[prediction.task].append(prediction)

    task_count = len(summary["metrics"]["final_acc_per_task"] or [])
    for task in sorted({*range(1, task_count + 1), *predictions_by_task}):
        if not _agrees_with_run(task, predictions_by_task[task], summary, recorded_counts[task]):
            raise UserError(
                f"{path} does not give the run's accuracies on task {task}: it was cut short or edited. "
                "Copy the run's folder again."
            )
    return predictions


def _agrees_with_run(
    task: int, predictions: list[Prediction], summary: Summary, recorded_counts: dict[int, tuple[int, int]]
) -> bool:
    """Return whether one task's predictions give its final accuracy and the counts in the run's history.

    Args:
        task: The task's number, counted from 1.
        predictions: The predictions for that task's test examples.
        summary: The run's summary.
        recorded_counts: The task's (correct, total) counts from the history, by step.
    """
    final_accuracies = dict(enumerate(summary["metrics"]["final_acc_per_task"] or [], start=1))
    final_accuracy = final_accuracies.get(task)
    if not predictions or final_accuracy is None:
        return False
    total = len(predictions)
    correct_after = sum(prediction.after == prediction.label for prediction in predictions)
    if not isclose(100 * correct_after / total, final_accuracy):
        return False

    correct_by_step = {sum(summary["steps"]): correct_after}
    # A Watcher need not evaluate the last task before that task is trained.
    was_evaluated_before = task < len(final_accuracies) or any(prediction.before for prediction in predictions)
    if was_evaluated_before:
        correct_before = sum(prediction.before == prediction.label for prediction in predictions)
        # If the last task has no steps, "before" and "after" are the same step, and "after" counts.
        correct_by_step.setdefault(sum(summary["steps"][:-1]), correct_before)
    return all(
        recorded_counts[step] == (correct, total)
        for step, correct in correct_by_step.items()
        if step in recorded_counts
    )
