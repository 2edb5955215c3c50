"""An exponential moving average of a model's weights and running statistics.

The *live* model is the one that the optimizer trains. The *average* is a copy of it that follows it slowly.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.models.eval_mode import is_changeable, overrides_train_or_eval, preserve_state, swap_weights
from mindgap.models.shards import local_shard, sharded_modules

WINDOWS_PER_TASK = 12  # the automatic decay averages over a window that fits into a task this many times
RUNNING_STATISTICS = ("running_mean", "running_var")  # the only buffers that are averaged
Model = TypeVar("Model", bound=nn.Module)


def decay_for_task_length(steps: int) -> float:
    """Return a decay that averages over a twelfth of a task of `steps` updates, and so catches up by its end."""
    return max(0.0, 1 - WINDOWS_PER_TASK / steps)


def debiased_update_weight(decay: float, updates: int) -> float:
    """Return the weight of update number `updates` in an average that ignores the model's initial weights.

    This is Adam's bias correction: the first update has weight 1, and later ones tend to `1 - decay`.
    """
    return (1 - decay) / (1 - decay**updates)


def latest_update_weight(decay: float, updates: int, starts_trained: bool) -> float:
    """Return the weight of the latest update in the moving average.

    Args:
        decay: The decay of the average.
        updates: The number of updates so far, including the latest.
        starts_trained: Whether the initial weights were already trained. Only then do they count in the average.
    """
    return 1 - decay if starts_trained else debiased_update_weight(decay, updates)


def copy_for_averaging(live: Model, *, share_trainable: bool = False) -> Model:
    """Return a copy of the model that takes no gradients, to hold the averaged weights.

    The copy shares the frozen weights with `live`, so under LoRA it costs almost no memory.

    Args:
        live: The model that is being trained.
        share_trainable: Share the trainable weights too. The copy then averages nothing, and always equals the live
            model.
    """
    written_storages = _storages_written_by_mode_changes(live)

    def parameter_for_average(parameter: nn.Parameter) -> nn.Parameter:
        can_be_shared = _storage_id(parameter) not in written_storages
        if can_be_shared and not parameter.requires_grad:
            return parameter
        values = parameter.detach() if can_be_shared and share_trainable else parameter.detach().clone()
        return nn.Parameter(values, requires_grad=False)

    # This serves as the memo of `deepcopy`: it maps an object's id to what takes its place in the copy.
    replacements: dict[int, Any] = {id(parameter): parameter_for_average(parameter) for parameter in live.parameters()}
    if sharded_modules(live):  # an FSDP model cannot be deep-copied
        average: Any = _copy_as_bare_modules(live, replacements)
        average.forward = BorrowedForward(live, average, live)
        return average

    for module in live.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                # deepcopy refuses a tensor with autograd history, such as the weight that weight_norm computes.
                replacements[id(value)] = value.detach()
            elif isinstance(value, Optimizer):
                replacements[id(value)] = value
        for constant in _quantized_constants(module):
            replacements[id(constant)] = constant
    average = copy.deepcopy(live, replacements)

    for copied, original in zip(average.modules(), live.modules(), strict=True):
        if "forward" in vars(original) and not isinstance(original, torch.jit.ScriptModule):
            copied.forward = BorrowedForward(original, copied)
            vars(copied).pop("_original_forward", None)  # accelerate would restore this as `forward`
    return average


class BorrowedForward:
    """A `forward` for a copied module, which runs the original module with the copy's weights.

    torch.compile, accelerate and trl replace a module's `forward` with a function that is bound to that module. A deep
    copy of the module would go on running the original, with the original's weights.

    Args:
        original: The module that was copied.
        copied: The copy, whose weights are used.
        call: What to call while those weights are in place. The default is `original.forward`.
    """

    def __init__(self, original: nn.Module, copied: nn.Module, call: Callable[..., Any] | None = None) -> None:
        self.original = original
        self.copied = copied
        self.call = call
        self.__signature__ = inspect.signature(original.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Put the copy's weights in the original module, call it uncompiled and in eval mode, and restore it."""
        weights = averaged_weights(self.copied, self.original)
        with swap_weights(self.original, weights), torch.compiler.set_stance("force_eager"):
            return (self.call or self.original.forward)(*args, **kwargs)

    def __reduce__(self) -> tuple:
        """Pickle or copy as the class's ordinary `forward`, so that a further copy does not need the original."""
        return partial, (type(self.copied).forward, self.copied)


