"""The Python interface for training: `mindgap.train`, and the `Run` that it returns."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

from mindgap.config.command_line import read_command_line
from mindgap.config.hydra_app import isolate_hydra_state
from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import MeasureRow
from mindgap.run.init_from import resolve_run_config
from mindgap.run.job import run_config
from mindgap.store.csv_columns import CLASS_COLUMNS
from mindgap.store.folder import RunFolder
from mindgap.store.summary import Summary
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.files import absolute_path
from mindgap.support.process import preserve_environment, swap_attribute
from mindgap.training.random_state import preserve_random_state


@dataclass(frozen=True)
class Run:
    """The results of a finished run, as `mindgap.train` returns them.

    A run can evaluate several *read-outs*, which are ways to turn the network into predictions: its head, class means
    or averaged weights. The one that the run predicts with is *served*. The read-out `"head"` is always the *live*
    network, as it is being trained. The data frames are read from the run's folder each time you access them.

    Attributes:
        folder: The absolute path of the run's folder. Pass it to `mindgap.load` to get the model.
        summary: The contents of `summary.json`. Its `"status"` is `"complete"`, `"collapsed"` (the model predicted one
            class for nearly every example) or `"diverged"`. `"readout"` names the served read-out, `"by_readout"` has
            the metrics of every read-out, and `"config"` has all the settings.

    Example:
        ```python
        import mindgap

        run = mindgap.train(["strategy=er", "tasks=2", "steps=10", "model.hidden=[32]", "logger=none"])
        print(run.summary["status"], run.metrics["final_acc"])

        first_task = run.history.query("eval_task == 1 and readout == 'head'")
        print(first_task[["step", "accuracy"]])
        ```
    """

    folder: Path
    summary: Summary

    @property
    def metrics(self) -> Metrics:
        """The served read-out's metrics by name, such as `"final_acc"` (percent) and `"worst_drop"` (points).

        A metric is None if the run does not define it, as with a drop in a run of one task. All are None if the run
        diverged.
        """
        return self.summary["metrics"]

    @property
    def history(self) -> pd.DataFrame:
        """The test accuracy over time, with a row for each evaluated step, task and read-out.

        The columns are `step` (the number of updates made), `train_task`, `eval_task`, `readout`, `correct`, `total`
        and `accuracy` (percent). Tasks are counted from 1.
        """
        frame = pd.DataFrame(RunFolder(self.folder).history(), columns=HistoryRow._fields)
        return frame.assign(accuracy=100 * frame["correct"] / frame["total"])

    @property
    def measures(self) -> pd.DataFrame:
        """The test loss of each task over time.

        The columns are `step`, `train_task`, `eval_task`, `readout`, `name` and `value`.
        """
        return pd.DataFrame(RunFolder(self.folder).measures(), columns=MeasureRow._fields)

    @property
    def class_history(self) -> pd.DataFrame:
        """Each class's number of correct predictions over time, on the test examples of the tasks begun so far.

        The columns are `step`, `readout`, `class`, `correct` and `total`.
        """
        return pd.DataFrame(RunFolder(self.folder).class_history(), columns=CLASS_COLUMNS)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self.summary['status']})"


def train(
    overrides: Sequence[str] = (), folder: str | Path | None = None, *, config_dir: str | Path | None = None
) -> Run:
    """Train a model on a sequence of tasks, and measure its accuracy on the earlier tasks as it learns.

    This runs the command `mindgap train` in your own process, with the same checks and the same files. If the same run
    has finished already, its results are returned without training. If it was stopped, it resumes. Your random state,
    number of threads, environment variables, signal handlers and Hydra app are left as they were.

    A run that diverges or collapses raises no error, so check `run.summary["status"]` before you use its metrics.

    Args:
        overrides: The settings, written as on the command line, such as `["strategy=lpr", "lr=0.5"]`. They must
            describe one run. For a sweep, call this function in a loop.
        folder: The folder to write the run to. By default, it is under `outputs/` and is named after the settings.
        config_dir: A folder with your own config files and Python modules, like `--config-dir` on the command line.

    Returns:
        The finished run, with its metrics and its accuracy history.

    Raises:
        UserError: A setting or the data cannot be used, `folder` holds a run with other settings, or another process
            is running in `folder`.
        Interrupted: The run reached its `max_time` and saved a checkpoint. Repeat the call to resume. A signal also
            saves a checkpoint, and then goes to your own handler, so Ctrl-C raises `KeyboardInterrupt` as usual.

    Example:
        ```python
        import mindgap

        settings = ["strategy=lpr", "lr=0.5", "omega=0.01", "tasks=2", "steps=10", "model.hidden=[32]", "logger=none"]
        run = mindgap.train(settings, folder="outputs/my_run")
        print(run.metrics["final_acc"], run.metrics["worst_drop"])
        ```
    """
    require_override_list(overrides)
    with in_callers_process():
        composer, run_overrides, is_sweep = read_command_line(overrides, config_dir=config_dir)
        if is_sweep or "-m" in overrides or "--multirun" in overrides:
            raise UserError("mindgap.train makes one run. For a sweep, call it in a loop, or use the command.")
        resolved = resolve_run_config(composer, run_overrides)
        path = absolute_path(folder) if folder else None
        summary, run_folder = run_config(composer, resolved, path, configure_logging=False)
    return Run(run_folder.path, summary)


def require_override_list(overrides: Sequence[str]) -> None:
    """Raise unless the overrides are a list of strings. One string would be read letter by letter."""
    if isinstance(overrides, str) or not all(isinstance(override, str) for override in overrides):
        raise UserError(f"overrides={overrides!r}: give a list of strings, such as ['strategy=lpr', 'lr=0.5'].")


@contextmanager
def in_callers_process() -> Iterator[None]:
    """Preserve the process's state during a run, and pass a signal that stops the run on to the caller's handler."""
    try:
        with preserve_process_state():
            yield
    except Interrupted as interruption:
        if interruption.signal_number:  # The checkpoint is saved, so the caller's own handler may act.
            signal.raise_signal(interruption.signal_number)
        raise


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the random state, environment variables, `sys.path`, Hydra's state and torch's thread count on exit."""
    threads = torch.get_num_threads()
    try:
        with (
            preserve_random_state(),
            preserve_environment(),
            swap_attribute(sys, "path", sys.path.copy()),
            isolate_hydra_state(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
