"""Which protections are on, and how strong."""

import math
from dataclasses import asdict, dataclass

from mindgap.support.errors import UserError


@dataclass(frozen=True)
class Protections:
    """0 turns one off. conf/protect/ has a file for each."""

    frozen_statistics: bool = False
    distillation: float = 0.0  # the weight of the squared distance from the deployed model's logits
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
