"""Weights that FSDP2 has split between processes. For any other weight, these functions change nothing."""

from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "reshard")]


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward one leaves whole weights in place, which would miss the next update."""
    for module in sharded_modules(model):
        module.reshard()


def local(tensor: Any) -> Tensor:
    """A view of this process's part."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. Every process has to ask for it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def placed_like(values: Tensor, tensor: Any) -> Tensor:
    """`values` on the device of `tensor`, and split as that is."""
    if is_sharded(values) or not is_sharded(tensor):
        return values.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.to(tensor.device), tensor.device_mesh, tensor.placements)


def splits_only_rows(tensor: Any) -> bool:
    return all(place.is_replicate() or place.is_shard(0) for place in tensor.placements)


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    local(tensor).copy_(local(placed_like(values, tensor)))
