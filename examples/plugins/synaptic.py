"""An example of a part, which changes how the model is trained. Choose it with `parts=synaptic` or `strategy=si`."""

import torch
from torch import Tensor

import mindgap


class SynapticIntelligence(mindgap.Part):
    """Synaptic Intelligence (Zenke et al. 2017), which pulls each weight back to where the last task left it.

    The more a weight's changes have lowered the loss of earlier tasks, the stronger the pull. All state is kept in flat
    vectors with one entry for each weight, and mindgap saves it in its checkpoints.

    Args:
        strength: The weight of the penalty.
        damping: Keeps the importance finite for a weight that has hardly moved.
    """

    def __init__(self, strength: float, damping: float) -> None:
        self.strength = strength
        self.damping = damping

    def setup(self) -> None:
        """Start with no weight being important. `self.model` exists from here on."""
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.importance = torch.zeros_like(self._flat_weights())

    def start_task(self, task: int) -> None:
        """Anchor the weights where they are, and start to count their contributions to this task."""
        self.anchor = self._flat_weights()
        self.last = self.anchor  # the weights before the latest update
        self.gradient = torch.zeros_like(self.anchor)  # the gradient of the latest update
        self.work = torch.zeros_like(self.anchor)  # how much each weight has lowered this task's loss

    def gradients(self, batch: mindgap.Batch) -> None:
        """Add the gradient of the penalty, strength · importance · (weight − anchor)², to each weight's gradient."""
        self._credit_latest_update()
        self.gradient = torch.cat([weight.grad.flatten() for weight in self.weights])

        flat_pull = 2 * self.strength * self.importance * (self.last - self.anchor)
        pulls = flat_pull.split([weight.numel() for weight in self.weights])
        for weight, pull in zip(self.weights, pulls, strict=True):
            weight.grad += pull.view(weight.shape)

    def end_task(self, task: int) -> None:
        """Raise each weight's importance by its contribution, relative to how far it has moved."""
        if self.context.order.timeline.steps[task - 1] == 0:  # a loaded model knew this task, so nothing was trained
            return
        self._credit_latest_update()
        squared_distance = (self.last - self.anchor).square()
        self.importance += self.work.clamp(min=0) / (squared_distance + self.damping)

    def _flat_weights(self) -> Tensor:
        """Return a copy of all trainable weights as one vector."""
        return torch.cat([weight.detach().flatten() for weight in self.weights])

    def _credit_latest_update(self) -> None:
        """Credit each weight with how much its latest change lowered the loss, which is about −gradient · change."""
        current = self._flat_weights()
        self.work -= self.gradient * (current - self.last)
        self.last = current
