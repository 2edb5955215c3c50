"""A network as mindgap sees it: a backbone that gives features, and one head for all classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASKED = -1e4  # finite, so that losses on the outputs themselves stay finite


class CosineHead(nn.Linear):
    """cos θ between (N, features) inputs and each class's weights. A zero vector has cosine 0 with everything."""

    def __init__(self, in_features: int, classes: int) -> None:
        super().__init__(in_features, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(unit_length(features), unit_length(self.weight))


def unit_length(vectors: Tensor) -> Tensor:
    # F.normalize would give a zero vector a gradient of 1/eps.
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / torch.where(norm > 0, norm, 1.0)


HEADS = {"linear": nn.Linear, "cosine": CosineHead}


class Backbone(nn.Module):
    """Maps inputs to (N, `width`) features."""

    width: int
    row_values: int = 0  # how many values a row has once the backbone has scaled it up, if it does

    def stages(self) -> dict[str, nn.Module]:
        """The modules whose outputs the CKA probe compares."""
        return dict(self.named_children())

    def new_head(self, kind: str, classes: int) -> nn.Linear:
        return HEADS[kind](self.width, classes)

    def own_head(self) -> dict[str, nn.Parameter]:
        """The parameters with a row for each class, if the backbone scores the classes itself."""
        return {}


class Classifier(nn.Module):
    allowed: Tensor
    has_loaded_head = False
    untaught: Tensor | None  # classes that are new to a loaded model, and so are never its answer until it trains

    def __init__(
        self,
        backbone: Backbone,
        classes: list[str],
        head: str = "linear",
        freeze: bool = False,
        class_weight_length: float | None = None,
    ) -> None:
        """Under a cosine head, each class's weight vector starts with `class_weight_length`. A longer vector makes the
        same predictions, but turns more slowly."""
        super().__init__()
        self.class_weight_length = class_weight_length
        self.backbone, self.head_kind, self.frozen = backbone, head, freeze
        self.facts: dict[str, Any] = {}  # what `model.pt` says of how it was built, and of its data
        self.register_buffer("untaught", None)
        self.set_classes(classes)
        self.train()

    def set_classes(self, classes: list[str]) -> None:
        """Start a new head."""
        self.classes, self.head = classes, self.backbone.new_head(self.head_kind, len(classes))
        if self.class_weight_length and self.has_cosine_rows():
            self.head.weight.data = self.class_weight_length * unit_length(self.head.weight.data)
        self.register_buffer("allowed", torch.ones(len(classes), dtype=torch.bool))
        if self.frozen:
            self.backbone.requires_grad_(False)
            for parameter in self.backbone.own_head().values():
                parameter.requires_grad_(True)

    def class_rows(self) -> dict[str, nn.Parameter]:
        """The parameters that have a row for each class, by their keys in the `state_dict`."""
        own = {f"backbone.{key}": value for key, value in self.backbone.own_head().items()}
        return own or dict(self.head.named_parameters("head"))

    def has_cosine_rows(self) -> bool:
        """A cosine head that only passes on the backbone's own scores has none."""
        return isinstance(self.head, CosineHead) and not self.backbone.own_head()

    def settled_state(self) -> dict[str, Tensor]:
        """The `state_dict` as a finished run stores it, with one mask."""
        state = self.state_dict()
        if self.untaught is not None:
            state["allowed"] = self.allowed & ~state.pop("untaught")
        return state

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if self.untaught is None and f"{prefix}untaught" in state:  # a copy from the middle of a run
            state[f"{prefix}allowed"] = state[f"{prefix}allowed"] & ~state.pop(f"{prefix}untaught")
        super()._load_from_state_dict(state, prefix, *others)

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        if self.frozen:  # frozen means its BatchNorm statistics too
            self.backbone.eval()
        return self

    def hidden(self) -> Tensor:
        """Which classes are never the answer."""
        return ~self.allowed if self.untaught is None else ~self.allowed | self.untaught

    def scores(self, features: Tensor) -> Tensor:
        return self.head(features).masked_fill(self.hidden(), MASKED)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.untaught is not None and self.training:
            self.untaught.fill_(False)
        return self.scores(self.backbone(inputs))
