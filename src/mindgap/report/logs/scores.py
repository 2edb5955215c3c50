"""Read the accuracies in a log as numbers, each with its step and its task."""

from typing import TYPE_CHECKING

import numpy as np

from mindgap.report.logs.columns import Log
from mindgap.support.errors import UserError
from mindgap.support.numbers import MISSING_VALUE_TEXTS, read_numbers

if TYPE_CHECKING:
    import pandas as pd  # slow to import

_ROUNDING_FACTOR = 1 + 1e-4  # a sum of floats can exceed a perfect score by this factor
_MIN_PLAUSIBLE_PERCENT = 1.5  # a best accuracy between 1 and this could be a faulty fraction, so it is refused
# The text before the number in a cell that names a task, such as "task_" in "task_2".
_TASK_PREFIX = r"(?i)^(?:\D*?(?:task|dataloader_idx|experience|exp)|t)[\s_#-]*(?=\d)"


def read_scores(log: Log, readout: str) -> "pd.DataFrame":
    """Return a row for each accuracy in a log, indexed by its line in the file.

    Args:
        log: The file, with the meaning of its columns.
        readout: If the file has a `readout` column, as mindgap's `history.csv` does, the one to read.

    Returns:
        A data frame with these columns. Tasks keep the file's numbers, which may count from 0 or from 1.

        - `step`: the step of the evaluation.
        - `train_task`: the task that was being trained, or NaN if the log leaves it open.
        - `train_task_inferred`: whether the accuracy's own row has no `train_task`, so that it came from other rows.
        - `eval_task`: the task that was evaluated.
        - `value`: the accuracy, as a fraction or in percent.
        - `is_percent`: whether the value is known to be in percent.
    """
    import pandas as pd

    cells = _select_rows(log, readout)
    numbers = _parse_numbers(log, cells)
    steps = numbers[log.role_columns["step"]]
    if "train_task" in log.role_columns:
        logged_train_task = numbers[log.role_columns["train_task"]]
    else:
        logged_train_task = pd.Series(np.nan, index=steps.index)
    shared_columns = {
        "step": steps,
        "train_task": _fill_train_task(steps, logged_train_task),
        "train_task_inferred": logged_train_task.isna(),
    }

    # A wide log has one task for a whole column. A long log has one column of accuracies, and a task for each row.
    eval_tasks = list(log.task_columns) or [numbers[log.role_columns["eval_task"]]]
    frames = []
    for eval_task, column in zip(eval_tasks, _score_columns(log), strict=True):
        is_percent = cells[column].str.endswith("%") | ("%" in log.sheet.headings[column] or _has_counts(log))
        column_scores = {"eval_task": eval_task, "value": numbers[column], "is_percent": is_percent}
        frames.append(pd.DataFrame(shared_columns | column_scores))
    scores = pd.concat(frames).dropna(subset="value").sort_index(kind="stable")
    scores = scores.drop_duplicates(["step", "eval_task", "value"])
    _check_scores(log, scores, readout)
    return scores


def _has_counts(log: Log) -> bool:
    """Return whether the log gives its accuracies as the counts `correct` and `total`, as `history.csv` does."""
    return not log.task_columns and "correct" in log.role_columns and "total" in log.role_columns


def _score_columns(log: Log) -> list[int]:
    """Return the columns that hold the accuracies, or the one that holds the counts of correct predictions."""
    if log.task_columns:
        return list(log.task_columns.values())
    return [log.role_columns["correct" if _has_counts(log) else "accuracy"]]


def _select_rows(log: Log, readout: str) -> "pd.DataFrame":
    """Return the cells of the rows that have an accuracy or a `train_task` for this read-out.

    That leaves out remarks, and the rows that a logger wrote for other metrics.
    """
    cells = log.sheet.cells
    if "readout" in log.role_columns:
        cells = cells[cells[log.role_columns["readout"]] == readout]
    useful_columns = _score_columns(log)
    if "train_task" in log.role_columns:
        useful_columns.append(log.role_columns["train_task"])
    is_blank = cells[useful_columns].map(str.lower).isin(MISSING_VALUE_TEXTS).all(axis=1)
    return cells[~is_blank]


