"""Builds the components that the settings describe, such as the loss function and the optimizer."""

import inspect
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from mindgap.config.composer import Composer
from mindgap.config.hydra_app import isolate_hydra_state
from mindgap.config.settings import ComponentConfig, Settings
from mindgap.support.errors import UserError

# The components in which one strategy differs from another.
STRATEGY_COMPONENTS = ("stream", "loss", "precondition", "schedule", "readouts", "parts")
_SINGLE_COMPONENTS = ("stream", "loss", "precondition", "schedule", "optimizer")
_NAMED_COMPONENTS = ("readouts", "parts")  # A run can have several of each, by name.
_PLAIN_ARGUMENTS = ("lr", "reset_optimizer", "mask_unseen", "one_mean", "loss_weights", "average_decay", "compile")
_PROTECTIONS_CLASS = "mindgap.methods.protect.protections.Protections"


def build_component(node: ComponentConfig, *args: Any, **kwargs: Any) -> Any:
    """Call the class or function that a config's `_target_` names, with the config's arguments and the given ones.

    With `_partial_: true` in the config, return a `functools.partial` in place of calling it.

    Raises:
        UserError: If the target cannot be imported or refuses its arguments.
    """
    try:
        component = instantiate(node, *args, _convert_="all", **kwargs)
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        cause = error.__cause__ or error
        while isinstance(cause, ImportError) and cause.__cause__:  # Hydra wraps the error that explains the failure.
            cause = cause.__cause__
        raise UserError(f"{node['_target_']} cannot be built: {type(cause).__name__}: {cause}") from error
    if isinstance(component, partial):
        _check_partial_arguments(component, node["_target_"])
    return component


def _check_partial_arguments(function: partial, target: str) -> None:
    """Raise now if a partial has an argument that its function lacks. Calling it later would end in a traceback."""
    try:
        inspect.signature(function.func).bind_partial(*function.args, **function.keywords)
    except ValueError:
        pass  # A function that is written in C may have no signature.
    except TypeError as error:
        raise UserError(f"{target} cannot be built: {error}") from error


def strategy_arguments(settings: Settings) -> dict[str, Any]:
    """Build the keyword arguments of a `Strategy`: its components, and plain settings such as the learning rate."""
    arguments = {key: build_component(getattr(settings, key)) for key in _SINGLE_COMPONENTS}
    for key in _NAMED_COMPONENTS:
        arguments[key] = {name: build_component(node) for name, node in getattr(settings, key).items()}
    if settings.protect:
        arguments["protect"] = build_component({**settings.protect, "_target_": _PROTECTIONS_CLASS})
    for key in _PLAIN_ARGUMENTS:
        value = getattr(settings, key)
        if value is not None:
            arguments[key] = value
    return arguments


def strategy_settings(strategy: str, overrides: list[str] | None = None) -> Settings:
    """Return the settings that `mindgap train strategy=STRATEGY OVERRIDES` would use.

    If `overrides` is None, the model and the benchmark are unknown. The result then has the strategy's own defaults,
    without the presets by which its recipe adapts it to those two.
    """
    with isolate_hydra_state():
        if overrides is None:
            return Composer().resolve_config([f"strategy={strategy}"], with_recipe=False).settings
        return Composer().resolve_config([f"strategy={strategy}", *overrides]).settings
