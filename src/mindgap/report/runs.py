"""Finding the runs under some folders."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from mindgap.metrics.accuracy import all_metrics
from mindgap.metrics.history import LIVE, Curves, curves
from mindgap.metrics.measures import Measured
from mindgap.report.logs.curves import read_curves
from mindgap.store.folder import SUPERSEDED, RunFolder
from mindgap.store.record import Record
from mindgap.store.summary import Summary, describe, lows_of
from mindgap.support.errors import UserError

LOGGED = "logged elsewhere"  # the benchmark of a CSV file


@dataclass(frozen=True, eq=False)
class FoundRun:
    path: Path
    status: str  # complete, collapsed or diverged; or, without results, failed, running, unfinished or unreadable
    detail: str = ""
    summary: Summary = field(default_factory=lambda: cast(Summary, {}))  # empty without results
    curves: dict[str, Curves] = field(default_factory=dict)  # by read-out; empty without history.csv
    measures: list[Measured] = field(default_factory=list)


def find_runs(paths: Iterable[Path], switches: Sequence[int] | None = None) -> list[FoundRun]:
    """A file is one run, logged elsewhere. `switches` has the last step of each of its tasks but the last."""
    found: dict[Path, None] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if not (own := [path] if path.is_file() else list(_run_folders(path))):
            raise UserError(f"{path} holds no runs.")
        found |= dict.fromkeys(item.resolve() for item in own)
    if switches is not None and not any(path.is_file() for path in found):
        raise UserError("The switches are for CSV files of accuracies, and none was given. A run's folder has its own.")
    return [_read_csv(path, switches) if path.is_file() else _read_folder(RunFolder(path)) for path in found]


def _run_folders(root: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(root, followlinks=True):
        children[:] = sorted(name for name in children if name not in (SUPERSEDED, "wandb") and name[0] != ".")
        if {"summary.json", "run.json", "error.txt"} & set(files):
            yield Path(folder)


def _read_folder(folder: RunFolder) -> FoundRun:
    state = folder.state()
    if state != "done":
        first_line = (
            (folder / "error.txt").read_text("utf-8", "replace").partition("\n")[0] if state == "failed" else ""
        )
        return FoundRun(folder.path, state, first_line)
    try:
        summary = folder.summary()
        assert summary is not None
        # Someone may keep only the summaries, which hold all that the tables need.
        history = folder.history() if (folder / "history.csv").exists() else []
        measures = folder.measures()
    except UserError as error:
        return FoundRun(folder.path, "unreadable", str(error))
    by_readout = {readout: curves(history, readout, lows_of(summary)) for readout in summary["by_readout"] if history}
    step = summary["diverged_at"] or summary["collapsed_at"]
    return FoundRun(folder.path, summary["status"], f"at step {step}" if step else "", summary, by_readout, measures)


def _read_csv(path: Path, switches: Sequence[int] | None) -> FoundRun:
    logged = read_curves(path, switches)
    description = describe(
        strategy=path.stem,
        benchmark=LOGGED,
        seed=0,
        config={},
        task_names=[],
        fingerprints={},
        steps=np.diff(logged.steps[logged.ends], prepend=0).tolist(),
        looks=logged.steps.tolist(),
    )
    summary = Record().summary(description)
    summary["metrics"] = summary["by_readout"][LIVE] = all_metrics(logged)
    return FoundRun(path, "complete", summary=summary, curves={LIVE: logged})
