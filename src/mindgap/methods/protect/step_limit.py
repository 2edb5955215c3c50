"""A limit on how far one update may move the outputs on the memory, which makes too high a learning rate harmless."""

import math
from collections.abc import Callable
from dataclasses import dataclass

MEASURE_EVERY = 32  # updates; also at updates 1, 2, 4, 8 and 16, while the optimizer's moments settle
MAX_MEASUREMENTS = 8  # of one update
LINEAR_RANGE = 2  # up to this multiple of the limit, the outputs are taken to move in proportion to the update
MIN_SHRINK_FACTOR = 0.1  # between two measurements of one update
NON_FINITE_MOVE = 100  # outputs that are not finite count as having moved by this multiple of the limit


@dataclass
class StepLimit:
    """Shortens updates so that they move the outputs on the memory by at most about `max_move`.

    Measuring the move costs forward passes, so it is done only now and then. Each measurement gives the highest
    learning rate that keeps the limit, and updates are scaled down to that rate until the next measurement.

    Checkpoints store the fields under these names.
    """

    max_move: float
    """The limit, relative to the standard deviation of the outputs. 0 sets no limit."""
    allowed_rate: float = math.inf
    """The highest learning rate that keeps the limit, by the latest measurement."""
    peak_rate: float = 0.0
    """The highest learning rate so far in this task."""
    updates: int = 0
    """The number of updates so far in this task."""
    moved: float = 0.0
    """How far the outputs moved at the latest measurement."""

    @property
    def is_measurement_due(self) -> bool:
        """Whether the next update is to be measured."""
        next_update = self.updates + 1
        is_power_of_two = next_update.bit_count() == 1
        return bool(self.max_move) and (next_update % MEASURE_EVERY == 0 or is_power_of_two)

    @property
    def kept_fraction(self) -> float:
        """The fraction of each update that is kept.

        It is relative to the peak learning rate, so that a schedule's cool-down also shortens the limited updates.
        """
        return self.allowed_rate / self.peak_rate if self.peak_rate > self.allowed_rate else 1.0

    def apply(
        self, rate: float, scale_update: Callable[[float], None], measure_move: Callable[[], float] | None
    ) -> None:
        """Scale down the update that the optimizer has just made, as far as the limit requires.

        Args:
            rate: The learning rate of that update.
            scale_update: Multiplies the update by a factor.
            measure_move: Returns how far the update, as scaled so far, moves the outputs. It is None if no measurement
                is due.
        """
        self.updates += 1
        self.peak_rate = max(self.peak_rate, rate)
        applied_fraction = self._measure_allowed_rate(rate, scale_update, measure_move) if measure_move else 1.0
        if self.kept_fraction != applied_fraction:
            scale_update(self.kept_fraction / applied_fraction)

    def _measure_allowed_rate(
        self, rate: float, scale_update: Callable[[float], None], measure_move: Callable[[], float]
    ) -> float:
        """Set `allowed_rate` from a measurement, and return the fraction of the update that is still applied.

        A move far beyond the limit is not in proportion to the update, so the update is shrunk and measured again.
        """
        applied_fraction = 1.0
        for _ in range(MAX_MEASUREMENTS):
            moved = measure_move()
            if not math.isfinite(moved):
                moved = NON_FINITE_MOVE * self.max_move
            self.allowed_rate = rate * applied_fraction * self.max_move / moved if moved else math.inf
            self.moved = moved
            if moved <= LINEAR_RANGE * self.max_move:
                break
            factor = max(MIN_SHRINK_FACTOR, self.max_move / moved)
            scale_update(factor)
            applied_fraction *= factor
        return applied_fraction
