"""Measure how closely the search for minima matches a full evaluation at every step after a task switch.

    python benchmarks/searching.py results.csv

Each case is trained once with each kind of evaluation, with its position in `CASES` as the seed. The search's constants
were chosen on other runs, with seed 100. Cases that are already in the results file are skipped.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import mindgap

COMMON_OVERRIDES = "logger=none accelerator=cpu data.allow_sample=false"
ROTATED = "benchmark=rotated_mnist tasks=2"
SPLIT = "benchmark=split_mnist eval.rows=500"
RESNET = "benchmark=cifar100_lite model.width=20 tasks=3 steps=400"
CASES = [
    f"{ROTATED} strategy=lpr lr=0.5 omega=0.01",
    f"{SPLIT} strategy=er",
    f"{RESNET} strategy=er",
    f"{ROTATED} strategy=joint lr=0.5",
    f"{SPLIT} strategy=lpr_online",
    f"{RESNET} strategy=angular scale=10",
    f"{ROTATED} strategy=steady",
    f"{SPLIT} strategy=steady",
    f"{RESNET} strategy=er readouts=[ema]",
    f"{ROTATED} strategy=lpr_online",
    f"{SPLIT} strategy=ncm",
    f"{RESNET} strategy=ncm",
    f"{ROTATED} strategy=er lr=0.1",
    f"{SPLIT} strategy=ace",
    f"{RESNET} strategy=ace",
    f"{ROTATED} strategy=lpr_released lr=1 omega=0.1",
    f"{SPLIT} strategy=derpp",
    f"{SPLIT} strategy=lpr readouts=[ema]",
    f"{SPLIT} strategy=mir",
    "benchmark=cifar100_lite tasks=2 steps=300 strategy=aar s_min=5 s_max=10",
]


def compare_with_full_evaluation(case: str, seed: int) -> dict[str, object]:
    """Train one case with the search and with an evaluation at every step, and return its row of the results.

    A `_miss` column is the difference between the two in percentage points, for the read-out where it is largest.
    """
    overrides = f"{COMMON_OVERRIDES} {case} seed={seed}".split()
    with tempfile.TemporaryDirectory() as folder:
        searched = mindgap.train([*overrides, "eval.search_budget=null"], f"{folder}/searched").summary
        reference = mindgap.train([*overrides, "eval.every=1", "eval.search=false"], f"{folder}/reference").summary
        test_examples = pd.read_csv(f"{folder}/reference/history.csv")["total"].min()
    row = {"case": case, "seed": seed, "test_examples": test_examples, "status": searched["status"]}
    for metric in ("worst_drop", "min_acc"):
        row[metric] = reference["metrics"][metric]
        row[f"{metric}_miss"] = max(
            abs(metrics[metric] - reference["by_readout"][readout][metric])
            for readout, metrics in searched["by_readout"].items()
        )
    return row | {"percent_scored": 100 * searched["search"]["share"]}


def main() -> None:
    """Run the cases that the results file lacks, and print all results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the CSV file to add the results to")
    path = parser.parse_args().results

    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for seed, case in enumerate(CASES):
        if not any(row["case"] == case for row in rows):
            rows.append(compare_with_full_evaluation(case, seed))
            pd.DataFrame(rows).round(3).to_csv(path, index=False)
    print(pd.DataFrame(rows).to_string())


if __name__ == "__main__":
    main()
