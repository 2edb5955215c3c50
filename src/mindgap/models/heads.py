"""Finding the head of someone else's classifier, and reading and resizing it.

The head is the layer, or the few layers, with one weight vector for each class. It is found by running the model, so
neither the layers' names nor their weights matter. These rules are tried in order:

| The model ends in | Example | Its head |
|---|---|---|
| A Linear layer | `return self.fc(x)` | `fc` |
| One followed by a softmax | `return self.fc(x).softmax(1)` | `fc` |
| A 1×1 convolution and a mean | `return self.conv(x).mean((2, 3))` | `conv` |
| The mean of several heads (DeiT) | `return (self.a(x) + self.b(y)) / 2` | `a` and `b` |
| A linear layer with an adapter (LoRA) | `fc` computes `base(x) + up(down(x))` | `fc` as a whole |
| A head that is not linear (SqueezeNet) | `return self.conv(x).relu().mean((2, 3))` | `conv`, which is not removable |
| A Linear layer and any other step | `return self.fc(x).sigmoid()` | `fc` |
| Anything else | `return self.conv3x3(x).flatten(1)` | None |

A *class layer* in this module is a Linear layer or a 1×1 convolution with as many outputs as the model has.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

RunModel = Callable[[], Tensor]  # runs the model on a few fixed examples, and returns its (N, outputs) scores

MAX_HEAD_LAYERS = 6  # how many of the last layers with weights may belong to the head
PREDICTION_TRIALS = 16  # how many batches of random outputs `preserves_predictions` tries
RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Head:
    """Where a model's head is. `Head()` stands for a model without one.

    Attributes:
        layers: The names of the head's layers in the model.
        width: The total number of input features of these layers, or 0 if the head is not removable.
        is_removable: Whether one linear layer can take the place of the layers. That is so if the model's scores are
            the mean of the layers' outputs, over the layers and over an image's positions. It is not so in SqueezeNet,
            which applies a ReLU before the mean.
    """

    layers: tuple[str, ...] = ()
    width: int = 0
    is_removable: bool = True


@dataclass(frozen=True)
class ModelAnalysis:
    """What running a model has shown about it.

    Attributes:
        output_count: The number of scores that the model gives each example.
        head: The model's head.
        last_linear: The last Linear layer as a head, or `Head()` unless its output has the shape of the scores.
        unused_heads: The names of the class layers that predicting never calls, such as auxiliary heads.
        values_per_image: The number of values in one image as the first convolution gets it, or 0 without one.
    """

    output_count: int
    head: Head
    last_linear: Head
    unused_heads: tuple[str, ...]
    values_per_image: int


@dataclass(frozen=True)
class _LayerCall:
    """One call of one of the model's modules during a forward pass."""

    name: str
    layer: nn.Module
    input_shape: torch.Size
    outputs: Tensor

    @property
    def is_convolution(self) -> bool:
        """Whether the layer is a convolution."""
        return isinstance(self.layer, nn.Conv2d)

    @property
    def feature_dim(self) -> int:
        """The dimension of the layer's input that holds the features, and of its output that holds the classes."""
        return 1 if self.is_convolution else -1


def analyse_model(model: nn.Module, run_model: RunModel) -> ModelAnalysis:
    """Find a model's head by recording a forward pass, and if necessary by replacing its last layers' outputs."""
    scores, calls = _record_calls(model, run_model)
    output_count = scores.shape[1]

    linear_calls = [call for call in calls if isinstance(call.layer, nn.Linear)]
    last_linear = Head()
    if linear_calls and linear_calls[-1].outputs.shape == scores.shape:
        last_linear = _removable_head([linear_calls[-1]])

    if last_linear.layers and linear_calls[-1].outputs is scores:  # The model ends in `return self.fc(x)`.
        head = last_linear
    else:
        head = _find_head(model, run_model, calls, scores.shape, last_linear)

    called_names = {call.name for call in calls}
    unused_heads = tuple(
        name
        for name, layer in model.named_modules()
        if name not in called_names and _linear_output_count(layer) == output_count
    )
    convolution_calls = [call for call in calls if call.is_convolution]
    values_per_image = convolution_calls[0].input_shape[1:].numel() if convolution_calls else 0
    return ModelAnalysis(output_count, head, last_linear, unused_heads, values_per_image)


