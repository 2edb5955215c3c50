"""Building timm's and torchvision's classifiers: their weights, and the preprocessing that each expects.

`settings` in this module are the `model.*` settings of a run, without `name` and `pretrained`.
"""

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

from mindgap.models.preparation import Preprocessing, check_preprocessing, crop_fraction, preprocessing_from_settings
from mindgap.store.identity import digest
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA, UserError
from mindgap.support.process import offline, preserve_environment, swap_attribute

Arguments = dict[str, Any]

_PREPROCESSING_SETTINGS = ("input_size", "crop", "crop_mode", "interpolation", "mean", "std")
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class LibraryOrigin:
    """Where a model came from, in enough detail to build it again without mindgap.

    Attributes:
        library: "timm" or "torchvision".
        name: The model's name in that library.
        arguments: With these keyword arguments and `num_classes`, the library builds the same network.
        preprocessing: The library's preprocessing for the model, with the user's overrides.
    """

    library: str
    name: str
    arguments: Arguments
    preprocessing: Preprocessing


def library_preprocessing(library: str, name: str, settings: Arguments) -> Preprocessing:
    """Return the preprocessing of the model `name` of "timm" or "torchvision", with the overrides in `settings`."""
    if library == "timm":
        default = _timm_preprocessing(_timm_config(name, settings))
    else:
        default = _torchvision_preprocessing(name)
    preprocessing = default | preprocessing_from_settings(settings)
    check_preprocessing(preprocessing)
    return preprocessing


def _constructor_arguments(settings: Arguments) -> Arguments:
    """Return the settings that go to the library's constructor, which are all but those of the preprocessing."""
    return {key: value for key, value in settings.items() if key not in _PREPROCESSING_SETTINGS}


def _hugging_face_hint(name: str) -> str:
    """Return advice to append to an error if an unknown model's name looks like one from Hugging Face, or else ""."""
    # Neither library has a slash or a hyphen in a name, and nearly every name on Hugging Face has.
    return f" {ADVICE_FOR_TEXT_DATA}" if "/" in name or "-" in name else ""


def build_timm_model(name: str, pretrained: bool, settings: Arguments) -> tuple[nn.Module, LibraryOrigin]:
    """Build a timm model with a head, and return it with a record of how it was built."""
    config = _timm_config(name, settings)
    arguments = _constructor_arguments(settings)
    preprocessing = _timm_preprocessing(config) | preprocessing_from_settings(settings)
    height, width = preprocessing["size"]
    if config.get("fixed_input_size") and (height, width) != tuple(config["input_size"][1:]):
        # A model such as a ViT has to be built for the size of its images.
        image_size = height if height == width else [height, width]
        arguments = {"img_size": image_size} | arguments
    module = _create_timm_module(name, pretrained, arguments)
    if module.num_classes == 0 and "num_classes" not in arguments:  # Weights such as DINO's come without a head.
        with torch.random.fork_rng([]):
            module.reset_classifier(_IMAGENET_CLASSES)
    return module, LibraryOrigin("timm", name, arguments, preprocessing)


def _has_source_prefix(name: str) -> bool:
    """Return whether a timm name says where to get the model, as "hf-hub:owner/model" and "local-dir:path" do."""
    return ":" in name


def _create_timm_module(name: str, pretrained: bool, arguments: Arguments) -> Any:
    """Call `timm.create_model`, guarding any download that it may make."""
    import timm

    may_download = pretrained or _has_source_prefix(name)
    with _guarded_download(name) if may_download else nullcontext():
        return timm.create_model(name, pretrained=pretrained, **arguments)


def _timm_config(name: str, settings: Arguments) -> Arguments:
    """Return timm's `pretrained_cfg` for a model, which describes its input, and raise if timm does not know it."""
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs the package timm. Install it with: pip install timm") from None

    if not _has_source_prefix(name):
        if not timm.is_model(name):
            raise UserError(
                f"model.name={name}: timm has no such model. timm.list_models() lists the names that it knows."
                f"{_hugging_face_hint(name)}"
            )
        config = None if "pretrained_cfg" in settings else _registered_timm_config(name)
        if config:
            return config.to_dict() | (settings.get("pretrained_cfg_overlay") or {})

    # A name such as hf-hub:owner/model tells nothing until the model is built.
    try:
        with torch.random.fork_rng([]):
            return _create_timm_module(name, False, _constructor_arguments(settings)).pretrained_cfg
    except KeyError as error:  # Its config.json names none of timm's architectures.
        raise UserError(f"model.name={name} is not a timm model. {ADVICE_FOR_TEXT_DATA}") from error


def _registered_timm_config(name: str) -> Any:
    """Return the config that timm has registered for "architecture.tag", or None. Raise if the tag is unknown."""
    import timm

    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        architecture, _, tag = name.partition(".")
        known_tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
        listing = ", ".join(known_tags) or "none"
        raise UserError(
            f"model.name={name}: {architecture} has no weights tagged {tag}. Its tags: {listing}."
        ) from None


