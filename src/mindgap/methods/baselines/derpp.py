"""Dark Experience Replay++ (Buzzega et al. 2020), Algorithm 2 of the paper."""

import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part
from mindgap.models.classifier import MASKED_SCORE


class DERpp(Part):
    """DER++, which replays both the labels of old examples and the outputs that the model once gave for them.

    Each of its two terms draws `replay_size` examples from the memory, and has a forward pass of its own.

    Args:
        alpha: The paper's α, the weight of the mean squared difference between the current and the stored outputs.
        beta: The paper's β, the weight of the cross-entropy with the labels.
    """

    def __init__(self, alpha: float = 0.1, beta: float = 0.5) -> None:
        self.alpha = alpha
        self.beta = beta

    def remember(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Store each example's (classes,) outputs as it enters the memory."""
        return outputs

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Return the sum of the two replay terms, or None if there is nothing to replay."""
        memory_indices = self.context.memory.rows(batch.step)
        replay_size = self.context.replay_size
        if not len(memory_indices) or not replay_size:
            return None
        total = torch.zeros((), device=outputs.device)
        if self.alpha:
            replayed = self.replay(memory_indices, batch.step, replay_size)
            stored_outputs = self.recall(replayed.rows)  # (examples, classes)
            # A class that was masked has no stored output to return to.
            was_unmasked = stored_outputs > MASKED_SCORE / 2
            errors = (self.model(replayed.inputs) - stored_outputs) * was_unmasked
            total = total + self.alpha * errors.square().sum() / was_unmasked.sum()
        if self.beta:
            replayed = self.replay(memory_indices, batch.step, replay_size)
            total = total + self.beta * self.row_losses(self.model(replayed.inputs), replayed).mean()
        return total
