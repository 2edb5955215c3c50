"""Finding the layers of someone else's classifier that have one row for each class, and reading and resizing them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[], Tensor]  # the model's (N, outputs) scores for a few fixed rows
MOST_HEADS = 6  # how many of the last layers with weights may be part of the head


@dataclass(frozen=True)
class Head:
    """Either the scores are the mean of the `layers`' outputs, over the layers and over an image's positions, and
    one linear head can take their place. Or they are not, as in SqueezeNet, and the layers have to stay (`stays`)."""

    layers: tuple[str, ...] = ()
    width: int = 0  # of the layers' inputs, side by side
    stays: bool = False


@dataclass(frozen=True)
class Anatomy:
    outputs: int
    head: Head
    last_linear: Head  # the last Linear layer, if it has as many outputs as the model
    idle: tuple[str, ...]  # layers with a row for each class that predicting never calls, such as auxiliary heads
    image_values: int  # in a row, as the first convolution gets it


@dataclass(frozen=True)
class _Call:
    name: str
    layer: nn.Module
    inputs: torch.Size
    outputs: Tensor


def dissect(model: nn.Module, forward: Forward) -> Anatomy:
    """By watching the model run, and by feeding it made-up outputs of its last layers. Weights play no part."""
    calls: list[_Call] = []

    def record(name: str, layer: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor) and isinstance(outputs, Tensor):
            calls.append(_Call(name, layer, inputs[0].shape, outputs))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        scores = forward()
    linear = [call for call in calls if isinstance(call.layer, nn.Linear)][-1:]
    last_linear = _head_of(linear) if linear and linear[0].outputs.shape == scores.shape else Head()
    plain = last_linear.layers and linear[0].outputs is scores
    head = last_linear if plain else _find_head(model, forward, calls, scores.shape, last_linear)
    called = {call.name for call in calls}
    idle = [name for name, layer in model.named_modules() if name not in called and _rows(layer) == scores.shape[1]]
    images = (call.inputs[1:].numel() for call in calls if isinstance(call.layer, nn.Conv2d))
    return Anatomy(scores.shape[1], head, last_linear, tuple(idle), next(images, 0))


def first_inputs(model: nn.Module, forward: Forward) -> Tensor | None:
    """What the first layer with weights gets."""
    inputs: list[Any] = []
    with ExitStack() as hooks:
        for layer in filter(_has_only_own_weights, model.modules()):
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])))
        forward()
    return inputs[0] if inputs and isinstance(inputs[0], Tensor) else None


def _find_head(model: nn.Module, forward: Forward, calls: list[_Call], shape: torch.Size, last_linear: Head) -> Head:
    leaves = [call for call in calls if _rows(call.layer) or _has_only_own_weights(call.layer)]
    last = [call for call in leaves[-MOST_HEADS:] if _rows(call.layer) == shape[1] and len(call.outputs) == shape[0]]
    groups = [last[start:] for start in reversed(range(len(last)))]
    around = [call for call in calls if last and last[-1].name.startswith(f"{call.name}.")]
    adapters = [[call] for call in around if call.outputs.shape == shape and _is_affine(call)]
    for group in (*groups, *adapters):
        made_up = {call.name: _noise(call.outputs.shape, seed) for seed, call in enumerate(group)}
        mean = torch.stack([pooled(made_up[call.name], _is_conv(call)) for call in group]).mean(dim=0)
        if len(made_up) == len(group) and same_scores(_fed(model, forward, made_up), mean):
            return _head_of(group)
    if last and last[-1] is leaves[-1] and not last_linear.layers:
        for group in groups:
            if _keeps_classes_apart(model, forward, group):
                return Head(tuple(call.name for call in group), stays=True)
    return last_linear


def _keeps_classes_apart(model: nn.Module, forward: Forward, group: list[_Call]) -> bool:
    """Whether moving each of the layers' outputs on by one class moves the scores on likewise."""
    made_up = {call.name: _noise(call.outputs.shape, seed) for seed, call in enumerate(group)}
    moved = {call.name: made_up[call.name].roll(1, 1 if _is_conv(call) else -1) for call in group}
    scores = _fed(model, forward, made_up)
    return not _close(scores, scores.roll(1, 1)) and _close(_fed(model, forward, moved), scores.roll(1, 1))


