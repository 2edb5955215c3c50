"""The settings of the protections, their presets, and the freezing of BatchNorm statistics."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mindgap.support.errors import UserError


@dataclass(frozen=True)
class Protections:
    """Which protections are on, and how strong they are. By default all are off. conf/protect/ has a file for each."""

    frozen_statistics: bool = False
    """Whether BatchNorm layers keep their running statistics."""
    distillation: float = 0.0
    """The weight of the loss that keeps the outputs on the memory near the deployed model's. 0 turns it off."""
    rank: int = 0
    """The rank of LPR's preconditioner, which damps each update. 0 turns LPR off."""
    omega: float = 1.0
    """The strength of LPR's damping."""
    gain: float = 1.0
    """A factor on the updates of the layers that LPR damps."""
    new_class_gain: float = 1.0
    """A further factor on the updates of the head's weight vectors for classes that the memory lacks."""
    max_move: float = 0.0
    """How far one update may move the logits on the memory, relative to their standard deviation. 0 sets no limit."""

    def __post_init__(self) -> None:
        """Raise unless every setting is a finite number ≥ 0, and the rank is a whole number."""
        for name, value in asdict(self).items():
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UserError(f"{name}={value}: must be a number ≥ 0.")
        if not isinstance(self.rank, int):
            raise UserError(f"rank={self.rank}: must be a whole number ≥ 0.")


# The presets for a classifier, a language model, and any other model, such as a regression model.
CLASSIFIER_PROTECTIONS = Protections(
    frozen_statistics=True, distillation=0.3, rank=64, gain=4.0, new_class_gain=8.0, max_move=0.05
)
LANGUAGE_PROTECTIONS = Protections(frozen_statistics=True, distillation=1.0, rank=64, max_move=0.0)
# The scale of the user's loss is unknown, so no weight would suit it.
REGRESSION_PROTECTIONS = replace(CLASSIFIER_PROTECTIONS, distillation=0.0)


def trained_batch_norms(model: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers that have seen data. Any other has yet to learn its statistics."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm) and layer.running_var is not None and (layer.running_var != 1).any()
    ]


def freeze_statistics(model: nn.Module, layer_names: Iterable[str]) -> None:
    """Keep these BatchNorm layers of the model in eval mode, even if `train()` is called later.

    A few batches of new data move the running statistics far enough to cause most of the accuracy drop.
    """
    for name in layer_names:
        layer = model.get_submodule(name)
        layer.eval()
        vars(layer)["train"] = partial(_stay_in_eval_mode, layer)


def thaw_statistics(model: nn.Module) -> None:
    """Undo `freeze_statistics`, and put each frozen BatchNorm layer in the same mode as its parent."""
    for parent in model.modules():
        for layer in parent.children():
            replaced_train = vars(layer).get("train")
            if getattr(replaced_train, "func", None) is _stay_in_eval_mode:
                del vars(layer)["train"]
                layer.train(parent.training)


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for a frozen layer's `train` method, and set eval mode whichever `mode` is asked for."""
    return nn.Module.train(layer, False)
