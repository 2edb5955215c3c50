"""Curves from a CSV file of accuracies that were logged elsewhere."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mindgap.metrics.accuracy import Metrics, all_metrics
from mindgap.metrics.history import LIVE, Curves
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, read_sheet

_NAMES = {
    "step": ("step", "steps", "iteration", "iter", "global_step", "update"),
    "train_task": ("train_task", "training_task", "current_task"),
    "eval_task": ("eval_task", "test_task"),
    "task": ("task",),
    "accuracy": ("accuracy", "acc", "test_accuracy", "test_acc"),
    **{name: (name,) for name in ("correct", "total", "readout")},
}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")


def _column(heading: str) -> str | None:
    if wide := re.fullmatch(
        r"(?:(?:test_)?acc(?:uracy)?_?)?task_?(\d+)(?:_acc(?:uracy)?)?|acc(?:uracy)?_(\d+)", heading
    ):
        return f"#{int(wide[1] or wide[2])}"
    return next((name for name, headings in _NAMES.items() if heading in headings), None)


def metrics_from_csv(path: str | Path, switches: Sequence[int] | None = None) -> Metrics:
    """Every metric, by its name in `summary.json`, from accuracies logged elsewhere. See `read_curves` for the file."""
    return all_metrics(read_curves(Path(path).expanduser(), switches))


def read_curves(path: Path, switches: Sequence[int] | None = None, readout: str = LIVE) -> Curves:
    """One row per step and task (`step, eval_task, accuracy`), or one per step (`step, task_1, task_2, ...`).

    The task in training is in `train_task`, or follows from `switches`, the last step of each task but the last, or
    else is the newest task that has been evaluated."""
    sheet = read_sheet(path, _column, {"step"})
    entries: dict[tuple[int, int], tuple[float, float]] = {}
    for line, step, trained, task, value in _entries(sheet, readout):
        if entries.setdefault((step, task), (trained, value))[1] != value:
            raise sheet.error(line, f"task {task} has a second accuracy at step {step}. Give each run its own file")
    if not entries:
        raise UserError(
            f"{path} has no accuracies" + (f" for the read-out {readout}." if "readout" in sheet.columns else ".")
        )
    steps, tasks, training, accuracy = np.array([(*key, *entries[key]) for key in sorted(entries)]).T
    first = int(min(tasks.min(), 1))  # tasks may count from 0
    if switches is not None:
        training = np.searchsorted(sorted(switches), steps) + first
    elif np.isnan(training).any():
        training = np.maximum.accumulate(tasks)[np.searchsorted(steps, steps, side="right") - 1]
        if training[0] > first:
            raise UserError(f"{path} does not show when the tasks switch. Add a train_task column.")
    if (np.diff(training) < 0).any() or set(training) != set(range(first, int(training.max()) + 1)):
        raise UserError(f"{path}: the tasks in training have to count up from {first}, as the evaluated ones do.")
    percent = accuracy * 100 if accuracy.max() <= 1 and "correct" not in sheet.columns else accuracy
    numbers = steps, training + 1 - first, tasks + 1 - first
    return Curves.from_columns(*(column.astype(int) for column in numbers), percent)  # type: ignore[call-arg]


def _entries(sheet: Sheet, readout: str) -> Iterator[tuple[int, int, float, int, float]]:
    """(line, step, task in training or NaN, evaluated task, accuracy)."""
    columns = set(sheet.columns)
    wide = [name for name in sheet.columns if name.startswith("#")]
    evaluated = "eval_task" if "eval_task" in columns else None if wide else "task"
    training = next((name for name in ("train_task", "task") if name in columns and name != evaluated), None)
    if evaluated and not (evaluated in columns and ("accuracy" in columns or {"correct", "total"} <= columns)):
        raise UserError(f"{sheet.path} needs the columns step, eval_task and accuracy, or step, task_1, task_2, ...")
    for line, row in sheet.rows.items():
        if row.get("readout", readout) != readout:
            continue
        for name in ["correct" if "correct" in columns else "accuracy"] if evaluated else wide:
            if row[name].lower() in _MISSING:
                continue
            if name == "correct":
                value = 100 * _whole(sheet, line, name) / max(1, _whole(sheet, line, "total"))
            else:
                value = _number(sheet, line, name)
            if not 0 <= value <= 100:
                raise sheet.error(line, f"an accuracy of {value:g} is not between 0 and 100")
            task = _whole(sheet, line, evaluated) if evaluated else int(name[1:])
            yield line, _whole(sheet, line, "step"), _whole(sheet, line, training) if training else np.nan, task, value


def _number(sheet: Sheet, line: int, column: str) -> float:
    try:
        return float(sheet.rows[line][column].rstrip("% \xa0").replace(",", "."))
    except ValueError:
        raise sheet.error(line, f"{sheet.rows[line][column]!r} is not a number") from None


def _whole(sheet: Sheet, line: int, column: str) -> int:
    text = sheet.rows[line][column]
    if re.fullmatch(r"[1-9]\d{0,2}([., '\xa0\u202f]\d{3})+", text):  # 1,250 or 1.250: a step has no fraction
        return int(re.sub(r"\D", "", text))
    if not (value := _number(sheet, line, column)).is_integer() or value < 0:
        raise sheet.error(line, f"the {column} {text!r} is not a whole number")
    return int(value)
