"""Measures other than accuracy, such as the loss or a torchmetrics value, each in its own unit.

A measure's *drop* is its change for the worse since a switch between tasks. For the loss, that is an increase.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from mindgap.metrics.accuracy import drops_after_switches, max_ignoring_nan
from mindgap.metrics.history import Curves
from mindgap.support.errors import UserError

LOSS = "loss"
PERPLEXITY = "perplexity"
KL = "kl"  # a language model's KL divergence from itself at the latest switch
ACCURACY = "accuracy"


class MeasureRow(NamedTuple):
    """One row of measures.csv: the value of one measure, for one read-out on one task after `step` updates."""

    step: int
    train_task: int  # the task that was being trained, counted from 1
    eval_task: int  # the task that was scored, counted from 1
    readout: str
    name: str
    value: float


class MeasureSummary(TypedDict):
    """One measure over a whole run, as summary.json stores it. A value that is unknown or not finite is None."""

    higher_is_better: bool
    worst_drop: float | None  # the largest drop of any earlier task, at any evaluation after any switch
    final_drop: float | None  # the largest drop of any earlier task, from the last switch to the end
    before: list[float | None]  # each task's value at the last switch
    final: list[float | None]  # each task's value at the end


def measure_drop(name: str, higher_is_better: bool, before: float, after: float) -> float:
    """Return how much worse the measure `name` has become since a switch. An improvement is negative."""
    if name == KL:  # It already is a distance from the model at the switch.
        return after
    return before - after if higher_is_better else after - before


def largest_drop(
    at_switch: Iterable[float], current: Iterable[float], name: str = ACCURACY, higher_is_better: bool = True
) -> float:
    """Return the most that any task has worsened since a switch, given each task's value then and now.

    The result is NaN if any task's drop is, so that a broken task cannot hide behind the others.
    """
    pairs = zip(at_switch, current, strict=True)
    return float(np.max([measure_drop(name, higher_is_better, before, after) for before, after in pairs]))


def require_reachable_limit(subject: str, limit: float, values: Iterable[float | None]) -> None:
    """Raise if a limit on a drop seems to be in points although the measure is a fraction, so that it could never fail.

    Args:
        subject: How the error names the limit and its measure.
        limit: The largest drop that the user allows.
        values: Observed values of a measure for which higher is better. None is ignored.
    """
    known_values = [value for value in values if value is not None]
    if limit >= 1 and known_values and all(0 <= value <= 1 for value in known_values):
        raise UserError(
            f"{subject} is a fraction, so it cannot drop by {limit:g}. For {limit:g} points, give {limit / 100:g}."
        )


def measure_curves(rows: Iterable[MeasureRow], readout: str, name: str) -> Curves:
    """Return the curves of one measure and read-out. Their `accuracy` attribute holds the measure's values."""
    numbers = [
        (row.step, row.train_task, row.eval_task, row.value)
        for row in rows
        if row.readout == readout and row.name == name
    ]
    step, train_task, eval_task, values = np.array(numbers, dtype=float).reshape(-1, 4).T
    return Curves.from_columns(step.astype(int), train_task.astype(int), eval_task.astype(int), values)


def deepest_drops(curves: Curves, name: str, higher_is_better: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the step of each evaluation after the first switch, and the largest drop of any earlier task at each."""
    higher_is_better_curves = curves if higher_is_better else replace(curves, accuracy=-curves.accuracy)
    switches = drops_after_switches(higher_is_better_curves)
    steps = [np.empty(0, int)]
    largest_drops = [np.empty(0)]
    for switch_index, (steps_since_switch, drops) in zip(curves.task_end_indices, switches, strict=False):
        if name == KL:  # It starts again from 0 at each switch, so undo the subtraction of its value there.
            drops = drops + curves.accuracy[switch_index, : drops.shape[1]]
        steps.append(curves.steps[switch_index] + steps_since_switch)
        largest_drops.append(max_ignoring_nan(drops, axis=1))
    return np.concatenate(steps), np.concatenate(largest_drops)


def summarise_measures(
    rows: Sequence[MeasureRow], readout: str, directions: Mapping[str, bool], new_before: Mapping[str, float]
) -> dict[str, MeasureSummary]:
    """Return a summary of each measure that the last evaluation recorded, by the measure's name.

    Args:
        rows: Everything that the run measured, in the order of the steps.
        readout: The read-out to summarise.
        directions: Whether higher is better, by measure. For a measure that is not listed, lower is better.
        new_before: The last task's values before its training started, by measure.
    """
    names = dict.fromkeys(row.name for row in rows if row.step == rows[-1].step)
    summaries = {}
    for name in names:
        curves = measure_curves(rows, readout, name)
        summaries[name] = _summarise_measure(curves, name, directions.get(name, False), new_before.get(name, np.nan))
    return summaries


def _summarise_measure(curves: Curves, name: str, higher_is_better: bool, last_task_before: float) -> MeasureSummary:
    """Summarise one measure's curves. `last_task_before` is the last task's value before its training, or NaN."""
    _, drops = deepest_drops(curves, name, higher_is_better)
    final_values = curves.accuracy[-1]
    earlier_tasks_before = []
    if len(curves.task_end_indices) > 1:
        earlier_tasks_before = curves.accuracy[curves.task_end_indices[-2], :-1].tolist()

    # A task whose value has become NaN must not hide behind the others, so it makes the final drop unknown.
    became_nan = any(
        np.isnan(final) and not np.isnan(before)
        for before, final in zip(earlier_tasks_before, final_values, strict=False)
    )
    values_before = [*earlier_tasks_before, last_task_before]
    return MeasureSummary(
        higher_is_better=higher_is_better,
        worst_drop=_finite_or_none(max_ignoring_nan(drops)),
        final_drop=_finite_or_none(drops[-1]) if len(drops) and not became_nan else None,
        before=[0.0 if name == KL else _finite_or_none(value) for value in values_before],
        final=[_finite_or_none(value) for value in final_values],
    )


def _finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
