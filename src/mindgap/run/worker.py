"""What a launcher runs for each job of a sweep, in whichever process it chooses."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mindgap.config.composer import ResolvedConfig
from mindgap.metrics.accuracy import Metrics
from mindgap.run.job import execute, reconcile
from mindgap.run.plan import Planner
from mindgap.store.folder import RunFolder
from mindgap.support.errors import Interrupted
from mindgap.support.process import add_import_paths, keep_freed_memory

_planner = Planner()  # joblib reuses its workers, and they keep the data


@dataclass(frozen=True)
class Worker:
    """Leaves a job's outcome in its folder. Hydra catches what it raises, so one failure does not end the others."""

    requests: dict[str, ResolvedConfig]  # by job name
    import_paths: list[Path]
    stop_file: Path  # in the sweep's folder

    def __call__(self, name: str) -> Metrics:
        if multiprocessing.parent_process():
            # Ctrl-C would end this worker between jobs, and joblib would then kill the others before they have saved.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            keep_freed_memory()
        if self.stop_file.exists():
            raise RuntimeError("The sweep was stopped.")
        folder = RunFolder(self.stop_file.parent / name)
        add_import_paths(self.import_paths)
        try:
            # A worker of a sweep that was killed may still hold the folder.
            with folder.locked(wait=True), with_a_gpu(self.requests[name], self.stop_file.parent) as request:
                plan = _planner.plan(request, folder.description())
                return (reconcile(plan, folder) or execute(plan, folder, self.stop_file))["metrics"]
        except (Interrupted, KeyboardInterrupt) as stop:
            number = stop.signal_number if isinstance(stop, Interrupted) else None
            if number and "SUBMITIT_EXECUTOR" in os.environ and not self.stop_file.exists():
                _hand_back_to_scheduler(number)
            self.stop_file.touch()
            raise RuntimeError("The sweep was stopped.") from None
        except Exception as error:
            folder.record_failure(error)
            raise RuntimeError(f"{type(error).__name__}: {error}") from None  # the user's own may not survive pickling
        finally:
            gc.collect()  # a Trainer and its module refer to each other, and hold the data


def _hand_back_to_scheduler(signal_number: int) -> None:
    """submitit's own handler requeues the job. Exiting without a result keeps the sweep waiting for it."""
    signal.raise_signal(signal_number)
    raise SystemExit(128 + signal_number)


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


@contextmanager
def with_a_gpu(request: ResolvedConfig, sweep: Path) -> Iterator[ResolvedConfig]:
    """The request, on the least busy GPU unless it names one. A scheduler gives each job its own anyway."""
    settings = request.settings
    free_to_choose = settings.device is None and settings.accelerator in ("auto", "gpu", "cuda")
    if not free_to_choose or "SUBMITIT_EXECUTOR" in os.environ or (gpus := gpu_count()) < 2:
        yield request
        return
    for seat in count():  # each job takes the first free seat, and the seats go round the GPUs
        lock = FileLock(sweep / f".seat-{seat}.lock")
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    try:
        yield replace(request, settings=settings.model_copy(update={"device": seat % gpus}))
    finally:
        lock.release()
