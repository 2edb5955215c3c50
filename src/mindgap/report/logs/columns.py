"""Work out what the columns of a log mean, from the headings that common loggers give them.

A log is either *long*, with a row for each step and task, or *wide*, with a column for each task. Headings are matched
in lower case and with underscores between their words, so `Val Acc/task 1` is read as `val_acc_task_1`.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, find_matching_columns, read_sheet, slug

# For each role that a column can have, patterns for its heading, from the most certain to the least certain.
_HEADING_PATTERNS = {
    "step": ("steps?|iteration|iter|global_step|update", "trainer_global_step|train_global_step|iterations|updates"),
    "train_task": ("(train|training|current)_task", "(train|training|current)_(task_id|task_idx|exp|experience)"),
    "eval_task": ("(eval|test)_task", "(eval|test|val)_(task|task_id|task_idx|exp|experience)"),
    "task": ("task", "task_id|task_idx"),  # the evaluated task in a long log, unless it has an eval_task column
    "accuracy": ("(test_)?acc(uracy)?", "eval_acc(uracy)?", "val(id|idation)?_acc(uracy)?"),
    "correct": ("correct",),
    "total": ("total",),
    "readout": ("readout",),
}
_TASK_WORD = r"(?:task|dataloader_idx|experience|exp|t)_?"  # what stands before a task's number
_PLAIN_TASK_HEADING = r"(?:(?:test_)?acc(?:uracy)?_?)?task_?(\d+)(?:_acc(?:uracy)?)?|acc(?:uracy)?_(\d+)"
_HELD_OUT_SPLITS = ("test", "eval", "val", "valid", "validation")  # in order of preference
# Other words that the heading of a task's accuracy may have. Any word beyond these marks some other quantity.
_HARMLESS_WORDS = {
    "acc",
    "accuracy",
    "top1",
    "epoch",
    "metrics",
    "on",
    "percent",
    "pct",
    "phase",
    "stream",
    "exp",
}
# Avalanche numbers a metric twice, as in Task001/Exp003. The first number is only a label that several experiences may
# share. The experience is what mindgap calls a task.
_AVALANCHE_TASK_LABEL = r"(?<![a-z])task\d+_(?=exp\d+)"
_AVALANCHE_MEAN = "top1_acc_stream"  # the mean over all experiences with one task label
_ACCURACY_WORD = r"acc(?!um|el|e[ps]|ount)|top_?1(?!\d)"  # but not "accumulate", "accelerator" and the like
_MAX_NAMED_COLUMNS = 12

# If a wide log has several kinds of accuracy, the kind with the lowest rank is used. Plain headings such as `task_1`
# come first, then those that name a split, and last those that are only a number.
_PLAIN_RANK = 0
_FIRST_SPLIT_RANK = 1
_BARE_NUMBER_RANK = _FIRST_SPLIT_RANK + len(_HELD_OUT_SPLITS)

_EXPECTED_COLUMNS = "the columns step, eval_task and accuracy, or the columns step, task_1, task_2 and so on"


@dataclass(frozen=True)
class Log:
    """A CSV file of accuracies, with the meaning of its columns. A column is given by its index.

    Attributes:
        sheet: The file's headings and cells, as text.
        role_columns: The column for each role that the file has, such as "step", "train_task" or "accuracy".
        task_columns: In a wide log, the column of each task's accuracy, by the task's number. Empty in a long log.
    """

    sheet: Sheet
    role_columns: dict[str, int]
    task_columns: dict[int, int]


class _TaskHeading(NamedTuple):
    """What the heading of one task's accuracy says: how much that kind of column is preferred, and which task it is."""

    rank: int  # lower is preferred
    task: int