def _parse_numbers(log: Log, cells: "pd.DataFrame") -> "pd.DataFrame":
    """Return the steps, tasks and accuracies in `cells` as floats, with NaN where a cell is empty.

    If the log has counts, the column `correct` is converted to a percentage.
    """
    role_columns = log.role_columns
    task_roles = ["train_task"] if log.task_columns else ["train_task", "eval_task"]
    count_roles = ["correct", "total"] if _has_counts(log) else []
    integer_columns = [role_columns[role] for role in ("step", *task_roles, *count_roles) if role in role_columns]
    score_columns = _score_columns(log)

    texts = cells[list(dict.fromkeys(integer_columns + score_columns))].astype(object)
    for column in score_columns:
        texts[column] = texts[column].str.replace(r"\s*%$", "", regex=True)
    for role in task_roles:
        if role in role_columns:
            texts[role_columns[role]] = texts[role_columns[role]].str.replace(_TASK_PREFIX, "", regex=True)
    numbers = read_numbers(log.sheet, texts, integer_columns, 100 * _ROUNDING_FACTOR)

    has_score = numbers[score_columns].notna().any(axis=1)
    for column in integer_columns:
        is_missing = has_score & numbers[column].isna()
        if is_missing.any() and column != role_columns.get("train_task"):  # which may be logged on other rows
            raise log.sheet.error(is_missing.idxmax(), f"the {log.sheet.headings[column]} is empty")

    if _has_counts(log):
        correct = numbers[role_columns["correct"]]
        total = numbers[role_columns["total"]]
        if (correct > total).any():
            raise log.sheet.error((correct > total).idxmax(), "the number correct is larger than the total")
        numbers[role_columns["correct"]] = 100 * correct / total.clip(lower=1)
    return numbers


def _fill_train_task(steps: "pd.Series", logged_train_task: "pd.Series") -> "pd.Series":
    """Return the task being trained at each row, filling empty cells from other rows. NaN where that is ambiguous."""
    known_tasks = logged_train_task.dropna()
    known_steps = steps[known_tasks.index]
    is_logged_as_each_task_begins = known_tasks.is_unique and known_steps.min() <= 1
    if is_logged_as_each_task_begins:
        rows_in_step_order = steps.sort_values(kind="stable").index
        filled = logged_train_task[rows_in_step_order].ffill().bfill()
        return filled[logged_train_task.index]

    # Otherwise a step's task is certain only if the nearest known tasks before and after it agree.
    task_by_step = known_tasks.groupby(known_steps).first().reindex(np.unique(steps.dropna()))
    task_before = task_by_step.ffill().bfill()
    task_after = task_by_step.bfill().ffill()
    certain_task_by_step = task_before.where(task_before == task_after)
    return logged_train_task.fillna(steps.map(certain_task_by_step))


def _check_scores(log: Log, scores: "pd.DataFrame", readout: str) -> None:
    """Raise if a log has no accuracies, or has two different ones for the same task and step."""
    if scores.empty:
        for_readout = f" for the read-out {readout}" if "readout" in log.role_columns else ""
        raise UserError(f"{log.sheet.path} has no accuracies{for_readout}.")
    conflicts = scores[scores.duplicated(["step", "eval_task"])]
    if len(conflicts):
        conflict = conflicts.iloc[0]
        raise log.sheet.error(
            conflicts.index[0],
            f"task {conflict['eval_task']:.0f} has a second accuracy at step {conflict['step']:.0f}. "
            "Give each run its own file, and keep counting the steps from one task to the next",
        )


def values_in_percent(scores: "pd.DataFrame", source: str) -> np.ndarray:
    """Return the accuracies of `read_scores` in percent. Those without a % sign are fractions if none is above 1.

    Raises:
        UserError: If it is unclear which values are fractions. The message starts with `source`, the files' names.
    """
    values = scores["value"].to_numpy(float)
    is_percent = scores["is_percent"].to_numpy(bool)
    highest_unmarked = values[~is_percent].max(initial=0)
    if is_percent.any():
        if 0 < highest_unmarked <= _ROUNDING_FACTOR:
            raise UserError(
                f"{source} has accuracies with a % sign, and others without it that are at most 1. "
                "Write them all one way."
            )
    elif highest_unmarked <= _ROUNDING_FACTOR:
        return (values * 100).clip(max=100)
    elif highest_unmarked < _MIN_PLAUSIBLE_PERCENT:
        raise UserError(
            f"{source}: the highest accuracy, {highest_unmarked:g}, is too large for a fraction. "
            "If it is in percent, add a % sign."
        )

    for task, highest in scores[~is_percent].groupby("eval_task")["value"].max().items():
        if 0 < highest <= 1:
            raise UserError(
                f"{source}: task {task:.0f} never scores above 1, unlike the other tasks. If it is in percent, add a % "
                "sign to its heading or cells. If it is a fraction, write all tasks one way."
            )
    return values.clip(max=100)
