"""Compare the accuracy and the speed of each baseline with Avalanche's, on the same examples.

    python benchmarks/baselines.py /path/to/avalanche/python results.csv

Five tasks of 1,000 examples arrive once, in batches of 10. After every update, each task so far is evaluated on 1,000
test examples. Runs that are already in the results file are skipped.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import mindgap
from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

TASK_COUNT = 5
STEPS_PER_TASK = 100
COMMON_OVERRIDES = [
    "benchmark=split_mnist",
    f"steps={STEPS_PER_TASK}",
    "batch_size=10",
    "replay_size=10",
    "eval.every=1",
    "eval.rows=1000",
    "logger=none",
    "data.allow_sample=false",
    "accelerator=cpu",
]


class Setup(NamedTuple):
    """The tasks, the model and the settings with which one method runs in both libraries."""

    cut: str  # how MNIST is split into tasks
    hidden: list[int]  # the widths of the MLP's hidden layers
    lr: float
    mindgap_overrides: str
    avalanche_arguments: dict[str, float]


# The first three fields of a Setup. Without replay, every method forgets the old classes of Split-MNIST, so the methods
# that do not replay get Permuted MNIST.
SPLIT = ("class", [400], 0.05)
PERMUTED = ("permutation", [256, 256], 0.1)
METHODS = {
    "derpp": Setup(*SPLIT, "memory=finished", {"mem_size": 500, "batch_size_mem": 10}),
    "mir": Setup(*SPLIT, "memory=balanced", {"mem_size": 500, "batch_size_mem": 10, "subsample": 50}),
    "agem": Setup(
        *PERMUTED, "memory_size=1000 parts.agem.rows=256", {"patterns_per_experience": 250, "sample_size": 256}
    ),
    "gem": Setup(*PERMUTED, "memory_size=1000", {"patterns_per_experience": 250, "memory_strength": 0.5}),
    "ewc": Setup(*PERMUTED, "parts.ewc.strength=10", {"ewc_lambda": 50}),
    "lwf": Setup(*PERMUTED, "", {"alpha": 1, "temperature": 2}),
    "finetune": Setup(*PERMUTED, "", {}),
}


def export_tasks(overrides: list[str]) -> dict[str, list[tuple[torch.Tensor, torch.Tensor]]]:
    """Return the inputs and labels that mindgap trains and tests on with these overrides, by split and task."""
    _, data = assemble(Planner().plan(Composer().resolve_config(overrides)))
    batches = [data.context.order.incoming(data.timeline.before(step)) for step in range(TASK_COUNT * STEPS_PER_TASK)]
    indices_by_task = np.split(np.concatenate(batches), TASK_COUNT)
    return {
        "train": [data.train.fetch(indices) for indices in indices_by_task],
        "test": [data.test.fetch(data.test.rows(task)) for task in range(1, TASK_COUNT + 1)],
    }


def run_in_both_libraries(method: str, seed: int, avalanche_python: str) -> dict[str, float]:
    """Return the final accuracy and the seconds of one run in mindgap, and of the same run in Avalanche."""
    setup = METHODS[method]
    overrides = [
        *COMMON_OVERRIDES,
        *setup.mindgap_overrides.split(),
        f"strategy={method}",
        f"seed={seed}",
        f"lr={setup.lr}",
        f"benchmark.cut={setup.cut}",
        f"model.hidden={setup.hidden}",
    ]
    tasks = export_tasks(overrides)
    with tempfile.TemporaryDirectory() as folder:
        run = mindgap.train(overrides, f"{folder}/run")
        tasks_file = f"{folder}/tasks.pt"
        torch.save(tasks, tasks_file)
        script = Path(__file__).with_name("avalanche_loop.py")
        command = [avalanche_python, str(script), method, str(seed), tasks_file, json.dumps(setup._asdict())]
        their_accuracy, their_seconds = subprocess.check_output(command).split()[-2:]
    return {
        "accuracy": run.metrics["final_acc"],
        "seconds": run.summary["seconds"]["loop"],
        "their_accuracy": float(their_accuracy),
        "their_seconds": float(their_seconds),
    }


def main() -> None:
    """Make the runs that the results file lacks, and print each method's mean and standard deviation."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter of an environment with avalanche-lib and quadprog")
    parser.add_argument("results", type=Path, help="the CSV file to add the results to")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    options = parser.parse_args()

    rows = pd.read_csv(options.results).to_dict("records") if options.results.exists() else []
    for seed, method in product(options.seeds, options.methods):
        if any(row["method"] == method and row["seed"] == seed for row in rows):
            continue
        rows.append({"method": method, "seed": seed} | run_in_both_libraries(method, seed, options.python))
        pd.DataFrame(rows).round(2).to_csv(options.results, index=False)
    print(pd.DataFrame(rows).drop(columns="seed").groupby("method", sort=False).agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    main()
