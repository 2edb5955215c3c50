"""One run of baselines.py in Avalanche: METHOD SEED TASKS_FILE SETTINGS_AS_JSON. Prints its accuracy and its seconds.

Run by the interpreter of an environment that has avalanche-lib and quadprog. The rows are tensors in memory."""

import json
import random
import sys
import time
from itertools import pairwise

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset_of
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import DER, Naive, plugins
from torch import nn

method, seed, tasks, own = sys.argv[1], int(sys.argv[2]), torch.load(sys.argv[3]), json.loads(sys.argv[4])
for seeded in (random.seed, np.random.seed, torch.manual_seed):
    seeded(seed)
streams = benchmark_from_datasets(
    **{side: [dataset_of(*rows, task_labels=0) for rows in tasks[side]] for side in tasks}
)
hidden = (layer for pair in pairwise([784, *own["hidden"]]) for layer in (nn.Linear(*pair), nn.ReLU()))
model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(own["hidden"][-1], 10))


class Looks(plugins.SupervisedPlugin):
    seen = 0

    def after_training_iteration(self, strategy: Naive, **_: object) -> None:
        batch = strategy.mbatch  # evaluating clears it, and MIR reads it afterwards
        self.latest, strategy.mbatch = strategy.eval(streams.test_stream[: self.seen]), batch


kinds = {"agem": plugins.AGEMPlugin, "gem": plugins.GEMPlugin, "mir": plugins.MIRPlugin}
kinds |= {"ewc": plugins.EWCPlugin, "lwf": plugins.LwFPlugin}
looks = Looks()
strategy = (DER if method == "derpp" else Naive)(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), own["lr"]),
    criterion=nn.CrossEntropyLoss(),
    train_mb_size=10,
    eval_mb_size=1000,
    plugins=[kinds[method](**own["theirs"]), looks] if method in kinds else [looks],
    evaluator=plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    **own["theirs"] if method == "derpp" else {},
)
started = time.perf_counter()
for looks.seen, task in enumerate(streams.train_stream, start=1):
    # Its MIR fills the memory after each experience, so that every batch has to be one.
    for experience in split_online_stream([task], 10) if method == "mir" else [task]:
        strategy.train(experience, eval_streams=[])
print(100 * np.mean(list(looks.latest.values())), time.perf_counter() - started)
