"""Find the runs under some paths, and read their results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from mindgap.data.labels import printable_name
from mindgap.metrics.accuracy import all_metrics
from mindgap.metrics.history import LIVE, Curves, curves_from_history
from mindgap.metrics.measures import MeasureRow
from mindgap.report.logs.curves import read_curves
from mindgap.store.folder import SUPERSEDED, RunFolder
from mindgap.store.record import Record
from mindgap.store.summary import Summary, describe, searched_steps_of
from mindgap.store.tuning import TRIALS_FILE, TRIALS_FOLDER, Tuning, read_tuning
from mindgap.support.errors import UserError

LOGGED_ELSEWHERE = "logged elsewhere"  # the benchmark name of a run that was read from a CSV file
_FILES_THAT_MARK_A_RUN = {"summary.json", "run.json", "error.txt"}
_SKIPPED_FOLDERS = (SUPERSEDED, "wandb")


@dataclass(frozen=True, eq=False)
class FoundRun:
    """One run, as a report sees it.

    Attributes:
        path: The run's folder, or its CSV file.
        status: "complete", "collapsed" or "diverged" for a run with results. "failed", "running", "unfinished" or
            "unreadable" for a run without.
        detail: What went wrong or at which step, if anything did.
        summary: The contents of `summary.json`. Empty for a run without results.
        curves: The accuracy curves of each read-out (way of predicting). Empty without `history.csv`.
        measures: The rows of `measures.csv`, which holds measures other than accuracy, such as the test loss.
        tuning: How `mindgap tune` chose the run's settings, or None if it did not.
    """

    path: Path
    status: str
    detail: str = ""
    summary: Summary = field(default_factory=lambda: cast(Summary, {}))
    curves: dict[str, Curves] = field(default_factory=dict)
    measures: list[MeasureRow] = field(default_factory=list)
    tuning: Tuning | None = None

    def relative_name(self, root: Path) -> str:
        """Return the run's path relative to `root`, as printable text with forward slashes."""
        return printable_name(Path(os.path.relpath(self.path, root)).as_posix())


def find_runs(paths: Iterable[Path], switches: Sequence[int] | None = None) -> list[FoundRun]:
    """Read every run under `paths`, once each.

    Args:
        paths: Folders, which are searched recursively, and CSV files of accuracies, which are one run each.
        switches: For the CSV files, the last step of every task except the last one.
    """
    run_paths: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        paths_inside = [path] if path.is_file() else list(_find_run_folders(path))
        if not paths_inside:
            raise UserError(f"{path} holds no runs. Give a run's folder, a folder above it, or a CSV file.")
        run_paths += [run_path.resolve() for run_path in paths_inside]
    run_paths = list(dict.fromkeys(run_paths))

    if switches is not None and not any(path.is_file() for path in run_paths):
        raise UserError(
            "The switches are for CSV files of accuracies, and none was given. "
            "Leave them out, because a run's folder records its own switches."
        )
    return [_read_csv_run(path, switches) if path.is_file() else _read_run_folder(path) for path in run_paths]


def _find_run_folders(root: Path) -> Iterator[Path]:
    """Yield the run folders under `root` in alphabetical order, except hidden ones, superseded ones and trials."""
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if TRIALS_FILE in files and Path(folder).name == TRIALS_FOLDER and Path(folder) != root:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if name not in _SKIPPED_FOLDERS and not name.startswith("."))
        if _FILES_THAT_MARK_A_RUN & set(files):
            yield Path(folder)


def _read_run_folder(path: Path) -> FoundRun:
    """Read a run's folder. A run that is unfinished or damaged is returned with that status and no results."""
    folder = RunFolder(path)
    state = folder.state()
    if state == "failed":
        error_text = (folder / "error.txt").read_text("utf-8", "replace")
        first_line = error_text.partition("\n")[0]
        return FoundRun(folder.path, state, first_line)
    if state != "done":
        return FoundRun(folder.path, state)

    try:
        summary = folder.summary()
        assert summary is not None
        # A user may keep only the summaries, which hold all that the tables need.
        history = folder.history() if (folder / "history.csv").exists() else []
        measures = folder.measures()
        tuning = read_tuning(path)
    except UserError as error:
        return FoundRun(folder.path, "unreadable", str(error))

    curves_by_readout = {}
    if history:
        curves_by_readout = {
            readout: curves_from_history(history, readout, searched_steps_of(summary))
            for readout in summary["by_readout"]
        }
    failure_step = summary["diverged_at"] or summary["collapsed_at"]
    detail = f"at step {failure_step}" if failure_step else ""
    return FoundRun(folder.path, summary["status"], detail, summary, curves_by_readout, measures, tuning)


def _read_csv_run(path: Path, switches: Sequence[int] | None) -> FoundRun:
    """Read a CSV file of accuracies as one complete run, with the file's name as its strategy."""
    logged_curves = read_curves(path, switches)
    task_end_steps = logged_curves.steps[logged_curves.task_end_indices]
    description = describe(
        strategy=path.stem,
        benchmark=LOGGED_ELSEWHERE,
        seed=0,
        config={},
        task_names=[],
        fingerprints={},
        steps=np.diff(task_end_steps, prepend=0).tolist(),
        looks=logged_curves.steps.tolist(),  # "looks" is the stored name for the steps that were evaluated
    )
    metrics = all_metrics(logged_curves)
    summary = Record().summary(description)
    summary["metrics"] = metrics
    summary["by_readout"][LIVE] = metrics
    return FoundRun(path, "complete", summary=summary, curves={LIVE: logged_curves})
