"""`mindgap compare` on three tables of a million rows, each in its own order. Fails at 20 seconds or 2 GB."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, CLASSES = 1_000_000, 77

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=ROWS)
    with tempfile.TemporaryDirectory() as folder:
        for name, heading, wrong in (("labels", "label", 0), ("old", "prediction", 0.02), ("new", "prediction", 0.02)):
            values = np.where(rng.random(ROWS) < wrong, (labels + 1) % CLASSES, labels).tolist()
            with Path(folder, f"{name}.csv").open("w") as file:
                file.write(f"id,{heading}\n")
                file.writelines(f"ticket-{row},intent_{values[row]}\n" for row in rng.permutation(ROWS).tolist())
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mindgap", "compare", "old.csv", "new.csv", "labels.csv"], cwd=folder)
        seconds, gigabytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{ROWS:,} rows: {seconds:.1f} s, {gigabytes:.2f} GB")
    sys.exit(seconds >= 20 or gigabytes >= 2)
