"""Compare iCaRL's accuracy with Avalanche's, on the same examples.

    python benchmarks/icarl.py /path/to/avalanche/python results.csv

Split-MNIST has 1,000 training examples a task here, and a memory of 240. Both libraries make 5 passes over each task
and the memory together, in batches of 40, and then predict all test examples by the nearest class mean.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import mindgap
from mindgap.data.sources import load_dataset
from mindgap.support.process import data_root

EXAMPLES_PER_CLASS = 500
MEMORY_SIZE = 240  # It divides evenly among 2, 4, 6, 8 and 10 classes, which the libraries would round differently.
BATCH_SIZE = 40
EPOCHS = 5
LR = 0.1


def write_examples(path: Path) -> None:
    """Save the first training examples of each digit, and all test examples."""
    mnist = load_dataset("mnist", data_root(None), allow_sample=False)
    by_digit = [np.flatnonzero(~mnist.is_test & (mnist.labels == digit)) for digit in range(10)]
    train = np.concatenate([indices[:EXAMPLES_PER_CLASS] for indices in by_digit])
    inputs = mnist.inputs.reshape(len(mnist.labels), -1).astype(np.float32) / 255
    test = mnist.is_test
    np.savez(path, x_train=inputs[train], y_train=mnist.labels[train], x_test=inputs[test], y_test=mnist.labels[test])


def run_mindgap(examples: Path, seed: int) -> float:
    """Return the final accuracy of our iCaRL."""
    pool_sizes = [2 * EXAMPLES_PER_CLASS] + [2 * EXAMPLES_PER_CLASS + MEMORY_SIZE] * 4
    steps = [EPOCHS * size // BATCH_SIZE for size in pool_sizes]
    overrides = [
        *f"strategy=icarl benchmark=folder data.path={examples} benchmark.shuffle_classes=false seed={seed}".split(),
        *f"model=mlp model.hidden=[400] lr={LR} batch_size={BATCH_SIZE} memory_size={MEMORY_SIZE}".split(),
        *["eval.every=1000", "eval.dense=0", "logger=none"],
        f"steps={steps}",
    ]
    return mindgap.train(overrides, examples.parent / f"run{seed}").metrics["final_acc"]


def main() -> None:
    """Run each seed in both libraries, and write the results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter of an environment with avalanche-lib")
    parser.add_argument("results", type=Path, help="the CSV file to write")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        examples = Path(folder, "examples.npz")
        write_examples(examples)
        for seed in options.seeds:
            arguments = (
                Path(__file__).with_name("avalanche_icarl.py"),
                examples,
                seed,
                MEMORY_SIZE,
                BATCH_SIZE,
                EPOCHS,
                LR,
            )
            their_accuracy = float(subprocess.check_output([options.python, *map(str, arguments)]).split()[-1])
            rows.append({"seed": seed, "accuracy": run_mindgap(examples, seed), "their_accuracy": their_accuracy})
    results = pd.DataFrame(rows).round(2)
    results.to_csv(options.results, index=False)
    print(results.drop(columns="seed").agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    main()
