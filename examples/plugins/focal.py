"""An example of a loss function. Choose it with `loss=focal`."""

import torch.nn.functional as F
from torch import Tensor

import mindgap


class FocalLoss(mindgap.Loss):
    """The focal loss (Lin et al. 2017). The larger `gamma`, the less an example counts once the model gets it right."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        """Return the loss of a batch. `replayed` marks the examples that come from the replay memory."""
        cross_entropies = F.cross_entropy(outputs, labels, reduction="none")
        label_probabilities = (-cross_entropies).exp()
        losses = (1 - label_probabilities) ** self.gamma * cross_entropies
        return self.mean(losses, replayed)  # weighs new and replayed examples as the built-in losses do
