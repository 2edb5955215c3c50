"""A limit on how far one update moves the memory's logits, which makes too high a learning rate harmless."""

import math
from collections.abc import Callable
from dataclasses import dataclass

MEASURE_EVERY = 32  # and after 1, 2, 4, 8 and 16 updates, while the optimizer's moments settle
MAX_TRIES = 8


@dataclass
class StepLimit:
    """Measuring costs forward passes. So it is done now and then, and gives the highest rate that keeps the limit."""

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
