"""Finding linear, convolution and BatchNorm layers, and arranging each layer's inputs as a matrix Z.

Every layer is seen as one or more groups of linear maps with d inputs each. Z has the shape (groups, n, d), with a row
for each example and position, such as an image patch or a token.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.classifier import CosineHead, unit_length

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find_layers(
    model: nn.Module, accepts: Callable[[str, nn.Module], bool], *, include_tied: bool
) -> dict[str, nn.Module]:
    """Return the layers that have a trainable `weight` and pass a test, by name. No two of them share a weight.

    Args:
        model: The model to search.
        accepts: The test, which receives a layer's name and the layer.
        include_tied: If several modules share a weight, whether to return the first accepted one, or none of them.
    """
    owner_counts = Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    layer_by_weight_id: dict[int, tuple[str, nn.Module]] = {}
    for name, layer in model.named_modules():
        weight = trainable_parameters(layer).get("weight")
        if weight is None:
            continue
        is_tied = owner_counts[id(weight)] != 1
        if (include_tied or not is_tied) and accepts(name, layer):
            layer_by_weight_id.setdefault(id(weight), (name, layer))
    return dict(layer_by_weight_id.values())


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the module's trainable parameters by name, without those of its children."""
    return {name: parameter for name, parameter in module.named_parameters(recurse=False) if parameter.requires_grad}


def is_linear_map(layer: nn.Module) -> bool:
    """Return whether this is a linear layer or a convolution."""
    return isinstance(layer, (nn.Linear, *CONVOLUTIONS)) or has_transposed_weight(layer)


def has_transposed_weight(layer: nn.Module) -> bool:
    """Return whether this is GPT-2's `Conv1D`, a linear layer whose weight has the shape (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def group_count(layer: nn.Module) -> int:
    """Return how many independent linear maps the layer has: BatchNorm's channels, a convolution's groups, or 1."""
    if isinstance(layer, nn.BatchNorm2d):
        return layer.num_features
    return layer.groups if isinstance(layer, CONVOLUTIONS) else 1


def input_matrix(layer: nn.Module, inputs: Tensor, bias_column: bool) -> Tensor:
    """Return the values that the layer's weight multiplies, as a matrix Z of shape (groups, examples · positions, d).

    The d columns are in the order of the flattened weight. `bias_column` appends a column of ones for the bias.
    """
    if isinstance(layer, nn.Conv2d):
        # From (N, C, H, W, kh, kw) to (groups, C/groups · kh · kw, N · H · W), which is then transposed. In this order,
        # the copy moves whole rows of the image, which is faster.
        patches = _extract_patches(layer, inputs).permute(1, 4, 5, 0, 2, 3)
        matrix = patches.reshape(layer.groups, layer.weight[0].numel(), -1).mT
    elif isinstance(layer, nn.BatchNorm2d):
        normalized = F.batch_norm(
            inputs, layer.running_mean, layer.running_var, training=layer.running_mean is None, eps=layer.eps
        )
        matrix = normalized.transpose(0, 1).reshape(layer.num_features, -1, 1)
    else:
        features = unit_length(inputs) if isinstance(layer, CosineHead) else inputs
        matrix = features.reshape(1, -1, inputs.shape[-1])
    if bias_column:
        matrix = torch.cat([matrix, matrix.new_ones((*matrix.shape[:2], 1))], dim=2)
    return matrix


def sample_input_matrix(layer: nn.Module, inputs: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return at most `count` random rows of a linear or convolution layer's input matrix Z, as (groups, rows, d).

    A convolution's other patches are never copied.
    """
    # The first `position_axes` axes of `candidates` select a row, and the remaining axes hold its values.
    if isinstance(layer, CONVOLUTIONS):
        position_axes = 1 + len(layer.kernel_size)
        candidates = _extract_patches(layer, inputs).movedim(1, position_axes)  # (N, *positions, C, *kernel)
    else:
        position_axes = 1
        candidates = input_matrix(layer, inputs, bias_column=False)[0]
    position_shape = candidates.shape[:position_axes]
    flat_positions = torch.randperm(position_shape.numel(), generator=generator)[:count]
    coordinates = torch.unravel_index(flat_positions, position_shape)
    sample = candidates[tuple(coordinate.to(inputs.device) for coordinate in coordinates)]
    return sample.reshape(len(sample), group_count(layer), -1).transpose(0, 1)


def _extract_patches(layer: Any, inputs: Tensor) -> Tensor:
    """Return the patches that a convolution sees, as a view of the padded inputs: (N, C, *positions, *kernel)."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = F.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    settings_by_axis = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (kernel_size, stride, dilation) in enumerate(settings_by_axis, start=2):
        window = dilation * (kernel_size - 1) + 1
        patches = patches.unfold(axis, window, stride)[..., ::dilation]
    return patches
