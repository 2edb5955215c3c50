"""Each baseline beside Avalanche's, on the same rows, with a look after every update. It goes on where it stopped.

    python benchmarks/baselines.py /path/to/its/python results.csv

Five tasks of 1,000 rows arrive once, in batches of 10, and each is scored on 1,000 test rows."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import mindgap
from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

COMMON = "benchmark=split_mnist steps=100 batch_size=10 replay_size=10 eval.every=1 eval.rows=1000 logger=none"
COMMON += " data.allow_sample=false accelerator=cpu"
SPLIT, PERMUTED = {"cut": "class", "hidden": [400], "lr": 0.05}, {"cut": "permutation", "hidden": [256, 256], "lr": 0.1}
# Without replay, the classes of Split-MNIST are lost whatever the method, so those methods get permutations.
METHODS = {
    "derpp": SPLIT | {"ours": "memory=finished", "theirs": {"mem_size": 500, "batch_size_mem": 10}},
    "mir": SPLIT | {"ours": "memory=balanced", "theirs": {"mem_size": 500, "batch_size_mem": 10, "subsample": 50}},
    "agem": PERMUTED
    | {"ours": "memory_size=1000 parts.agem.rows=256", "theirs": {"patterns_per_experience": 250, "sample_size": 256}},
    "gem": PERMUTED | {"ours": "memory_size=1000", "theirs": {"patterns_per_experience": 250, "memory_strength": 0.5}},
    "ewc": PERMUTED | {"ours": "parts.ewc.strength=10", "theirs": {"ewc_lambda": 50}},
    "lwf": PERMUTED | {"ours": "", "theirs": {"alpha": 1, "temperature": 2}},
    "finetune": PERMUTED | {"ours": "", "theirs": {}},
}


def both_sides(method: str, seed: int, python: str) -> dict[str, float]:
    own = METHODS[method]
    overrides = [*f"{COMMON} {own['ours']} strategy={method} seed={seed} lr={own['lr']}".split()]
    overrides += [f"benchmark.cut={own['cut']}", f"model.hidden={own['hidden']}"]
    data = assemble(Planner().plan(Composer().request(overrides)))[1]
    arriving = np.concatenate([data.context.order.incoming(data.timeline.before(step)) for step in range(500)])
    tasks = {"train": [data.train.fetch(rows) for rows in np.split(arriving, 5)]}
    tasks["test"] = [data.test.fetch(data.test.rows(task)) for task in range(1, 6)]
    with tempfile.TemporaryDirectory() as folder:
        run = mindgap.train(overrides, f"{folder}/run")
        torch.save(tasks, file := f"{folder}/tasks.pt")
        command = [python, str(Path(__file__).with_name("avalanche_loop.py")), method, str(seed), file, json.dumps(own)]
        accuracy, seconds = map(float, subprocess.check_output(command).split()[-2:])
    ours = {"accuracy": run.metrics["final_acc"], "seconds": run.summary["seconds"]["loop"]}
    return ours | {"their_accuracy": accuracy, "their_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter of an environment with avalanche-lib and quadprog")
    parser.add_argument("results", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    options = parser.parse_args()
    rows = pd.read_csv(options.results).to_dict("records") if options.results.exists() else []
    for seed, method in ((seed, method) for seed in options.seeds for method in options.methods):
        if not any((row["method"], row["seed"]) == (method, seed) for row in rows):
            rows.append({"method": method, "seed": seed} | both_sides(method, seed, options.python))
            pd.DataFrame(rows).round(2).to_csv(options.results, index=False)
    print(pd.DataFrame(rows).drop(columns="seed").groupby("method", sort=False).agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    main()
