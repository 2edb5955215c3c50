"""Time `mindgap compare` on three tables of a million rows, each in a different order. Fail at 20 seconds or 2 GB."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROW_COUNT = 1_000_000
CLASS_COUNT = 77
MODEL_ERROR_RATE = 0.02
MAX_SECONDS = 20
MAX_GIGABYTES = 2


def write_table(path: Path, column: str, labels: np.ndarray, error_rate: float, rng: np.random.Generator) -> None:
    """Write a shuffled CSV file of ids and classes, in which about the fraction `error_rate` differ from `labels`."""
    is_wrong = rng.random(ROW_COUNT) < error_rate
    classes = np.where(is_wrong, (labels + 1) % CLASS_COUNT, labels).tolist()
    with path.open("w") as file:
        file.write(f"id,{column}\n")
        file.writelines(f"ticket-{row},intent_{classes[row]}\n" for row in rng.permutation(ROW_COUNT).tolist())


def main() -> int:
    """Print the time and the peak memory of the comparison, and return 1 if either is over its limit."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASS_COUNT, size=ROW_COUNT)
    with tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder, "labels.csv"), "label", labels, 0, rng)
        write_table(Path(folder, "old.csv"), "prediction", labels, MODEL_ERROR_RATE, rng)
        write_table(Path(folder, "new.csv"), "prediction", labels, MODEL_ERROR_RATE, rng)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mindgap", "compare", "old.csv", "new.csv", "labels.csv"], cwd=folder)
        seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{ROW_COUNT:,} rows: {seconds:.1f} s, {gigabytes:.2f} GB")
    return int(seconds >= MAX_SECONDS or gigabytes >= MAX_GIGABYTES)


if __name__ == "__main__":
    sys.exit(main())
