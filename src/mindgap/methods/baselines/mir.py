"""Maximally Interfered Retrieval (Aljundi et al. 2019), Algorithm 1 of the paper with its criterion MI-1."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part


class MIR(Part):
    """MIR, which replays the examples whose loss would rise most under an SGD step on the incoming examples.

    The candidates come from earlier tasks only, as in the authors' code.

    Args:
        pool: The number of candidates to draw from the memory for each example that is replayed.
    """

    def __init__(self, pool: int = 5) -> None:
        self.pool = pool

    def choose(self, batch: Batch) -> np.ndarray:
        """Return the indices of the `replay_size` candidates whose loss rises most under a trial step."""
        old_indices = self.context.earlier(batch.step)
        replay_size = self.context.replay_size
        if len(old_indices) <= replay_size or not replay_size:
            return old_indices[:replay_size]

        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        incoming_loss = self._losses_with_weights(weights, batch.incoming).mean()
        gradients = torch.autograd.grad(incoming_loss, list(weights.values()), materialize_grads=True)
        with torch.no_grad():
            rate = self.optimizer.param_groups[0]["lr"]
            trial_weights = {
                name: weights[name] - rate * gradient for name, gradient in zip(weights, gradients, strict=True)
            }
            candidates = self.replay(old_indices, batch.step, self.pool * replay_size)
            losses_before = self._losses_with_weights(weights, candidates)
            losses_after = self._losses_with_weights(trial_weights, candidates)
        most_interfered = (losses_after - losses_before).topk(replay_size).indices
        return candidates.rows[most_interfered.cpu().numpy()]

    def _losses_with_weights(self, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Return each example's cross-entropy, of shape (N,), if the model had these weights."""
        # The buffers are copied, so that this extra forward pass moves no BatchNorm statistics.
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        outputs = functional_call(self.model, {**weights, **buffers}, (batch.inputs,))
        return self.row_losses(outputs, batch)
