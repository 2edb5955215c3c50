"""Values that change within a task. A learning-rate schedule maps a position to a factor on `lr`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mindgap.data.timeline import Position

Schedule = Callable[[Position], float]


@dataclass(frozen=True)
class Constant:
    def __call__(self, position: Position) -> float:
        return 1.0


@dataclass(frozen=True)
class WarmupCooldown:
    """Rise linearly over the first `warmup` share of each task, and fall linearly over its last `cooldown` share."""

    warmup: float = 0.1
    cooldown: float = 0.3

    def __call__(self, position: Position) -> float:
        rising = (position.step + 1) / (self.warmup * position.length) if self.warmup else 1.0
        falling = (1 - position.progress) / self.cooldown if self.cooldown else 1.0
        return min(1.0, rising, falling)


def fade_in_fade_out(progress: float, s_min: float, s_max: float) -> tuple[float, float]:
    """AAR's scales for incoming and memory rows: s_min + D·sin²(πt/T) and s_min + D·cos²(πt/T)."""
    rise = math.sin(math.pi * progress) ** 2
    return s_min + (s_max - s_min) * rise, s_min + (s_max - s_min) * (1 - rise)
