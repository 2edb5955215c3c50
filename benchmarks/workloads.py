"""The workloads of compare.py, which mindgap and the plain loop both carry out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mindgap.data.sources import load_dataset
from mindgap.data.timeline import Timeline
from mindgap.support.process import data_root

# For one example. The backward pass costs two forward passes, less the gradient of the inputs, which is not needed.
MLP_FORWARD_FLOPS = 2 * (784 * 400 + 400 * 400 + 400 * 10)
MLP_UPDATE_FLOPS = 3 * MLP_FORWARD_FLOPS - 2 * 784 * 400

MNIST_BATCH_SIZE = 256  # for each task so far
MNIST_TEST_SIZE = 10_000  # of one task
CIFAR_BATCH_SIZE = 50  # incoming examples; as many again are replayed
CIFAR_TEST_SIZE = 500  # of one task


@dataclass(frozen=True)
class Workload:
    """A short training run: joint training of an MLP on Rotated MNIST, or replay with a ResNet on CIFAR-100."""

    steps: list[int]
    """Each task's number of updates."""
    every: int
    """The number of updates between regular evaluations."""
    dense: int
    """The number of updates after a task switch that are each followed by an evaluation."""
    resnet: bool = False
    """Whether it is the ResNet's run."""
    evaluates: bool = True
    """Whether the plain loop evaluates at all."""

    @property
    def evaluation_steps(self) -> set[int]:
        """The steps after which the model is evaluated."""
        return set(Timeline(self.steps).evaluation_steps(self.every, self.dense)) if self.evaluates else set()

    def overrides(self) -> list[str]:
        """Return the settings with which `mindgap train` does this work."""
        benchmark = ["benchmark=cifar100_small", "strategy=er"] if self.resnet else ["data.allow_sample=false"]
        schedule = [f"eval.every={self.every}", f"eval.dense={self.dense}"]
        return [*benchmark, *schedule, f"steps={self.steps}".replace(" ", ""), f"tasks={len(self.steps)}"]

    def example_counts(self) -> tuple[int, int]:
        """Return how many examples are trained on in all, and how many are evaluated."""
        # Each evaluation covers all tasks so far.
        test_sets_evaluated = sum(Timeline(self.steps).after(step).task for step in self.evaluation_steps)
        if self.resnet:
            trained = 2 * CIFAR_BATCH_SIZE * sum(self.steps) - CIFAR_BATCH_SIZE  # the first batch has nothing to replay
            return trained, CIFAR_TEST_SIZE * test_sets_evaluated
        trained = sum(MNIST_BATCH_SIZE * task * steps for task, steps in enumerate(self.steps, start=1))
        return trained, MNIST_TEST_SIZE * test_sets_evaluated


# These are shorter than the real runs, but divide their time between training and evaluation in about the same way.
WORKLOADS = {
    # Rotated MNIST with occasional evaluations, and with one after every update.
    "a": Workload([100, 150, 200, 250], every=50, dense=4),
    "b": Workload([100, 150, 200, 250], every=1, dense=0),
    # The ResNet with evaluations, and its training steps alone.
    "c": Workload([12, 12], every=50, dense=1, resnet=True),
    "step": Workload([16], every=1000, dense=0, resnet=True, evaluates=False),
    # For the extra training time of `strategy=steady`.
    "steady_mnist": Workload([100, 150, 200, 250], every=1000, dense=0),
    "steady_cifar": Workload([50], every=1000, dense=0, resnet=True),
}


def load_splits(source: str) -> list[tuple[Tensor, Tensor]]:
    """Return the (inputs, labels) of a built-in data set's training split, and those of its test split."""
    dataset = load_dataset(source, data_root(None), allow_sample=False)
    masks = (~dataset.is_test, dataset.is_test)
    return [(torch.from_numpy(dataset.inputs[mask]), torch.from_numpy(dataset.labels[mask])) for mask in masks]
