"""Twenty weekly updates of a small ResNet on generated images: their time and size, and `check` on 10,000 test rows."""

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

WEEKS, TRAIN_ROWS, TEST_ROWS, SHAPE = 20, 400, 500, (3, 16, 16)


def write_week(path: Path, week: int) -> None:
    labels = np.arange(TRAIN_ROWS + TEST_ROWS) % 10
    patterns = np.random.default_rng(0).integers(0, 60, (10, *SHAPE))
    images = patterns[labels] + np.random.default_rng([1, week]).integers(0, 190, (len(labels), *SHAPE))
    np.savez(path, x=images.astype(np.uint8), y=labels, split=["train"] * TRAIN_ROWS + ["test"] * TEST_ROWS)


def quietly(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        code = run_command(list(map(str, arguments)))
    if code:
        sys.exit(messages.getvalue())


def main(root: Path) -> None:
    write_week(data := root / "week0.npz", 0)
    first = ["benchmark=folder", "benchmark.task_count=1", "model=resnet18", "model.width=4", "memory_size=200"]
    quietly("train", *first, f"data.path={data}", "steps=60", "eval.dense=0", "logger=none", f"hydra.run.dir={root}/0")
    print(f"A week's test rows take {TEST_ROWS * np.prod(SHAPE) / 1e6:.2f} MB.\nupdate  training  evaluation  folder")
    for week in range(1, WEEKS + 1):
        write_week(data := root / f"week{week}.npz", week)
        quietly("update", root / str(week - 1), data, "--out", folder := root / str(week))
        if week in (2, 10, WEEKS):
            seconds = json.loads((folder / "summary.json").read_text())["seconds"]
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            print(
                f"{week:6}{seconds['training']:8.2f} s{seconds['evaluation']:10.2f} s{size / 1e6:6.2f} MB", flush=True
            )
    started = time.perf_counter()
    check = [sys.executable, "-m", "mindgap", "check", folder, "--no-explain"]
    verdict = subprocess.run(check, capture_output=True, text=True).stdout.split()[0].rstrip(":")
    print(f"check on {(WEEKS + 1) * TEST_ROWS:,} test rows: {time.perf_counter() - started:.1f} s ({verdict})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