def averaged_weights(average: nn.Module, live: nn.Module) -> dict[str, Tensor]:
    """Return the average's parameters and buffers by name, without the parameters that are frozen in `live`."""
    frozen = {name for name, parameter in live.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in parameters_and_buffers(average).items() if name not in frozen}


@torch.no_grad()
def update_average(averaged: Mapping[str, Tensor], live: Mapping[str, Tensor], update_weight: float) -> None:
    """Move each averaged tensor, in place, the fraction `update_weight` of the way to the live tensor of the same name.

    Buffers other than running statistics are copied instead, since there may be no valid value between two masks or
    two counts.
    """
    to_average: list[tuple[Tensor, Tensor]] = []
    for name, tensor in live.items():
        kept = averaged.get(name)
        if kept is None or kept is tensor or kept.shape != tensor.shape:  # a shared weight, or a new or grown cache
            continue
        average = local_shard(kept)  # of a sharded tensor, this process's shard
        latest = local_shard(tensor)
        if average.data_ptr() == latest.data_ptr() != 0:  # the two models share this weight's values
            continue
        should_average = isinstance(tensor, nn.Parameter) or name.endswith(RUNNING_STATISTICS)
        if should_average and average.is_floating_point():
            to_average.append((average, latest if latest.dtype == average.dtype else latest.to(average.dtype)))
        else:
            average.copy_(latest)
    if to_average:  # One call handles them all, and on a GPU it needs only a few kernels.
        averages, latest_values = zip(*to_average, strict=True)
        torch._foreach_lerp_(averages, latest_values, update_weight)


def parameters_and_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters and buffers by name."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _quantized_constants(module: nn.Module) -> list[object]:
    """Return what a quantized layer holds beside its parameters, and a copy can share because it is never trained.

    That is any large integer buffer. For an integer weight, it is also the objects that hold its scales, and that may
    hold the weight a second time.
    """
    constants: list[object] = [buffer for buffer in module.buffers(recurse=False) if not is_changeable(buffer)]
    if any(not weight.is_floating_point() and not weight.is_complex() for weight in module.parameters(recurse=False)):
        constants += [value for value in vars(module).values() if hasattr(value, "__dict__") and not callable(value)]
    return constants


def _copy_as_bare_modules(module: nn.Module, replacements: Mapping[int, Any]) -> nn.Module:
    """Return a tree of plain `nn.Module`s with the same names of children, parameters and buffers as `module`.

    `replacements` gives the copy's parameter for the id of each original one.
    """
    bare = nn.Module()
    bare._parameters = {name: replacements.get(id(parameter)) for name, parameter in module._parameters.items()}
    bare._buffers = copy.deepcopy(module._buffers)
    bare._non_persistent_buffers_set = module._non_persistent_buffers_set
    bare._modules = {name: _copy_as_bare_modules(child, replacements) for name, child in module.named_children()}
    return bare


def _storages_written_by_mode_changes(model: nn.Module) -> set[int]:
    """Return the ids of the storages that `train()` or `eval()` changes, as some layers do to merge an adapter."""
    if not overrides_train_or_eval(model):
        return set()
    with torch.no_grad(), preserve_state(model) as writes:
        storages_before = [(parameter, _storage_id(parameter)) for parameter in model.parameters()]
        with writes:  # records every in-place write
            model.train().eval()
        replaced = {storage for parameter, storage in storages_before if _storage_id(parameter) != storage}
        written_in_place = {_storage_id(tensor) for tensor, _ in writes.saved_values}
        return replaced | written_in_place


def _storage_id(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage. `data_ptr` will not do, as not every device has one."""
    return local_shard(tensor).untyped_storage()._cdata
