"""A loss: the focal loss (Lin et al. 2017)."""

import torch.nn.functional as F
from torch import Tensor

import mindgap


class FocalLoss(mindgap.Loss):
    """Rows that the model already gets right count less."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        losses = F.cross_entropy(outputs, labels, reduction="none")
        return self.mean((1 - (-losses).exp()) ** self.gamma * losses, replayed)
