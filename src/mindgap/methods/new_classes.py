"""Letting new classes into an averaged cosine head."""

import torch
from torch import Tensor, nn

from mindgap.models.classifier import unit_length

TURN = 0.05  # in radians, at most
MAX_TURNS = 100


@torch.no_grad()
def turn_away(head: nn.Linear, new: Tensor, known: Tensor, features: Tensor) -> None:
    """Turn each `new` class's row from the mean of the `features`, just until it beats the `known` classes on none.

    An untrained row's cosines are as large as a trained one's where features are few, and an average keeps that row
    for long after the live network has corrected it. `new` and `known` are masks over the classes."""
    away = -unit_length(unit_length(features).mean(dim=0))
    for _ in range(MAX_TURNS):
        cosines = head(features)
        wins = new & (cosines > cosines[:, known].amax(dim=1, keepdim=True)).any(dim=0)
        if not wins.any():
            return
        rows = head.weight[wins]
        head.weight[wins] = unit_length(unit_length(rows) + TURN * away) * rows.norm(dim=1, keepdim=True)
