"""Maximally Interfered Retrieval (Aljundi et al. 2019), their Algorithm 1 with the criterion MI-1."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part


class MIR(Part):
    """Replays the rows whose loss would rise most under an SGD step on the incoming ones.

    It draws `pool` candidates for each row that it replays: from earlier tasks only, as the authors' code does."""

    def __init__(self, pool: int = 5) -> None:
        self.pool = pool

    def choose(self, batch: Batch) -> np.ndarray:
        earlier, count = self.context.earlier(batch.step), self.context.replay_size
        if len(earlier) <= count or not count:
            return earlier[:count]
        now = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        incoming = batch.incoming
        loss = self.row_losses(self._outputs(now, incoming.inputs), incoming).mean()
        gradients = torch.autograd.grad(loss, list(now.values()), materialize_grads=True)
        with torch.no_grad():
            rate = self.optimizer.param_groups[0]["lr"]
            foreseen = {name: now[name] - rate * gradient for name, gradient in zip(now, gradients, strict=True)}
            drawn = self.replay(earlier, batch.step, self.pool * count)
            before, after = (self.row_losses(self._outputs(own, drawn.inputs), drawn) for own in (now, foreseen))
        return drawn.rows[(after - before).topk(count).indices.cpu().numpy()]

    def _outputs(self, weights: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
        """With copies of the buffers, so that looking ahead moves no BatchNorm statistics."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        return functional_call(self.model, {**weights, **buffers}, (inputs,))
