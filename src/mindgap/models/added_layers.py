"""Connecting a plugin's layer to a module of the backbone, without changing the backbone's own layers or their names.

Each connection is a module that holds the layer, and is also the forward hook that runs it. A copy of the network,
such as the averaged one, therefore runs its own copy of the layer. An ordinary function as the hook would go on
running the original.
"""

from typing import Any

from torch import Tensor, nn


class Connection(nn.Module):
    """The base class of the ways in which a layer can be connected to a module."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def attach_to(self, module: nn.Module) -> None:
        """Make `module` run the layer from now on."""
        module.register_forward_hook(self)


class Before(Connection):
    """Passes a module's first input through the layer, as a prompt does."""

    def attach_to(self, module: nn.Module) -> None:
        """Make `module` run the layer from now on."""
        module.register_forward_pre_hook(self)

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the inputs that the module gets instead."""
        first_input, *other_inputs = inputs
        return self.layer(first_input), *other_inputs


class After(Connection):
    """Passes a module's output through the layer, as an adapter does."""

    def forward(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        """Return the output that takes the place of the module's."""
        return self.layer(output)


class Beside(Connection):
    """Gives the layer a module's first input, and adds the two outputs, as LoRA does."""

    def forward(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        """Return the output that takes the place of the module's."""
        return output + self.layer(inputs[0])
