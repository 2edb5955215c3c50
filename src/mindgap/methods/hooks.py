"""Hooking into users' models and optimizers, whatever wraps them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mindgap.models.classifier import observing
from mindgap.support.errors import UserError


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer inside accelerate's and Lightning's wrappers, which have no hooks of their own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"A torch.optim optimizer is required, not a {type(optimizer).__name__}.")
    return optimizer


def overflowed(optimizer: Optimizer) -> bool:
    """Whether this step is void. GradScaler calls a fused optimizer even then, and tells it so."""
    return bool(getattr(optimizer, "found_inf", False))


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def on_input(layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
    def hook(_: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs = [*args, *kwargs.values()][0]
        with torch.autocast(inputs.device.type, enabled=False):  # a model may turn it on in its own `forward`
            collect(inputs.to(torch.promote_types(inputs.dtype, torch.float32)))

    return layer.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def inspecting(model: nn.Module, hooks: Iterable[RemovableHandle] = ()) -> Iterator[None]:
    """`observing`, without compiled code, which would ignore the `hooks`. They are removed afterwards."""
    try:
        with observing(model), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for hook in hooks:
            hook.remove()
