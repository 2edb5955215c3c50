"""`mindgap.train`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

from mindgap.config.command_line import read_command_line
from mindgap.config.hydra_app import apart_from_the_callers_hydra
from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import Measured
from mindgap.run.init_from import request_run
from mindgap.run.job import run_request
from mindgap.store.folder import CLASSES, RunFolder
from mindgap.store.summary import Summary
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.files import absolute
from mindgap.support.process import leaving_environment, replaced
from mindgap.training.random_state import leaving_randomness_alone


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is its `summary.json`."""

    folder: Path
    summary: Summary

    @property
    def metrics(self) -> Metrics:
        """Those of the read-out that it predicts with. They are None if it diverged."""
        return self.summary["metrics"]

    @property
    def history(self) -> pd.DataFrame:
        """Every look's counts, with the `accuracy` in percent."""
        frame = pd.DataFrame(RunFolder(self.folder).history(), columns=HistoryRow._fields)
        return frame.assign(accuracy=100 * frame["correct"] / frame["total"])

    @property
    def measures(self) -> pd.DataFrame:
        """The test loss of each task, at every exact look."""
        return pd.DataFrame(RunFolder(self.folder).measures(), columns=Measured._fields)

    @property
    def class_history(self) -> pd.DataFrame:
        """Each class's counts over the tasks so far, at every exact look."""
        return pd.DataFrame(RunFolder(self.folder).class_history(), columns=CLASSES)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self.summary['status']})"


def train(
    overrides: Sequence[str] = (), folder: str | Path | None = None, *, config_dir: str | Path | None = None
) -> Run:
    """`mindgap train` in this process, with the same checks, files and reuse. Bad input raises `UserError`.

    Args:
        overrides: such as `["strategy=lpr", "lr=0.5"]`.
        folder: where to write. By default it is named from the settings, under `outputs/`.
        config_dir: a folder of your own configs and modules.
    """
    if isinstance(overrides, str) or not all(isinstance(line, str) for line in overrides):
        raise UserError(f"overrides={overrides!r}: give a list of texts, such as ['strategy=lpr', 'lr=0.5'].")
    try:
        with leaving_the_process_as_it_was():
            composer, typed, multirun = read_command_line(overrides, config_dir=config_dir)
            if multirun or {"-m", "--multirun"} & set(overrides):
                raise UserError("mindgap.train makes one run. For a sweep, call it in a loop, or use the command.")
            request, place = request_run(composer, typed), absolute(folder) if folder else None
            summary, run_folder = run_request(composer, request, place, configure_logging=False)
    except Interrupted as stop:
        if stop.signal_number:  # the checkpoint is saved, so now the caller's own handler may act
            signal.raise_signal(stop.signal_number)
        raise
    return Run(run_folder.path, summary)


@contextmanager
def leaving_the_process_as_it_was() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        with (
            leaving_randomness_alone(),
            leaving_environment(),
            replaced(sys, "path", sys.path.copy()),
            apart_from_the_callers_hydra(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
