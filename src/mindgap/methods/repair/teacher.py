"""A model's weights, together with the examples on which a repaired model should predict as it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Teacher:
    """The old model with old examples, or the updated model with new ones.

    Attributes:
        weights: The teacher's parameters and buffers by name. Both teachers have the same names and shapes.
        batches: One batch for each step of the distillation, in any form that `compute_logits` takes.
        compute_logits: A function that runs the model, with whatever weights it holds, on one of the batches. It
            returns logits of shape (predictions, classes), where a prediction is for one example or one token.
        unknown_classes: A mask of the classes that the teacher cannot predict, or None if it knows all.
        importance: The weight of this teacher's term in the loss of the distillation.
    """

    weights: Mapping[str, Tensor]
    batches: Sequence[Any]
    compute_logits: Callable[[Any], Tensor]
    unknown_classes: Tensor | None = None
    importance: float = 1.0

    def load_into(self, model: nn.Module) -> None:
        """Give the model this teacher's weights."""
        model.load_state_dict(self.weights, strict=False)  # A tied weight is listed under only one of its names.
