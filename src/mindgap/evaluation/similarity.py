"""Numbers that describe features."""

import numpy as np
import torch
from torch import Tensor

from mindgap.models.classifier import unit_length


def centred_gram(features: Tensor) -> Tensor:
    """(N, N) inner products of N examples' flattened, centred features."""
    flat = features.flatten(1)
    centred = flat - flat.mean(dim=0)
    return (centred @ centred.T).cpu().double()


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Linear CKA of two centred Gram matrices (Kornblith et al. 2019). Features that do not vary resemble nothing."""
    norms = torch.linalg.norm(first) * torch.linalg.norm(second)
    return float((first * second).sum() / norms) if norms > 0 else 0.0


def neighbour_accuracy(features: Tensor, labels: Tensor) -> float:
    """Class separation in percent: how often a row's nearest other row, by angle, has the same label."""
    if len(labels) < 2:
        return np.nan
    directions = unit_length(features)
    nearest = (directions @ directions.T).fill_diagonal_(-torch.inf).argmax(dim=1)
    return 100 * float((labels[nearest] == labels).float().mean())
