"""Accuracy curves and metrics from CSV files that were logged by other tools."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mindgap.metrics.accuracy import Metrics, all_metrics
from mindgap.metrics.history import LIVE, Curves
from mindgap.report.logs.columns import open_log, task_number_in_name
from mindgap.report.logs.scores import read_scores, values_in_percent
from mindgap.report.logs.switches import find_train_tasks
from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import slug

if TYPE_CHECKING:
    import pandas as pd

_NAME_OF_ANOTHER_METRIC = "loss|train_(acc|task)"


def metrics_from_csv(path: str | Path | Sequence[str | Path], switches: Sequence[int] | None = None) -> Metrics:
    """Compute mindgap's metrics from accuracies that your own code or another tool logged.

    These layouts are read:

    | Source | Columns |
    |---|---|
    | A row for each step and task | `step, eval_task, accuracy`, with a task written as `1` or `task_1` |
    | A column for each task | `step, task_1, task_2, ...`, or headings such as `val_acc_task_1` or `1, 2` |
    | Lightning's `metrics.csv` | `step, val_acc/dataloader_idx_0, ...` |
    | Avalanche's metrics | `step, Top1_Acc_Exp/eval_phase/test_stream/Task000/Exp000, ...`, a task for each `Exp` |
    | A chart exported from W&B, for one run | `Step, RUN - acc/task_1, ...` |
    | Curves exported from TensorBoard | `Wall time, Step, Value`, in one file for each task |

    Tasks count from 0 or 1, and steps keep counting from one task to the next. Test accuracies are preferred to
    validation accuracies. Training accuracies and losses are ignored. A plain `acc` beside `val_acc` is refused,
    because it could be either. A notice names the accuracy columns and the tasks that are left out.

    An accuracy is in percent if its cell or heading has a `%`. Other accuracies are fractions if none is above 1. The
    decimal mark may be a point or a comma, but must be the same in the whole file. Empty cells, `NaN` and `n/a` are
    missing values.

    Args:
        path: A CSV file. For one file per task, pass a list of the files or their folder, and name them like
            `acc_task_1.csv`. A list needs no such names if each file starts at a later step than the one before.
        switches: The last step of every task except the last one. Every drop is measured from these steps. You can
            leave them out if there is only one task, or if the log has a `train_task` column. That column may be
            filled on the rows of the accuracies, on rows of its own, or once as each task begins (from step 0 or 1).

    Returns:
        A dictionary of the metrics, under the same keys as in a run's `summary.json`, such as `"worst_drop"` and
        `"final_acc"`. Accuracies are in percent, and drops in percentage points. A metric that the log does not define
        is None. For example, `"stability_gap"` needs an evaluation at each of the ten steps after a switch.

    Raises:
        UserError: If a file is missing or cannot be read in exactly one way, or if the switches are unknown or do not
            fit the log. Where it can, the message suggests the likely switches.

    Example:
        ```python
        import mindgap

        with open("log.csv", "w") as log:
            for line in ["step,task_1,task_2", "100,95,", "101,60,30", "110,85,70", "200,93,91"]:
                print(line, file=log)

        metrics = mindgap.metrics_from_csv("log.csv", switches=[100])
        print(metrics["worst_drop"], metrics["final_acc"])  # 35.0 92.0
        ```
    """
    if isinstance(path, str | os.PathLike):
        return all_metrics(read_curves(Path(path).expanduser(), switches))
    return all_metrics(read_curves([Path(file).expanduser() for file in path], switches))


def read_curves(path: Path | list[Path], switches: Sequence[int] | None = None, readout: str = LIVE) -> Curves:
    """Read each task's accuracy over the steps, in percent.

    Args:
        path: A CSV file with all tasks, or a list or folder of files with one task each.
        switches: The last step of every task except the last one. Without them, the log needs a `train_task` column.
        readout: If the file has a `readout` column, as mindgap's `history.csv` does, the one to read.
    """
    import pandas as pd  # slow to import

    if isinstance(path, list):
        source = ", ".join(map(str, path))
        scores_per_file = _read_file_list(path, readout, source)
    else:
        source = str(path)
        scores_per_file = _read_folder(path, readout) if path.is_dir() else [_read_single_file(path, readout)]
    scores = pd.concat(scores_per_file).sort_values(["step", "eval_task"], kind="stable")

    # If train_task never names some task, that task could lie in any gap, so the inferred values are not safe.
    if scores["train_task"].nunique() < scores["eval_task"].nunique():
        scores["train_task"] = scores["train_task"].mask(scores["train_task_inferred"])

    steps = scores["step"].to_numpy(float)
    logged_eval_tasks = scores["eval_task"].to_numpy(float)
    first_task_number = min(logged_eval_tasks.min(), 1)  # a log may count its tasks from 0
    eval_tasks = logged_eval_tasks + 1 - first_task_number
    logged_train_tasks = scores["train_task"].to_numpy(float)
    train_tasks = find_train_tasks(steps, eval_tasks, logged_train_tasks, first_task_number, switches, source)
    accuracies = values_in_percent(scores, source)
    _announce_unused_tasks(eval_tasks, train_tasks, first_task_number, source)
    return Curves.from_columns(
        steps.astype(np.int64), train_tasks.astype(np.int64), eval_tasks.astype(np.int64), accuracies
    )


def _announce_unused_tasks(
    eval_tasks: np.ndarray, train_tasks: np.ndarray, first_task_number: float, source: str
) -> None:
    """Name the tasks whose accuracies are all from before their training, because no metric includes those.

    The arrays have an entry for each logged accuracy, and count tasks from 1. The notice uses the log's own numbers.
    """
    unused_tasks = np.setdiff1d(eval_tasks, eval_tasks[eval_tasks <= train_tasks])
    if len(unused_tasks):
        names = [f"task {task - 1 + first_task_number:.0f}" for task in unused_tasks]
        notice(
            f"{source}: the accuracies of {format_list(names)} are left out, because all of them come before that "
            "task's training. If the log covers its training, check the switches."
        )


def _read_single_file(path: Path, readout: str) -> "pd.DataFrame":
    """Return the accuracies in a file that holds all tasks."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    return read_scores(open_log(path), readout)


