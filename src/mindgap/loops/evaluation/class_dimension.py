"""Finding the dimension of a model's scores that holds the classes, when there is a label for each pixel or token."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mindgap.models.eval_mode import Weights

MAX_WEIGHTS_TRIED = 4


def fits_classes_first(scores: Tensor, labels: Tensor) -> bool:
    """Return whether the scores could have the shape (N, classes, *positions), as a convolution gives them."""
    return scores.ndim > 2 and (len(scores), *scores.shape[2:]) == labels.shape


def fits_classes_last(scores: Tensor, labels: Tensor) -> bool:
    """Return whether the scores could have the shape (N, *positions, classes), as a linear layer gives them."""
    return scores.ndim > 2 and scores.shape[:-1] == labels.shape


def has_classes_first(
    model: nn.Module, scores: Tensor, labels: Tensor, scores_with: Callable[[Weights], Tensor]
) -> bool | None:
    """Return True if the classes are in dimension 1 of the scores, False if they are in the last, and None if unknown.

    Usually the shapes tell. If they fit either way, this changes the weights of class 0 in the model's last layer, and
    looks at which scores move.

    Args:
        model: The model.
        scores: Its scores on a batch.
        labels: The labels of that batch.
        scores_with: Returns the scores on the same batch, with the given weights in place of the model's own.
    """
    fits_first = fits_classes_first(scores, labels)
    fits_last = fits_classes_last(scores, labels)
    if not (fits_first and fits_last):
        return fits_first if fits_first or fits_last else None

    class_count = scores.shape[1]
    candidates = [
        (name, weight)
        for name, weight in model.named_parameters()
        if weight.shape[:1] == (class_count,) and weight.is_floating_point()
    ]
    for name, weight in reversed(candidates[-MAX_WEIGHTS_TRIED:]):
        changed_weight = weight.detach().clone()
        changed_weight[0] += 1
        has_moved = ~torch.isclose(scores_with({name: changed_weight}), scores, atol=1e-4)
        only_first_slice_moved = not has_moved[:, 1:].any()
        only_last_slice_moved = not has_moved[..., 1:].any()
        if only_first_slice_moved != only_last_slice_moved:
            return only_first_slice_moved
    return None
