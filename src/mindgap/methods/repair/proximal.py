"""LPR's proximal step, taken once after training and in closed form.

For a linear layer or a convolution, let Δ be the update of its weights. Let C_old be the second moment of the layer's
inputs on old examples under the old model, and C_new that on new examples under the updated model. With
A = C_new + εI, the update

    Δ′ = Δ · A · (A + ω C_old)⁻¹

stays closest to the updated layer's outputs on the new examples and, weighted by ω, to the old layer's outputs on the
old examples. A bias counts as one more column of the weight.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from mindgap.methods.calls import eager_eval_mode
from mindgap.methods.lpr.layers import (
    find_layers,
    group_count,
    has_transposed_weight,
    is_linear_map,
    sample_input_matrix,
)
from mindgap.methods.lpr.matrix import to_float64_capable_device
from mindgap.methods.repair.teacher import Teacher

Weights = Mapping[str, Tensor]

OMEGA_PER_IMPORTANCE = 0.5  # ω grows with the weight of the old examples in the distillation.
RIDGE = 0.1  # ε, as a share of the mean eigenvalue of C_new
OTHER_WEIGHTS_SHARE = 0.7  # how much of their update the weights outside linear layers keep, such as a LayerNorm's
MAX_ROWS = 4096  # of a layer's inputs, for each second moment
MAX_BATCHES = 16
# The second moments of one pass over the examples may take this many times the memory of the weights. Distillation
# needs as much for its gradients and for Adam.
MEMORY_FACTOR = 3
MIN_MEMORY_BYTES = 2**29


@dataclass(frozen=True)
class _AffineLayer:
    """A linear layer or a convolution, seen as one matrix.

    Attributes:
        module: The layer.
        weight: The name of its weight.
        bias: The name of its bias, if it has one.
    """

    module: nn.Module
    weight: str
    bias: str | None

    def read_matrix(self, weights: Weights) -> Tensor:
        """Return the layer's weight and bias as a matrix of shape (groups, outputs in a group, inputs)."""
        weight = weights[self.weight]
        matrix = weight.T if has_transposed_weight(self.module) else weight.flatten(1)
        if self.bias:
            matrix = torch.cat([matrix, weights[self.bias][:, None]], dim=1)
        return matrix.unflatten(0, (group_count(self.module), -1))

    def to_weights(self, matrix: Tensor) -> dict[str, Tensor]:
        """Return the weight and the bias for which `read_matrix` gives `matrix`."""
        matrix = matrix.flatten(0, 1)
        weights = {}
        if self.bias:
            weights[self.bias] = matrix[:, -1]
            matrix = matrix[:, :-1]
        weight = matrix.T if has_transposed_weight(self.module) else matrix
        weights[self.weight] = weight.reshape(self.module.get_parameter("weight").shape)
        return weights


def take_proximal_step(model: nn.Module, old: Teacher, new: Teacher, report_progress: Callable[[float], None]) -> None:
    """Give the model weights whose update from `old.weights` to `new.weights` is damped where old examples lie.

    Only layers with a trainable weight get the proximal step. `report_progress` receives the share that is done.
    """
    repaired: dict[str, Tensor] = {}
    omega = OMEGA_PER_IMPORTANCE * old.importance / new.importance
    passes = list(_split_by_memory(_find_affine_layers(model), new.weights))
    for number, layers in enumerate(passes, start=1):
        old_moments = _second_moments(model, old, layers)
        new_moments = _second_moments(model, new, layers)
        for layer in layers:
            if layer in old_moments and layer in new_moments:  # A layer need not be called for every kind of example.
                start = layer.read_matrix(old.weights)
                update = layer.read_matrix(new.weights) - start
                damped = _damp(update, old_moments.pop(layer), new_moments.pop(layer), omega)
                repaired |= layer.to_weights(start + damped)
        report_progress(number / len(passes))

    for name, tensor in new.weights.items():
        if name not in repaired and tensor.is_floating_point() and not torch.equal(tensor, old.weights[name]):
            repaired[name] = old.weights[name].lerp(tensor, OTHER_WEIGHTS_SHARE)
    model.load_state_dict({**new.weights, **repaired}, strict=False)


