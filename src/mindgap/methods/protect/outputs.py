"""Stored outputs of a model, and measures of how far later outputs on the same examples are from them.

There is a class for each kind of model: a classifier, a language model, and any other, such as a regression model.
Throughout, `scores` are a model's full outputs on M examples or tokens, of shape (M, classes).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from mindgap.models.classifier import MASKED_SCORE, is_masked

MIN_REST_PROBABILITY = 1e-6  # for the tokens that are not stored, so that their logarithm is finite


class _OutputFields(NamedTuple):
    """The fields of `StoredOutputs`. They are declared apart, so that its subclasses can have constants and methods."""

    values: Tensor  # (M, k): the k stored outputs of each example or token
    classes: Tensor  # (M, k): the class that each of them belongs to


class StoredOutputs(_OutputFields):
    """The base class for what is stored of a model's outputs on M examples or tokens."""

    @classmethod
    def from_scores(cls, scores: Tensor) -> Self:
        """Return what is to be stored of the (M, classes) scores."""
        raise NotImplementedError

    @classmethod
    def concatenate(cls, chunks: Sequence[Sequence[Tensor]]) -> Self:
        """Join several (values, classes) pairs along the axis of examples."""
        values = torch.cat([chunk_values for chunk_values, _ in chunks])
        classes = torch.cat([chunk_classes for _, chunk_classes in chunks])
        return cls(values, classes)

    def distance(self, scores: Tensor) -> Tensor:
        """Return the distillation loss between the stored outputs and new scores for the same examples."""
        raise NotImplementedError

    def relative_change(self, scores: Tensor) -> float:
        """Return how far the new scores are from the stored outputs, in the unit of the step limit `max_move`."""
        raise NotImplementedError


class StoredLogits(StoredOutputs):
    """A classifier's highest logits for each example."""

    TOP_K = 32

    @classmethod
    def from_scores(cls, scores: Tensor) -> Self:
        """Return the highest of each example's logits, with their classes. A masked one becomes `MASKED_SCORE`."""
        logits = scores.float()
        if len(logits):
            # A masked class has to be free to rise when the mask is lifted, so `distance` leaves it out.
            logits = logits.masked_fill(is_masked(logits), MASKED_SCORE)
        values, classes = logits.topk(min(cls.TOP_K, scores.shape[1]), dim=1)
        return cls(values, classes)

    def distance(self, scores: Tensor) -> Tensor:
        """Return the mean squared difference from the stored logits, ignoring a shift of all of an example's logits."""
        stored_logits = self.values.to(scores.device)
        new_logits = scores.gather(1, self.classes.to(scores.device)).float()
        is_unmasked = stored_logits > MASKED_SCORE / 2
        return _variance_within_rows(new_logits - stored_logits, is_unmasked)

    def relative_change(self, scores: Tensor) -> float:
        """Return the root mean square change of the logits, divided by their standard deviation within an example."""
        variance = _variance_within_rows(self.values, self.values > MASKED_SCORE / 2)
        # The floor lets a model learn while it is still unsure of everything, and its logits hardly differ.
        return math.sqrt(float(self.distance(scores) / variance.clamp(min=1)))


class StoredDistribution(StoredOutputs):
    """The log-probabilities of a language model's likeliest next tokens. All other tokens count as one outcome."""

    TOP_K = 256

    @classmethod
    def from_scores(cls, scores: Tensor) -> Self:
        """Return the log-probabilities of the likeliest tokens at each position, with their ids."""
        logits, token_ids = scores.float().topk(min(cls.TOP_K, scores.shape[1]), dim=1)
        log_probs = logits - scores.float().logsumexp(dim=1, keepdim=True)
        return cls(log_probs.clamp(min=MASKED_SCORE), token_ids)

    def distance(self, scores: Tensor) -> Tensor:
        """Return the mean over positions of KL(stored ‖ new)."""
        old_log_probs = self.values.to(scores.device)
        token_ids = self.classes.to(scores.device)
        new_log_probs = scores.float().log_softmax(dim=1).gather(1, token_ids).clamp(min=MASKED_SCORE)
        # These are the total probabilities of the tokens that are not stored.
        old_rest = (1 - old_log_probs.exp().sum(dim=1)).clamp(min=MIN_REST_PROBABILITY)
        new_rest = (1 - new_log_probs.exp().sum(dim=1)).clamp(min=MIN_REST_PROBABILITY)
        stored_terms = (old_log_probs.exp() * (old_log_probs - new_log_probs)).sum(dim=1)
        divergences = stored_terms + old_rest * (old_rest / new_rest).log()
        return divergences.sum() / max(1, len(scores))

    def relative_change(self, scores: Tensor) -> float:
        """Return √(2·KL), which for a small change of the logits is the standard deviation of that change."""
        return math.sqrt(abs(2 * float(self.distance(scores))))


class StoredValues(StoredOutputs):
    """All outputs of a model that does not choose one class, such as a regression model."""

    @classmethod
    def from_scores(cls, scores: Tensor) -> Self:
        """Return all the scores in float32, with an empty tensor in place of the classes."""
        return cls(scores.float(), torch.empty(len(scores), 0, dtype=torch.long))

    def distance(self, scores: Tensor) -> Tensor:
        """Return the mean squared difference from the stored outputs."""
        return (scores - self.values.to(scores.device)).square().mean()

    def relative_change(self, scores: Tensor) -> float:
        """Return the root mean square change of the outputs, divided by their standard deviation over the examples.

        If the stored outputs are the same for all examples, there is nothing to preserve, and the result is 0.
        """
        variance = float(self.values.var(dim=0, correction=0).mean())
        return math.sqrt(float(self.distance(scores)) / variance) if variance else 0.0


def _variance_within_rows(matrix: Tensor, mask: Tensor) -> Tensor:
    """Return the mean squared deviation of the entries from their row's mean, counting only those in the mask."""
    matrix = matrix.where(mask, 0)
    row_means = matrix.sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    return ((matrix - row_means) * mask).square().sum() / mask.sum().clamp(min=1)
