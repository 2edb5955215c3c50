"""Feature vectors in .npz files, and a deployed model of them."""

import json
from pathlib import Path

import numpy as np
from weeks import QUIET

import mindgap
from mindgap.cli.main import run_command

MEANS = 4 * np.eye(8)


def write(name, classes=range(4), count=1200, shift=0, seed=0, labels=None):
    """Well-separated vectors. `shift` moves each class that far towards the next."""
    rng, truth = np.random.default_rng([seed, *name.encode()]), np.resize(list(classes), count)
    rows = MEANS[truth] + shift * (MEANS[(truth + 1) % 4] - MEANS[truth]) + rng.normal(0, 0.6, (count, 8))
    rows[:, 7] += 6 * shift
    np.savez(name, x=rows.astype(np.float32), y=truth if labels is None else labels(truth))


def adopt(known=range(4), given=None, *more):
    write("all.npz", known)
    write("old.npz", given or known)
    common = ["benchmark=folder", *QUIET[:4], "eval.dense=0"]
    training = ["model=mlp", "model.hidden=[16]", "benchmark.task_count=1", "steps=80", "strategy=finetune"]
    mindgap.train([*common, *training, "data.path=all.npz"], folder="first")
    mindgap.train([*common, "data.path=old.npz", "init=first", "steps=0", *more], folder="w0")


def checked(run, *flags):
    code = run_command(["check", run, *flags])
    return code, json.loads(Path(run, "check.json").read_text("utf-8"))
