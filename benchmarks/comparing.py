"""Time `mindgap compare` on a million examples, with three slice columns and two metrics. Fail at 30 seconds or 2 GB.

Each of the three tables has its rows in another order. The time and memory are those of the whole command.
"""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

EXAMPLE_COUNT = 1_000_000
SLICE_COUNTS = {"country": 40, "device": 5, "plan": 3}
MAX_SECONDS = 30
MAX_GIGABYTES = 2
FLAGS_BY_CASE = {
    "77 classes": ["--metric", "precision,f1"],
    "probabilities": ["--score", "score", "--metric", "auroc,precision"],
    "regression": ["--max-measure-drop", "mae=0.1,rmse=0.1"],
}


def write_tables(case: str, folder: Path) -> None:
    """Write the labels and two equally good models' outputs, as CSV and as Parquet."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    numbers = rng.normal(size=EXAMPLE_COUNT)

    def to_class_names(values: np.ndarray) -> pd.Series:
        return "intent_" + pd.Series((np.abs(values) * 30).astype(int) % 77).astype(str)

    def model_outputs() -> dict[str, object]:
        estimates = numbers + rng.normal(0, 0.5, EXAMPLE_COUNT) * (rng.random(EXAMPLE_COUNT) < 0.02)
        if case == "probabilities":
            return {"score": 1 / (1 + np.exp(2 - estimates))}
        return {"prediction": to_class_names(estimates) if case == "77 classes" else estimates}

    labels = {"77 classes": to_class_names(numbers), "probabilities": (numbers > 2).astype(int), "regression": numbers}
    slices = {
        name: name + pd.Series(rng.integers(count, size=EXAMPLE_COUNT)).astype(str)
        for name, count in SLICE_COUNTS.items()
    }
    ids = "ticket-" + pd.Series(range(EXAMPLE_COUNT)).astype(str)
    tables = {"labels": {"label": labels[case], **slices}, "old": model_outputs(), "new": model_outputs()}
    for name, columns in tables.items():
        table = pd.DataFrame({"id": ids, **columns}).sample(frac=1, random_state=rng)
        table.to_csv(folder / f"{name}.csv", index=False)
        table.to_parquet(folder / f"{name}.parquet", index=False)


def time_comparison(folder: Path, suffix: str, flags: list[str]) -> tuple[float, float]:
    """Run the command, and return its seconds and its peak memory in gigabytes."""
    tables = [f"{name}.{suffix}" for name in ("old", "new", "labels")]
    command = [sys.executable, "-m", "mindgap", "compare", *tables, "--slice", ",".join(SLICE_COUNTS), *flags]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1, 3):
        raise RuntimeError(f"{command} gave no verdict.")
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def main() -> int:
    """Print the time and the peak memory of each comparison, and return 1 if any is over its limit."""
    is_over_limit = False
    for case, flags in FLAGS_BY_CASE.items():
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak memory starts at its parent's, so this process must stay small.
            with get_context("spawn").Pool(1) as pool:
                pool.apply(write_tables, (case, Path(folder)))
            for suffix in ("csv", "parquet"):
                seconds, gigabytes = time_comparison(Path(folder), suffix, flags)
                print(f"{case}, {suffix}: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)
                is_over_limit |= seconds >= MAX_SECONDS or gigabytes >= MAX_GIGABYTES
    return int(is_over_limit)


if __name__ == "__main__":
    sys.exit(main())
