"""Communication between the processes of a distributed run.

These are collective operations: every process has to make the same calls in the same order. All of them also work
in a single process.
"""

from typing import Any, TypeVar

from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from mindgap.methods.averaging import RUNNING_STATISTICS
from mindgap.models.shards import gather_full_tensor, is_sharded, sharded_modules
from mindgap.support.errors import UserError

Value = TypeVar("Value")


def process_count() -> int:
    """Return the number of processes, which is 1 outside a distributed run."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def process_rank() -> int:
    """Return this process's rank, which is 0 outside a distributed run."""
    return distributed.get_rank() if process_count() > 1 else 0


def gather_from_all(value: Value) -> list[Value]:
    """Return every process's `value`, in the order of their ranks."""
    if process_count() == 1:
        return [value]
    values: list[Any] = [None] * process_count()
    distributed.all_gather_object(values, value)
    return values


def wait_for_all() -> None:
    """Block until every process has reached this call."""
    gather_from_all(None)


def broadcast_from_first(value: Value) -> Value:
    """Return the `value` of rank 0. With several processes, its tensors arrive on the CPU."""
    if process_count() == 1:
        return value
    message = [tree_map_only(Tensor, Tensor.cpu, value)]
    distributed.broadcast_object_list(message)
    return message[0]


def first_process_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return rank 0's BatchNorm statistics by name, or nothing in a single process.

    Each process keeps its own statistics, but those of rank 0 get saved, so they are the ones to evaluate.
    """
    statistics = {name: buffer for name, buffer in model.named_buffers() if name.endswith(RUNNING_STATISTICS)}
    return broadcast_from_first(statistics) if statistics and process_count() > 1 else {}


def gather_shards(state: Value) -> Value:
    """Return `state` with each sharded tensor made whole, so that one process can save it and any number load it."""
    return tree_map_only(
        Tensor, lambda tensor: gather_full_tensor(tensor).cpu() if is_sharded(tensor) else tensor, state
    )


def require_supported_sharding(model: nn.Module) -> None:
    """Raise if anything but FSDP2 has split the model's weights across processes."""
    weights = list(model.parameters())
    if any(hasattr(weight, "ds_id") for weight in weights):
        cause = "DeepSpeed's ZeRO-3"
    elif any(map(_is_flattened_by_fsdp1, weights)):
        cause = "The first version of FSDP"
    elif any(map(is_sharded, weights)) and not sharded_modules(model):
        cause = "Tensor parallelism"
    else:
        return
    raise UserError(f"{cause} has split this model's weights, which mindgap does not support. Use DDP or FSDP2.")


def _is_flattened_by_fsdp1(weight: Tensor) -> bool:
    return getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False)