def _damp(update: Tensor, old_moment: Tensor, new_moment: Tensor, omega: float) -> Tensor:
    """Return Δ · A · (A + ω C_old)⁻¹ on the CPU, for an update Δ of shape (groups, outputs, inputs)."""
    old_moment = to_float64_capable_device(old_moment)
    new_moment = to_float64_capable_device(new_moment).double()
    diagonal = new_moment.diagonal(dim1=1, dim2=2)
    # The floor keeps the system solvable where the inputs are far smaller on the new examples than on the old ones.
    floor = RIDGE * old_moment.diagonal(dim1=1, dim2=2).mean(dim=1, keepdim=True) + torch.finfo(torch.float32).tiny
    diagonal += RIDGE * diagonal.mean(dim=1, keepdim=True).maximum(floor)
    factor = torch.linalg.cholesky(new_moment.add(old_moment, alpha=omega))
    if update.shape[1] > update.shape[2]:  # With many outputs, as in a language model's head, this order is quicker.
        damping = torch.cholesky_solve(new_moment, factor).mT
        return update @ damping.to("cpu", update.dtype)
    return torch.cholesky_solve(new_moment @ update.to(new_moment).mT, factor).mT.to("cpu", update.dtype)


def _find_affine_layers(model: nn.Module) -> list[_AffineLayer]:
    """Return the layers that get the proximal step. An embedding that is tied to the head is treated as the head."""
    parameter_names = {parameter: name for name, parameter in model.named_parameters()}
    layers = []
    for module in find_layers(model, lambda _, module: is_linear_map(module), include_tied=True).values():
        names = {key: parameter_names[parameter] for key, parameter in module.named_parameters(recurse=False)}
        layers.append(_AffineLayer(module, names["weight"], names.get("bias")))
    return layers


def _split_by_memory(layers: list[_AffineLayer], weights: Weights) -> Iterator[list[_AffineLayer]]:
    """Cut the layers into groups whose second moments fit into memory together."""
    budget = max(MIN_MEMORY_BYTES, MEMORY_FACTOR * sum(tensor.nbytes for tensor in weights.values()))
    group: list[_AffineLayer] = []
    used = 0
    for layer in layers:
        weight = weights[layer.weight]
        input_count = len(weight) if has_transposed_weight(layer.module) else weight[0].numel()
        needed = 2 * group_count(layer.module) * input_count**2 * torch.float32.itemsize
        if group and used + needed > budget:
            yield group
            group = []
            used = 0
        group.append(layer)
        used += needed
    if group:
        yield group


def _second_moments(model: nn.Module, teacher: Teacher, layers: list[_AffineLayer]) -> dict[_AffineLayer, Tensor]:
    """Return the second moment of each layer's inputs under a teacher's weights, of shape (groups, inputs, inputs)."""
    sums: dict[_AffineLayer, Tensor] = {}  # in float32, because the ridge is far larger than its rounding errors
    row_counts: Counter[_AffineLayer] = Counter()
    batch_count = min(MAX_BATCHES, len(teacher.batches))
    generator = torch.Generator().manual_seed(0)

    def add_inputs(layer: _AffineLayer, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = sample_input_matrix(module, inputs[0], MAX_ROWS // batch_count, generator)
        if layer.bias:
            rows = torch.cat([rows, torch.ones_like(rows[..., :1])], dim=2)
        if layer not in sums:
            sums[layer] = rows.new_zeros(len(rows), rows.shape[2], rows.shape[2])
        sums[layer].baddbmm_(rows.mT, rows)
        row_counts[layer] += rows.shape[1]

    teacher.load_into(model)
    hooks = [layer.module.register_forward_pre_hook(partial(add_inputs, layer)) for layer in layers]
    with eager_eval_mode(model, hooks):
        for index in range(batch_count):
            teacher.compute_logits(teacher.batches[index])
    return {layer: total.div_(row_counts[layer]) for layer, total in sums.items() if row_counts[layer]}
