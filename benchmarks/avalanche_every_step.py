"""Avalanche's side of search_speed.py: WORK_FILE LOG_FILE. Writes every step's accuracies, and prints its seconds.

Run by the interpreter of an environment that has avalanche-lib. The examples are tensors in memory."""

import csv
import sys
import time

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset_of
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive, plugins
from torch import nn

work = torch.load(sys.argv[1])
streams = benchmark_from_datasets(
    **{split: [dataset_of(*examples, task_labels=0) for examples in work[split]] for split in ("train", "test")}
)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10))
for parameter, weight in zip(model.parameters(), work["weights"], strict=True):
    parameter.data.copy_(weight)
log = [("step", "train_task", "eval_task", "accuracy")]


class EvaluateEveryStep(plugins.SupervisedPlugin):
    step = 0
    task = 0

    def after_training_iteration(self, strategy: Naive, **_: object) -> None:
        self.step += 1
        results = strategy.eval(streams.test_stream[: self.task])
        for number, key in enumerate(sorted(results), start=1):
            log.append((self.step, self.task, number, results[key]))


evaluation = EvaluateEveryStep()
strategy = Naive(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), work["lr"]),
    criterion=nn.CrossEntropyLoss(),
    eval_mb_size=1000,
    plugins=[evaluation],
    evaluator=plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
)
started = time.perf_counter()
for experience, batch_size in zip(streams.train_stream, work["batch_sizes"], strict=True):
    evaluation.task += 1
    strategy.train_mb_size = batch_size
    strategy.train(experience, eval_streams=[], shuffle=False)
seconds = time.perf_counter() - started
with open(sys.argv[2], "w", newline="") as file:
    csv.writer(file).writerows(log)
print(seconds)
