"""Computing a loss without dropout, in a model that otherwise stays in train mode.

Eval mode will not do, because models turn activation checkpointing off in it. Checkpointing also repeats parts of the
forward pass during the backward pass, so dropout has to be off again then, but only for this loss.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class DropoutSwitch:
    """Turns a model's dropout off and on again."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved_attributes: list[tuple[nn.Module, str, object]] = []

    def turn_off(self) -> None:
        """Set each dropout rate to 0, and put the layers without weights, such as stochastic depth, in eval mode."""
        for module in self._model.modules():
            for name in _dropout_rates(module):
                self._set_attribute(module, name, 0.0)
            is_bare_layer = not (module._modules or module._parameters or module._buffers)
            if is_bare_layer and module.training:
                self._set_attribute(module, "training", False)

    def turn_on(self) -> None:
        """Undo `turn_off`. This does nothing if dropout is on."""
        while self._saved_attributes:
            module, name, value = self._saved_attributes.pop()
            setattr(module, name, value)

    def loss_without_dropout(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()`, with dropout off both now and while the backward pass goes through that loss.

        The result may be added to other losses. On one device, autograd handles the latest operation first, so it
        handles all that lies between two operations in one stretch. Two markers switch dropout around that stretch.
        There is no such order across devices, so a model that is spread over several keeps its dropout.
        """
        devices = {weight.device for weight in self._model.parameters()}
        if len(devices) != 1:
            return compute_loss()
        start_marker = torch.zeros((), device=devices.pop(), requires_grad=True).clone()
        self.turn_off()
        try:
            loss = compute_loss()
        finally:
            self.turn_on()
        if not loss.requires_grad:
            return loss

        marked_loss = loss + start_marker
        marked_loss.register_hook(self._on_backward_start)
        start_marker.register_hook(lambda _: self.turn_on())
        return marked_loss

    def _on_backward_start(self, gradient: Tensor) -> None:
        """Turn dropout off, at most until the end of this backward pass."""
        self.turn_off()
        # `torch.autograd.grad` skips the start marker, because no weight depends on it.
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(self.turn_on)

    def _set_attribute(self, module: nn.Module, name: str, value: object) -> None:
        self._saved_attributes.append((module, name, getattr(module, name)))
        setattr(module, name, value)


def _dropout_rates(module: nn.Module) -> list[str]:
    """Return the names of the module's attributes that hold a dropout rate above 0, such as `attention_dropout`.

    Attention layers often read the rate of a dropout layer, and do not call that layer.
    """
    is_dropout_layer = isinstance(module, nn.Dropout)
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, float) and 0 < value < 1 and (is_dropout_layer or "drop" in name)
    ]
