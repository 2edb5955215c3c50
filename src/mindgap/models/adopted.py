"""Using someone else's classifier as a backbone: a model from timm or torchvision, or the user's own module."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.models import heads
from mindgap.models.classifier import HEAD_TYPES, Backbone
from mindgap.models.eval_mode import eval_mode
from mindgap.models.invariants import evaluate_and_require_no_change
from mindgap.models.libraries import LibraryOrigin, build_timm_model, build_torchvision_model
from mindgap.models.preparation import Prepare
from mindgap.support.errors import UserError

PROBE_EXAMPLES = 2
LAYOUT_MARK = 2  # the value of the buffer `layout`. Only its presence in a `state_dict` is read.


class AdoptedBackbone(Backbone):
    """A backbone made from a complete classifier, by removing its head so that mindgap's head can take that place.

    The features are what the module passes to its head. A head that is not linear, such as SqueezeNet's, cannot be
    removed, and is resized to the number of classes instead. In that case, and if the module has no head, the features
    are the module's outputs.

    Args:
        module: A classifier that maps a batch of N inputs to a tensor of shape (N, outputs).
        shape: The shape of one example.
        prepare: A module that resizes and normalises the inputs first.
        classes: The number of classes, if known. A module that ends in a convolution may be a mere feature extractor,
            so that convolution counts as a head only if it has this many outputs.

    Attributes:
        analysis: What running the module has shown about it.
        detected_head: The layers that are treated as the module's head.
        removed_layers: The layers that have been removed from the module, by their names in this backbone.
        origin: How to build the module again with timm or torchvision, or None for a user's own module.
    """

    origin: LibraryOrigin | None = None

    def __init__(
        self, module: nn.Module, shape: Sequence[int], prepare: nn.Module | None = None, classes: int | None = None
    ) -> None:
        super().__init__()
        self.prepare = prepare or nn.Identity()
        self.module = module
        self.shape = tuple(shape)
        self.removed_layers: dict[str, nn.Module] = {}
        self.detected_head = heads.Head()
        self.analysis = self._analyse_module()
        self.width = self.analysis.output_count
        self.model_input_values = self.analysis.values_per_image
        has_other_output_count = classes is not None and classes != self.analysis.output_count
        is_feature_extractor = has_other_output_count and not self.analysis.last_linear.layers
        self.remove_head(only_last_linear=is_feature_extractor)

    def _analyse_module(self) -> heads.ModelAnalysis:
        """Run the module to find its head, and raise a `UserError` if it fails on inputs of the data's shape."""
        try:
            evaluate_and_require_no_change(self, self.probe_outputs)
            with eval_mode(self):
                return heads.analyse_model(self, self.probe_outputs)
        except UserError:
            raise
        except Exception as error:
            module_name = type(self.module).__name__
            raise UserError(f"{module_name} does not take examples of shape {self.shape}: {error}") from error

    @property
    def head_name(self) -> str | None:
        """The name that the head's last layer has in the adopted module, such as "fc", or None without a head."""
        if not self.detected_head.layers:
            return None
        return self.detected_head.layers[-1].partition(".")[2]  # without the leading "module."

    def remove_head(self, only_last_linear: bool) -> None:
        """Replace the head's layers by stand-ins that capture their inputs, after undoing any earlier removal.

        Args:
            only_last_linear: Whether to remove only a last Linear layer, if there is one, rather than the head that
                the analysis found. Where the two differ, removing the whole head adds the buffer `layout`, so that a
                stored `state_dict` shows which was done.
        """
        if not self.detected_head.is_removable:
            self.resize_head(self.analysis.output_count)
        self._swap_layers(self.removed_layers)

        self.detected_head = self.analysis.last_linear if only_last_linear else self.analysis.head
        stand_ins: dict[str, nn.Module] = {}
        if self.detected_head.is_removable:
            for name in self.detected_head.layers:
                stand_ins[name] = _FeatureCapture(self.get_submodule(name), self.analysis.output_count)
        self.removed_layers = self._swap_layers(stand_ins)
        self.width = self.detected_head.width or self.analysis.output_count

        is_last_linear = self.detected_head == self.analysis.last_linear
        self.register_buffer("layout", None if is_last_linear else torch.tensor(LAYOUT_MARK))

    def new_head(self, kind: str, classes: int) -> nn.Linear:
        """Return an untrained head. `kind` is "linear" or "cosine".

        If the module's head is not removable, that head is resized and initialised again. The returned layer is then a
        frozen identity, which passes the module's scores on.
        """
        if self.detected_head.is_removable:
            return super().new_head(kind, classes)
        self.resize_head(classes)
        identity = HEAD_TYPES[kind](classes, classes).requires_grad_(False)
        nn.init.eye_(identity.weight)
        if identity.bias is not None:
            nn.init.zeros_(identity.bias)
        return identity

    def internal_head_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the module's head by name if it is not removable, and otherwise an empty dict."""
        parameters: dict[str, nn.Parameter] = {}
        if not self.detected_head.is_removable:
            for name in self.detected_head.layers:
                parameters.update(self.get_submodule(name).named_parameters(name))
        return parameters

    def resize_head(self, classes: int) -> None:
        """Give a head that is not removable new weights for that many classes."""
        for name in self.detected_head.layers:
            heads.resize_outputs(self.get_submodule(name), classes)
        self.width = classes

    def stages(self) -> dict[str, nn.Module]:
        """Return the module's direct children that have parameters, by name."""
        children = self.module.named_children()
        return {name: child for name, child in children if next(child.parameters(), None) is not None}

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (N, width) features of a batch: the inputs of the removed head, or else the module's outputs."""
        outputs = self._run_module(inputs)
        if not self.removed_layers:
            return outputs
        stand_ins: list[Any] = [self.get_submodule(name) for name in self.removed_layers]
        features = [stand_in.pop_features() for stand_in in stand_ins]
        if len(features) == 1:
            return features[0]
        # After the division, one linear layer on the joined features can compute the mean of the heads' scores.
        return torch.cat(features, dim=1) / len(features)

    def _run_module(self, inputs: Tensor) -> Tensor:
        """Prepare the inputs and return the module's outputs, which are meaningless while its head is removed."""
        outputs = self.module(self.prepare(inputs))
        return getattr(outputs, "logits", outputs)

    def probe_inputs(self) -> Tensor:
        """Return a small batch of random inputs between 0 and 1, which is the same at every call."""
        return torch.rand(PROBE_EXAMPLES, *self.shape, generator=torch.Generator().manual_seed(0))

    def probe_outputs(self) -> Tensor:
        """Return the module's outputs for `probe_inputs`, and raise unless they are a matrix."""
        outputs = self._run_module(self.probe_inputs())
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise UserError(f"{type(self.module).__name__} has to return a tensor of shape (N, classes).")
        return outputs

    @contextmanager
    def original_head_restored(self) -> Iterator[nn.Module]:
        """Put the removed head back for the duration of the block, and yield the complete module."""
        stand_ins = self._swap_layers(self.removed_layers)
        try:
            yield self.module
        finally:
            self._swap_layers(stand_ins)

    def removed_head_weights(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that map this backbone's features to the scores of the removed head."""
        weights = []
        biases = []
        for layer in self.removed_layers.values():
            weight, bias = heads.equivalent_weight_and_bias(layer, self._input_width(layer))
            weights.append(weight)
            biases.append(bias)
        return torch.cat(weights, dim=1), torch.stack(biases).mean(dim=0)

    @torch.no_grad()
    def module_with_head(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """Return a copy of the complete module whose head has this (classes, width) weight and (classes,) bias.

        Its `state_dict` fits the model that the module's library builds for that many classes. Auxiliary heads are
        resized too, and filled with zeros.
        """
        copied = copy.deepcopy(self)
        copied._swap_layers(copied.removed_layers)
        empty_weight = weight[:, :0]  # It fits no layer, so the layers get zeros.
        for name in self.analysis.unused_heads:
            heads.replace_class_weights(copied.get_submodule(name), self.analysis.output_count, empty_weight, bias)
        if self.removed_layers:
            _, old_bias = self.removed_head_weights()
            widths = [self._input_width(layer) for layer in self.removed_layers.values()]
            for layer, layer_weight in zip(copied.removed_layers.values(), weight.split(widths, dim=1), strict=True):
                heads.replace_class_weights(layer, len(old_bias), layer_weight, bias)
        return copied.module

    def _input_width(self, layer: Any) -> int:
        """Return the number of input features of one of the removed layers."""
        # A single layer may be an adapter, which has no `weight` of its own.
        return self.detected_head.width if len(self.removed_layers) == 1 else layer.weight.shape[1]

    def _swap_layers(self, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Put the layers into this backbone under their dotted names, and return the layers that were there."""
        replaced = {name: self.get_submodule(name) for name in layers}
        for name, layer in layers.items():
            parent_name, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(parent_name), attribute, layer)
        return replaced


class _FeatureCapture(nn.Module):
    """A stand-in for a head's layer, which keeps its input and returns zeros in the shape of that layer's output.

    The features are read from here, so whatever the module does after its head, such as a softmax, does not matter.
    """

    def __init__(self, layer: nn.Module, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        self.replaces_convolution = isinstance(layer, nn.Conv2d)
        self.features: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        """Keep the features, averaged over an image's positions, and return zeros."""
        self.features = heads.average_over_positions(features, channels_first=self.replaces_convolution)
        output_shape = list(features.shape)
        class_dim = 1 if self.replaces_convolution else -1
        output_shape[class_dim] = self.output_count
        return features.new_zeros(output_shape)

    def pop_features(self) -> Tensor | None:
        """Return the (N, width) features of the latest forward pass, and forget them."""
        features = self.features
        self.features = None
        return features


def from_timm(
    shape: Sequence[int], name: str, pretrained: bool = True, framed: bool = False, **settings: Any
) -> AdoptedBackbone:
    """Build one of timm's classifiers as a backbone that resizes and normalises its own inputs.

    Args:
        shape: The (channels, height, width) of one image in the data.
        name: timm's name of the model, such as "resnet18.a1_in1k".
        pretrained: Whether to load the library's weights.
        framed: Whether the images were already resized and cropped for this model when their files were decoded.
        **settings: `input_size`, `crop`, `crop_mode`, `interpolation`, `mean` and `std` override the model's
            preprocessing. Any other goes to `timm.create_model`.
    """
    module, origin = build_timm_model(name, pretrained, settings)
    return _adopt_library_model(module, origin, shape, framed)


def from_torchvision(
    shape: Sequence[int], name: str, pretrained: bool = True, framed: bool = False, **settings: Any
) -> AdoptedBackbone:
    """Build one of torchvision's classifiers as a backbone that resizes and normalises its own inputs.

    Args:
        shape: The (channels, height, width) of one image in the data.
        name: torchvision's name of the model, such as "mobilenet_v3_small".
        pretrained: Whether to load the library's weights.
        framed: Whether the images were already resized and cropped for this model when their files were decoded.
        **settings: `input_size`, `crop`, `crop_mode`, `interpolation`, `mean` and `std` override the model's
            preprocessing. Any other goes to `torchvision.models.get_model`.
    """
    module, origin = build_torchvision_model(name, pretrained, settings)
    return _adopt_library_model(module, origin, shape, framed)


def _adopt_library_model(
    module: nn.Module, origin: LibraryOrigin, shape: Sequence[int], is_resized: bool
) -> AdoptedBackbone:
    """Wrap a library's model and its preprocessing as a backbone that remembers where it came from."""
    backbone = AdoptedBackbone(module, shape, Prepare(shape, origin.preprocessing, is_resized))
    backbone.origin = origin
    return backbone
