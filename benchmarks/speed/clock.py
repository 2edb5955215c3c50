"""Timing a part of a measured process, on the device that mindgap would choose."""

import time
from collections.abc import Callable

import torch

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


def now() -> float:
    """Return the time in seconds, once the device has finished all its work."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the seconds that it takes to call `work` this many times."""
    started = now()
    for _ in range(repeats):
        work()
    return now() - started
