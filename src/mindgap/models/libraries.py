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

from mindgap.models.preparation import Preprocessing
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.support.process import leaving_environment, offline, replaced

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    library: str
    name: str
    arguments: Arguments  # with these and `num_classes`, the library builds the same network
    preprocessing: Preprocessing  # the library's own, at the chosen size


def timm_model(name: str, pretrained: bool, size: int | None, arguments: Arguments) -> tuple[nn.Module, Origin]:
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs timm: pip install timm.") from None

    def create() -> Any:
        with fetching(name) if pretrained or ":" in name else nullcontext():
            return timm.create_model(name, pretrained=pretrained, **arguments)

    # A name such as hf-hub:owner/model tells nothing until the model is built.
    module = create() if ":" in name else None
    usual = _timm_config(name) if module is None else module.pretrained_cfg
    if size and usual.get("fixed_input_size") and (size, size) != tuple(usual["input_size"][1:]):
        module, arguments = None, {"img_size": size} | arguments
    module = create() if module is None else module
    if module.num_classes == 0 and "num_classes" not in arguments:  # weights such as DINO's come without a head
        with torch.random.fork_rng([]):
            module.reset_classifier(1000)
    expects = timm.data.resolve_model_data_config(module)
    sides = [size, size] if size else list(expects["input_size"][1:])
    usual = Preprocessing(size=sides, crop=expects["crop_pct"], mean=list(expects["mean"]), std=list(expects["std"]))
    return module, Origin("timm", name, arguments, usual)


def _timm_config(name: str) -> Arguments:
    import timm

    if not timm.is_model(name):
        raise UserError(f"model.name={name}: timm has no such model. timm.list_models() names them.")
    architecture, _, tag = name.partition(".")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")) or "none"
        raise UserError(f"model.name={name}: {architecture} has no weights tagged {tag}. Its tags: {tags}.") from None
    return config.to_dict() if config else {}


def torchvision_model(name: str, pretrained: bool, size: int | None, arguments: Arguments) -> tuple[nn.Module, Origin]:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(f"model.name={name}: torchvision has no such classifier. Its list_models() names them.")
    weights = models.get_model_weights(name).DEFAULT
    expects = weights.transforms()
    size, is_vit = size or expects.crop_size[0], name.startswith("vit_")
    arguments = ({"image_size": size} if is_vit else {}) | arguments
    with fetching(name) if pretrained else nullcontext():
        if pretrained and is_vit and size != expects.crop_size[0]:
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
    crop = round(expects.crop_size[0] / expects.resize_size[0], 3)
    usual = Preprocessing(size=[size, size], crop=min(crop, 1.0), mean=list(expects.mean), std=list(expects.std))
    return module, Origin("torchvision", name, arguments, usual)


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
