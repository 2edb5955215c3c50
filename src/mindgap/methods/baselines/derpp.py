"""DER++ (Buzzega et al. 2020), their Algorithm 2."""

import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part
from mindgap.models.classifier import MASKED


class DERpp(Part):
    """One draw from the memory is held to the outputs that its rows had when they entered it (α), and another to its
    labels (β)."""

    def __init__(self, alpha: float = 0.1, beta: float = 0.5) -> None:
        self.alpha, self.beta = alpha, beta

    def remember(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        stored, count = self.context.memory.rows(batch.step), self.context.replay_size
        if not len(stored) or not count:
            return None
        total = torch.zeros((), device=outputs.device)
        if self.alpha:
            drawn = self.replay(stored, batch.step, count)
            earlier = self.recall(drawn.rows)
            known = earlier > MASKED / 2  # a class that was masked then has no output to return to
            errors = (self.model(drawn.inputs) - earlier) * known
            total = total + self.alpha * errors.square().sum() / known.sum()
        if self.beta:
            drawn = self.replay(stored, batch.step, count)
            total = total + self.beta * self.row_losses(self.model(drawn.inputs), drawn).mean()
        return total