def open_log(path: Path, task: int | None = None) -> Log:
    """Read a CSV file and identify its columns. A notice names any accuracy column that is not used.

    Args:
        path: The file.
        task: The number of the file's task, if there is one file for each task, as in an export from TensorBoard.

    Raises:
        UserError: If the file lacks a column that is needed, or if two columns could have the same meaning.
    """
    sheet = read_sheet(path, lambda headings: len(headings) > 1 and bool(_find_step_columns(headings)))
    if sheet is None:
        raise UserError(f"{path} has no header with a step column. It needs {_EXPECTED_COLUMNS}.")
    role_columns = _find_role_columns(sheet)

    task_columns = {}
    if "eval_task" not in role_columns:
        task_columns = _find_task_columns(sheet)
        if not task_columns and "task" in role_columns:
            role_columns["eval_task"] = role_columns.pop("task")

    if "eval_task" in role_columns:
        has_counts = "correct" in role_columns and "total" in role_columns
        if "accuracy" not in role_columns and not has_counts:
            raise UserError(f"{path} needs {_EXPECTED_COLUMNS}.")
    elif not task_columns:
        task_columns = _find_single_curve(sheet, role_columns, task)

    if "task" in role_columns:  # other columns say which task was evaluated, so this is the task being trained
        role_columns.setdefault("train_task", role_columns["task"])
    log = Log(sheet, role_columns, task_columns)
    _announce_unused_accuracies(log)
    return log


def _announce_unused_accuracies(log: Log) -> None:
    """Name the columns that may hold an accuracy and are not read, since a missing task would hide its drop."""
    headings = log.sheet.headings
    if log.task_columns:
        used_columns = list(log.task_columns.values())
    else:
        used_columns = [log.role_columns[role] for role in ("accuracy", "correct") if role in log.role_columns]
    used_headings = [headings[column] for column in used_columns]

    unused_headings = []
    for heading in headings:
        # A chart that is exported from W&B repeats each column with these endings.
        is_used = heading.removesuffix("__MIN").removesuffix("__MAX") in used_headings
        if not is_used and _may_be_accuracy(heading):
            unused_headings.append(heading)
    if unused_headings:
        notice(
            f"{log.sheet.path}: the accuracies are read from {format_list(used_headings)}. "
            f"These columns are left out: {format_list(unused_headings, _MAX_NAMED_COLUMNS)}. "
            "To read a column as a task, give it a heading like those of the other tasks."
        )


def _may_be_accuracy(heading: str) -> bool:
    """Return whether a heading mentions accuracy, or has a task's number and does not say that it is a loss."""
    name = slug(heading)
    if re.search(_ACCURACY_WORD, name):
        return True
    has_task_number = name.isdecimal() or task_number_in_name(name) is not None
    return has_task_number and "loss" not in name


def task_number_in_name(name: str) -> int | None:
    """Return the task's number in a file name such as "acc_task_2", or None if the name has none."""
    numbers = re.findall(rf"(?:^|_|(?<=acc)){_TASK_WORD}(\d+)(?=_|$)", slug(name))
    return int(numbers[-1]) if numbers else None


def _find_role_columns(sheet: Sheet) -> dict[str, int]:
    """Return the column for each role that the file has, and raise if two columns could have the same role."""
    role_columns = {}
    for role, patterns in _HEADING_PATTERNS.items():
        if role == "step":
            candidates = _find_step_columns(sheet.headings)
        else:
            without_run_names = [_remove_run_name(heading) for heading in sheet.headings]
            candidates = find_matching_columns(sheet.headings, patterns) or find_matching_columns(
                without_run_names, patterns
            )
        if candidates:
            role_columns[role] = sheet.require_one_column(candidates, role)

    eval_or_validation_columns = find_matching_columns(sheet.headings, _HEADING_PATTERNS["accuracy"][1:])
    if "accuracy" in role_columns and eval_or_validation_columns:
        _require_named_split(sheet, role_columns["accuracy"], eval_or_validation_columns[0])
    return role_columns


def _find_step_columns(headings: list[str]) -> list[int]:
    """Return the columns that could hold the step. W&B's `_step` counts logging calls, so it is the last resort."""
    without_wandb_step = ["" if heading == "_step" else heading for heading in headings]
    wandb_step_columns = [column for column, heading in enumerate(headings) if heading == "_step"]
    return find_matching_columns(without_wandb_step, _HEADING_PATTERNS["step"]) or wandb_step_columns


def _remove_run_name(heading: str) -> str:
    """Return a heading without the run's name that a chart exported from W&B puts first, as in "run-7 - acc"."""
    return heading.rpartition(" - ")[2]


