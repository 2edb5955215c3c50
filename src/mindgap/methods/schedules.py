"""Values that change over the course of a task: the learning rate, and the scales of Adaptive Angular Replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mindgap.data.timeline import Position

Schedule = Callable[[Position], float]  # from an update's position in its task to a factor on the learning rate


@dataclass(frozen=True)
class Constant:
    """A schedule that leaves the learning rate as it is."""

    def __call__(self, position: Position) -> float:
        """Return the factor 1 at every position."""
        return 1.0


@dataclass(frozen=True)
class WarmupCooldown:
    """A schedule that raises the learning rate linearly at the start of each task, and lowers it at the end."""

    warmup: float = 0.1
    """The fraction of a task over which the rate rises. 0 turns the warm-up off."""
    cooldown: float = 0.3
    """The fraction of a task over which the rate falls towards 0. 0 turns the cool-down off."""

    def __call__(self, position: Position) -> float:
        """Return the factor on the learning rate for the update at this position in its task."""
        rising = (position.step + 1) / (self.warmup * position.length) if self.warmup else 1.0
        falling = (1 - position.progress) / self.cooldown if self.cooldown else 1.0
        return min(1.0, rising, falling)


def fade_in_fade_out(progress: float, s_min: float, s_max: float) -> tuple[float, float]:
    """Return Adaptive Angular Replay's logit scales for the incoming examples and for the replayed ones.

    They are s_min + D·sin²(πt/T) and s_min + D·cos²(πt/T), where D = s_max − s_min, and `progress` is the fraction t/T
    of the task's updates that are finished.
    """
    sine_squared = math.sin(math.pi * progress) ** 2
    incoming_scale = s_min + (s_max - s_min) * sine_squared
    replayed_scale = s_min + (s_max - s_min) * (1 - sine_squared)
    return incoming_scale, replayed_scale
