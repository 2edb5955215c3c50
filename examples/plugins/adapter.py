"""A part that owns a layer: a small adapter on the features of a frozen backbone.

From the project's root:

    mindgap train --config-dir examples/plugins benchmark=split_mnist strategy=steady parts=adapter freeze=true
"""

from torch import Tensor, nn

import mindgap


class Bottleneck(nn.Module):
    """Adds a correction to its input, which it computes with only `rank` hidden units."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, rank)
        self.up = nn.Linear(rank, width)
        # The correction starts at 0, so a loaded model predicts as before until it is trained.
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.up(self.down(features).relu())


class Adapter(mindgap.Part):
    """Puts a `Bottleneck` between the backbone and the head."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def add_layers(self, model) -> None:
        model.add_layer("adapter", Bottleneck(model.backbone.width, self.rank), after=model.backbone)
