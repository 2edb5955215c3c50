"""An exponential average of a model's weights and running statistics."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

WINDOWS_PER_TASK = 12
STATISTICS = ("running_mean", "running_var")
Model = TypeVar("Model", bound=nn.Module)


def decay_for(steps: int) -> float:
    """An average that looks back a twelfth of a task of `steps` updates, so that it has caught up by the end."""
    return max(0.0, 1 - WINDOWS_PER_TASK / steps)


def debiased_share(decay: float, updates: int) -> float:
    """The share of the `updates`-th update, as in Adam, such that the starting weights have none."""
    return (1 - decay) / (1 - decay**updates)


def start_average(live: Model) -> Model:
    """A copy that takes no gradients. It shares the frozen weights, so under LoRA it costs next to nothing."""
    own = {
        id(p): nn.Parameter(p.detach().clone(), requires_grad=False) if p.requires_grad else p
        for p in live.parameters()
    }
    # Such as the weight that weight_norm computes: deepcopy refuses a tensor with a history.
    computed = (value for module in live.modules() for value in vars(module).values())
    memo = {id(value): value.detach() for value in computed if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(live, memo | own)


@torch.no_grad()
def update_average(averaged: Mapping[str, Tensor], live: nn.Module, share: float) -> None:
    """Move each of the `averaged` tensors that `share` of the way to the live one of its name.

    Buffers other than running statistics are copied: between two masks or two counts there may be no valid value."""
    for name, new in tensors_of(live).items():
        old = averaged.get(name)
        if old is None or old.shape != new.shape or old.data_ptr() == new.data_ptr() != 0:
            continue  # a cache that the model has grown, or a shared weight
        if old.is_floating_point() and (isinstance(new, nn.Parameter) or name.endswith(STATISTICS)):
            old.lerp_(new if new.dtype == old.dtype else new.to(old.dtype), share)
        else:
            old.copy_(new)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))
