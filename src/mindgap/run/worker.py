"""What Hydra's launcher calls for each job of a sweep, in whichever process or machine it chooses."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mindgap.config.overrides import ResolvedConfig
from mindgap.metrics.accuracy import Metrics
from mindgap.run.job import reuse_or_prepare, train_in_folder
from mindgap.run.plan import Planner
from mindgap.store.folder import RunFolder
from mindgap.support.errors import Interrupted
from mindgap.support.process import add_import_paths, keep_freed_memory, make_full_collections_rarer

# joblib reuses its worker processes, so this planner keeps the data in memory from one job to the next.
_planner = Planner()


@dataclass(frozen=True)
class Worker:
    """A picklable function that runs one job of a sweep, given the job's name.

    The outcome is left in the job's folder. Hydra catches any error, so one failed job does not end the others.

    Attributes:
        configs: Each job's config, by the name of its folder within the sweep's folder.
        import_paths: The folders in which the user's modules are found.
        stop_file: A file in the sweep's folder. Once it exists, all jobs save a checkpoint and end.
    """

    configs: dict[str, ResolvedConfig]
    import_paths: list[Path]
    stop_file: Path

    def __call__(self, name: str) -> Metrics:
        """Train the named job, or reuse its results, and return its metrics."""
        if multiprocessing.parent_process():
            # Ctrl-C would end this worker between jobs, and joblib would then kill the others before they have saved.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            keep_freed_memory()
            make_full_collections_rarer()
        if self.stop_file.exists():
            raise RuntimeError("The sweep was stopped.")
        sweep_folder = self.stop_file.parent
        folder = RunFolder(sweep_folder / name)
        add_import_paths(self.import_paths)
        try:
            # A worker of an earlier sweep that was killed may still hold the folder, so this one waits for it.
            with (
                _stop_sweep_on_sigterm(self.stop_file),
                folder.locked(wait=True),
                assign_gpu(self.configs[name], sweep_folder) as resolved,
            ):
                plan = _planner.plan(resolved, folder.description())
                summary = reuse_or_prepare(plan, folder)
                if not summary:
                    summary = train_in_folder(plan, folder, self.stop_file)
                    _exempt_libraries_from_collection()
                return summary["metrics"]
        except (Interrupted, KeyboardInterrupt) as interruption:
            signal_number = interruption.signal_number if isinstance(interruption, Interrupted) else None
            if signal_number and _runs_under_submitit() and not self.stop_file.exists():
                _exit_for_requeue(signal_number)  # The scheduler sent the signal, and the sweep goes on.
            request_stop(self.stop_file, signal_number)
            raise RuntimeError("The sweep was stopped.") from None
        except Exception as error:
            folder.record_failure(error)
            # The error is pickled on its way to the main process, which a class of the user's may not survive.
            raise RuntimeError(f"{type(error).__name__}: {error}") from None
        finally:
            gc.collect()  # A Trainer and its module refer to each other, and they hold the data.


@cache
def _exempt_libraries_from_collection() -> None:
    """Keep the garbage collector away from all that outlives a process's first job, such as torch and Lightning.

    Searching their objects after every job would take as long as a short job. Only the first call does anything.
    """
    gc.collect()
    gc.freeze()


def request_stop(stop_file: Path, signal_number: int | None) -> None:
    """Ask all the jobs of a sweep to stop. The file notes a SIGTERM, which decides the sweep's exit code."""
    with stop_file.open("a") as file:
        if signal_number == signal.SIGTERM:
            file.write("SIGTERM\n")


@contextmanager
def _stop_sweep_on_sigterm(stop_file: Path) -> Iterator[None]:
    """Make SIGTERM to a local worker process stop the sweep.

    The signal would otherwise end the worker, and joblib would then kill the others before they have saved.
    """
    if not multiprocessing.parent_process():  # The sweep's own process and a Slurm job already have a handler.
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _frame: request_stop(stop_file, number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _runs_under_submitit() -> bool:
    """Return whether submitit started this process, as it does for a Slurm job."""
    return "SUBMITIT_EXECUTOR" in os.environ


def _exit_for_requeue(signal_number: int) -> None:
    """Pass the signal to submitit's handler, which requeues the job, and exit.

    Exiting without a result keeps the sweep waiting for the requeued job.
    """
    signal.raise_signal(signal_number)
    raise SystemExit(128 + signal_number)


def gpu_count() -> int:
    """Return the number of CUDA devices."""
    import torch

    return torch.cuda.device_count()


@contextmanager
def assign_gpu(resolved: ResolvedConfig, sweep_folder: Path) -> Iterator[ResolvedConfig]:
    """Yield the job's config with `device` set to the GPU that runs the fewest of the sweep's jobs.

    The config is unchanged if it names a device, if there are not several GPUs, or if a scheduler has assigned one.
    """
    settings = resolved.settings
    may_choose = settings.device is None and settings.accelerator in ("auto", "gpu", "cuda")
    gpus = gpu_count() if may_choose and not _runs_under_submitit() else 0
    if gpus < 2:
        yield resolved
        return
    slot, lock = _lock_first_free_slot(sweep_folder)
    try:
        # The slots go round the GPUs: with two GPUs, slots 0, 2, 4 are on the first.
        yield replace(resolved, settings=settings.model_copy(update={"device": slot % gpus}))
    finally:
        lock.release()


def _lock_first_free_slot(sweep_folder: Path) -> tuple[int, BaseFileLock]:
    """Return the lowest slot number that no running job of the sweep holds, with the acquired lock that holds it."""
    slot = 0
    while True:
        lock = FileLock(sweep_folder / f".seat-{slot}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            slot += 1
        else:
            return slot, lock
