"""Adding new classes to an averaged cosine head, without letting their untrained weights win old examples."""

import torch
from torch import Tensor, nn

from mindgap.models.classifier import unit_length

TURN_ANGLE = 0.05  # the largest angle of one turn, in radians
MAX_TURNS = 100


@torch.no_grad()
def rotate_new_classes_away(head: nn.Linear, new: Tensor, known: Tensor, features: Tensor) -> None:
    """Rotate each new class's weight vector away from the mean feature, just until the class wins no old example.

    With few features, an untrained vector has cosines as large as a trained one's. The averaged model would keep that
    vector for long after training has corrected it in the live model. The vectors keep their lengths.

    Args:
        head: The cosine head, which is changed in place.
        new: A boolean mask over the classes, which is true for the new ones.
        known: A boolean mask over the classes, which is true for those that the head has learned.
        features: The features of the examples in the memory, of shape (N, width).
    """
    away_from_features = -unit_length(unit_length(features).mean(dim=0))
    for _ in range(MAX_TURNS):
        cosines = head(features)
        best_known_cosines = cosines[:, known].amax(dim=1, keepdim=True)
        needs_turn = new & (cosines > best_known_cosines).any(dim=0)
        if not needs_turn.any():
            return
        vectors = head.weight[needs_turn]
        turned = unit_length(unit_length(vectors) + TURN_ANGLE * away_from_features)
        head.weight[needs_turn] = turned * vectors.norm(dim=1, keepdim=True)