def keeps_answers(model: nn.Module, forward: Forward, name: str, shape: Sequence[int]) -> bool:
    """Whether all that follows the layer `name` leaves its best class the best, as a temperature or a sigmoid does."""
    trials = (_noise(shape, seed) * (0.01 if seed % 2 else 1) for seed in range(16))
    return all(torch.equal(_fed(model, forward, {name: trial}).argmax(dim=1), trial.argmax(dim=1)) for trial in trials)


def same_scores(outputs: Tensor, logits: Tensor) -> bool:
    """Whether `outputs` are the `logits`, or their softmax, or its logarithm."""
    forms = logits, logits.log_softmax(dim=1), logits.softmax(dim=1)
    return outputs.shape == logits.shape and any(_close(outputs, form) for form in forms)


def pooled(values: Tensor, channels_first: bool) -> Tensor:
    """(N, channels): the mean over an image's positions or tokens, if there are any."""
    if values.ndim == 2:
        return values
    return values.flatten(2).mean(dim=2) if channels_first else values.flatten(1, -2).mean(dim=1)


@torch.no_grad()
def affine_form(layer: Any, width: int) -> tuple[Tensor, Tensor]:
    """The (rows, `width`) weight and (rows,) bias that a layer amounts to, with any adapter merged in."""
    if type(layer) is nn.Linear or isinstance(layer, nn.Conv2d):
        return layer.weight.flatten(1), layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    outputs = copy.deepcopy(layer).double().eval()(torch.eye(width + 1, width, dtype=torch.float64))
    return (outputs[:-1] - outputs[-1]).T.float(), outputs[-1].float()


def write_rows(head: nn.Module, rows: int, weight: Tensor, bias: Tensor) -> None:
    """Give a head that has `rows` rows these instead. Layers that they do not fit, such as an adapter's, get zeros."""
    layers: list[Any] = [layer for layer in head.modules() if _rows(layer) == rows]
    for layer in layers:
        set_rows(layer, len(weight))
        fits = layer.weight.numel() == weight.numel()
        layer.weight.copy_(weight.reshape_as(layer.weight) if fits else 0)
        if layer.bias is not None:
            layer.bias.copy_(bias if fits else 0)


def set_rows(layer: Any, rows: int) -> None:
    """Give a Linear layer or a convolution that many rows, with fresh weights."""
    for name, old in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(old.new_empty(rows, *old.shape[1:]), old.requires_grad))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", rows)
    layer.reset_parameters()


def _rows(layer: nn.Module) -> int | None:
    """None unless it is a Linear layer, or a convolution that is one at each position."""
    if isinstance(layer, nn.Conv2d):
        pointwise = (layer.kernel_size, layer.stride, layer.groups) == ((1, 1), (1, 1), 1)
        return len(layer.weight) if pointwise and layer.padding in ((0, 0), "same", "valid") else None
    return len(layer.weight) if isinstance(layer, nn.Linear) else None


def _has_only_own_weights(layer: nn.Module) -> bool:
    return bool(list(layer.parameters(recurse=False))) and not any(list(c.parameters()) for c in layer.children())


def _is_conv(call: _Call) -> bool:
    return isinstance(call.layer, nn.Conv2d)


def _head_of(group: list[_Call]) -> Head:
    return Head(tuple(call.name for call in group), sum(call.inputs[1 if _is_conv(call) else -1] for call in group))


def _is_affine(call: _Call) -> bool:
    if len(call.inputs) != 2:
        return False
    inputs = 3 * _noise((8, call.inputs[1]), 0)
    try:
        weight, bias = affine_form(call.layer, call.inputs[1])
        return _close(call.layer(inputs), inputs @ weight.T + bias)
    except (TypeError, RuntimeError):  # it needs more than the features
        return False


def _fed(model: nn.Module, forward: Forward, outputs: dict[str, Tensor]) -> Tensor:
    """The scores when the named layers give these outputs."""
    with ExitStack() as hooks:
        for name, values in outputs.items():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda *_, own=values: own.clone()))
        return forward()


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())
