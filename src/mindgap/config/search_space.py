"""The values that `mindgap tune` may try for a setting, as a YAML file or the command line declares them."""

import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from mindgap.support.errors import UserError

_AROUND = re.compile(r"around\(\s*(\d+(\.\d+)?)\s*\)")
_HOW_TO_DECLARE = "Write around(10), interval(0,1), tag(log,interval(0.01,1)), int(interval(1,8)) or choice(a,b)."


@dataclass(frozen=True)
class Interval:
    """All numbers from `low` to `high`, on a linear or a logarithmic scale. If both are ints, only whole numbers."""

    low: float
    high: float
    is_logarithmic: bool

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (" (log)" if self.is_logarithmic else "")


@dataclass(frozen=True)
class Choice:
    """A few values, each as one would type it."""

    values: tuple[str, ...]

    def __str__(self) -> str:
        return " or ".join(self.values)


def is_range(text: str) -> bool:
    """Return whether the value of a `key=value` argument is a continuous range, which only a search can use."""
    return bool(_AROUND.fullmatch(text.strip()) or re.match(r"\s*((tag|int|float)\(.*)?interval\(", text))


def parse_dimension(key: str, declaration: Any, default: Any) -> Interval | Choice | None:
    """Return the values to try for a setting, or None if `around` has no value to start from.

    Args:
        key: The setting's dotted key.
        declaration: `around(F)`, which runs from the default divided by F to the default times F, or a sweep in
            Hydra's grammar.
        default: The value that the setting has without tuning.
    """
    text = str(declaration).strip()
    error = UserError(f"tune.space.{key}={text}: this is no range of values. {_HOW_TO_DECLARE}")
    if around := _AROUND.fullmatch(text):
        factor = float(around[1])
        if factor <= 1:
            raise UserError(f"tune.space.{key}={text}: the factor must be above 1.")
        if isinstance(default, bool) or not isinstance(default, int | float) or default <= 0:
            return None
        return Interval(float(f"{default / factor:.2g}"), float(f"{default * factor:.2g}"), is_logarithmic=True)

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        raise error from None
    if override.is_discrete_sweep():
        return Choice(tuple(map(str, override.sweep_string_iterator())))
    sweep = override.value()
    if not isinstance(sweep, IntervalSweep) or sweep.start is None or sweep.end is None:
        raise error
    is_logarithmic = "log" in sweep.tags
    if sweep.start >= sweep.end or (is_logarithmic and sweep.start <= 0):
        raise UserError(f"tune.space.{key}={text}: the interval must rise, and a logarithmic one must be above 0.")
    return Interval(sweep.start, sweep.end, is_logarithmic)
