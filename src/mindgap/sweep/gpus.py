"""Spreading a sweep's workers over a machine's GPUs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mindgap.config.composer import Request


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


@contextmanager
def with_a_gpu(request: Request, sweep: Path) -> Iterator[Request]:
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
