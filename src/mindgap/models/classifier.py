"""A network as mindgap sees it: a backbone that gives features, and one head for all classes."""

from collections.abc import Iterator
from contextlib import contextmanager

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

    def stages(self) -> dict[str, nn.Module]:
        """The modules whose outputs the CKA probe compares."""
        return dict(self.named_children())


class Classifier(nn.Module):
    allowed: Tensor

    def __init__(self, backbone: Backbone, classes: list[str], head: str = "linear", freeze: bool = False) -> None:
        super().__init__()
        self.backbone, self.head = backbone, HEADS[head](backbone.width, len(classes))
        self.classes, self.frozen = classes, freeze
        self.register_buffer("allowed", torch.ones(len(classes), dtype=torch.bool))
        if freeze:
            backbone.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        if self.frozen:  # frozen means its BatchNorm statistics too
            self.backbone.eval()
        return self

    def scores(self, features: Tensor) -> Tensor:
        return self.head(features).masked_fill(~self.allowed, MASKED)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scores(self.backbone(inputs))


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Run a model in fp32 without changing its BatchNorm statistics, any module's mode or a random stream."""
    modes = [(module, module.training) for module in model.modules()]
    device = next(model.parameters(), torch.empty(0)).device
    generators = torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
    try:
        model.eval()
        with torch.no_grad(), generators, torch.autocast(device.type, enabled=False):
            yield
    finally:
        for module, training in modes:
            module.training = training