def _find_single_curve(sheet: Sheet, role_columns: dict[str, int], task: int | None) -> dict[int, int]:
    """Return `{task: column}` for a file that does not say which task was evaluated. Raise if `task` is unknown too."""
    value_columns = find_matching_columns(sheet.headings, ["value"])  # TensorBoard's heading
    if task is not None and value_columns:
        return {task: value_columns[0]}
    if task is not None and "accuracy" in role_columns:
        return {task: role_columns["accuracy"]}
    if value_columns:
        raise UserError(f"{sheet.path} holds one curve. Pass a list of such files, one for each task, or their folder.")
    raise UserError(f"{sheet.path} needs {_EXPECTED_COLUMNS}.")


def _find_task_columns(sheet: Sheet) -> dict[int, int]:
    """Return the column of each task's accuracy in a wide log, by the task's number. Empty for any other log.

    If the log has several kinds of accuracy, such as test and validation, the preferred kind is used.
    """
    has_experiences = any(re.search(_AVALANCHE_TASK_LABEL, slug(heading)) for heading in sheet.headings)
    columns_by_rank_and_task: dict[int, dict[int, list[int]]] = {}
    for column, heading in enumerate(sheet.headings):
        if has_experiences and _AVALANCHE_MEAN in slug(heading):
            continue
        parsed = _parse_task_heading(heading)
        if parsed is not None:
            columns_by_rank_and_task.setdefault(parsed.rank, {}).setdefault(parsed.task, []).append(column)
    if not columns_by_rank_and_task:
        return {}

    best_rank = min(columns_by_rank_and_task)
    remedy = "Keep one, and give each run its own file"
    task_columns = {
        task: sheet.require_one_column(columns, f"accuracy of task {task}", remedy)
        for task, columns in columns_by_rank_and_task[best_rank].items()
    }

    other_accuracy_columns = []
    for rank, columns_by_task in columns_by_rank_and_task.items():
        if rank not in (best_rank, _BARE_NUMBER_RANK):
            other_accuracy_columns += [columns[0] for columns in columns_by_task.values()]
    if other_accuracy_columns:
        _require_named_split(sheet, min(task_columns.values()), other_accuracy_columns[0])
    return task_columns


def _require_named_split(sheet: Sheet, chosen_column: int, other_column: int) -> None:
    """Raise unless the chosen accuracy column names a held-out split, given that there is another accuracy column.

    Beside `val_acc`, a plain `acc` is often the training accuracy.
    """
    words = slug(sheet.headings[chosen_column]).split("_")
    if not any(word in _HELD_OUT_SPLITS for word in words):
        remedy = "Keep one kind, or start its heading with test_"
        # This raises if there are two such columns.
        sheet.require_one_column([chosen_column, other_column], "accuracy on held-out examples", remedy)


def _parse_task_heading(heading: str) -> _TaskHeading | None:
    """Return the rank and task of a heading such as `val_acc_task_2`, or None if it is not one task's accuracy."""
    has_run_name = re.search(r" - .*[a-z].*\d", heading.lower())  # unlike "task - 1"
    name = slug(_remove_run_name(heading) if has_run_name else heading)
    name = re.sub(_AVALANCHE_TASK_LABEL, "", name)

    for spelling in (slug(heading), name):
        plain_match = re.fullmatch(_PLAIN_TASK_HEADING, spelling)
        if plain_match:
            return _TaskHeading(_PLAIN_RANK, int(plain_match[1] or plain_match[2]))
    if re.fullmatch(r"\d+", heading):
        return _TaskHeading(_BARE_NUMBER_RANK, int(heading))

    # Both patterns capture the text before the task's number, the number, and the text after it.
    match = re.fullmatch(rf"(.*_|){_TASK_WORD}(\d+)(_.*|)", name) or re.fullmatch(r"(.*acc(?:uracy)?_)(\d+)()", name)
    if match is None:
        return None
    before, number, after = match.groups()
    words = set(f"{before}{after}".split("_")) - {""}
    if not words <= {*_HARMLESS_WORDS, *_HELD_OUT_SPLITS}:
        return None
    if not words & {"acc", "accuracy"} and "task" not in name:
        return None
    split_index = max((_HELD_OUT_SPLITS.index(word) for word in words if word in _HELD_OUT_SPLITS), default=0)
    return _TaskHeading(_FIRST_SPLIT_RANK + split_index, int(number))
