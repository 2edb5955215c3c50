"""Curves from CSV files of accuracies that were logged elsewhere."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mindgap.metrics.accuracy import Metrics, all_metrics
from mindgap.metrics.history import LIVE, Curves
from mindgap.report.logs.columns import Log, open_log, task_in_name
from mindgap.report.logs.switches import tasks_in_training
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.numbers import MISSING, read_numbers
from mindgap.support.spreadsheet import slug

if TYPE_CHECKING:
    import pandas as pd

_ROUNDING = 1 + 1e-4  # sums of floats can pass a full score by this factor
_TASK_PREFIX = r"(?i)^(?:\D*?(?:task|dataloader_idx|experience|exp)|t)[\s_#-]*(?=\d)"


def metrics_from_csv(path: str | Path | Sequence[str | Path], switches: Sequence[int] | None = None) -> Metrics:
    """Every metric, by its name in `summary.json`, from accuracies logged elsewhere. See `read_curves` for the file."""
    if isinstance(path, str | os.PathLike):
        return all_metrics(read_curves(Path(path).expanduser(), switches))
    return all_metrics(read_curves([Path(file).expanduser() for file in path], switches))


def read_curves(path: Path | list[Path], switches: Sequence[int] | None = None, readout: str = LIVE) -> Curves:
    """One row per step and task (`step, eval_task, accuracy`), one per step (`step, task_1, task_2, ...`), or a list or
    folder of files with one task each.

    With several tasks, the one in training follows from `switches`, the last step of each task but the last, or is
    in the column `train_task`."""
    import pandas as pd  # slow to import

    source = path if isinstance(path, Path) else ", ".join(map(str, path))
    logs, by_order = _logs(path)
    parts = [_entries(log, readout) for log in logs]
    if by_order and (np.diff([part.step.min() for part in parts]) <= 0).any():
        raise UserError(
            f"{source}: neither names nor first steps show each file's task. Name them like acc_task_1.csv."
        )
    entries = pd.concat(parts).sort_values(["step", "task"], kind="stable")
    if entries.training.nunique() < entries.task.nunique():  # a task that train_task never names may lie in any gap
        entries["training"] = entries.training.mask(entries.filled)
    steps, tasks, told = (entries[name].to_numpy(float) for name in ("step", "task", "training"))
    tasks = tasks + 1 - (first := min(tasks.min(), 1))  # tasks may count from 0
    training = tasks_in_training(steps, tasks, told, first, switches, source)
    numbers = (column.astype(np.int64) for column in (steps, training, tasks))
    return Curves.from_columns(*numbers, _percent(entries, source))  # type: ignore[call-arg]


def _logs(path: Path | list[Path]) -> tuple[list[Log], bool]:
    """Also whether only the order of the files tells their tasks."""
    if isinstance(path, Path) and not path.is_dir():
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        return [open_log(path)], False
    files = path if isinstance(path, list) else sorted(file for file in path.glob("[!.]*.csv"))
    if isinstance(path, Path) and (others := [f for f in files if re.search("loss|train_(acc|task)", slug(f.stem))]):
        notice(f"Skipping {len(others)} files whose names are not those of test accuracies, such as {others[0]}.")
        files = [file for file in files if file not in others]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{missing[0]} is not a file.")
    tasks = [task_in_name(file.stem) for file in files]
    by_order = isinstance(path, list) and None in tasks and all(k in (None, n + 1) for n, k in enumerate(tasks))
    if by_order:
        tasks = list(range(1, len(files) + 1))
    if not files or None in tasks or len(set(tasks)) < len(tasks):
        raise UserError(f"{path} needs one CSV file for each task, named like acc_task_1.csv.")
    return [open_log(file, task) for file, task in zip(files, tasks, strict=True)], by_order


def _entries(log: Log, readout: str) -> "pd.DataFrame":
    """A row for each score: its step, task, task in training or NaN, whether that was filled in from other rows, its
    value, and whether that is marked as percent."""
    import pandas as pd

    sheet, roles, cells = log.sheet, log.roles, log.sheet.cells
    if "readout" in roles:
        cells = cells[cells[roles["readout"]] == readout]
    counted = not log.tasks and {"correct", "total"} <= set(roles)
    scores = list(log.tasks.values()) or [roles["correct" if counted else "accuracy"]]
    counts = ["step", "train_task"] + ([] if log.tasks else ["eval_task"]) + (["correct", "total"] if counted else [])
    whole = [roles[role] for role in counts if role in roles]
    telling = cells[scores + [roles[role] for role in ("train_task",) if role in roles]]
    cells = cells[~telling.map(str.lower).isin(MISSING).all(axis=1)]  # other metrics' rows, and remarks
    texts = cells[list(dict.fromkeys(whole + scores))].astype(object)
    marked = {place: texts[place].str.endswith("%") | ("%" in sheet.headings[place]) | counted for place in scores}
    for place in scores:
        texts[place] = texts[place].str.replace(r"\s*%$", "", regex=True)
    for place in (roles[role] for role in ("train_task", "eval_task") if role in roles and role in counts):
        texts[place] = texts[place].str.replace(_TASK_PREFIX, "", regex=True)
    numbers = read_numbers(sheet, texts, whole, 100 * _ROUNDING)
    scored = numbers[scores].notna().any(axis=1)
    for place in whole:
        if place != roles.get("train_task") and (empty := scored & numbers[place].isna()).any():
            raise sheet.error(empty.idxmax(), f"the {sheet.headings[place]} is empty")
    if counted:
        if (over := numbers[scores[0]] > numbers[roles["total"]]).any():
            raise sheet.error(over.idxmax(), "more are correct than the total")
        numbers[scores[0]] = 100 * numbers[scores[0]] / numbers[roles["total"]].clip(lower=1)
    steps = numbers[roles["step"]]
    told = numbers[roles["train_task"]] if "train_task" in roles else steps * np.nan
    when = {"step": steps, "training": _training(steps, told), "filled": told.isna()}
    columns = list(log.tasks.items()) or [(numbers[roles["eval_task"]], scores[0])]
    entries = pd.concat(
        pd.DataFrame({**when, "task": task, "value": numbers[place], "marked": marked[place]})
        for task, place in columns
    )
    entries = entries.dropna(subset="value").sort_index(kind="stable").drop_duplicates(["step", "task", "value"])
    if entries.empty:
        raise UserError(
            f"{sheet.path} has no accuracies{f' for the read-out {readout}' if 'readout' in roles else ''}."
        )
    if len(again := entries[entries.duplicated(["step", "task"])]):
        problem = f"task {again.task.iloc[0]:.0f} has a second accuracy at step {again.step.iloc[0]:.0f}"
        raise sheet.error(again.index[0], f"{problem}. Give each run its own file, and count steps across tasks")
    return entries


def _training(steps: "pd.Series", told: "pd.Series") -> "pd.Series":
    """Each row's task in training, where that may be logged on other rows. NaN where the log leaves it open."""
    marks = told.dropna()
    if marks.is_unique and steps[marks.index].min() <= 1:  # logged as each task begins
        order = steps.sort_values(kind="stable").index
        return told[order].ffill().bfill()[told.index]
    at_step = marks.groupby(steps[marks.index]).first().reindex(np.unique(steps.dropna()))
    before, after = at_step.ffill().bfill(), at_step.bfill().ffill()
    known = before.where(before == after)
    return told.fillna(steps.map(known))


def _percent(entries: "pd.DataFrame", source: object) -> np.ndarray:
    """The values in percent. Those without a % are fractions if none is above 1."""
    values, marked = entries.value.to_numpy(float), entries.marked.to_numpy(bool)
    highest = values[~marked].max(initial=0)
    if 0 < highest <= _ROUNDING and marked.any():
        raise UserError(f"{source} has accuracies with a % and others, of at most 1, without. Write them all one way.")
    if _ROUNDING < highest < 1.5 and not marked.any():
        raise UserError(f"{source}: the highest accuracy, {highest:g}, is no fraction. If it is in percent, add a %.")
    if highest <= _ROUNDING and not marked.any():
        values = values * 100
    elif low := [task for task, top in entries[~marked].groupby("task").value.max().items() if 0 < top <= 1]:
        raise UserError(
            f"{source}: task {low[0]:.0f} never scores above 1, unlike others. If that is in percent, add a % to its "
            "heading or cells. If it is a fraction, write all tasks one way."
        )
    return values.clip(max=100)
