"""Measure how long it takes to open data in each format, and how time and memory grow with the data's size.

Times are CPU seconds, without imports. Memory is the peak that Python allocates, measured in a separate reading.
The script fails if growth is clearly worse than linear, or if cached images take a second or more to open.
"""

import argparse
import io
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas  # noqa: F401  (imported here, so that no measurement pays for it)
from PIL import Image

from mindgap import metrics_from_csv
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import cut_into_tasks

CLASS_COUNT = 100
SIZE_RATIO = 4  # of the large data to the small
GROWTH_TOLERANCE = 1.5  # sorting and the processor's caches make even linear work grow a little faster than the data
MAX_CACHED_SECONDS = 1.0


class Cost(NamedTuple):
    """The CPU time and the peak memory of reading some data."""

    seconds: float
    megabytes: float


def write_data(folder: Path, count: int) -> None:
    """Write `count` tiny images as class folders, as a CSV list and as arrays, and an accuracy log of as many rows."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(count) % CLASS_COUNT
    for label in range(CLASS_COUNT):
        (folder / "images" / f"c{label}").mkdir(parents=True)
    list_lines = ["path,label"]
    for number, label in enumerate(labels):
        encoded = io.BytesIO()
        Image.fromarray(pixels[number]).save(encoded, "bmp")
        name = f"images/c{label}/{number}.bmp"
        (folder / name).write_bytes(encoded.getvalue())
        list_lines.append(f"{name},c{label}")
    (folder / "list.csv").write_text("\n".join(list_lines))
    np.savez(folder / "arrays.npz", x=pixels, y=labels)

    # The accuracies are arbitrary, and the task switches halfway.
    log_lines = (f"{step},{1 + 2 * step // count},{90 + step % 7 / 8},{step % 90}" for step in range(count))
    (folder / "log.csv").write_text("step,train_task,task_1,task_2\n" + "\n".join(log_lines))


def open_dataset(folder: Path, name: str) -> object:
    """Load the data with this name in the folder, and split it into tasks as a run would."""
    return cut_into_tasks(load_dataset("folder", folder / "root", folder / name), "auto")


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    started = time.process_time()
    work()
    return time.process_time() - started


def peak_megabytes(work: Callable[[], object]) -> float:
    """Return the most memory that Python has allocated at any time during one call."""
    tracemalloc.start()
    work()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def measure_formats(count: int) -> dict[str, Cost]:
    """Return the cost of reading `count` examples or log rows, by format."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder, count)
        # The first reading fills the cache, so it cannot be repeated to measure its memory.
        costs = {"folder, first time": Cost(cpu_seconds(partial(open_dataset, folder, "images")), float("nan"))}
        open_dataset(folder, "list.csv")  # fills the cache

        readers = {
            "folder, cached": partial(open_dataset, folder, "images"),
            "list, cached": partial(open_dataset, folder, "list.csv"),
            "arrays": partial(open_dataset, folder, "arrays.npz"),
            "log": partial(metrics_from_csv, folder / "log.csv"),
        }
        for name, read in readers.items():
            best_seconds = min(cpu_seconds(read) for _ in range(2))
            costs[name] = Cost(best_seconds, peak_megabytes(read))
        return costs


def main() -> int:
    """Print each format's cost and its growth, and return 1 if any misses its target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000, help="the number of examples in the large data")
    large_count = parser.parse_args().rows
    small_count = large_count // SIZE_RATIO
    small_costs = measure_formats(small_count)
    large_costs = measure_formats(large_count)

    title = f"{large_count:,} examples"
    print(f"{title:20} {'s':>6} {'MB':>6}   times those of {small_count:,} examples")
    missed = []
    for name, cost in large_costs.items():
        time_growth, memory_growth = np.divide(cost, small_costs[name])
        growth_text = f"{time_growth:.1f} in time, {memory_growth:.1f} in memory"
        print(f"{name:20} {cost.seconds:6.2f} {cost.megabytes:6.0f}   {growth_text}")
        max_growth = GROWTH_TOLERANCE * SIZE_RATIO
        grows_too_fast = time_growth > max_growth or memory_growth > max_growth
        opens_too_slowly = "cached" in name and cost.seconds >= MAX_CACHED_SECONDS
        if grows_too_fast or opens_too_slowly:
            missed.append(name)
    print(f"Missed: {', '.join(missed)}" if missed else "All targets met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
