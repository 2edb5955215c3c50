"""The work that every side of the benchmark does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mindgap.data.sources import load_dataset
from mindgap.data.timeline import Timeline
from mindgap.support.process import data_root

MLP_FORWARD = 2 * (784 * 400 + 400 * 400 + 400 * 10)
MLP_UPDATE = 3 * MLP_FORWARD - 2 * 784 * 400  # the inputs need no gradient


@dataclass(frozen=True)
class Workload:
    steps: list[int]
    every: int
    dense: int
    resnet: bool = False
    evaluates: bool = True

    @property
    def looks(self) -> set[int]:
        return set(Timeline(self.steps).looks(self.every, self.dense)) if self.evaluates else set()

    def overrides(self) -> list[str]:
        base = ["benchmark=cifar100_small", "strategy=er"] if self.resnet else ["data.allow_sample=false"]
        schedule = [f"eval.every={self.every}", f"eval.dense={self.dense}"]
        return [*base, *schedule, f"steps={self.steps}".replace(" ", ""), f"tasks={len(self.steps)}"]

    def rows(self) -> tuple[int, int]:
        """How many rows are trained on, and how many evaluated."""
        tasks_looked_at = sum(Timeline(self.steps).after(step).task for step in self.looks)
        if self.resnet:
            return 100 * sum(self.steps) - 50, 500 * tasks_looked_at
        return sum(256 * k * steps for k, steps in enumerate(self.steps, start=1)), 10_000 * tasks_looked_at


# Shortened, with about the full runs' shares of training and evaluation.
WORKLOADS = {
    "a": Workload([100, 150, 200, 250], every=50, dense=4),
    "b": Workload([100, 150, 200, 250], every=1, dense=0),
    "c": Workload([12, 12], every=50, dense=1, resnet=True),
    "step": Workload([16], every=1000, dense=0, resnet=True, evaluates=False),
    "steady_mnist": Workload([100, 150, 200, 250], every=1000, dense=0),
    "steady_cifar": Workload([50], every=1000, dense=0, resnet=True),
}


def read(source: str) -> list[tuple[Tensor, Tensor]]:
    dataset = load_dataset(source, data_root(None), allow_sample=False)
    masks = ~dataset.is_test, dataset.is_test
    return [(torch.from_numpy(dataset.inputs[mask]), torch.from_numpy(dataset.labels[mask])) for mask in masks]
