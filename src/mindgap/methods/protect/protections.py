"""The protections' settings, and their means besides LPR: frozen statistics, distillation and the step limit."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mindgap.support.errors import UserError

MEASURE_EVERY = 32  # and after 1, 2, 4, 8 and 16 updates, while the optimizer's moments settle
MAX_TRIES = 8


@dataclass(frozen=True)
class Protections:
    """0 turns one off. conf/protect/ has a file for each."""

    frozen_statistics: bool = False
    distillation: float = 0.0  # the weight of the distance from the deployed model's outputs
    rank: int = 0  # of LPR on the update
    omega: float = 1.0
    gain: float = 1.0  # on the update of the layers that LPR damps
    new_class_gain: float = 1.0  # further, on the head's rows of the classes that the memory lacks
    max_move: float = 0.0  # of the memory's logits in one update, as a share of their spread

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UserError(f"{name}={value}: must be a number ≥ 0.")
        if not isinstance(self.rank, int):
            raise UserError(f"rank={self.rank}: must be a whole number ≥ 0.")


ALL = Protections(frozen_statistics=True, distillation=0.3, rank=64, gain=4.0, new_class_gain=8.0, max_move=0.05)
FOR_LANGUAGE = Protections(frozen_statistics=True, distillation=1.0, rank=64, max_move=0.0)
FOR_VALUES = replace(ALL, distillation=0.0)  # the unit of a user's loss is not known


def freeze_statistics(model: nn.Module) -> None:
    """Keep BatchNorm layers in eval mode, whoever calls `train()`. One that has seen no data yet is left to learn.

    A few batches of new data move their statistics far enough to cause most of a dip."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.running_var is not None and (layer.running_var != 1).any():
            layer.eval()
            vars(layer)["train"] = partial(_stay_in_eval, layer)


def thaw_statistics(model: nn.Module) -> None:
    for parent in model.modules():
        for layer in parent.children():
            if getattr(vars(layer).get("train"), "func", None) is _stay_in_eval:
                del vars(layer)["train"]
                layer.train(parent.training)


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)


@dataclass
class StepLimit:
    """A limit on how far one update moves the memory's logits, which makes too high a learning rate harmless.

    Measuring costs forward passes. So it is done now and then, and gives the highest rate that keeps the limit."""

    max_move: float
    allowed_rate: float = math.inf
    peak_rate: float = 0.0
    updates: int = 0
    moved: float = 0.0  # at the latest measurement

    @property
    def is_due(self) -> bool:
        coming = self.updates + 1
        return bool(self.max_move) and (coming % MEASURE_EVERY == 0 or coming.bit_count() == 1)

    @property
    def kept(self) -> float:
        """The share of an update that is kept. By the peak rate, so that a cool-down shortens limited steps too."""
        return self.allowed_rate / self.peak_rate if self.peak_rate > self.allowed_rate else 1.0

    def apply(self, rate: float, shrink: Callable[[float], None], move: Callable[[], float] | None) -> None:
        """`shrink` multiplies the update just made by a factor. `move` measures it as it then is, if that is due."""
        self.updates, self.peak_rate, applied = self.updates + 1, max(self.peak_rate, rate), 1.0
        for _ in range(MAX_TRIES if move else 0):
            assert move is not None
            moved = move()
            moved = moved if math.isfinite(moved) else 100 * self.max_move
            self.allowed_rate = rate * applied * self.max_move / moved if moved else math.inf
            self.moved = moved
            if moved <= 2 * self.max_move:  # from further away, the move is not in proportion to the step
                break
            shrink(share := max(0.1, self.max_move / moved))
            applied *= share
        if self.kept != applied:
            shrink(self.kept / applied)
