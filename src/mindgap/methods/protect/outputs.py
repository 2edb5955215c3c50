"""What is kept of the deployed model's outputs on the memory, and how far other outputs are from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from mindgap.models.classifier import MASKED


class _Kept(NamedTuple):
    values: Tensor
    classes: Tensor


class Outputs(_Kept):
    """Some outputs of M rows or tokens, and which they are. Both are (M, k). `scores` are all of them, (M, classes)."""

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        raise NotImplementedError

    @classmethod
    def joined(cls, parts: Sequence[Sequence[Tensor]]) -> Self:
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def distance(self, scores: Tensor) -> Tensor:
        """The distillation loss."""
        raise NotImplementedError

    def move(self, scores: Tensor) -> float:
        """What the step limit bounds."""
        raise NotImplementedError


class Logits(Outputs):
    """A classifier's highest."""

    KEPT = 32

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        return cls(*scores.float().topk(min(cls.KEPT, scores.shape[1]), dim=1))

    def distance(self, scores: Tensor) -> Tensor:
        """The mean squared difference, short of a shift of all of a row's logits."""
        values, classes = (own.to(scores.device) for own in self)
        return _variance(scores.gather(1, classes).float() - values, values > MASKED / 2)

    def move(self, scores: Tensor) -> float:
        """As a share of a row's spread. The floor lets a model that is still unsure of everything learn."""
        spread = _variance(self.values, self.values > MASKED / 2)
        return math.sqrt(float(self.distance(scores) / spread.clamp(min=1)))


class Distribution(Outputs):
    """The log-probabilities of a language model's likeliest tokens. All others count as one."""

    KEPT = 256

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        values, classes = scores.float().topk(min(cls.KEPT, scores.shape[1]), dim=1)
        return cls((values - scores.float().logsumexp(dim=1, keepdim=True)).clamp(min=MASKED), classes)

    def distance(self, scores: Tensor) -> Tensor:
        """The mean KL divergence from these."""
        then, classes = (own.to(scores.device) for own in self)
        now = scores.float().log_softmax(dim=1).gather(1, classes).clamp(min=MASKED)
        rest_then, rest_now = ((1 - own.exp().sum(dim=1)).clamp(min=1e-6) for own in (then, now))
        divergence = (then.exp() * (then - now)).sum(dim=1) + rest_then * (rest_then / rest_now).log()
        return divergence.sum() / max(1, len(scores))

    def move(self, scores: Tensor) -> float:
        """√(2·KL), which is the standard deviation of a small change in the logits."""
        return math.sqrt(abs(2 * float(self.distance(scores))))


class Values(Outputs):
    """All outputs of a model that does not choose one class."""

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        return cls(scores.float(), torch.empty(len(scores), 0, dtype=torch.long))

    def distance(self, scores: Tensor) -> Tensor:
        return (scores - self.values.to(scores.device)).square().mean()

    def move(self, scores: Tensor) -> float:
        """As a share of their spread over the rows. Without any, there is nothing to keep."""
        spread = float(self.values.var(dim=0, correction=0).mean())
        return math.sqrt(float(self.distance(scores)) / spread) if spread else 0.0


def _variance(values: Tensor, counted: Tensor) -> Tensor:
    values = values.where(counted, 0)
    centred = values - values.sum(dim=1, keepdim=True) / counted.sum(dim=1, keepdim=True).clamp(min=1)
    return (centred * counted).square().sum() / counted.sum().clamp(min=1)