def _read_folder(folder: Path, readout: str) -> "list[pd.DataFrame]":
    """Return the accuracies in each CSV file of a folder, skipping files named after a loss or a training metric."""
    files = sorted(folder.glob("[!.]*.csv"))
    skipped_files = [file for file in files if re.search(_NAME_OF_ANOTHER_METRIC, slug(file.stem))]
    if skipped_files:
        notice(
            f"Skipping {len(skipped_files)} files whose names are not those of test accuracies, "
            f"such as {skipped_files[0]}."
        )
    files = [file for file in files if file not in skipped_files]
    tasks = [task_number_in_name(file.stem) for file in files]
    return _read_task_files(files, tasks, readout, str(folder))


def _read_file_list(files: list[Path], readout: str, source: str) -> "list[pd.DataFrame]":
    """Return the accuracies in each file of a list. If some names lack a task's number, the order gives the tasks."""
    named_tasks = [task_number_in_name(file.stem) for file in files]
    names_fit_the_order = all(task in (None, position) for position, task in enumerate(named_tasks, start=1))
    if None not in named_tasks or not names_fit_the_order:
        return _read_task_files(files, named_tasks, readout, source)

    scores_per_file = _read_task_files(files, range(1, len(files) + 1), readout, source)
    first_steps = [scores["step"].min() for scores in scores_per_file]
    if (np.diff(first_steps) <= 0).any():  # the order is trusted only if each file starts later than the one before
        raise UserError(
            f"{source}: neither the names nor the first steps show each file's task. Name them like acc_task_1.csv."
        )
    return scores_per_file


def _read_task_files(files: list[Path], tasks: Sequence[int | None], readout: str, source: str) -> "list[pd.DataFrame]":
    """Return the accuracies in each file, given each file's task. Raise unless every file has a task of its own."""
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a file.")
    if not files or None in tasks or len(set(tasks)) < len(tasks):
        raise UserError(f"{source or 'The list of files'}: give one CSV file for each task, named like acc_task_1.csv.")
    logs = [open_log(file, task) for file, task in zip(files, tasks, strict=True)]
    return [read_scores(log, readout) for log in logs]
