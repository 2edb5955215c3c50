"""Finding linear, convolution and BatchNorm layers, and seeing each as groups of linear maps with inputs Z."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.classifier import CosineHead, unit_length

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find_layers(model: nn.Module, accepts: Callable[[str, nn.Module], bool], *, tied: bool) -> dict[str, nn.Module]:
    """By name, the layers that train a weight of their own and that `accepts` takes. No weight comes twice.

    A weight that modules share goes to the first such layer if `tied`, and is left out otherwise."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    by_weight: dict[int, tuple[str, nn.Module]] = {}
    for name, layer in model.named_modules():
        weight = trained_by(layer).get("weight")
        if weight is not None and (tied or owners[id(weight)] == 1) and accepts(name, layer):
            by_weight.setdefault(id(weight), (name, layer))
    return dict(by_weight.values())


def trained_by(module: nn.Module) -> dict[str, nn.Parameter]:
    """Its own trainable parameters, without those of its children."""
    return {name: own for name, own in module.named_parameters(recurse=False) if own.requires_grad}


def groups(layer: nn.Module) -> int:
    if isinstance(layer, nn.BatchNorm2d):
        return layer.num_features
    return layer.groups if isinstance(layer, CONVOLUTIONS) else 1


def input_rows(layer: nn.Module, inputs: Tensor, ones: bool) -> Tensor:
    """Z as (groups, examples · positions, d), in the order of the flattened weight; `ones` adds the bias's column."""
    if isinstance(layer, nn.Conv2d):
        # (N, C, H, W, kh, kw) to (groups, C/groups · kh · kw, N · H · W): the copy then moves whole image rows.
        rows = _patches(layer, inputs).permute(1, 4, 5, 0, 2, 3).reshape(layer.groups, layer.weight[0].numel(), -1).mT
    elif isinstance(layer, nn.BatchNorm2d):
        normalised = F.batch_norm(
            inputs, layer.running_mean, layer.running_var, training=layer.running_mean is None, eps=layer.eps
        )
        rows = normalised.transpose(0, 1).reshape(layer.num_features, -1, 1)
    else:
        rows = (unit_length(inputs) if isinstance(layer, CosineHead) else inputs).reshape(1, -1, inputs.shape[-1])
    return torch.cat([rows, rows.new_ones((*rows.shape[:2], 1))], dim=2) if ones else rows


def sampled_rows(layer: nn.Module, inputs: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """At most `count` rows of a linear layer's or a convolution's Z, without forming the others."""
    if isinstance(layer, CONVOLUTIONS):
        axes = len(layer.kernel_size) + 1
        rows = _patches(layer, inputs).movedim(1, axes)
    else:
        axes, rows = 1, input_rows(layer, inputs, ones=False)[0]
    places = rows.shape[:axes]
    drawn = torch.unravel_index(torch.randperm(places.numel(), generator=generator)[:count], places)
    rows = rows[tuple(index.to(inputs.device) for index in drawn)]
    return rows.reshape(len(rows), groups(layer), -1).transpose(0, 1)


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    """A view of shape (N, C, *positions, *kernel)."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = F.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    for axis, (kernel, stride, dilation) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), start=2
    ):
        patches = patches.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return patches
