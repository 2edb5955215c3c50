"""Tracking what plugins do to the model itself, apart from changing the values of its weights."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer


class ModelStructure:
    """Checkpoints the changes to a model that a checkpoint can hold, and detects those that it cannot.

    A checkpoint can hold simple attributes, such as a layer's mode or its dropout rate, and which weights are frozen.
    It cannot hold layers or hooks. Those have to stay as the plugins' `setup` made them, which runs again on resuming.

    Args:
        model: The model, just after the plugins' `setup`.
        optimizer: The model's optimizer.
        is_plugin_function: Tells a plugin's hook from one that the model's own code installs.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, is_plugin_function: Callable[[Any], bool]) -> None:
        self.model = model
        self.optimizer = optimizer
        self.is_plugin_function = is_plugin_function
        self._initial_attributes = self._simple_attributes()
        self._initial_objects = self._objects_that_must_stay()

    def describe_unsavable_change(self) -> str | None:
        """Return a sentence that names a change which no checkpoint can hold, or None if there has been none."""
        for description, objects in self._objects_that_must_stay().items():
            if list(map(id, objects)) != list(map(id, self._initial_objects[description])):
                return f"A plugin has changed {description} since its setup, and a checkpoint cannot hold that."
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the simple attributes that have changed ("settings"), and each weight's `requires_grad` ("trains")."""
        changed_attributes = {
            key: value
            for key, value in self._simple_attributes().items()
            if key not in self._initial_attributes or self._initial_attributes[key] != value
        }
        return {"settings": changed_attributes, "trains": [weight.requires_grad for weight in self.model.parameters()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Apply the changes that `state_dict` returned to the model."""
        for key, value in state["settings"].items():
            module_name, _, attribute = key.rpartition(".")
            setattr(self.model.get_submodule(module_name), attribute, value)
        for weight, requires_grad in zip(self.model.parameters(), state["trains"], strict=False):
            weight.requires_grad_(requires_grad)

    def _simple_attributes(self) -> dict[str, Any]:
        """Return the public flags, numbers and strings of every module, by dotted keys such as "backbone.dropout.p"."""
        return {
            f"{module_name}.{attribute}": value
            for module_name, module in self.model.named_modules()
            for attribute, value in vars(module).items()
            if type(value) in (bool, int, float, str) and not attribute.startswith("_")
        }

    def _objects_that_must_stay(self) -> dict[str, list[object]]:
        """Return the layers, weights and hooks that must not change after `setup`, by a description for messages."""
        optimized_weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        return {
            "the model's layers": [*self.model.modules(), *self.model.parameters()],
            "the optimizer's weights": optimized_weights,
            "the model's hooks": [*self._weight_hooks(), *self._plugin_hooks()],
        }

    def _weight_hooks(self) -> list[object]:
        """Return all gradient hooks on the model's weights."""
        hooks = []
        for weight in self.model.parameters():
            hooks += _hooks_in(weight, ("_backward_hooks", "_post_accumulate_grad_hooks"))
        return hooks

    def _plugin_hooks(self) -> list[object]:
        """Return the plugins' functions that are hooks on the optimizer or a module, or replace a `forward` method."""
        functions = []
        for owner in (self.optimizer, *self.model.modules()):
            functions += _hooks_in(owner, [attribute for attribute in vars(owner) if attribute.endswith("_hooks")])
        functions += [vars(module).get("forward") for module in self.model.modules()]
        return [function for function in functions if self.is_plugin_function(function)]


def _hooks_in(owner: object, attributes: Iterable[str]) -> list[object]:
    """Return the hooks that torch keeps in these attributes of `owner`, each of which is a dict if it is in use."""
    hooks: list[object] = []
    for attribute in attributes:
        registry = getattr(owner, attribute, None)
        if isinstance(registry, dict):
            hooks.extend(registry.values())
    return hooks
