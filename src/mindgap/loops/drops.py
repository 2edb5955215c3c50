"""How far earlier tasks have dropped since the last task switch, and the limits that a user has set on that."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from mindgap.loops.evaluation.results import TaskResult
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import ACCURACY, KL, largest_drop, require_reachable_limit
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

MAX_LISTED_MEASURES = 10


def largest_drops(
    at_switch: Iterable[TaskResult], current: Iterable[TaskResult], readout: str, directions: Mapping[str, bool]
) -> dict[str, float]:
    """Return, for the accuracy and each measure, the most that any task has worsened since the switch.

    Args:
        at_switch: Each task's result at the last switch.
        current: The latest results of the tasks to compare.
        readout: The name of the network to compare, such as the served one.
        directions: For the user's metrics, whether higher is better. Of the built-in values, only accuracy is.
    """
    values_at_switch = defaultdict(list)
    current_values = defaultdict(list)
    for result_before, result in zip(at_switch, current, strict=False):
        values_before = result_before.accuracy_and_measures(readout)
        for name, value in result.accuracy_and_measures(readout).items():
            values_at_switch[name].append(values_before.get(name, 0.0))
            current_values[name].append(value)
    return {
        name: largest_drop(values_at_switch[name], values, name, directions.get(name, name == ACCURACY))
        for name, values in current_values.items()
    }


class DropLimits:
    """A Watcher's `max_drop`: for each measure, the drop of an earlier task beyond which the run should stop."""

    def __init__(self, max_drop: Any) -> None:
        if not isinstance(max_drop, Mapping) or not all(map(_is_valid_limit, max_drop.values())):
            raise UserError(f"max_drop={max_drop!r}: must map measures to numbers ≥ 0, as {{'loss': 0.2}} does.")
        self._limits = {name: float(limit) for name, limit in max_drop.items()}

    def __bool__(self) -> bool:
        return bool(self._limits)

    def require_enforceable(self, result: TaskResult, directions: Mapping[str, bool]) -> None:
        """Raise if a limit could never stop the run, because its measure is not in `result` or cannot drop that far."""
        measured = list(result.accuracy_and_measures(LIVE))
        if result.language:  # its KL is only measured after a switch
            measured.append(KL)
        for name in self._limits:
            if name not in measured:
                raise UserError(
                    f"max_drop: {name} is not measured. The measures are {format_list(measured, MAX_LISTED_MEASURES)}."
                )
        for name, value in result.measures[LIVE].items():
            if name in self._limits and directions.get(name):
                require_reachable_limit(f"max_drop: {name}", self._limits[name], [value])

    def describe_violation(self, drops: Mapping[str, float], step: int) -> str | None:
        """Return a sentence about the first drop that is NaN or above its limit, or None if there is none."""
        for name, value in drops.items():
            if name in self._limits and not value <= self._limits[name]:
                return (
                    f"At step {step}, an earlier task's {name} was {value:.4g} worse than at the switch. "
                    f"The limit is {self._limits[name]:g} (max_drop)."
                )
        return None


def _is_valid_limit(limit: Any) -> bool:
    return isinstance(limit, Real) and float(limit) >= 0
