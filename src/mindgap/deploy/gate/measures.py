"""Measures other than accuracy, such as a loss or an F1 score, and the limits on them.

A measure's "drop" is any change for the worse, so for a loss it is an increase.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mindgap.metrics.measures import measure_drop, require_reachable_limit
from mindgap.metrics.statistics import Interval
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

MEASURE_DROP_FLAG = "--max-measure-drop"
RELATIVE_TOLERANCE = 1e-9  # A drop that equals its limit meets it, despite rounding.

# The largest allowed drop of each measure, by its name and in its own unit. None switches a default limit off.
MeasureLimits = Mapping[str, float | None]


@dataclass(frozen=True)
class MeasureChange:
    """One measure on one task or slice, for the old and the new model.

    Attributes:
        name: The measure's name.
        subject: The name of the task or the slice.
        higher_is_better: The measure's direction.
        before: The old model's value, or None if that is unknown or not finite.
        after: The same for the new model.
        role: What the subject is. An update's new task is the only one to which no limit applies.
        below_best: How far the old model was already below the best in its chain of updates.
        interval: The drop with its 95% confidence interval, or None if the examples' own values are unknown.
        total: The number of test examples, if it is known.
        by_chance: Whether chance explains the drop, so that it cannot fail a limit. Only slices are tested for this.
        needs_limit: Whether the subject has no accuracy, so that only a limit on one of its measures protects it.
    """

    name: str
    subject: str
    higher_is_better: bool
    before: float | None
    after: float | None
    role: Literal["task", "new task", "slice"] = "task"
    below_best: float = 0.0
    interval: Interval | None = None
    total: int | None = None
    by_chance: bool = False
    needs_limit: bool = False

    @property
    def drop(self) -> float | None:
        """How much worse the new model is than the old one, or None if either value is unknown."""
        if self.before is None or self.after is None:
            return None
        return measure_drop(self.name, self.higher_is_better, self.before, self.after)

    def fails(self, limit: float | None) -> bool:
        """Return whether the drop from the best is beyond the limit, or a finite value is no longer finite."""
        if limit is None or self.role == "new task" or self.by_chance or self.before is None:
            return False
        return self.drop is None or self.drop + self.below_best > limit * (1 + RELATIVE_TOLERANCE)


def active_measure_limits(
    changes: Sequence[MeasureChange], user_limits: MeasureLimits, defaults: Mapping[str, float]
) -> dict[str, float]:
    """Return the limit of each measure that has one: the user's, or else the default.

    Raises:
        UserError: If a limit names a measure that was not measured, or is so large that it could never fail.
    """
    names = dict.fromkeys(change.name for change in changes)
    for name, limit in user_limits.items():
        if name not in names:
            available = format_list(names, 10) or "none"
            raise UserError(f"{MEASURE_DROP_FLAG} {name}: there is no such measure. The measures are: {available}.")
        rising = [change for change in changes if change.name == name and change.higher_is_better]
        if limit is not None:
            values = [value for change in rising for value in (change.before, change.after)]
            require_reachable_limit(f"{MEASURE_DROP_FLAG}: {name}", limit, values)
    limits = {**defaults, **user_limits}
    return {name: limit for name, limit in limits.items() if limit is not None}
