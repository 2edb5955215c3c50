"""How far earlier tasks have dropped since a switch, and the limits that a user has set on that."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from mindgap.loops.evaluation.results import Answers
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import ACCURACY, KL, drop, require_reachable
from mindgap.support.console import listed
from mindgap.support.errors import UserError


def largest_drops(
    before: Iterable[Answers], now: Iterable[Answers], readout: str, directions: Mapping[str, bool]
) -> dict[str, float]:
    """By measure, over the tasks."""
    drops = dict[str, float]()
    for then, own in zip(before, now, strict=False):
        for name, value in own.figures(readout).items():
            fall = drop(name, directions.get(name, name == ACCURACY), then.figures(readout).get(name, 0.0), value)
            drops[name] = float(np.maximum(drops.get(name, fall), fall))  # a NaN stays
    return drops


class DropLimits(dict[str, float]):
    """A Watcher's `max_drop`."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(own, Real) and own >= 0 for own in given.values()):  # type: ignore[operator]
            raise UserError(f"max_drop={given!r}: must map measures to numbers ≥ 0, as {{'loss': 0.2}} does.")
        super().__init__({name: float(limit) for name, limit in given.items()})

    def require_measured(self, answers: Answers, directions: Mapping[str, bool]) -> None:
        """A limit that could never stop the run is an error."""
        known = [*answers.figures(LIVE), *[KL] * answers.language]
        if unknown := [name for name in self if name not in known]:
            raise UserError(f"max_drop: {unknown[0]} is not measured. The measures are {listed(known, 10)}.")
        for name, value in answers.measures[LIVE].items():
            if name in self and directions.get(name):
                require_reachable(f"max_drop: {name}", self[name], [value])

    def breach(self, drops: Mapping[str, float], step: int) -> str | None:
        for name, value in drops.items():
            if name in self and not value <= self[name]:
                return (
                    f"At step {step}, an earlier task's {name} had dropped by {value:.4g}, "
                    f"against a max_drop of {self[name]:g}."
                )
        return None
