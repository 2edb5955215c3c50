"""Time a run with mindgap's search for minima against Avalanche, which evaluates after every update instead.

    python benchmarks/search_speed.py /path/to/avalanche/python [OVERRIDE ...]

Both do joint training on Rotated MNIST, with the same initial weights, the same batches, and the full test sets.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import mindgap
from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

COMMON_OVERRIDES = [
    "strategy=joint",
    "lr=0.1",
    "steps=[100,150,200,250]",
    "eval.search_budget=null",
    "data.allow_sample=false",
    "logger=none",
    "accelerator=cpu",
]


def export_work(overrides: list[str]) -> dict[str, object]:
    """Return all that Avalanche needs to repeat a run, with each task's examples in the order of mindgap's batches."""
    strategy, data = assemble(Planner().plan(Composer().resolve_config(overrides)))
    work: dict = {
        "weights": [weight.detach() for weight in strategy.model.parameters()],
        "lr": strategy.lr,
        "train": [],
        "test": [],
        "batch_sizes": [],
    }
    for task, (start, end) in enumerate(zip(data.timeline.starts, data.timeline.ends, strict=True), start=1):
        batches = [strategy.stream(data.context, step)[0] for step in range(start, end)]  # the incoming indices
        work["batch_sizes"].append(len(batches[0]))
        work["train"].append(data.train.fetch(np.concatenate(batches)))
        work["test"].append(data.test.fetch(data.test.rows(task)))
    return work


def main(avalanche_python: str, extra_overrides: list[str]) -> None:
    """Make the run in both libraries, and print the drops that they find and their times."""
    overrides = [*COMMON_OVERRIDES, *extra_overrides]
    with tempfile.TemporaryDirectory() as folder:
        run = mindgap.train(overrides, f"{folder}/run")
        work_file = f"{folder}/work.pt"
        log_file = f"{folder}/log.csv"
        torch.save(export_work(overrides), work_file)
        script = Path(__file__).with_name("avalanche_every_step.py")
        their_seconds = float(subprocess.check_output([avalanche_python, script, work_file, log_file]).split()[-1])
        their_metrics = mindgap.metrics_from_csv(log_file)
    our_seconds = run.summary["seconds"]["loop"]
    for name, metrics, seconds in (("mindgap", run.metrics, our_seconds), ("Avalanche", their_metrics, their_seconds)):
        print(f"{name:10} worst drop {metrics['worst_drop']:.2f}  min-ACC {metrics['min_acc']:.2f}  {seconds:.1f} s")
    print(f"mindgap is {their_seconds / our_seconds:.1f} times as fast.")


if __name__ == "__main__":
    main(avalanche_python=sys.argv[1], extra_overrides=sys.argv[2:])
