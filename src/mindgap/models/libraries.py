"""Building timm's and torchvision's classifiers: their weights, and what each expects of its input."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock
from torch import nn

from mindgap.models.preparation import Preprocessing, checked, crop_for, from_settings
from mindgap.store.identity import digest
from mindgap.support.errors import OTHER_DATA, UserError
from mindgap.support.process import leaving_environment, offline, replaced

Arguments = dict[str, Any]
_OF_PREPROCESSING = ("input_size", "crop", "crop_mode", "interpolation", "mean", "std")


@dataclass(frozen=True)
class Origin:
    library: str
    name: str
    arguments: Arguments  # with these and `num_classes`, the library builds the same network
    preprocessing: Preprocessing  # the library's own, but for what the settings say


def library_preprocessing(library: str, name: str, settings: Arguments) -> Preprocessing:
    """The library's own transform for its model `name`, but for what the model's `settings` say."""
    usual = _timm_preprocessing(_timm_config(name, settings)) if library == "timm" else _torchvision_preprocessing(name)
    return checked(usual | from_settings(settings))


def _arguments(settings: Arguments) -> Arguments:
    return {key: value for key, value in settings.items() if key not in _OF_PREPROCESSING}


def timm_model(name: str, pretrained: bool, settings: Arguments) -> tuple[nn.Module, Origin]:
    config, arguments = _timm_config(name, settings), _arguments(settings)
    preprocessing = _timm_preprocessing(config) | from_settings(settings)
    height, width = preprocessing["size"]
    if config.get("fixed_input_size") and (height, width) != tuple(config["input_size"][1:]):
        arguments = {"img_size": height if height == width else [height, width]} | arguments
    module = _create_in_timm(name, pretrained, arguments)
    if module.num_classes == 0 and "num_classes" not in arguments:  # weights such as DINO's come without a head
        with torch.random.fork_rng([]):
            module.reset_classifier(1000)
    return module, Origin("timm", name, arguments, preprocessing)


def _create_in_timm(name: str, pretrained: bool, arguments: Arguments) -> Any:
    import timm

    with fetching(name) if pretrained or ":" in name else nullcontext():
        return timm.create_model(name, pretrained=pretrained, **arguments)


def _timm_config(name: str, settings: Arguments) -> Arguments:
    """The model's `pretrained_cfg`."""
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs timm: pip install timm.") from None

    if ":" not in name and not timm.is_model(name):
        raise UserError(f"model.name={name}: timm has no such model. timm.list_models() names them.{_if_foreign(name)}")
    architecture, _, tag = name.partition(".")
    try:
        config = None if ":" in name or "pretrained_cfg" in settings else timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")) or "none"
        raise UserError(f"model.name={name}: {architecture} has no weights tagged {tag}. Its tags: {tags}.") from None
    if config:
        return config.to_dict() | (settings.get("pretrained_cfg_overlay") or {})
    try:  # a name such as hf-hub:owner/model tells nothing until the model is built
        with torch.random.fork_rng([]):
            return _create_in_timm(name, False, _arguments(settings)).pretrained_cfg
    except KeyError as error:  # its config.json names no architecture of timm's
        raise UserError(f"model.name={name} is not a model of timm's. {OTHER_DATA}") from error


def _timm_preprocessing(config: Arguments) -> Preprocessing:
    import timm

    own = timm.data.resolve_data_config(pretrained_cfg=config)
    return Preprocessing(
        size=list(own["input_size"][1:]),
        crop=own["crop_pct"],
        crop_mode=own["crop_mode"] if own["crop_mode"] in ("squash", "border") else "center",
        interpolation=own["interpolation"],
        mean=list(own["mean"]),
        std=list(own["std"]),
    )


def _torchvision_preprocessing(name: str) -> Preprocessing:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(
            f"model.name={name}: torchvision has no such classifier. Its list_models() names them.{_if_foreign(name)}"
        )
    own = models.get_model_weights(name).DEFAULT.transforms()
    return Preprocessing(
        size=[own.crop_size[0]] * 2,
        crop=crop_for(own.crop_size[0], own.resize_size[0]),
        crop_mode="center",
        interpolation=own.interpolation.value,
        mean=list(own.mean),
        std=list(own.std),
    )


def _if_foreign(name: str) -> str:
    """Neither library has a slash or a hyphen in a name, and nearly every name on Hugging Face has."""
    return f" {OTHER_DATA}" if "/" in name or "-" in name else ""


def torchvision_model(name: str, pretrained: bool, settings: Arguments) -> tuple[nn.Module, Origin]:
    from torchvision import models

    usual = _torchvision_preprocessing(name)
    preprocessing, weights = usual | from_settings(settings), models.get_model_weights(name).DEFAULT
    size, is_vit = preprocessing["size"][0], name.startswith("vit_")
    arguments = ({"image_size": size} if is_vit else {}) | _arguments(settings)
    with fetching(name) if pretrained else nullcontext():
        if pretrained and is_vit and size != usual["size"][0]:
            module = models.get_model(name, **arguments)
            state = models.vision_transformer.interpolate_embeddings(size, module.patch_size, weights.get_state_dict())
            module.load_state_dict(state)
        else:
            fresh = {"init_weights": True} if name in ("googlenet", "inception_v3") and not pretrained else {}
            module = models.get_model(name, weights=weights if pretrained else None, **fresh | arguments)
    if hasattr(module, "aux_logits"):  # GoogLeNet and Inception: one network, with their weights or without
        arguments = {"transform_input": True} | arguments | {"aux_logits": False}
        module.aux_logits, module.transform_input = False, arguments["transform_input"]
        module.aux1 = module.aux2 = module.AuxLogits = None
    return module, Origin("torchvision", name, arguments, preprocessing)


@contextmanager
def obeying_offline() -> Iterator[None]:
    """Models fetch their weights through torch.hub or huggingface_hub. Only the latter has an offline mode."""
    with ExitStack() as undo:
        if offline():
            undo.enter_context(replaced(torch.hub, "urlopen", _refuse))
            undo.enter_context(leaving_environment())
            os.environ["HF_HUB_OFFLINE"] = "1"
            if constants := sys.modules.get("huggingface_hub.constants"):  # it reads the variable only on import
                undo.enter_context(replaced(constants, "HF_HUB_OFFLINE", True))
        yield


def _refuse(*_: object, **__: object) -> NoReturn:
    raise OSError("MINDGAP_OFFLINE is set, and the file is not cached")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """One process at a time builds the pretrained model `name`, so the others find its weights in the cache."""
    with ExitStack() as undo:
        with suppress(OSError):  # nothing can be fetched into a read-only cache anyway
            Path(torch.hub.get_dir()).mkdir(parents=True, exist_ok=True)
            undo.enter_context(FileLock(Path(torch.hub.get_dir(), f".mindgap-{digest(name)}.lock")))
        try:
            with obeying_offline():
                yield
        except (OSError, RuntimeError) as error:
            uncached = offline() and isinstance(error, OSError)
            reason = "MINDGAP_OFFLINE is set, and they are not cached" if uncached else str(error).splitlines()[0]
            raise UserError(
                f"The weights of {name} could not be fetched ({reason}). model.pretrained=false needs none."
            ) from error
