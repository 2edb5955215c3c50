"""Choosing the callback that copies a run to the user's logger."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning.fabric.loggers import Logger

from mindgap.config.arguments import PATH_KEYS
from mindgap.config.hydra_jobs import launch_folder
from mindgap.config.parts import make
from mindgap.config.settings import Node, Settings
from mindgap.store.folder import RunFolder
from mindgap.store.identity import Flat, flatten
from mindgap.store.record import Record
from mindgap.store.summary import Description
from mindgap.support.errors import UserError
from mindgap.support.wandb_session import DEFAULT_PROJECT
from mindgap.training.callbacks.logger import LightningLoggerCallback, LoggerCallback
from mindgap.training.callbacks.wandb_logger import WandbLoggerCallback

_FOLDER_ARGUMENTS = ("save_dir", "root_dir")


def make_mirror(
    settings: Settings, description: Description, record: Record, folder: RunFolder
) -> LoggerCallback | None:
    if settings.logger == "none":
        return None
    fields = _fields(description)
    if isinstance(settings.logger, dict):
        make_logger = _logger_factory(settings.logger, folder / "logs")
        return LightningLoggerCallback(record, settings.logger["_target_"].rpartition(".")[2], make_logger, fields)
    chosen = {key: str(value) for key, value in settings.wandb if value is not None}
    name = f"{fields['setting']} seed={description['seed']}"
    defaults = {"project": DEFAULT_PROJECT, "name": name, "job_type": description["strategy"]}
    # The names of a user's tasks and classes are theirs to give away.
    private = settings.benchmark.source == "folder" and "logger" not in description.get("explicit", ())
    return WandbLoggerCallback(
        record, folder.path, description["id"], fields, chosen, defaults, launch_folder(), private
    )


def _logger_factory(node: Node, folder: Path) -> Callable[[], Any]:
    """A mistake in the config is refused here. What goes wrong later, such as a server that is down, stops no run."""
    if "_target_" not in node:
        raise UserError("logger: its file needs a _target_ that names one Lightning logger.")
    factory, target = make(node, _partial_=True), resolve_name(node["_target_"])
    if isinstance(target, type) and not issubclass(target, Logger):
        raise UserError(f"logger._target_={node['_target_']}: this is no Lightning logger.")
    accepted, given = signature(target), {key: value for key, value in node.items() if not key.startswith("_")}
    place = {key: str(folder) for key in _FOLDER_ARGUMENTS if key in accepted.parameters and key not in given}
    try:
        accepted.bind(*node.get("_args_", ()), **given, **place)
    except TypeError as error:
        raise UserError(f"logger._target_={node['_target_']}: {error}.") from error
    return partial(factory, **place)


def _fields(description: Description) -> Flat:
    """Flat settings with plain names, so that a logger can group by `strategy` and plot against `lr` and `omega`."""
    config = description["config"]
    own = {key: value for key, value in config.items() if key not in ("choices", "logger", "wandb", "sweep")}
    fields = {key: value for key, value in flatten(own).items() if not key.endswith(("_target_", "_partial_"))}
    fields |= {key: Path(path).name for key in PATH_KEYS if isinstance(path := fields.get(key), str)}
    fields = {key.replace(".", "_"): value for key, value in fields.items()} | config["choices"]
    setting = " ".join([description["strategy"], *(f"{k}={config[k]}" for k in ("lr", "omega") if k in config)])
    return fields | {"benchmark": description["benchmark"], "setting": setting}
