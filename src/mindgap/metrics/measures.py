"""Measures other than accuracy, each in its own unit. A drop is a change for the worse."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from mindgap.metrics.accuracy import drops_after_switches
from mindgap.metrics.history import Curves
from mindgap.support.errors import UserError

LOSS, PERPLEXITY, KL, ACCURACY = "loss", "perplexity", "kl", "accuracy"


class Measured(NamedTuple):
    step: int
    train_task: int
    eval_task: int
    readout: str
    name: str
    value: float


class Measure(TypedDict):
    """The lists have a value for each task. What is unknown or not finite is None."""

    higher_is_better: bool
    worst_drop: float | None  # of any earlier task, at any look after any switch
    final_drop: float | None  # of any earlier task, from the last switch to the end
    before: list[float | None]  # at the last switch
    final: list[float | None]


def drop(name: str, higher_is_better: bool, before: float, after: float) -> float:
    """KL is already a distance from the model at the switch."""
    return after if name == KL else before - after if higher_is_better else after - before


def require_reachable(subject: str, limit: float, values: Iterable[float | None]) -> None:
    """For a measure that should rise: a limit in points could never fail on one that is a fraction."""
    known = [value for value in values if value is not None]
    if limit >= 1 and known and all(0 <= value <= 1 for value in known):
        raise UserError(
            f"{subject} is a fraction, so it cannot drop by {limit:g}. For {limit:g} points, give {limit / 100:g}."
        )


def measure_curves(rows: Iterable[Measured], readout: str, name: str) -> Curves:
    own = [(*row[:3], row.value) for row in rows if (row.readout, row.name) == (readout, name)]
    *counters, values = np.array(own, dtype=float).reshape(-1, 4).T
    step, train_task, eval_task = (column.astype(int) for column in counters)
    return Curves.from_columns(step, train_task, eval_task, values)


def deepest_drops(curves: Curves, name: str, higher_is_better: bool) -> tuple[np.ndarray, np.ndarray]:
    """The steps of the looks after the first switch, and at each the drop of the earlier task that is worst off."""
    as_gains = replace(curves, accuracy=curves.accuracy if higher_is_better else -curves.accuracy)
    steps, drops = [np.empty(0, int)], [np.empty(0)]
    for end, (since, own) in zip(curves.ends, drops_after_switches(as_gains), strict=False):
        own = own + curves.accuracy[end, : own.shape[1]] if name == KL else own
        steps.append(curves.steps[end] + since)
        drops.append(np.fmax.reduce(own, axis=1, initial=np.nan))
    return np.concatenate(steps), np.concatenate(drops)


def summarise(
    rows: Sequence[Measured], readout: str, directions: Mapping[str, bool], new_before: Mapping[str, float]
) -> dict[str, Measure]:
    """Of the measures that the last look has. `new_before` has the last task's values before its training."""
    found = {}
    for name in dict.fromkeys(row.name for row in rows if row.step == rows[-1].step):
        curves, higher = measure_curves(rows, readout, name), directions.get(name, False)
        _, drops = deepest_drops(curves, name, higher)
        earlier = curves.accuracy[curves.ends[-2], :-1].tolist() if len(curves.ends) > 1 else []
        before = [*earlier, new_before.get(name, np.nan)]
        # A task whose value has become NaN must not hide behind the others.
        is_lost = any(
            np.isnan(now) and not np.isnan(then) for then, now in zip(earlier, curves.accuracy[-1], strict=False)
        )
        found[name] = Measure(
            higher_is_better=higher,
            worst_drop=_finite(np.fmax.reduce(drops, initial=np.nan)),
            final_drop=_finite(drops[-1]) if len(drops) and not is_lost else None,
            before=[0.0 if name == KL else _finite(value) for value in before],
            final=list(map(_finite, curves.accuracy[-1])),
        )
    return found


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
