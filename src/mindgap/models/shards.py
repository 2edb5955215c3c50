"""Helpers for sharded weights, which FSDP2 has split between processes so that each holds one shard.

The functions also take ordinary tensors and models, unless they say otherwise, so callers need no special case.
"""

from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    """Return whether the tensor is distributed over several processes (a `DTensor`)."""
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def sharded_modules(model: nn.Module) -> list[Any]:
    """Return the model's modules that FSDP2 manages."""
    return [module for module in model.modules() if hasattr(type(module), "reshard")]


def reshard(model: nn.Module) -> None:
    """Make FSDP2 drop the full weights that it has gathered, and go back to the shards.

    A forward pass without a backward pass leaves the full weights in place, and they would miss the next update.
    """
    for module in sharded_modules(model):
        module.reshard()


def local_shard(tensor: Any) -> Tensor:
    """Return a detached view of this process's shard, or of the whole tensor if it is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gather_full_tensor(tensor: Any) -> Tensor:
    """Return the full tensor, detached. If it is sharded, every process has to make this call."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def splits_only_rows(tensor: Any) -> bool:
    """Return whether a sharded tensor is split only along its first dimension, so each process holds whole rows."""
    return all(placement.is_replicate() or placement.is_shard(0) for placement in tensor.placements)


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy `values` into `tensor`. If `tensor` is sharded, `values` may be either sharded or whole."""
    local_shard(tensor).copy_(local_shard(_place_like(values, tensor)))


def _place_like(values: Tensor, reference: Any) -> Tensor:
    """Return `values` on the device of `reference`, and sharded in the same way."""
    values = values.to(reference.device)
    if is_sharded(values) or not is_sharded(reference):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, reference.device_mesh, reference.placements)
