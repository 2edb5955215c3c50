"""Splitting the gradient of a training step into the new task's share and everything else."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part

NEGLIGIBLE_FRACTION = 1e-4  # Rounding alone can leave a remainder of this fraction of the new task's gradient.


class Gradients(NamedTuple):
    """The two components of one step's gradient. The field names are keys in `explain.json`.

    Attributes:
        incoming: The norm of the gradient from the new task's examples.
        rest: The norm of everything else: replayed examples, penalties and projections.
        cosine: The cosine similarity between the two components.
    """

    incoming: float
    rest: float
    cosine: float

    @property
    def has_rest(self) -> bool:
        """Whether anything but the new task's examples contributes to the gradient, beyond rounding."""
        return self.rest > NEGLIGIBLE_FRACTION * self.incoming


class GradientSplit(Part):
    """A training plugin that measures the two components of the gradient, and does not change training.

    Attributes:
        steps: The steps to measure. Step 1 is the run's first update of the weights.
        by_step: The measurements so far.
    """

    def __init__(self, steps: list[int]) -> None:
        self.steps = steps
        self.by_step: dict[int, Gradients] = {}

    def loss(self, outputs: Tensor, batch: Batch) -> None:
        """Compute the gradient that the run's loss has through the new task's examples alone. Add no loss."""
        if batch.step + 1 not in self.steps:
            return
        self.trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        # The loss can weigh examples against each other, so it is differentiated on the whole batch and masked after.
        detached_outputs = outputs.detach().requires_grad_()
        (output_gradients,) = torch.autograd.grad(self.criterion.on_batch(detached_outputs, batch), detached_outputs)
        is_from_new_task = ~batch.replayed & (batch.tasks == batch.position.task)
        output_gradients = output_gradients * is_from_new_task[:, None]
        self.new_task_gradients = torch.autograd.grad(
            outputs, self.trainable, output_gradients, retain_graph=True, materialize_grads=True
        )

    def gradients(self, batch: Batch) -> None:
        """After the backward pass, subtract the new task's gradient from the whole one, and record both norms."""
        step = batch.step + 1
        if step not in self.steps:
            return
        incoming = _flatten(self.new_task_gradients)
        total = _flatten(
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in self.trainable
        )
        rest = total - incoming
        cosine = F.cosine_similarity(incoming, rest, dim=0, eps=1e-30)
        self.by_step[step] = Gradients(float(incoming.norm()), float(rest.norm()), float(cosine))


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Concatenate the values of all tensors into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
