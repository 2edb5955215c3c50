"""Read-outs, which turn a network's features into class scores. One training run can be evaluated with several."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.classifier import Classifier, unit_length

Scorer = Callable[[Tensor], Tensor]  # from (N, width) features to (N, classes) scores


@dataclass(frozen=True)
class Readout:
    """A way to predict classes from a network's features. This base class uses the network's own output layer.

    Subclass it, and override `fit`. Read-outs do not affect training, so one run can be evaluated with several, as in
    `readouts=[ncm,head]`. The first one makes the run's predictions.

    Attributes:
        averaged: Whether to use a moving average of the network's weights, instead of the weights being trained.
        task_aware: Whether a test example competes only among the classes of its own task.
        uses_memory: Whether `fit` needs the features and labels of the replay memory. Set it on your class.

    Example:
        ```python
        from pathlib import Path

        import torch
        import torch.nn.functional as F

        import mindgap


        class NearestNeighbour(mindgap.Readout):
            uses_memory = True

            def fit(self, network, features, labels):
                if len(labels) == 0:
                    return network.scores
                one_hot = F.one_hot(labels, len(network.classes)).float()
                return lambda queries: one_hot[torch.cdist(queries, features).argmin(dim=1)]


        # A new read-out gets its name from a YAML file in a folder of your own.
        Path("plugins/readouts").mkdir(parents=True, exist_ok=True)
        Path("plugins/readouts/nearest.yaml").write_text("nearest: {_target_: __main__.NearestNeighbour}")

        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        run = mindgap.train([*settings, "readouts=[nearest]"], config_dir="plugins")
        print(run.summary["by_readout"]["nearest"]["final_acc"])
        ```
    """

    averaged: bool = False
    """Whether to use a moving average of the network's weights, instead of the weights being trained."""
    task_aware: bool = field(default=False, kw_only=True)
    """Whether a test example competes only among the classes of its own task, as in task-incremental learning."""
    uses_memory: ClassVar[bool] = False
    """Whether `fit` needs the features and labels of the replay memory."""

    def fit(self, network: Classifier, features: Tensor, labels: Tensor) -> Scorer:
        """Build the function that scores test examples. This is called again for every evaluation.

        Args:
            network: The network. `network.scores` is its own output layer, and `network.classes` lists the class names.
            features: The current features of the M examples in the memory, of shape (M, width). M is 0 while the memory
                is empty, and may always be 0 unless the class sets `uses_memory`.
            labels: Those examples' class indices, of shape (M,).

        Returns:
            A function from (N, width) features to (N, classes) scores. The highest score is the prediction.
        """
        return network.scores


@dataclass(frozen=True)
class NearestClassMean(Readout):
    """A read-out that predicts the class whose mean feature in the memory is nearest.

    A class that the memory lacks is never predicted. While the memory is empty, the network's own head predicts.
    """

    normalize: bool = False
    """Whether to scale the features and the class means to length 1."""
    uses_memory: ClassVar[bool] = True

    def fit(self, network: Classifier, features: Tensor, labels: Tensor) -> Scorer:
        """Compute the class means, and return a function that gives the nearest one the highest score."""
        if not len(labels):
            return network.scores
        normalize = unit_length if self.normalize else nn.Identity()
        membership = F.one_hot(labels, len(network.classes)).T.to(features)  # (classes, examples)
        counts = membership.sum(dim=1)
        means = normalize(membership @ normalize(features) / counts.clamp(min=1)[:, None])
        # The mean μ that is nearest to the features x has the largest x·μ − ‖μ‖²/2, which a linear layer computes.
        biases = (-means.square().sum(dim=1) / 2).masked_fill(counts == 0, -torch.inf)
        return lambda queries: F.linear(normalize(queries), means, biases)


def prediction_margins(scores: Tensor, labels: Tensor) -> Tensor:
    """Return each example's score for its label minus its best other score, from (N, classes) scores and (N,) labels.

    A margin is always finite and never 0. It is positive exactly if the prediction is right, even in a tie.
    """
    scores = scores.float()
    label_column = labels[:, None]
    best_other_scores = scores.scatter(1, label_column, -torch.inf).amax(dim=1)
    label_scores = scores.gather(1, label_column)[:, 0]
    magnitudes = (label_scores - best_other_scores).abs().nan_to_num().clamp(1e-30, 1e30)
    return torch.where(scores.argmax(dim=1) == labels, magnitudes, -magnitudes)


def compute_features(backbone: nn.Module, width: int, chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Run the backbone on (inputs, labels) batches, and return all (N, width) features and (N,) labels. N may be 0."""
    feature_chunks = []
    label_chunks = []
    for inputs, labels in chunks:
        feature_chunks.append(backbone(inputs))
        label_chunks.append(labels)
    if not feature_chunks:
        return torch.empty(0, width), torch.empty(0, dtype=torch.long)
    return torch.cat(feature_chunks), torch.cat(label_chunks)
