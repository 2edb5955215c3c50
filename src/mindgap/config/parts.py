"""From settings to the objects that they name."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from mindgap.config.composer import Composer
from mindgap.config.hydra_app import apart_from_the_callers_hydra
from mindgap.config.settings import Node, Settings
from mindgap.support.errors import UserError

PARTS = ("stream", "loss", "precondition", "schedule", "readouts", "parts")  # what tells one strategy from another
_LISTS = ("readouts", "parts")
_OPTIONS = ("lr", "reset_optimizer", "mask_unseen", "one_mean", "loss_weights", "average_decay", "compile")


def make(node: Node, *args: Any, **kwargs: Any) -> Any:
    try:
        made = instantiate(node, *args, _convert_="all", **kwargs)
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        cause = error.__cause__ or error
        while isinstance(cause, ImportError) and cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"{node['_target_']} cannot be built: {type(cause).__name__}: {cause}") from error
    if isinstance(made, partial):  # called only later, where a wrong argument would end in a traceback
        try:
            with suppress(ValueError):  # a function written in C may have no signature
                inspect.signature(made.func).bind_partial(*made.args, **made.keywords)
        except TypeError as error:
            raise UserError(f"{node['_target_']} cannot be built: {error}") from error
    return made


def strategy_arguments(settings: Settings) -> dict[str, Any]:
    """The keywords of `Strategy`."""
    parts = {slot: make(getattr(settings, slot)) for slot in (*PARTS, "optimizer") if slot not in _LISTS}
    parts |= {slot: {name: make(node) for name, node in getattr(settings, slot).items()} for slot in _LISTS}
    if settings.protect:
        parts["protect"] = make({**settings.protect, "_target_": "mindgap.methods.protect.protections.Protections"})
    return parts | {key: value for key in _OPTIONS if (value := getattr(settings, key)) is not None}


def settings_of(strategy: str, overrides: list[str] | None = None) -> Settings:
    """What `mindgap train strategy=...` takes with `overrides`; or without them, its recipe before any preset."""
    with apart_from_the_callers_hydra():
        if overrides is None:
            return Composer().request([f"strategy={strategy}"], with_recipe=False).settings
        return Composer().request([f"strategy={strategy}", *overrides]).settings