def _record_calls(model: nn.Module, run_model: RunModel) -> tuple[Tensor, list[_LayerCall]]:
    """Run the model, and return its scores and the calls of its modules, in the order in which the calls ended."""
    calls: list[_LayerCall] = []

    def record(name: str, layer: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor) and isinstance(outputs, Tensor):
            calls.append(_LayerCall(name, layer, inputs[0].shape, outputs))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if layer is not model and not isinstance(layer, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        scores = run_model()
    return scores, calls


def _find_head(
    model: nn.Module, run_model: RunModel, calls: list[_LayerCall], scores_shape: torch.Size, last_linear: Head
) -> Head:
    """Return the head of a model that does not simply return the output of its last Linear layer.

    The candidates are the last class layer, the last two, and so on, and then any adapter around the last one.
    `last_linear` is the result if no candidate explains the model's scores.
    """
    example_count, output_count = scores_shape
    weighted_calls = [call for call in calls if _linear_output_count(call.layer) or _is_weighted_leaf(call.layer)]
    class_calls = [
        call
        for call in weighted_calls[-MAX_HEAD_LAYERS:]
        if _linear_output_count(call.layer) == output_count and len(call.outputs) == example_count
    ]
    if not class_calls:
        return last_linear
    trailing_groups = [class_calls[-count:] for count in range(1, len(class_calls) + 1)]
    adapter_groups = [[call] for call in _enclosing_adapters(calls, class_calls[-1], scores_shape)]

    for group in [*trailing_groups, *adapter_groups]:
        if _scores_are_mean_of(model, run_model, group):
            return _removable_head(group)

    no_weights_follow = class_calls[-1] is weighted_calls[-1]
    if no_weights_follow and not last_linear.layers:
        for group in trailing_groups:
            if _treats_classes_alike(model, run_model, group):
                return Head(tuple(call.name for call in group), is_removable=False)
    return last_linear


def _removable_head(group: list[_LayerCall]) -> Head:
    """Return the head that consists of the layers of these calls."""
    width = sum(call.input_shape[call.feature_dim] for call in group)
    return Head(tuple(call.name for call in group), width)


def _enclosing_adapters(calls: list[_LayerCall], inner: _LayerCall, scores_shape: torch.Size) -> list[_LayerCall]:
    """Return the calls of the modules that contain the layer of `inner` and act as one linear layer on the whole.

    For example, if `inner` is the layer `fc.up` of a LoRA module `fc`, the result is the call of `fc`.
    """
    enclosing = [call for call in calls if inner.name.startswith(f"{call.name}.")]
    return [call for call in enclosing if call.outputs.shape == scores_shape and _is_affine(call)]


def _is_affine(call: _LayerCall) -> bool:
    """Return whether the called module computes `inputs @ weight.T + bias`, as far as random inputs show."""
    if len(call.input_shape) != 2:
        return False
    width = call.input_shape[1]
    inputs = 3 * _noise((8, width), seed=0)
    try:
        weight, bias = equivalent_weight_and_bias(call.layer, width)
        return _is_close(call.layer(inputs), inputs @ weight.T + bias)
    except (TypeError, RuntimeError):  # The module needs more arguments than the features.
        return False


def _scores_are_mean_of(model: nn.Module, run_model: RunModel, group: list[_LayerCall]) -> bool:
    """Return whether the model's scores are the mean of these layers' outputs, perhaps after a softmax.

    The layers' outputs are replaced by noise, and the scores are compared with the mean of that noise. This holds for
    `(a(x) + b(y)) / 2` and for `conv(x).mean((2, 3))`, but not for `conv(x).relu().mean((2, 3))`.
    """
    noise = _noise_for_outputs(group)
    if len(noise) < len(group):  # A layer is called more than once.
        return False
    pooled_noise = [average_over_positions(noise[call.name], call.is_convolution) for call in group]
    expected_logits = torch.stack(pooled_noise).mean(dim=0)
    return matches_logits(_scores_with_outputs(model, run_model, noise), expected_logits)


def _treats_classes_alike(model: nn.Module, run_model: RunModel, group: list[_LayerCall]) -> bool:
    """Return whether shifting these layers' outputs by one class shifts the model's scores in the same way.

    Output k of the layers then belongs to class k, so resizing the layers changes the number of classes. This holds
    for `conv(x).relu().mean((2, 3))`, but not if a later step mixes the classes.
    """
    noise = _noise_for_outputs(group)
    shifted_noise = {call.name: noise[call.name].roll(1, call.feature_dim) for call in group}
    scores = _scores_with_outputs(model, run_model, noise)
    shifted_scores = scores.roll(1, 1)
    if _is_close(scores, shifted_scores):  # All classes have the same score, which proves nothing.
        return False
    return _is_close(_scores_with_outputs(model, run_model, shifted_noise), shifted_scores)


def preserves_predictions(model: nn.Module, run_model: RunModel, layer_name: str, shape: Sequence[int]) -> bool:
    """Return whether the class with a layer's highest output always gets the model's highest score.

    This holds for `fc(x) / temperature` and `fc(x).sigmoid()`, but not for `batch_norm(fc(x))`. It is tested by
    replacing the layer's output, which has the given `shape`, by noise.
    """
    for seed in range(PREDICTION_TRIALS):
        # Small outputs reveal an offset for each class, which large ones could hide.
        scale = 0.01 if seed % 2 else 1
        outputs = _noise(shape, seed) * scale
        scores = _scores_with_outputs(model, run_model, {layer_name: outputs})
        if not torch.equal(scores.argmax(dim=1), outputs.argmax(dim=1)):
            return False
    return True


def first_layer_inputs(model: nn.Module, run_model: RunModel) -> Tensor | None:
    """Run the model, and return the tensor that its first layer with weights receives, or None if there is none."""
    received: list[Any] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs:
            received.append(inputs[0])

    with ExitStack() as hooks:
        for layer in model.modules():
            if _is_weighted_leaf(layer) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        run_model()
    return received[0] if received and isinstance(received[0], Tensor) else None


def matches_logits(outputs: Tensor, logits: Tensor) -> bool:
    """Return whether `outputs` are close to the `logits` themselves, to their log-softmax or to their softmax."""
    if outputs.shape != logits.shape:
        return False
    forms = (logits, logits.log_softmax(dim=1), logits.softmax(dim=1))
    return any(_is_close(outputs, form) for form in forms)


def average_over_positions(values: Tensor, channels_first: bool) -> Tensor:
    """Return the (N, channels) mean over an image's pixels or tokens.

    Args:
        values: A tensor of shape (N, channels, ...) or (N, ..., channels). With two dimensions it is returned as it is.
        channels_first: Whether the channels come before the positions, as in a convolution's output.
    """
    if values.ndim == 2:
        return values
    if channels_first:
        return values.flatten(2).mean(dim=2)
    return values.flatten(1, -2).mean(dim=1)


@torch.no_grad()
def equivalent_weight_and_bias(layer: Any, width: int) -> tuple[Tensor, Tensor]:
    """Return the (outputs, `width`) weight and the (outputs,) bias of the Linear layer that acts as `layer` does.

    `layer` may be a Linear layer, a 1×1 convolution, or any other affine module, such as one with a LoRA adapter.
    """
    if type(layer) is nn.Linear or isinstance(layer, nn.Conv2d):
        bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        return layer.weight.flatten(1), bias
    # The inputs are each unit vector and then the zero vector, whose output is the bias.
    inputs = torch.eye(width + 1, width, dtype=torch.float64)
    outputs = copy.deepcopy(layer).double().eval()(inputs)
    bias = outputs[-1]
    weight = (outputs[:-1] - bias).T
    return weight.float(), bias.float()


def replace_class_weights(head: nn.Module, old_class_count: int, weight: Tensor, bias: Tensor) -> None:
    """Resize the layers in `head` that have `old_class_count` outputs, and give them `weight` and `bias`.

    A layer that the weight does not fit gets zeros. In `base(x) + up(down(x))`, `base` gets the weight and the
    adapter's `up` gets zeros, so that the module as a whole computes the new linear function.
    """
    layers: list[Any] = [layer for layer in head.modules() if _linear_output_count(layer) == old_class_count]
    for layer in layers:
        resize_outputs(layer, len(weight))
        fits = layer.weight.numel() == weight.numel()
        layer.weight.copy_(weight.reshape_as(layer.weight) if fits else 0)
        if layer.bias is not None:
            layer.bias.copy_(bias if fits else 0)


def resize_outputs(layer: Any, output_count: int) -> None:
    """Give a Linear layer or a convolution that many outputs, with newly initialised weights."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        resized = parameter.new_empty(output_count, *parameter.shape[1:])
        setattr(layer, name, nn.Parameter(resized, parameter.requires_grad))
    if isinstance(layer, nn.Linear):
        layer.out_features = output_count
    else:
        layer.out_channels = output_count
    layer.reset_parameters()


def _linear_output_count(layer: nn.Module) -> int | None:
    """Return the number of outputs of a Linear layer or a plain 1×1 convolution, and None for any other layer."""
    if isinstance(layer, nn.Linear):
        return len(layer.weight)
    if isinstance(layer, nn.Conv2d):
        is_pointwise = layer.kernel_size == (1, 1) and layer.stride == (1, 1) and layer.groups == 1
        if is_pointwise and layer.padding in ((0, 0), "same", "valid"):
            return len(layer.weight)
    return None


def _is_weighted_leaf(layer: nn.Module) -> bool:
    """Return whether the module has parameters itself, and none of its children has any."""
    has_parameters = bool(list(layer.parameters(recurse=False)))
    return has_parameters and not any(list(child.parameters()) for child in layer.children())


def _scores_with_outputs(model: nn.Module, run_model: RunModel, outputs_by_layer: dict[str, Tensor]) -> Tensor:
    """Run the model with the outputs of the named layers replaced by the given tensors, and return its scores."""

    def replace_output(replacement: Tensor, *_: Any) -> Tensor:
        return replacement.clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for name, outputs in outputs_by_layer.items():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(replace_output, outputs)))
        return run_model()


def _noise_for_outputs(group: list[_LayerCall]) -> dict[str, Tensor]:
    """Return different noise in the shape of each call's output, by the name of the layer."""
    return {call.name: _noise(call.outputs.shape, seed) for seed, call in enumerate(group)}


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    """Return standard normal noise, without drawing from the global random generator."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the largest difference is tiny compared with the largest expected value."""
    return bool((actual - expected).abs().max() <= RELATIVE_TOLERANCE * expected.abs().max())
