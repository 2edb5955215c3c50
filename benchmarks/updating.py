"""Measure the time and the folder size of twenty weekly updates of a small ResNet, and then time `mindgap check`.

The images are generated. By the last week, there are about 10,000 test examples.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mindgap.cli.main import run_command

WEEK_COUNT = 20
REPORTED_WEEKS = (2, 10, WEEK_COUNT)
TRAIN_SIZE = 400  # examples a week
TEST_SIZE = 500
CLASS_COUNT = 10
IMAGE_SHAPE = (3, 16, 16)
FIRST_RUN_OVERRIDES = [
    "benchmark=folder",
    "benchmark.task_count=1",
    "model=resnet18",
    "model.width=4",
    "memory_size=200",
    "steps=60",
    "eval.dense=0",
    "logger=none",
]


def write_week(root: Path, week: int) -> Path:
    """Write one week's images, which are a fixed pattern for each class plus fresh noise, and return the file."""
    labels = np.arange(TRAIN_SIZE + TEST_SIZE) % CLASS_COUNT
    patterns = np.random.default_rng(0).integers(0, 60, (CLASS_COUNT, *IMAGE_SHAPE))
    noise = np.random.default_rng([1, week]).integers(0, 190, (len(labels), *IMAGE_SHAPE))
    images = (patterns[labels] + noise).astype(np.uint8)
    path = root / f"week{week}.npz"
    np.savez(path, x=images, y=labels, split=np.repeat(["train", "test"], [TRAIN_SIZE, TEST_SIZE]))
    return path


def run_quietly(*arguments: object) -> None:
    """Run a mindgap command in this process without its output. If it fails, exit with its messages."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        exit_code = run_command(list(map(str, arguments)))
    if exit_code:
        sys.exit(messages.getvalue())


def print_update_cost(week: int, run: Path) -> None:
    """Print an update's seconds of training and of evaluation, and the size of its folder."""
    seconds = json.loads((run / "summary.json").read_text())["seconds"]
    megabytes = sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / 1e6
    print(f"{week:6}{seconds['training']:8.2f} s{seconds['evaluation']:10.2f} s{megabytes:6.2f} MB", flush=True)


def print_check_time(run: Path) -> None:
    """Print the seconds that `mindgap check` takes on the run, with start-up, and its verdict."""
    command = [sys.executable, "-m", "mindgap", "check", run, "--no-explain"]
    started = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True).stdout
    seconds = time.perf_counter() - started
    verdict = output.split()[0].rstrip(":")
    print(f"check on {(WEEK_COUNT + 1) * TEST_SIZE:,} test examples: {seconds:.1f} s ({verdict})")


def main(root: Path) -> None:
    """Train a first model in the folder `root`, update it week by week, and check the last update."""
    run_quietly("train", *FIRST_RUN_OVERRIDES, f"data.path={write_week(root, 0)}", f"hydra.run.dir={root}/0")
    print(f"A week's test examples take {TEST_SIZE * np.prod(IMAGE_SHAPE) / 1e6:.2f} MB.")
    print("update  training  evaluation  folder")
    for week in range(1, WEEK_COUNT + 1):
        run = root / str(week)
        run_quietly("update", root / str(week - 1), write_week(root, week), "--out", run)
        if week in REPORTED_WEEKS:
            print_update_cost(week, run)
    print_check_time(root / str(WEEK_COUNT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
