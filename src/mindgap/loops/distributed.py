"""Communication between the processes of a distributed run.

These are collective operations: every process has to make the same calls in the same order. All of them also work
in a single process.
"""

from typing import Any, TypeVar

from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from mindgap.methods.averaging import RUNNING_STATISTICS
from mindgap.models.invariants import sample_weight_values
from mindgap.models.shards import gather_full_tensor, is_sharded, reshard, sharded_modules
from mindgap.support.errors import UserError

Value = TypeVar("Value")

WEIGHT_TOLERANCE = 1e-6  # between processes, as a share of the weight's largest sampled entry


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


def require_same_weights_in_all_processes(model: nn.Module) -> None:
    """Raise in every process unless a sample of each trainable weight that is not sharded is the same in all."""
    if process_count() == 1:
        return
    reshard(model)
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and not is_sharded(weight) and not nn.parameter.is_lazy(weight)
    }
    first, *others = gather_from_all(sample_weight_values(weights.values()).nan_to_num().cpu())
    tolerances = WEIGHT_TOLERANCE * first.abs().amax(dim=1)
    for rank, samples in enumerate(others, start=1):
        if samples.shape != first.shape:
            raise UserError(f"Process {rank} trains another set of weights than process 0. Give all the same model.")
        differences = (samples - first).abs().amax(dim=1)
        if (differences > tolerances).any():
            index = int((differences > tolerances).int().argmax())
            raise UserError(
                f"The processes do not hold the same model: {list(weights)[index]} differs by "
                f"{float(differences[index]):.2g} between process 0 and process {rank}. Wrap the model in DDP or "
                "FSDP2, and let every gradient go through it. Add replay_loss() to your loss before backward()."
            )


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
