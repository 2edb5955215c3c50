"""A run with the search, beside Avalanche evaluating after every update, with the same first weights and batches.

    python benchmarks/search_speed.py /path/to/its/python [OVERRIDE ...]

The work is joint training on Rotated MNIST, with the full test sets."""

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

COMMON = "strategy=joint lr=0.1 steps=[100,150,200,250] eval.search_budget=null data.allow_sample=false logger=none"


def describe_work(overrides: list[str]) -> dict[str, object]:
    """Each task's examples in the order in which mindgap trains on them, and all else that the other side needs."""
    strategy, data = assemble(Planner().plan(Composer().request(overrides)))
    work: dict = {"weights": [weight.detach() for weight in strategy.model.parameters()], "lr": strategy.lr}
    work |= {"train": [], "test": [], "batch_sizes": []}
    for task, (start, end) in enumerate(zip(data.timeline.starts, data.timeline.ends, strict=True), start=1):
        batches = [strategy.stream(data.context, step)[0] for step in range(start, end)]
        work["batch_sizes"].append(len(batches[0]))
        work["train"].append(data.train.fetch(np.concatenate(batches)))
        work["test"].append(data.test.fetch(data.test.rows(task)))
    return work


def main() -> None:
    python, overrides = sys.argv[1], [*COMMON.split(), "accelerator=cpu", *sys.argv[2:]]
    with tempfile.TemporaryDirectory() as folder:
        run = mindgap.train(overrides, f"{folder}/run")
        torch.save(describe_work(overrides), f"{folder}/work.pt")
        command = [
            python,
            Path(__file__).with_name("avalanche_every_step.py"),
            f"{folder}/work.pt",
            f"{folder}/log.csv",
        ]
        their_seconds = float(subprocess.check_output(command).split()[-1])
        their_metrics = mindgap.metrics_from_csv(f"{folder}/log.csv")
    our_seconds = run.summary["seconds"]["loop"]
    for name, metrics, seconds in (("mindgap", run.metrics, our_seconds), ("Avalanche", their_metrics, their_seconds)):
        print(f"{name:10} worst drop {metrics['worst_drop']:.2f}  min-ACC {metrics['min_acc']:.2f}  {seconds:.1f} s")
    print(f"mindgap is {their_seconds / our_seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
