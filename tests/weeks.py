"""Weekly batches of small images, and the commands that deal with them."""

from pathlib import Path

import numpy as np
from helpers import Finished
from PIL import Image

from mindgap.cli.main import run_command

COLOURS = {"cat": (200, 40, 40), "dog": (40, 200, 40), "owl": (40, 40, 200), "eel": (200, 200, 40)}
QUIET = ["logger=none", "accelerator=cpu", "batch_size=16", "replay_size=16", "memory_size=24", "eval.dense=3"]


def write_week(folder, classes=("cat", "dog", "owl"), count=30, labels=None):
    """Each folder has noise of its own. `labels` files some classes' images under other names."""
    rng = np.random.default_rng(list(str(folder).encode()))
    for name in classes:
        place = Path(folder, (labels or {}).get(name, name))
        place.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = np.array(COLOURS[name]) + rng.integers(-40, 40, (6, 6, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{name}{number}.png")


def adopted(folder="w0"):
    """A model trained elsewhere, adopted with its data."""
    write_week("weeks/first", count=40)
    write_week("weeks/second", count=40)
    common = ["train", "benchmark=folder", "data.path=weeks", *QUIET]
    trained = ["model=mlp", "model.hidden=[16]", "steps=40", "lr=0.1", "hydra.run.dir=elsewhere"]
    assert run_command([*common, *trained]) == 0
    assert run_command([*common, "init=elsewhere", "steps=0", f"hydra.run.dir={folder}"]) == 0
    return Finished(folder)


def update(run, data, out, *overrides):
    assert run_command(["update", run, data, "--out", out, *overrides]) == 0
    return Finished(out)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}
