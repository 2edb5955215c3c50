"""Avalanche's half of search_speed.py: train, and evaluate every task so far after every update.

    /path/to/avalanche/python benchmarks/avalanche_every_step.py WORK_FILE LOG_FILE

WORK_FILE holds the initial weights and the examples, as tensors. The script writes each step's accuracies to LOG_FILE,
and prints the seconds that training and evaluation took. It needs avalanche-lib, and does not import mindgap.
"""

import csv
import sys
import time

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as make_dataset
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive, plugins
from torch import nn


class EvaluateEveryStep(plugins.SupervisedPlugin):
    """Evaluates the tasks so far after every update, and keeps the accuracies as the rows of a table."""

    def __init__(self, test_stream) -> None:
        super().__init__()
        self.test_stream = test_stream
        self.step = 0
        self.task = 0  # the task that is being trained, counted from 1
        self.log = [("step", "train_task", "eval_task", "accuracy")]

    def after_training_iteration(self, strategy: Naive, **_: object) -> None:
        """Add a row to the log for each task so far."""
        self.step += 1
        accuracies = strategy.eval(self.test_stream[: self.task])
        for eval_task, key in enumerate(sorted(accuracies), start=1):
            self.log.append((self.step, self.task, eval_task, accuracies[key]))


def main(work_file: str, log_file: str) -> None:
    """Do the work in `work_file`, write the accuracies to `log_file`, and print the seconds."""
    work = torch.load(work_file)
    benchmark = benchmark_from_datasets(
        train=[make_dataset(inputs, labels, task_labels=0) for inputs, labels in work["train"]],
        test=[make_dataset(inputs, labels, task_labels=0) for inputs, labels in work["test"]],
    )
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    )
    for parameter, weight in zip(model.parameters(), work["weights"], strict=True):
        parameter.data.copy_(weight)

    evaluation = EvaluateEveryStep(benchmark.test_stream)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), work["lr"]),
        criterion=nn.CrossEntropyLoss(),
        eval_mb_size=1000,
        plugins=[evaluation],
        evaluator=plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    )
    started = time.perf_counter()
    for experience, batch_size in zip(benchmark.train_stream, work["batch_sizes"], strict=True):
        evaluation.task += 1
        strategy.train_mb_size = batch_size
        strategy.train(experience, eval_streams=[], shuffle=False)
    seconds = time.perf_counter() - started

    with open(log_file, "w", newline="") as file:
        csv.writer(file).writerows(evaluation.log)
    print(seconds)


if __name__ == "__main__":
    main(work_file=sys.argv[1], log_file=sys.argv[2])