def _timm_preprocessing(config: Arguments) -> Preprocessing:
    """Translate timm's `pretrained_cfg` into mindgap's description of preprocessing."""
    import timm

    data_config = timm.data.resolve_data_config(pretrained_cfg=config)
    return Preprocessing(
        size=list(data_config["input_size"][1:]),
        crop=data_config["crop_pct"],
        crop_mode=data_config["crop_mode"] if data_config["crop_mode"] in ("squash", "border") else "center",
        interpolation=data_config["interpolation"],
        mean=list(data_config["mean"]),
        std=list(data_config["std"]),
    )


def _torchvision_preprocessing(name: str) -> Preprocessing:
    """Return the preprocessing of a torchvision classifier's default weights, and raise if there is no such model."""
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(
            f"model.name={name}: torchvision has no such classifier. torchvision.models.list_models() lists the names "
            f"that it knows.{_hugging_face_hint(name)}"
        )
    transform = models.get_model_weights(name).DEFAULT.transforms()
    size = transform.crop_size[0]
    return Preprocessing(
        size=[size, size],
        crop=crop_fraction(size, transform.resize_size[0]),
        crop_mode="center",
        interpolation=transform.interpolation.value,
        mean=list(transform.mean),
        std=list(transform.std),
    )


def build_torchvision_model(name: str, pretrained: bool, settings: Arguments) -> tuple[nn.Module, LibraryOrigin]:
    """Build a torchvision classifier without auxiliary heads, and return it with a record of how it was built."""
    from torchvision import models

    default_preprocessing = _torchvision_preprocessing(name)
    preprocessing = default_preprocessing | preprocessing_from_settings(settings)
    weights = models.get_model_weights(name).DEFAULT
    size = preprocessing["size"][0]
    is_vit = name.startswith("vit_")
    arguments = _constructor_arguments(settings)
    if is_vit:
        arguments = {"image_size": size} | arguments

    if not pretrained:
        # These two warn unless they are told how to initialise their weights.
        initialisation = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
        module = models.get_model(name, weights=None, **(initialisation | arguments))
    elif is_vit and size != default_preprocessing["size"][0]:
        with _guarded_download(name):
            module = models.get_model(name, **arguments)
            state = models.vision_transformer.interpolate_embeddings(size, module.patch_size, weights.get_state_dict())
            module.load_state_dict(state)
    else:
        with _guarded_download(name):
            module = models.get_model(name, weights=weights, **arguments)

    if hasattr(module, "aux_logits"):
        # torchvision builds GoogLeNet and Inception differently with and without their weights. Make both the same.
        arguments = {"transform_input": True} | arguments | {"aux_logits": False}
        module.aux_logits = False
        module.transform_input = arguments["transform_input"]
        for auxiliary_head in ("aux1", "aux2", "AuxLogits"):
            setattr(module, auxiliary_head, None)
    return module, LibraryOrigin("torchvision", name, arguments, preprocessing)


@contextmanager
def block_downloads_if_offline() -> Iterator[None]:
    """Block downloads through torch.hub and huggingface_hub inside the block, if MINDGAP_OFFLINE is set."""
    with ExitStack() as undo:
        if offline():
            undo.enter_context(swap_attribute(torch.hub, "urlopen", _refuse_download))  # torch.hub has no offline mode.
            undo.enter_context(preserve_environment())
            os.environ["HF_HUB_OFFLINE"] = "1"
            # huggingface_hub reads that variable only when it is imported.
            if hub_constants := sys.modules.get("huggingface_hub.constants"):
                undo.enter_context(swap_attribute(hub_constants, "HF_HUB_OFFLINE", True))
        yield


def _refuse_download(*_: object, **__: object) -> NoReturn:
    """Stand in for `urlopen`, and fail as it would without a network."""
    raise OSError("MINDGAP_OFFLINE is set, and the file is not cached")


@contextmanager
def _guarded_download(name: str) -> Iterator[None]:
    """Guard a block that may download the model `name`, and turn a failure into a `UserError`.

    The block obeys MINDGAP_OFFLINE. Only one process at a time enters it, so the others find the weights in the cache.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Nothing can be downloaded into a read-only cache anyway.
            cache_folder = Path(torch.hub.get_dir())
            cache_folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder / f".mindgap-{digest(name)}.lock"))
        try:
            with block_downloads_if_offline():
                yield
        except (OSError, RuntimeError) as error:
            if offline() and isinstance(error, OSError):
                reason = "MINDGAP_OFFLINE is set, and they are not cached"
            else:
                reason = str(error).splitlines()[0]
            raise UserError(
                f"The weights of {name} could not be fetched ({reason}). "
                "To start from random weights, add model.pretrained=false."
            ) from error
