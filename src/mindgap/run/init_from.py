"""What a run takes over from the checkpoint or the run that `init` names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mindgap.config.arguments import expand_model
from mindgap.config.composer import Composer, Overrides, ResolvedConfig
from mindgap.config.settings import Settings
from mindgap.run.inputs import library_of
from mindgap.run.trust import require_harmless
from mindgap.store.folder import RunFolder
from mindgap.store.identity import Flat
from mindgap.store.summary import Description
from mindgap.support.errors import UserError
from mindgap.support.files import absolute

if TYPE_CHECKING:
    from mindgap.models.preparation import Preprocessing


class _InitFacts(NamedTuple):
    is_linear: bool
    preprocessing: "Preprocessing"
    trained_as: str


def request_run(composer: Composer, typed: Sequence[str], inherited: Flat | None = None) -> ResolvedConfig:
    """A run that starts from another has that one's model, unless the user chooses one. A chosen model gets its
    images as `init` states, but for what the user sets."""
    wishes = Overrides(expand_model(typed), inherited or {})
    folder = init_run(init := composer.peek(wishes, "init"))
    if init is not None and (file := folder / "model.pt" if folder else absolute(str(init))).is_file():
        wishes = replace(wishes, init_is_linear=_facts_of(file, _stamp(file)).is_linear)
    if folder and (earlier := folder.summary()):
        wishes = replace(wishes, init_head=earlier.get("head"))
        if not composer.explicit_keys(wishes) & {"model", "model._target_"}:
            model, choice = earlier["config"]["model"], earlier["config"]["choices"]["model"]
            require_harmless({"model": model}, folder.path, "If you trust it, name its model yourself with model=...")
            own = {"model": choice if choice in composer.app.options("model") else "custom"}
            wishes = replace(wishes, inherited=own | {f"model.{k}": v for k, v in model.items()} | wishes.inherited)
            return composer.request(wishes)
    request = composer.request(wishes)
    stated = _stated_settings(request.settings)
    return composer.request(replace(wishes, defaults=stated)) if stated else request


def _stated_settings(settings: Settings) -> Flat:
    """What the file that `init` names says of the preprocessing, as far as the model has settings for it."""
    library, is_resnet = library_of(settings.model), settings.model["_target_"] == "mindgap.models.networks.ResNet18"
    if settings.init is None or not (library or is_resnet):
        return {}
    path = init_files(settings)[0]
    timm_name = settings.model["name"] if library == "timm" else None
    stated = _stated_in(path, _stamp(path), timm_name)
    return {f"model.{key}": value for key, value in stated.items() if library or key in ("mean", "std")}


def _stamp(path: Path) -> object:
    return path.stat().st_mtime_ns, path.stat().st_ctime_ns


@lru_cache(maxsize=4)  # a sweep asks for each of its jobs
def _facts_of(path: Path, _stamp: object) -> _InitFacts:
    from mindgap.models.checkpoint_file import Checkpoint  # imports torch
    from mindgap.store.tensors import load_checkpoint

    checkpoint = Checkpoint.of(path, load_checkpoint(path))
    matrices = max(sum(weights.ndim > 1 for weights in own.values()) for own in checkpoint.sets.values())
    return _InitFacts(matrices == 1, checkpoint.preprocessing(), checkpoint.model_name() or "")


@lru_cache(maxsize=4)
def _stated_in(path: Path, stamp: object, timm_name: str | None) -> Flat:
    from mindgap.models.libraries import library_preprocessing  # imports torch
    from mindgap.models.preparation import as_settings

    _, stated, trained_as = _facts_of(path, stamp)
    if timm_name and trained_as.startswith(f"{timm_name}."):  # each tag has a transform of its own
        stated = library_preprocessing("timm", trained_as, {}) | stated
    return as_settings(stated)


def init_description(init: str | None) -> Description | None:
    return folder.summary() if (folder := init_run(init)) else None


def init_run(init: object) -> RunFolder | None:
    if init is None:
        return None
    path = Path(os.path.abspath(os.path.expanduser(str(init))))
    folder = path.parent if path.name == "model.pt" else path
    return RunFolder(folder) if (folder / "run.json").is_file() else None


def init_files(settings: Settings) -> list[Path]:
    """The checkpoint to start from, then the file that names its classes, as far as there are any."""
    files = []
    for key, given in (("init", settings.init), ("init_classes", settings.init_classes)):
        if isinstance(given, str) and (key, given) != ("init_classes", "sorted"):
            path = Path(given)
            files.append(path / "model.pt" if key == "init" and path.is_dir() else path)
            if not files[-1].is_file():
                raise UserError(f"{key}: {files[-1]} does not exist.")
    return files
