"""Checkpointing whatever plugins hold in their attributes, so that they need no `state_dict` of their own.

A plugin here is a part, a `ChosenMemory`, or a user's own probe, loss or gradient transform.
"""

import pickle
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import joblib
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from mindgap.data.timeline import Position
from mindgap.methods.context import Batch, Context
from mindgap.support.errors import UserError
from mindgap.training.model_structure import ModelStructure
from mindgap.training.restricted_pickle import PICKLING_ERRORS, AllowList, code_used_by, dump_pickle, load_pickle

# A pickle's bytes, and the tensors that were left out of it, each with whether it was on the run's device.
Serialised = tuple[Tensor, list[tuple[Tensor, bool]]]


class PluginState:
    """Saves and restores the attributes of a run's plugins, and the changes that they have made to the model.

    What belongs to the run, such as the model, its weights and the optimizer, is saved as a reference. After resuming,
    a plugin then holds the new run's object rather than a copy of the old one.

    Args:
        plugins: The plugins by name, just after their `setup`.
        strategy: The run's LightningModule.
        optimizer: The run's optimizer.
        context: What the plugins are told about the data.
        device: The device that the run trains on.

    Raises:
        UserError: If a plugin already holds something that no checkpoint can hold, such as an open file.
    """

    def __init__(
        self,
        plugins: Mapping[str, object],
        strategy: nn.Module,
        optimizer: torch.optim.Optimizer,
        context: Context,
        device: torch.device,
    ) -> None:
        self.plugins = plugins
        self.model = strategy.get_submodule("model")
        self.device = device
        self._added_parameters = _parameters_added_to_optimizer(optimizer, strategy)
        self._run_objects = _name_run_objects(plugins, strategy, optimizer, context, self._added_parameters)
        self._plugin_modules = _defining_modules(plugins.values())
        layer_classes = {type(module) for module in strategy.modules()}
        self._allow_list = AllowList(self._plugin_modules, classes={Batch, Position, *layer_classes})
        self._model_structure = ModelStructure(self.model, optimizer, self._is_plugin_function)
        self._initial_hashes = self._hash_unsavable_attributes()
        if problem := self.state_dict().get("problem"):
            raise UserError(f"This run would not be able to resume. {problem}")

    def state_dict(self) -> dict[str, Any]:
        """Return the plugins' state, or `{"problem": message}` if something cannot be saved.

        A problem that appears during training does not raise, so that the run can still finish. Only resuming from
        that checkpoint is refused.
        """
        if not self.plugins:
            return {}
        if change := self._model_structure.describe_unsavable_change():
            return {"problem": f"{change} Make the change in setup, and switch it on with an attribute."}

        saved_plugins = {}
        for plugin_name, plugin in self.plugins.items():
            attributes = {
                attribute: value
                for attribute, value in _get_attributes(plugin).items()
                if not self._is_remade_by_setup(plugin_name, attribute, value)
            }
            saved_plugins[plugin_name] = self._serialise(attributes)
            if saved_plugins[plugin_name] is None:
                at_fault = next(attribute for attribute, value in attributes.items() if self._serialise(value) is None)
                label = f"{type(plugin).__name__}.{at_fault}"
                return {"problem": f"A checkpoint cannot hold {label}. Leave it out in __getstate__."}
        # Stored checkpoints have these keys.
        return {
            "plugins": saved_plugins,
            "trained": [parameter.detach() for parameter in self._added_parameters],
            "wiring": self._model_structure.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Raise a `ValueError` if it records a problem or cannot be unpickled."""
        if "problem" in state:
            raise ValueError(state["problem"])
        for plugin_name, (content, saved_tensors) in state["plugins"].items():
            try:
                tensors = [self._place_tensor(tensor, was_on_device) for tensor, was_on_device in saved_tensors]
                attributes = load_pickle(content, tensors, self._references(), self._allow_list)
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise ValueError(error) from error
            _set_attributes(self.plugins[plugin_name], attributes)
        for parameter, values in zip(self._added_parameters, state["trained"], strict=False):
            parameter.detach().copy_(values)
        self._model_structure.load_state_dict(state["wiring"])

    def _is_plugin_function(self, function: Any) -> bool:
        """Return whether a function, or the one inside a `partial`, is defined in the module of one of the plugins."""
        unwrapped = getattr(function, "func", function)
        return getattr(unwrapped, "__module__", None) in self._plugin_modules

    def _hash_unsavable_attributes(self) -> dict[tuple[str, str], str]:
        """Return a hash of each attribute that a checkpoint cannot hold, by (plugin name, attribute).

        Such an attribute, say an object from another library, is built again when the run resumes. That is safe
        only if it has not changed, which the hash shows. One that cannot even be hashed is left out.
        """
        hashes = {}
        for plugin_name, plugin in self.plugins.items():
            for attribute, value in _get_attributes(plugin).items():
                if self._serialise(value) is not None:
                    continue
                value_hash = _hash_or_none(value)
                if value_hash is not None:
                    hashes[plugin_name, attribute] = value_hash
        return hashes

    def _is_remade_by_setup(self, plugin_name: str, attribute: str, value: object) -> bool:
        """Return whether this attribute cannot be saved but is as `setup` left it, so that resuming makes it again."""
        initial_hash = self._initial_hashes.get((plugin_name, attribute))
        return initial_hash is not None and initial_hash == _hash_or_none(value)

    def _references(self) -> dict[str, object]:
        """Return the objects that are saved as references, by their keys in a checkpoint."""
        # The buffers are listed each time, because a forward pass may replace them.
        return self._run_objects | dict(self.model.named_buffers("buffer"))

    def _serialise(self, value: object) -> Serialised | None:
        """Return the value as a checkpoint stores it, or None if it cannot be pickled or would not be loaded again."""
        references = self._references()
        try:
            content, tensors = dump_pickle(value, references)
            load_pickle(content, tensors, references, self._allow_list)
        except PICKLING_ERRORS:
            return None
        return content, [(tensor, tensor.device.type == self.device.type) for tensor in tensors]

    def _place_tensor(self, tensor: Tensor, was_on_device: bool) -> Tensor:
        """Return a loaded tensor or parameter on this run's device if it was on the old run's, and else on the CPU."""
        placed = tensor.detach().to(self.device if was_on_device else "cpu").requires_grad_(tensor.requires_grad)
        return nn.Parameter(placed, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else placed


def _get_attributes(plugin: object) -> dict[str, Any]:
    """Return the attributes of a plugin that are to be saved: what its `__getstate__` returns, or else all of them."""
    if hasattr(plugin, "__getstate__"):
        attributes: Any = plugin.__getstate__()
        return attributes or {}
    return vars(plugin)


def _set_attributes(plugin: object, attributes: dict[str, Any]) -> None:
    """Give a plugin its saved attributes, through its `__setstate__` if it has one."""
    if hasattr(plugin, "__setstate__"):
        plugin.__setstate__(attributes)
    else:
        vars(plugin).update(attributes)


def _hash_or_none(value: object) -> str | None:
    """Return a hash of the value's contents, or None if it cannot be pickled."""
    try:
        return joblib.hash(value)
    except PICKLING_ERRORS:
        return None


def _defining_modules(plugins: Iterable[object]) -> set[str]:
    """Return the names of the user's own modules that define the plugins' classes and their base classes."""
    modules = {cls.__module__ for plugin in plugins for cls in type(plugin).__mro__}
    return {module for module in modules if not module.startswith(("builtins", "torch", "mindgap", "typing"))}


def _parameters_added_to_optimizer(optimizer: torch.optim.Optimizer, strategy: nn.Module) -> list[Tensor]:
    """Return the parameters that parts have added to the optimizer, which the strategy's `state_dict` does not hold."""
    strategy_parameters = set(strategy.parameters())
    optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [parameter for parameter in optimized if parameter not in strategy_parameters]


def _name_run_objects(
    plugins: Mapping[str, object],
    strategy: nn.Module,
    optimizer: torch.optim.Optimizer,
    context: Context,
    added_parameters: list[Tensor],
) -> dict[str, object]:
    """Return the objects that a resumed run builds again, by the keys with which stored checkpoints refer to them."""
    objects: dict[str, object] = {
        "optimizer": optimizer,
        "context": context,
        "labels": context.train.labels,
        "context.train": context.train,
        "context.order": context.order,
        "context.memory": context.memory,
    }
    objects |= {f"plugin.{name}": plugin for name, plugin in plugins.items()}
    objects.update(strategy.named_modules(prefix="run"))
    objects.update(strategy.named_parameters(prefix="run"))
    objects |= {f"trained.{index}": parameter for index, parameter in enumerate(added_parameters)}
    if plugins:
        objects |= _name_functions_and_handles({**dict(strategy.named_modules()), **plugins})
        # A plugin's copy of the model needs the same code as the model, which may come from any library.
        for index, code in enumerate(code_used_by(strategy.get_submodule("model"))):
            objects[f"code.{index}.{code.__qualname__}"] = code
    return objects


def _name_functions_and_handles(owners: Mapping[str, object]) -> dict[str, object]:
    """Return the functions and the handles of hooks that are in the attributes of `owners`, each under a unique key.

    Those that a run is built with are made again when it resumes, so they need not be pickled.
    """
    named: dict[str, object] = {}
    for owner_name, owner in owners.items():
        for attribute, value in vars(owner).items():
            if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
                named[f"function.{owner_name}.{attribute}"] = value
            handles = [leaf for leaf in tree_leaves(value) if isinstance(leaf, RemovableHandle)]
            for index, handle in enumerate(handles):
                named[f"handle.{owner_name}.{attribute}.{index}"] = handle
    return named
