"""Computing a loss without dropout, in a model that otherwise stays in train mode.

Eval mode will not do, because models turn activation checkpointing off in it. Checkpointing also repeats parts of the
forward pass during the backward pass, so dropout has to be off again then, but only for this loss.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.models.contents import ModelContents

# These do the same in both modes. LoRA adds several to each layer, so switching them would take long.
_MODELESS_TYPES = (nn.Identity, nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)


class DropoutSwitch:
    """Turns a model's dropout off and on again."""

    def __init__(self, model: nn.Module) -> None:
        self._contents = ModelContents(model)
        self._find_switches()
        self._saved_attributes: list[tuple[nn.Module, str, object]] = []

    def turn_off(self) -> None:
        """Set each dropout rate to 0, and put the layers without weights, such as stochastic depth, in eval mode."""
        for module, name in self._rates:
            rate = vars(module).get(name)
            if isinstance(rate, float) and 0 < rate < 1:
                self._set_attribute(module, name, 0.0)
        for module in self._bare_layers:
            if module.training:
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
        self._contents.refresh()
        if self._searched_modules is not self._contents.modules:
            self._find_switches()
        devices = {weight.device for weight in self._contents.parameters.values()}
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

    def _find_switches(self) -> None:
        """Find the model's dropout rates, and its layers without weights."""
        modules = self._contents.modules
        self._searched_modules = modules
        self._rates = [(module, name) for module in modules for name in _dropout_rates(module)]
        self._bare_layers = [
            module
            for module in modules
            if not (module._modules or module._parameters or module._buffers) and type(module) not in _MODELESS_TYPES
        ]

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
    """Return the names of the module's attributes that may hold a dropout rate, such as `attention_dropout`.

    Attention layers often read the rate of a dropout layer, and do not call that layer.
    """
    if isinstance(module, nn.Dropout):
        return [name for name, value in vars(module).items() if isinstance(value, float) or name == "p"]
    return [name for name in vars(module) if "drop" in name]
