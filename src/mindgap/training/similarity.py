"""The statistics of features that the built-in probes record."""

import numpy as np
import torch
from torch import Tensor

from mindgap.models.classifier import unit_length


def centred_gram(features: Tensor) -> Tensor:
    """Return the (N, N) inner products of N examples' flattened and centred features, in float64 on the CPU."""
    flat = features.flatten(1)
    centred = flat - flat.mean(dim=0)
    return (centred @ centred.T).cpu().double()


def linear_cka(first_gram: Tensor, second_gram: Tensor) -> float:
    """Return the similarity of two representations of the same examples, from their centred Gram matrices.

    This is linear centred kernel alignment (Kornblith et al. 2019). It is 1 if they differ only by a rotation and a
    scale, and 0 if they are unrelated. It is also 0 if the features in one of them do not vary.
    """
    norms = torch.linalg.norm(first_gram) * torch.linalg.norm(second_gram)
    return float((first_gram * second_gram).sum() / norms) if norms > 0 else 0.0


def neighbour_accuracy(features: Tensor, labels: Tensor) -> float:
    """Return the percentage of examples whose nearest neighbour by angle has the same label.

    This measures how well the (N, width) features separate the classes. It is NaN for fewer than two examples.
    """
    if len(labels) < 2:
        return np.nan
    directions = unit_length(features)
    cosines = (directions @ directions.T).fill_diagonal_(-torch.inf)
    nearest = cosines.argmax(dim=1)
    return 100 * float((labels[nearest] == labels).float().mean())
