"""Validating the arguments of the gate. They come from Python, or as text from the command line."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mindgap.deploy.gate.limits import Limits, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureLimits
from mindgap.support.errors import UserError

# A number, or "off" to remove the limit. None keeps its default.
Limit = float | str | None
Names = str | Sequence[str]


def parse_limits(**values: Limit) -> Limits:
    """Return the limits that the user set, by name. In the result, None stands for a limit that is switched off."""
    return {
        name: _parse_limit(value, 100, f"{limit_flag(name)} {value}: must be a number from 0 to 100, or off.")
        for name, value in values.items()
        if value is not None
    }


def parse_measure_limits(values: Mapping[str, Limit] | None) -> MeasureLimits:
    """Return the limits on measures that the user set, by the measure's name."""
    if not isinstance(values, Mapping | None):
        raise UserError(f"max_measure_drop={values!r}: give the limits by name, such as {{'mae': 0.1}}.")
    return {
        name: _parse_limit(value, math.inf, f"{MEASURE_DROP_FLAG} {name}={value}: must be a number ≥ 0, or off.")
        for name, value in (values or {}).items()
        if value is not None
    }


def parse_names(names: Names) -> list[str]:
    """Return a list of names. One text may hold several, with commas between them."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return [str(name) for name in names]


def _parse_limit(value: float | str, largest: float, message: str) -> float | None:
    """Return a number from 0 to `largest`, or None for "off". Anything else raises the `message`."""
    if str(value).lower() == "off":
        return None
    with suppress(TypeError, ValueError):
        limit = float(value)
        if 0 <= limit <= largest and math.isfinite(limit) and not isinstance(value, bool):
            return limit
    raise UserError(message)
