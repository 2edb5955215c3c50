"""Other people's classifiers as backbones: from timm, from torchvision, or the user's own module."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.classifier import Backbone, observing
from mindgap.support.environment import offline
from mindgap.support.errors import UserError


class Adopted(Backbone):
    """The features are what the module gives its last Linear layer, whose place mindgap's head takes. If the module
    does not end in one, they are its outputs."""

    def __init__(self, module: nn.Module, shape: Sequence[int], prepare: nn.Module | None = None) -> None:
        super().__init__()
        self.prepare, self.module = prepare or nn.Identity(), module
        self.head_name: str | None = None
        calls: list[tuple[str, Any]] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output.shape)))
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear)
        ]
        try:
            with observing(self):
                outputs = module(self.prepare(torch.zeros(2, *shape)))
        except Exception as error:
            raise UserError(f"{type(module).__name__} does not take rows of shape {tuple(shape)}: {error}") from error
        finally:
            for hook in hooks:
                hook.remove()
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise UserError(f"{type(module).__name__} has to return a tensor of shape (N, classes).")
        self.width = outputs.shape[1]
        if calls and calls[-1][1] == outputs.shape:
            self.head_name = calls[-1][0]
            head: Any = module.get_submodule(self.head_name)
            self.width, tap = head.in_features, _Tap(head.out_features)
            parent, _, name = f"module.{self.head_name}".rstrip(".").rpartition(".")
            setattr(self.get_submodule(parent), name, tap)

    def stages(self) -> dict[str, nn.Module]:
        children = dict(self.module.named_children())
        return {name: child for name, child in children.items() if next(child.parameters(), None) is not None}

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.module(self.prepare(inputs))
        if self.head_name is None:
            return outputs
        tap: Any = self.module.get_submodule(self.head_name)
        features, tap.features = tap.features, None
        return features


class _Tap(nn.Module):
    """Keeps its input, so that whatever the module does after its head, such as a softmax, does not matter."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.features: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        self.features = features
        return features.new_zeros((len(features), self.outputs))


class _Prepare(nn.Module):
    """From 0..1 images to the size and normalisation that a model was trained with."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], size: Sequence[int], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if len(shape) != 3 or shape[0] not in (1, len(mean)):
            raise UserError(f"This model needs grey or RGB images, but the data have rows of shape {tuple(shape)}.")
        self.size = tuple(size)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            shrinks = images.shape[2] > self.size[0]
            images = F.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        return (images - self.mean) / self.std  # broadcasting makes grey images RGB


def from_timm(shape: Sequence[int], name: str, pretrained: bool = True, input_size: int | None = None) -> Adopted:
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs timm: pip install timm.") from None
    if not timm.is_model(name) and ":" not in name:
        raise UserError(f"model.name={name}: timm has no such model. timm.list_models() names them.")
    try:
        module = timm.create_model(name, pretrained=pretrained)
    except (OSError, RuntimeError) as error:
        raise _no_weights(name, error) from error
    expects = timm.data.resolve_model_data_config(module)
    size = (input_size, input_size) if input_size else expects["input_size"][1:]
    return Adopted(module, shape, _Prepare(shape, size, expects["mean"], expects["std"]))


def from_torchvision(
    shape: Sequence[int], name: str, pretrained: bool = True, input_size: int | None = None
) -> Adopted:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(f"model.name={name}: torchvision has no such classifier. Its list_models() names them.")
    weights = models.get_model_weights(name).DEFAULT
    stored = Path(torch.hub.get_dir(), "checkpoints", Path(urlsplit(weights.url).path).name)
    if pretrained and offline() and not stored.exists():
        raise _no_weights(name, "MINDGAP_OFFLINE is set")
    expects = weights.transforms()
    fixed_size = {"image_size": expects.crop_size[0]} if name.startswith("vit_") else {}
    try:
        module = models.get_model(name, weights=weights if pretrained else None, **fixed_size)
    except OSError as error:
        raise _no_weights(name, error) from error
    if hasattr(module, "aux_logits"):  # GoogLeNet and Inception: one network, with their weights or without
        module.aux_logits, module.transform_input = False, True
        module.aux1 = module.aux2 = module.AuxLogits = None
    return Adopted(module, shape, _Prepare(shape, [input_size or expects.crop_size[0]] * 2, expects.mean, expects.std))


def _no_weights(name: str, cause: object) -> UserError:
    reason = "MINDGAP_OFFLINE is set, and they are not cached" if offline() else str(cause).splitlines()[0]
    return UserError(f"The weights of {name} could not be fetched ({reason}). model.pretrained=false needs none.")
