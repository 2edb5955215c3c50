"""An exponential average of a model's weights and running statistics."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.models.eval_mode import has_own_modes, preserve_state, swap_weights
from mindgap.models.shards import local, sharded_modules

WINDOWS_PER_TASK = 12
STATISTICS = ("running_mean", "running_var")
Model = TypeVar("Model", bound=nn.Module)


def decay_for(steps: int) -> float:
    """An average that looks back a twelfth of a task of `steps` updates, so that it has caught up by the end."""
    return max(0.0, 1 - WINDOWS_PER_TASK / steps)


def debiased_share(decay: float, updates: int) -> float:
    """The share of the `updates`-th update, as in Adam, such that the starting weights have none."""
    return (1 - decay) / (1 - decay**updates)


def latest_share(decay: float, updates: int, knew_something: bool) -> float:
    """That of the `updates`-th update. The starting weights count only if they knew something."""
    return 1 - decay if knew_something else debiased_share(decay, updates)


def start_average(live: Model, *, shared: bool = False) -> Model:
    """A copy that takes no gradients. It shares the frozen weights, so under LoRA it costs next to nothing.

    If `shared`, it shares the trainable ones too, and so averages nothing."""
    merged = _written_by_modes(live)

    def own(parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.requires_grad and _storage(parameter) not in merged:
            return parameter
        alias = shared and _storage(parameter) not in merged
        return nn.Parameter(parameter.detach() if alias else parameter.detach().clone(), requires_grad=False)

    memo: dict[int, Any] = {id(parameter): own(parameter) for parameter in live.parameters()}
    if sharded_modules(live):  # FSDP refuses to be copied
        average: Any = _skeleton(live, memo)
        average.forward = BorrowedForward(live, average, live)
        return average
    for value in (value for module in live.modules() for value in vars(module).values()):
        if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm computes. deepcopy refuses its history.
            memo[id(value)] = value.detach()
        elif isinstance(value, Optimizer):
            memo[id(value)] = value
    average = copy.deepcopy(live, memo)
    for module, original in zip(average.modules(), live.modules(), strict=True):
        if "forward" in vars(original) and not isinstance(original, torch.jit.ScriptModule):
            module.forward = BorrowedForward(original, module)
            vars(module).pop("_original_forward", None)  # accelerate would put that back
    return average


class BorrowedForward:
    """Runs the `original` module with the weights of its copy.

    A `forward` that was replaced, as by torch.compile, accelerate and trl, goes on calling the original in any copy."""

    def __init__(self, original: nn.Module, copied: nn.Module, call: Callable[..., Any] | None = None) -> None:
        self.original, self.copied, self.call = original, copied, call
        self.__signature__ = inspect.signature(original.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weights = averaged_weights(self.copied, self.original)
        with swap_weights(self.original, weights), torch.compiler.set_stance("force_eager"):
            return (self.call or self.original.forward)(*args, **kwargs)

    def __reduce__(self) -> tuple:
        """A further copy has to stand alone."""
        return partial, (type(self.copied).forward, self.copied)


def averaged_weights(average: nn.Module, live: nn.Module) -> dict[str, Tensor]:
    """All but the frozen ones."""
    frozen = {name for name, parameter in live.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in tensors_of(average).items() if name not in frozen}


def _skeleton(module: nn.Module, parameters: Mapping[int, Any]) -> nn.Module:
    """Bare modules that hold the same names."""
    bare = nn.Module()
    bare._parameters = {name: parameters.get(id(own)) for name, own in module._parameters.items()}
    bare._buffers, bare._non_persistent_buffers_set = copy.deepcopy(module._buffers), module._non_persistent_buffers_set
    bare._modules = {name: _skeleton(child, parameters) for name, child in module.named_children()}
    return bare


def _written_by_modes(model: nn.Module) -> set[int]:
    """The storages that `train()` or `eval()` writes to, as where an adapter is merged."""
    if not has_own_modes(model):
        return set()
    with torch.no_grad(), preserve_state(model) as writes:
        before = [(parameter, _storage(parameter)) for parameter in model.parameters()]
        with writes:
            model.train().eval()
        replaced = {storage for parameter, storage in before if _storage(parameter) != storage}
        return replaced | {_storage(tensor) for tensor, _ in writes.earlier}


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage()._cdata  # not every device has addresses


@torch.no_grad()
def update_average(averaged: Mapping[str, Tensor], live: nn.Module, share: float) -> None:
    """Move each of the `averaged` tensors that `share` of the way to the live one of its name.

    Buffers other than running statistics are copied: between two masks or two counts there may be no valid value."""
    for name, new in tensors_of(live).items():
        if name not in averaged or averaged[name].shape != new.shape:  # a cache that the model has grown
            continue
        is_averaged = isinstance(new, nn.Parameter) or name.endswith(STATISTICS)
        old, new = local(averaged[name]), local(new)
        if old.data_ptr() == new.data_ptr() != 0:  # a shared weight
            continue
        if is_averaged and old.is_floating_point():
            old.lerp_(new if new.dtype == old.dtype else new.to(old.dtype), share)
        else:
            old.copy_(new)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))
