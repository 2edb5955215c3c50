"""Other people's classifiers as backbones: from timm, from torchvision, or the user's own module."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.models import heads
from mindgap.models.classifier import HEADS, Backbone
from mindgap.models.eval_mode import eval_mode
from mindgap.models.libraries import Origin, timm_model, torchvision_model
from mindgap.models.preparation import Prepare
from mindgap.support.errors import UserError


class Adopted(Backbone):
    """The features are what the module gives its head, whose place mindgap's head takes. A head that is not linear
    stays, with a row for each class. Then the features are the module's outputs, as they are if it has no head."""

    origin: Origin | None = None

    def __init__(
        self, module: nn.Module, shape: Sequence[int], prepare: nn.Module | None = None, classes: int | None = None
    ) -> None:
        """A module that ends in a convolution may only give features. Given `classes`, it needs as many outputs to
        count as a classifier."""
        super().__init__()
        self.prepare, self.module, self.shape = prepare or nn.Identity(), module, tuple(shape)
        self.taken: dict[str, nn.Module] = {}  # the head's layers, by their names in this backbone
        self.found = heads.Head()
        try:
            with eval_mode(self):
                anatomy = heads.dissect(self, self.probe)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{type(module).__name__} does not take rows of shape {tuple(shape)}: {error}") from error
        self.anatomy, self.width = anatomy, anatomy.outputs
        self.row_values = self.anatomy.image_values
        self.cut(at_last_linear=not self.anatomy.last_linear.layers and classes not in (None, self.anatomy.outputs))

    @property
    def head_name(self) -> str | None:
        """Of the head's last layer in the module."""
        return self.found.layers[-1].partition(".")[2] if self.found.layers else None

    def cut(self, at_last_linear: bool) -> None:
        """Take the head out; or else only a last Linear layer, if there is one. Where the two differ, the buffer
        `layout` marks a `state_dict` of the first kind."""
        if self.found.stays:
            self.set_rows(self.anatomy.outputs)
        self._swap(self.taken)
        self.found = self.anatomy.last_linear if at_last_linear else self.anatomy.head
        leaving = () if self.found.stays else self.found.layers
        self.taken = self._swap({name: _Tap(self.get_submodule(name), self.anatomy.outputs) for name in leaving})
        self.width = self.found.width or self.anatomy.outputs
        self.register_buffer("layout", None if self.found == self.anatomy.last_linear else torch.tensor(2))

    def new_head(self, kind: str, classes: int) -> nn.Linear:
        if not self.found.stays:
            return super().new_head(kind, classes)
        self.set_rows(classes)
        passing_on = HEADS[kind](classes, classes).requires_grad_(False)
        nn.init.eye_(passing_on.weight)
        if passing_on.bias is not None:
            nn.init.zeros_(passing_on.bias)
        return passing_on

    def own_head(self) -> dict[str, nn.Parameter]:
        staying = self.found.layers if self.found.stays else ()
        return {key: value for name in staying for key, value in self.get_submodule(name).named_parameters(name)}

    def set_rows(self, rows: int) -> None:
        """Resize the head that stays."""
        for name in self.found.layers:
            heads.set_rows(self.get_submodule(name), rows)
        self.width = rows

    def stages(self) -> dict[str, nn.Module]:
        children = dict(self.module.named_children())
        return {name: child for name, child in children.items() if next(child.parameters(), None) is not None}

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.outputs(inputs)
        taps: list[Any] = [self.get_submodule(name) for name in self.taken]
        features = [tap.take() for tap in taps] or [outputs]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1) / len(features)

    def outputs(self, inputs: Tensor) -> Tensor:
        """The module's own. They mean something only while it is `whole`."""
        outputs = self.module(self.prepare(inputs))
        return getattr(outputs, "logits", outputs)

    def probe_rows(self) -> Tensor:
        return torch.rand(2, *self.shape, generator=torch.Generator().manual_seed(0))

    def probe(self) -> Tensor:
        outputs = self.outputs(self.probe_rows())
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise UserError(f"{type(self.module).__name__} has to return a tensor of shape (N, classes).")
        return outputs

    @contextmanager
    def whole(self) -> Iterator[nn.Module]:
        """The module with the head that it came with."""
        taps = self._swap(self.taken)
        try:
            yield self.module
        finally:
            self._swap(taps)

    def taken_head(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that turn the features into the scores of the head that the module came with."""
        forms = [heads.affine_form(layer, self._width_of(layer)) for layer in self.taken.values()]
        return torch.cat([weight for weight, _ in forms], dim=1), torch.stack([bias for _, bias in forms]).mean(dim=0)

    @torch.no_grad()
    def with_head(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """A copy of the module as its library would build it for that many classes, with this head in its own keys."""
        twin = copy.deepcopy(self)
        twin._swap(twin.taken)
        for name in self.anatomy.idle:
            heads.write_rows(twin.get_submodule(name), self.anatomy.outputs, weight[:, :0], bias)
        widths = [self._width_of(layer) for layer in self.taken.values()]
        for layer, share in zip(twin.taken.values(), weight.split(widths or [self.width], dim=1), strict=False):
            heads.write_rows(layer, len(self.taken_head()[1]), share, bias)
        return twin.module

    def _width_of(self, layer: Any) -> int:
        return self.found.width if len(self.taken) == 1 else layer.weight.shape[1]

    def _swap(self, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Put the layers in under their names, and return those that were there."""
        before = {name: self.get_submodule(name) for name in layers}
        for path, layer in layers.items():
            parent, _, name = path.rpartition(".")
            setattr(self.get_submodule(parent), name, layer)
        return before


class _Tap(nn.Module):
    """Keeps its input, so that whatever the module does after its head, such as a softmax, does not matter."""

    def __init__(self, layer: nn.Module, outputs: int) -> None:
        super().__init__()
        self.outputs, self.convolves = outputs, isinstance(layer, nn.Conv2d)
        self.features: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        self.features = heads.pooled(features, self.convolves)
        shape = list(features.shape)
        shape[1 if self.convolves else -1] = self.outputs
        return features.new_zeros(shape)

    def take(self) -> Tensor | None:
        features, self.features = self.features, None
        return features


def from_timm(
    shape: Sequence[int], name: str, pretrained: bool = True, framed: bool = False, **settings: Any
) -> Adopted:
    """`settings` that are not of the preprocessing go to `timm.create_model`."""
    return _adopt(*timm_model(name, pretrained, settings), shape, framed)


def from_torchvision(
    shape: Sequence[int], name: str, pretrained: bool = True, framed: bool = False, **settings: Any
) -> Adopted:
    """`settings` that are not of the preprocessing go to `torchvision.models.get_model`."""
    return _adopt(*torchvision_model(name, pretrained, settings), shape, framed)


def _adopt(module: nn.Module, origin: Origin, shape: Sequence[int], framed: bool) -> Adopted:
    adopted = Adopted(module, shape, Prepare(shape, origin.preprocessing, framed))
    adopted.origin = origin
    return adopted
