"""Read-outs turn a network's features into class scores. One training run can be scored by several."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.classifier import Classifier, unit_length

Scorer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Readout:
    """The network's own head, and the base class of all read-outs. With `averaged`, it reads the averaged weights."""

    averaged: bool = False
    uses_memory: ClassVar[bool] = False

    def fit(self, network: Classifier, features: Tensor, labels: Tensor) -> Scorer:
        """A function from (N, width) features to (N, classes) scores. It is made anew for every evaluation, from
        the memory's current `features` and `labels` if the class sets `uses_memory`."""
        return network.scores


@dataclass(frozen=True)
class NearestClassMean(Readout):
    """A class that the memory lacks is never predicted. While the memory is empty, the head answers."""

    normalize: bool = False
    uses_memory: ClassVar[bool] = True

    def fit(self, network: Classifier, features: Tensor, labels: Tensor) -> Scorer:
        if not len(labels):
            return network.scores
        prepare = unit_length if self.normalize else nn.Identity()
        members = F.one_hot(labels, len(network.classes)).T.to(features)
        counts = members.sum(dim=1)
        means = prepare(members @ prepare(features) / counts.clamp(min=1)[:, None])
        # The μ nearest to x has the largest x·μ − ‖μ‖²/2.
        offsets = (-means.square().sum(dim=1) / 2).masked_fill(counts == 0, -torch.inf)
        return lambda queries: F.linear(prepare(queries), means, offsets)


def margins_of(scores: Tensor, labels: Tensor) -> Tensor:
    """For (N, classes) scores: the label's score minus the best other. It is finite, and it is positive exactly where
    the prediction is right, even in a tie."""
    scores, index = scores.float(), labels[:, None]
    best_other = scores.scatter(1, index, -torch.inf).amax(dim=1)
    sizes = (scores.gather(1, index)[:, 0] - best_other).abs().nan_to_num().clamp(1e-30, 1e30)
    return torch.where(scores.argmax(dim=1) == labels, sizes, -sizes)


def embed(backbone: nn.Module, width: int, chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """(N, width) features and (N,) labels of some examples; N may be 0."""
    pairs = [(backbone(inputs), labels) for inputs, labels in chunks]
    if not pairs:
        return torch.empty(0, width), torch.empty(0, dtype=torch.long)
    return torch.cat([features for features, _ in pairs]), torch.cat([labels for _, labels in pairs])
