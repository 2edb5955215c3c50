"""Resolve a run's config together with what it inherits from `init`, the checkpoint or run that it starts from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mindgap.config.arguments import expand_model
from mindgap.config.composer import Composer
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.config.settings import Settings
from mindgap.run.inputs import model_library
from mindgap.run.trust import require_safe_targets
from mindgap.store.folder import RunFolder
from mindgap.store.identity import FlatConfig
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path

if TYPE_CHECKING:
    from mindgap.models.preparation import Preprocessing


class _CheckpointInfo(NamedTuple):
    """What a checkpoint file says about its model.

    Attributes:
        is_linear: Whether the model has only one weight matrix, so that it is nothing but a head.
        preprocessing: The image preprocessing that the file records.
        model_name: The name of the model, such as "resnet18.a1_in1k", or "" if the file has none.
    """

    is_linear: bool
    preprocessing: "Preprocessing"
    model_name: str


def resolve_run_config(
    composer: Composer, user_overrides: Sequence[str], inherited: FlatConfig | None = None
) -> ResolvedConfig:
    """Return the resolved config of one run.

    If `init` names a finished run and the user chooses no model, the new run gets that run's model. Otherwise, any
    image preprocessing that the `init` file records becomes the default for the chosen model.

    Args:
        composer: Composes the config files.
        user_overrides: The user's overrides, such as `["lr=0.5"]`.
        inherited: Values by dotted key that apply unless the user overrides them, such as those of an update's parent.
    """
    overrides = Overrides(expand_model(user_overrides), inherited or {})
    init = composer.peek_explicit_value(overrides, "init")
    parent_folder = find_init_run(init)
    if init is not None:
        weights_file = parent_folder / "model.pt" if parent_folder else absolute_path(str(init))
        if weights_file.is_file():
            checkpoint = _inspect_checkpoint(weights_file, _file_times(weights_file))
            overrides = replace(overrides, init_is_linear=checkpoint.is_linear)

    if parent_folder and (parent := parent_folder.summary()):
        overrides = replace(overrides, init_head=parent.get("head"))
        user_chose_model = bool(composer.explicit_keys(overrides) & {"model", "model._target_"})
        if not user_chose_model:
            model_settings = _model_settings_of(parent, parent_folder.path, composer)
            return composer.resolve_config(replace(overrides, inherited=model_settings | overrides.inherited))

    resolved = composer.resolve_config(overrides)
    if preprocessing := _preprocessing_defaults(resolved.settings):
        return composer.resolve_config(replace(overrides, defaults=preprocessing))
    return resolved


def _model_settings_of(run: Summary, folder: Path, composer: Composer) -> FlatConfig:
    """Return the settings, by dotted key, that build a finished run's model. Raise if that would run untrusted code."""
    model = run["config"]["model"]
    require_safe_targets({"model": model}, folder, "If you trust it, name its model yourself with model=...")
    option = run["config"]["choices"]["model"]
    if option not in composer.app.options("model"):  # It came from a config folder that this run does not have.
        option = "custom"
    return {"model": option} | {f"model.{key}": value for key, value in model.items()}


def _preprocessing_defaults(settings: Settings) -> FlatConfig:
    """Return the preprocessing that the `init` file records, as `model.*` settings that the chosen model accepts.

    timm and torchvision models accept all of it, the built-in ResNet only `mean` and `std`, and other models none.
    """
    library = model_library(settings.model)
    is_built_in_resnet = settings.model["_target_"] == "mindgap.models.networks.ResNet18"
    if settings.init is None or not (library or is_built_in_resnet):
        return {}
    weights_file = init_files(settings)[0]
    timm_name = settings.model["name"] if library == "timm" else None
    recorded = _recorded_preprocessing(weights_file, _file_times(weights_file), timm_name)
    return {f"model.{key}": value for key, value in recorded.items() if library or key in ("mean", "std")}


def _file_times(path: Path) -> tuple[int, int]:
    """Return the file's modification and change times. As part of a cache key, they reveal a replaced file."""
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=4)  # Every job of a sweep asks about the same file.
def _inspect_checkpoint(path: Path, file_times: tuple[int, int]) -> _CheckpointInfo:
    """Load a checkpoint and return what it says about its model. `file_times` only serves as a cache key."""
    from mindgap.models.checkpoint_file import Checkpoint  # These import torch.
    from mindgap.store.tensors import load_checkpoint

    checkpoint = Checkpoint.from_content(path, load_checkpoint(path))
    # A file can hold several state dicts, such as a model and its moving average.
    matrix_counts = [sum(tensor.ndim > 1 for tensor in state.values()) for state in checkpoint.state_dicts.values()]
    return _CheckpointInfo(max(matrix_counts) == 1, checkpoint.preprocessing(), checkpoint.model_name() or "")


@lru_cache(maxsize=4)
def _recorded_preprocessing(path: Path, file_times: tuple[int, int], timm_name: str | None) -> FlatConfig:
    """Return the preprocessing that a checkpoint records, by the names of the model's settings.

    `timm_name` is the chosen model's name if it is from timm, and `file_times` only serves as a cache key.
    """
    from mindgap.models.libraries import library_preprocessing  # These import torch.
    from mindgap.models.preparation import preprocessing_to_settings

    checkpoint = _inspect_checkpoint(path, file_times)
    preprocessing = checkpoint.preprocessing
    # Each set of pretrained weights, such as resnet18.a1_in1k for resnet18, has a transform of its own in timm.
    if timm_name and checkpoint.model_name.startswith(f"{timm_name}."):
        preprocessing = library_preprocessing("timm", checkpoint.model_name, {}) | preprocessing
    return preprocessing_to_settings(preprocessing)


def init_summary(init: str | None) -> Summary | None:
    """Return the summary of the run that the `init` setting names, or None if it names no finished run."""
    folder = find_init_run(init)
    return folder.summary() if folder else None


def find_init_run(init: object) -> RunFolder | None:
    """Return the run folder that the `init` setting names, directly or by its `model.pt`. Otherwise return None."""
    if init is None:
        return None
    path = absolute_path(str(init))
    folder = path.parent if path.name == "model.pt" else path
    return RunFolder(folder) if (folder / "run.json").is_file() else None


def init_files(settings: Settings) -> list[Path]:
    """Return the file of initial weights and then the file of its class names, leaving out any that is not set.

    Raises:
        UserError: One of the files does not exist.
    """
    files = {}
    if isinstance(settings.init, str):
        path = Path(settings.init)
        files["init"] = path / "model.pt" if path.is_dir() else path
    if isinstance(settings.init_classes, str) and settings.init_classes != "sorted":
        files["init_classes"] = Path(settings.init_classes)
    for key, file in files.items():
        if not file.is_file():
            raise UserError(f"{key}: {file} does not exist.")
    return list(files.values())
