"""Avalanche's half of baselines.py: one run of one method, with an evaluation after every update.

    /path/to/avalanche/python benchmarks/avalanche_loop.py METHOD SEED TASKS_FILE SETTINGS_AS_JSON

TASKS_FILE holds the examples, as tensors. The script prints the final accuracy in percent, and the seconds that the run
took. It needs avalanche-lib and quadprog, and does not import mindgap.
"""

import json
import random
import sys
import time
from itertools import pairwise

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as make_dataset
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import DER, Naive, plugins
from torch import nn

BATCH_SIZE = 10
# DER++ is a strategy in Avalanche, and plain fine-tuning needs no plugin.
METHOD_PLUGINS = {
    "agem": plugins.AGEMPlugin,
    "gem": plugins.GEMPlugin,
    "mir": plugins.MIRPlugin,
    "ewc": plugins.EWCPlugin,
    "lwf": plugins.LwFPlugin,
}


class EvaluateEveryStep(plugins.SupervisedPlugin):
    """Evaluates the tasks so far after every update, and keeps the latest accuracies."""

    def __init__(self, test_stream) -> None:
        super().__init__()
        self.test_stream = test_stream
        self.task = 0  # the task that is being trained, counted from 1
        self.accuracies = {}

    def after_training_iteration(self, strategy: Naive, **_: object) -> None:
        """Evaluate, and then restore the training batch, which evaluating clears and MIR still needs."""
        training_batch = strategy.mbatch
        self.accuracies = strategy.eval(self.test_stream[: self.task])
        strategy.mbatch = training_batch


def build_mlp(hidden_sizes: list[int]) -> nn.Module:
    """Return an MLP for MNIST with hidden layers of these widths."""
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise([784, *hidden_sizes]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden_sizes[-1], 10))


def build_strategy(method: str, settings: dict, evaluation: EvaluateEveryStep) -> Naive | DER:
    """Return Avalanche's strategy for the method, with a new model. `settings` are the fields of a baselines.Setup."""
    model = build_mlp(settings["hidden"])
    method_arguments = settings["avalanche_arguments"]
    method_plugins = [METHOD_PLUGINS[method](**method_arguments)] if method in METHOD_PLUGINS else []
    arguments = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), settings["lr"]),
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": BATCH_SIZE,
        "eval_mb_size": 1000,
        "plugins": [*method_plugins, evaluation],
        "evaluator": plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    }
    return DER(**arguments, **method_arguments) if method == "derpp" else Naive(**arguments)


def main(method: str, seed: int, tasks_file: str, settings: dict) -> None:
    """Train on the tasks in `tasks_file`, and print the final accuracy and the seconds."""
    tasks = torch.load(tasks_file)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    benchmark = benchmark_from_datasets(
        train=[make_dataset(inputs, labels, task_labels=0) for inputs, labels in tasks["train"]],
        test=[make_dataset(inputs, labels, task_labels=0) for inputs, labels in tasks["test"]],
    )
    evaluation = EvaluateEveryStep(benchmark.test_stream)
    strategy = build_strategy(method, settings, evaluation)

    started = time.perf_counter()
    for task in benchmark.train_stream:
        evaluation.task += 1
        # Avalanche's MIR fills the memory only after an experience, so every batch has to be one.
        experiences = split_online_stream([task], BATCH_SIZE) if method == "mir" else [task]
        for experience in experiences:
            strategy.train(experience, eval_streams=[])
    print(100 * np.mean(list(evaluation.accuracies.values())), time.perf_counter() - started)


if __name__ == "__main__":
    main(method=sys.argv[1], seed=int(sys.argv[2]), tasks_file=sys.argv[3], settings=json.loads(sys.argv[4]))
