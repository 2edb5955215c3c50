"""What the deployed model answered on the memory, and how far other answers are from that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mindgap.models.classifier import MASKED

KEPT_CLASSES = 32  # so that a language model's logits fit in memory


class Logits(NamedTuple):
    """The highest logits of M rows or tokens, and their classes. Both are (M, k)."""

    values: Tensor
    classes: Tensor

    @classmethod
    def highest(cls, scores: Tensor) -> "Logits":
        return cls(*scores.float().topk(min(KEPT_CLASSES, scores.shape[1]), dim=1))

    @classmethod
    def joined(cls, parts: Sequence[Sequence[Tensor]]) -> "Logits":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def distance(self, scores: Tensor) -> Tensor:
        """The mean squared difference from (M, classes) `scores`, short of a shift of all of a row's logits."""
        values, classes = (own.to(scores.device) for own in self)
        return _variance(scores.gather(1, classes).float() - values, values > MASKED / 2)

    def spread(self) -> Tensor:
        """The mean variance of a row's logits."""
        return _variance(self.values, self.values > MASKED / 2)


def _variance(values: Tensor, counted: Tensor) -> Tensor:
    values = values.where(counted, 0)
    centred = values - values.sum(dim=1, keepdim=True) / counted.sum(dim=1, keepdim=True).clamp(min=1)
    return (centred * counted).square().sum() / counted.sum().clamp(min=1)
