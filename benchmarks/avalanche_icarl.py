"""Avalanche's half of icarl.py. It prints the final accuracy in percent, and does not import mindgap.

/path/to/avalanche/python benchmarks/avalanche_icarl.py EXAMPLES SEED MEMORY_SIZE BATCH_SIZE EPOCHS LR
"""

import sys

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as make_dataset
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import ICaRL, plugins
from torch import nn

CLASS_COUNT = 10


def main(examples: str, seed: int, memory_size: int, batch_size: int, epochs: int, lr: float) -> None:
    """Train on five tasks of two digits, and print the mean accuracy over the tasks."""
    torch.manual_seed(seed)
    arrays = {name: torch.from_numpy(array) for name, array in np.load(examples).items()}
    train, test = (make_dataset(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test"))
    benchmark = nc_benchmark(train, test, n_experiences=5, task_labels=False, shuffle=False)

    backbone = nn.Sequential(nn.Linear(784, 400), nn.ReLU())
    head = nn.Linear(400, CLASS_COUNT)
    # Avalanche takes the mean over the classes where the paper takes the sum, so its rate has to be that much higher.
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], CLASS_COUNT * lr)
    strategy = ICaRL(
        feature_extractor=backbone,
        classifier=head,
        optimizer=optimizer,
        memory_size=memory_size,
        buffer_transform=None,
        fixed_memory=True,
        train_mb_size=batch_size,
        train_epochs=epochs,
        eval_mb_size=1000,
        evaluator=plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    )
    for task in benchmark.train_stream:
        strategy.train(task, eval_streams=[])
    accuracies = strategy.eval(benchmark.test_stream)
    print(100 * np.mean([value for name, value in accuracies.items() if "eval_phase" in name]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:6]), float(sys.argv[6]))
