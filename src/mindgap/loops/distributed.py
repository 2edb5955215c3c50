"""What the processes of a distributed run tell each other. Every one of them has to make the same calls."""

from typing import Any, TypeVar

from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from mindgap.methods.averaging import STATISTICS
from mindgap.models.shards import gathered, is_sharded, sharded_modules
from mindgap.support.errors import UserError

Value = TypeVar("Value")


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if process_count() > 1 else 0


def from_all(value: Value) -> list[Value]:
    if process_count() == 1:
        return [value]
    values: list[Any] = [None] * process_count()
    distributed.all_gather_object(values, value)
    return values


def from_first(value: Value) -> Value:
    """Its tensors arrive on the CPU."""
    if process_count() == 1:
        return value
    distributed.broadcast_object_list(box := [tree_map_only(Tensor, Tensor.cpu, value)])
    return box[0]


def first_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Each process keeps BatchNorm statistics of its own, and those of the first are saved."""
    own = {name: buffer for name, buffer in model.named_buffers() if name.endswith(STATISTICS)}
    return from_first(own) if own and process_count() > 1 else {}


def portable(state: Value) -> Value:
    """With whole tensors, so that one process can save it and any number can load it."""
    return tree_map_only(Tensor, lambda tensor: gathered(tensor).cpu() if is_sharded(tensor) else tensor, state)


def refuse_unknown_sharding(model: nn.Module) -> None:
    weights = list(model.parameters())
    if any(hasattr(weight, "ds_id") for weight in weights):
        cause = "DeepSpeed's ZeRO-3"
    elif any(
        getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False) for weight in weights
    ):
        cause = "The first version of FSDP"
    elif any(map(is_sharded, weights)) and not sharded_modules(model):
        cause = "Tensor parallelism"
    else:
        return
    raise UserError(f"{cause} has split this model's weights, which mindgap cannot follow. Use DDP or FSDP2.")
