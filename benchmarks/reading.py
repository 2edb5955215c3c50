"""How long opening data takes, and how time and memory grow with their size: `python benchmarks/reading.py`.

Times are CPU seconds, without imports. Memory is the peak that Python allocates, in a second reading."""

import argparse
import io
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  (so that no reading pays for the import)
from PIL import Image

from mindgap import metrics_from_csv
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import cut_into_tasks

CLASSES, GROWTH = 100, 4
OPEN_SECONDS = 1.0
SLACK = 1.5  # sorting and the processor's caches make even linear work a little dearer per row


def write_data(folder: Path, rows: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (rows, 8, 8, 3), dtype=np.uint8)
    labels, lines = np.arange(rows) % CLASSES, ["path,label"]
    for label in range(CLASSES):
        (folder / "images" / f"c{label}").mkdir(parents=True)
    for row, label in enumerate(labels):
        Image.fromarray(pixels[row]).save(content := io.BytesIO(), "bmp")
        (folder / (name := f"images/c{label}/{row}.bmp")).write_bytes(content.getvalue())
        lines.append(f"{name},c{label}")
    (folder / "list.csv").write_text("\n".join(lines))
    np.savez(folder / "arrays.npz", x=pixels, y=labels)
    looks = (f"{step},{1 + 2 * step // rows},{90 + step % 7 / 8},{step % 90}" for step in range(rows))
    (folder / "log.csv").write_text("step,train_task,task_1,task_2\n" + "\n".join(looks))


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure(rows: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        write_data(folder := Path(scratch), rows)

        def opener(name: str) -> Callable[[], object]:
            return lambda: cut_into_tasks(load_dataset("folder", folder / "root", folder / name), "auto")

        results = {"folder, first time": (seconds(opener("images")), float("nan"))}
        opener("list.csv")()
        for name, work in {
            "folder, cached": opener("images"),
            "list, cached": opener("list.csv"),
            "arrays": opener("arrays.npz"),
            "log": lambda: metrics_from_csv(folder / "log.csv"),
        }.items():
            results[name] = min(seconds(work) for _ in range(2)), megabytes(work)
        return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    rows = parser.parse_args().rows
    small, large = measure(rows // GROWTH), measure(rows)
    print(f"{f'{rows:,} rows':20} {'s':>6} {'MB':>6}   times those of {rows // GROWTH:,} rows")
    missed = []
    for name, figures in large.items():
        growth = np.divide(figures, small[name])
        print(f"{name:20} {figures[0]:6.2f} {figures[1]:6.0f}   {growth[0]:.1f} in time, {growth[1]:.1f} in memory")
        if (growth > SLACK * GROWTH).any() or ("cached" in name and figures[0] >= OPEN_SECONDS):
            missed.append(name)
    print(f"Missed: {', '.join(missed)}" if missed else "All targets met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
