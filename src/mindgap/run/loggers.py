"""Choose the callback that copies a run's measurements to the user's logger."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning.fabric.loggers import Logger

from mindgap.config.arguments import PATH_KEYS
from mindgap.config.hydra_jobs import launch_folder
from mindgap.config.parts import build_component
from mindgap.config.settings import ComponentConfig, Settings
from mindgap.store.folder import RunFolder
from mindgap.store.identity import FlatConfig, flatten
from mindgap.store.record import Record
from mindgap.store.summary import Description, Summary
from mindgap.support.errors import UserError
from mindgap.support.wandb_session import DEFAULT_PROJECT
from mindgap.training.callbacks.logger import LightningLoggerCallback, LoggerCallback
from mindgap.training.callbacks.wandb_logger import WandbLoggerCallback

# The arguments by which Lightning's loggers are told where to write.
_FOLDER_ARGUMENTS = ("save_dir", "root_dir")


def make_logger_callback(
    settings: Settings, description: Description, record: Record, folder: RunFolder
) -> LoggerCallback | None:
    """Return the callback for the `logger` setting: W&B, any Lightning logger, or None for `logger=none`."""
    if settings.logger == "none":
        return None
    hyperparameters = _hyperparameters(description)

    if isinstance(settings.logger, dict):
        make_logger = _logger_factory(settings.logger, folder / "logs")
        class_name = settings.logger["_target_"].rpartition(".")[2]
        return LightningLoggerCallback(record, class_name, make_logger, hyperparameters)

    user_options = {key: str(value) for key, value in settings.wandb if value is not None}
    default_options = {
        "project": DEFAULT_PROJECT,
        "name": f"{hyperparameters['setting']} seed={description['seed']}",
        "job_type": description["strategy"],
    }
    # A run on the user's own data reveals their task and class names, so it is uploaded only if they set `logger`.
    private = settings.benchmark.source == "folder" and "logger" not in description.get("explicit", ())
    return WandbLoggerCallback(
        record, folder.path, description["id"], hyperparameters, user_options, default_options, launch_folder(), private
    )


def log_stored_results(settings: Settings, description: Description, summary: Summary, folder: RunFolder) -> None:
    """Send a finished run's final metrics and its figure to the logger, without training."""
    if callback := make_logger_callback(settings, description, Record(), folder):
        callback.prepare()
        callback.finish(summary, [folder / "accuracy.png"], quiet=False)


def _logger_factory(node: ComponentConfig, log_folder: Path) -> Callable[[], Any]:
    """Return a function that builds the Lightning logger which `node` configures, by default in `log_folder`.

    A mistake in the config is refused here, before training. A later failure, such as a server that is down, does not
    stop the run.
    """
    if "_target_" not in node:
        raise UserError("logger: its file needs a _target_ that names one Lightning logger.")
    factory = build_component(node, _partial_=True)
    target = resolve_name(node["_target_"])
    if isinstance(target, type) and not issubclass(target, Logger):
        raise UserError(
            f"logger._target_={node['_target_']}: this is not a Lightning logger. Name a subclass of Logger."
        )

    target_signature = signature(target)
    arguments = {key: value for key, value in node.items() if not key.startswith("_")}
    folder_arguments = {
        key: str(log_folder) for key in _FOLDER_ARGUMENTS if key in target_signature.parameters and key not in arguments
    }
    try:
        target_signature.bind(*node.get("_args_", ()), **arguments, **folder_arguments)
    except TypeError as error:
        raise UserError(f"logger._target_={node['_target_']}: {error}.") from error
    return partial(factory, **folder_arguments)


def _hyperparameters(description: Description) -> FlatConfig:
    """Return the run's settings under flat names such as `eval_every`, for a logger to group and plot runs by.

    The entry "setting" labels the runs that differ only in their seed, as in "lpr lr=0.5 omega=0.01".
    """
    config = description["config"]
    logged_config = {key: value for key, value in config.items() if key not in ("choices", "logger", "wandb", "sweep")}
    hyperparameters: FlatConfig = {}
    for key, value in flatten(logged_config).items():
        if key.endswith(("_target_", "_partial_")):
            continue
        if key in PATH_KEYS and isinstance(value, str):
            value = Path(value).name  # The full path would reveal the user's folders.
        hyperparameters[key.replace(".", "_")] = value

    label_values = [f"{key}={config[key]}" for key in ("lr", "omega") if key in config]
    label = " ".join([description["strategy"], *label_values])
    return hyperparameters | config["choices"] | {"benchmark": description["benchmark"], "setting": label}
