"""What several test files share."""

import gzip
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mindgap.data.readers.mnist import FILES
from mindgap.models.checkpoint_file import Checkpoint
from mindgap.models.importer import import_weights
from mindgap.store.folder import read_history
from mindgap.store.tensors import load_checkpoint

ROOT = Path(__file__).parents[1]
PLUGINS = ["--config-dir", str(ROOT / "tests" / "plugins")]
EXAMPLE_PLUGINS = ["--config-dir", str(ROOT / "examples" / "plugins")]
SMALL = ["steps=12", "tasks=2", "batch_size=16", "replay_size=16", "memory_size=60", "logger=none", "accelerator=cpu"]


class Finished:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.summary = json.loads((self.folder / "summary.json").read_text())
        self.metrics = self.summary["metrics"]
        self.history = read_history(self.folder / "history.csv")

    @staticmethod
    def small(*overrides):
        keys = {override.partition("=")[0] for override in overrides}
        narrow = [] if any(key.startswith("model") for key in keys) else ["model=mlp", "model.hidden=[24,24]"]
        return [default for default in SMALL if default.partition("=")[0] not in keys] + narrow + list(overrides)

    @property
    def weights(self):
        return torch.load(self.folder / "model.pt")["live_state_dict"]

    def same_weights(self, other):
        theirs = other.weights
        return all(torch.equal(value, theirs[key]) for key, value in self.weights.items())


def command(*arguments):
    return [sys.executable, "-m", "mindgap", *map(str, arguments)]


def call(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=240, **options)


def idx_bytes(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(folder, train, test, zipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(FILES, (*train, *test), strict=True):
        content = idx_bytes(array)
        (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(content) if zipped else content)


def write_images(root, folders, count=5, size=8, suffix="png"):
    """Noisy images whose colour follows from the name of their class."""
    rng = np.random.default_rng(0)
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        colour = np.random.default_rng(list(Path(folder).name.encode())).integers(0, 200, 3)
        for number in range(count):
            pixels = colour + rng.integers(0, 50, (size, size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / folder / f"{number}.{suffix}")
    return root


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def load_initial(network, path, names=None, **options):
    import_weights(network, Checkpoint.from_content(path, load_checkpoint(path)), names, **options)
