"""The share of a small run from Python that goes to configuration: all outside `fit`, and building the parts."""

import contextlib
import io
import os
import tempfile
import time
from statistics import median

import numpy as np

import mindgap
from mindgap.config import parts
from mindgap.run import fit

SMALL = "benchmark=folder data.path=rows.npz model=mlp model.hidden=[24,24] steps=12 logger=none threads=1"
STRATEGIES, SEEDS = ("er", "lpr", "aar", "steady"), 4
seconds = {"fit": 0.0, "parts": 0.0}


def clock(module, name, key):
    function = getattr(module, name)

    def clocked(*args, **kwargs):
        started = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[key] += time.process_time() - started

    setattr(module, name, clocked)


def run(strategy, seed):
    """The CPU seconds of one run, and those of them that configure it."""
    seconds.update(fit=0.0, parts=0.0)
    started = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        mindgap.train([*SMALL.split(), f"strategy={strategy}", f"seed={seed}"])
    total = time.process_time() - started
    return total, total - seconds["fit"] + seconds["parts"]


if __name__ == "__main__":
    clock(fit, "fit", "fit")
    clock(parts, "instantiate", "parts")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        np.savez("rows.npz", x=np.random.default_rng(0).normal(size=(300, 6)), y=np.arange(300) % 4)
        run("finetune", 0)  # pays for the imports
        first = [run(strategy, 0) for strategy in STRATEGIES]
        later = [run(strategy, seed) for seed in range(1, SEEDS) for strategy in STRATEGIES]
    for name, runs in (("first run of a strategy", first), ("later runs", later)):
        total, own = map(median, zip(*runs, strict=True))
        print(f"{name}: {total:.2f} s, of which {own:.2f} s ({own / total:.0%}) configure it")
