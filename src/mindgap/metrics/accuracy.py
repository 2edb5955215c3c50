"""Metrics as pure functions of the curves, in percent. A(i, t) is task i's accuracy after t updates, and e_k the
last step of task k. What the history does not define is None, never 0."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import TypedDict

from mindgap.metrics.history import Curves

GAP_WINDOW = 10
RECOVERED_WITHIN = 1 + 1e-9  # one point; the rest absorbs rounding in 100·correct/total
COLLAPSED_SHARE = 0.95


class Metrics(TypedDict):
    """docs/metrics.md defines each. In a run that diverged, all are None."""

    final_acc: float | None
    stability_gap: float | None
    worst_drop: float | None
    min_acc: float | None
    wc_acc: float | None
    anytime_acc: float | None
    forgetting: float | None
    final_acc_per_task: list[float | None] | None
    task_end_acc: list[float | None] | None
    gap_per_switch: list[float | None] | None
    gap_per_task: list[list[float | None]] | None
    worst_drop_per_switch: list[float | None] | None
    recovery_steps: list[list[int | None]] | None
    not_recovered: list[list[bool]] | None
    safe_after: list[int | None] | None
    transient_drop: float | None
    negative_flips: float | None
    final_test_acc: float | None
    worst_drop_per_task: list[float | None] | None
    flips_per_switch: list[float | None] | None
    worst_fall: float | None
    wf10: float | None
    wf100: float | None
    wp10: float | None
    wp100: float | None


def _number(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def _mean(values: list[float | None]) -> float | None:
    return _number(np.mean(np.array(values, dtype=float))) if values else None


def _largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def drops_after_switches(curves: Curves) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Per switch k: the updates since e_k at each look in task k+1, and A(i, e_k) − A(i, t) there for i ≤ k."""
    ends = curves.ends
    for k, (end, next_end) in enumerate(pairwise(ends), start=1):
        looks = slice(end + 1, next_end + 1)
        yield curves.steps[looks] - curves.steps[end], curves.accuracy[end, :k] - curves.accuracy[looks, :k]


def gap_per_task(curves: Curves) -> list[list[float | None]]:
    """[switch][earlier task]: the largest drop in the ten steps after the switch, if all ten were evaluated."""
    return [
        [_number(drop[:GAP_WINDOW].max()) if (since <= GAP_WINDOW).sum() == GAP_WINDOW else None for drop in drops.T]
        for since, drops in drops_after_switches(curves)
    ]


def gap_seen_at(curves: Curves, looks: Sequence[int]) -> list[float | None]:
    """Per switch: task 1's largest drop at these steps after it, if all of them were evaluated."""
    seen = (drops[np.isin(since, looks), 0] for since, drops in drops_after_switches(curves))
    return [_number(drop.max()) if len(drop) == len(looks) else None for drop in seen]


def worst_drop_per_switch(curves: Curves) -> list[float | None]:
    return [_number(np.fmax.reduce(drops, axis=None, initial=np.nan)) for _, drops in drops_after_switches(curves)]


def worst_drop_per_task(curves: Curves) -> list[float | None]:
    """Each task's largest drop after any later switch. The last task has none."""
    worst = np.full(curves.accuracy.shape[1], np.nan)
    for k, (_, drops) in enumerate(drops_after_switches(curves), start=1):
        worst[:k] = np.fmax(worst[:k], np.fmax.reduce(drops, initial=np.nan))
    return [_number(drop) for drop in worst]


def transient_drop(curves: Curves) -> float | None:
    """The largest part of a drop that is recovered by e_(k+1), over all switches and earlier tasks."""
    trained = (drops.clip(min=0) for since, drops in drops_after_switches(curves) if len(since) > 1 or 1 in since)
    return _largest([_number(np.fmax.reduce(lost - lost[-1], axis=None, initial=np.nan)) for lost in trained])


def flip_rate(was_right: np.ndarray, is_right: np.ndarray) -> float:
    """Negative flips (Yan et al. 2021): the percentage of rows that were right, and are now wrong."""
    return 100 * float(np.mean(was_right & ~is_right))


def _saw_the_start(since: np.ndarray) -> bool:
    """Whether these looks could have seen a dip: one is within ten steps of the switch, and not the only one."""
    return len(since) > 0 and since[0] <= GAP_WINDOW and (len(since) > 1 or since[0] == 1)


def _recovery(since: np.ndarray, drop: np.ndarray) -> int | None:
    since, drop = since[~np.isnan(drop)], drop[~np.isnan(drop)]
    if not len(down := np.flatnonzero(drop > RECOVERED_WITHIN)):
        return 0 if _saw_the_start(since) else None
    return int(since[down[-1] + 1]) if down[-1] + 1 < len(since) else None


def recovery_steps(curves: Curves) -> list[list[int | None]]:
    """[switch][earlier task]: updates until accuracy is within a point of A(i, e_k), and stays there to e_(k+1)."""
    return [[_recovery(since, drop) for drop in drops.T] for since, drops in drops_after_switches(curves)]


def not_recovered(curves: Curves) -> list[list[bool]]:
    """[switch][earlier task]: whether it is still more than a point down at its last look in the new task."""
    return [
        [bool((drop[~np.isnan(drop)][-1:] > RECOVERED_WITHIN).any()) for drop in drops.T]
        for _, drops in drops_after_switches(curves)
    ]


def safe_after(curves: Curves) -> list[int | None]:
    """Per switch: updates until every earlier task has recovered."""
    deepest = ((since, np.fmax.reduce(drops, axis=1, initial=np.nan)) for since, drops in drops_after_switches(curves))
    return [_recovery(*dip) for dip in deepest]


def min_acc(curves: Curves) -> float | None:
    """Mean over tasks i before the last of the minimum of A(i, t) for t > e_i."""
    later = (curves.accuracy[end + 1 :, i] for i, end in enumerate(curves.ends[:-1]))
    return _mean([_number(np.fmin.reduce(values, initial=np.nan)) for values in later])


def wc_acc(curves: Curves) -> float | None:
    """A(K, last)/K + (1 − 1/K)·min_acc."""
    tasks, lowest = curves.accuracy.shape[1], min_acc(curves)
    return None if lowest is None else _number(curves.accuracy[-1, -1] / tasks + (1 - 1 / tasks) * lowest)


def anytime_acc(curves: Curves) -> float | None:
    """Mean accuracy on the tasks seen so far, each evaluation weighted by the steps since the one before."""
    curves = curves.without_lows()
    weights = np.diff(curves.steps, prepend=0)
    return _number(np.average(np.nanmean(curves.accuracy, axis=1), weights=weights)) if weights.any() else None


def forgetting(curves: Curves) -> float | None:
    """Mean over tasks i before the last of the best A(i, e_k) for k < K, minus A(i, last)."""
    at_ends = curves.accuracy[curves.ends]
    return _mean([_number(at_ends[i:-1, i].max() - at_ends[-1, i]) for i in range(len(at_ends) - 1)])


def worst_fall(curves: Curves) -> float | None:
    """The largest fall of any task from its own earlier peak."""
    falls = np.fmax.accumulate(curves.accuracy) - curves.accuracy
    return _number(np.fmax.reduce(falls, axis=None, initial=np.nan)) if len(curves.steps) > 1 else None


def windowed(curves: Curves, window: int, rises: bool = False) -> float | None:
    """De Lange's WF, or WP: each task's largest fall, or rise, within so many consecutive looks; then the mean."""
    if len(curves.steps) < 2 or (np.diff(curves.steps, prepend=0) > 1).any():
        return None
    values = -curves.accuracy if rises else curves.accuracy
    padded = np.pad(values, ((window - 1, 0), (0, 0)), constant_values=np.nan)
    peaks = np.fmax.reduce(sliding_window_view(padded, window, axis=0), axis=2)
    return _mean([_number(own) for own in np.fmax.reduce(peaks - values)])


def all_metrics(
    curves: Curves, flips_per_switch: Sequence[float | None] = (), final_test_acc: float | None = None
) -> Metrics:
    """Every metric of a finished run. The curves alone give all but the two that are passed in."""
    gaps, drops = gap_per_task(curves), worst_drop_per_switch(curves)
    gap_per_switch = [per_task[0] for per_task in gaps]
    return {
        "worst_drop": _largest(drops),
        "final_acc": _number(curves.accuracy[-1].mean()),
        "stability_gap": _mean([gap for gap, looks in zip(gap_per_switch, np.diff(curves.ends), strict=True) if looks]),
        "transient_drop": transient_drop(curves),
        "negative_flips": _largest(flips_per_switch),
        "final_test_acc": final_test_acc,
        "min_acc": min_acc(curves),
        "wc_acc": wc_acc(curves),
        "anytime_acc": anytime_acc(curves),
        "forgetting": forgetting(curves),
        "final_acc_per_task": [_number(value) for value in curves.accuracy[-1]],
        "task_end_acc": [_number(value) for value in curves.accuracy[curves.ends].diagonal()],
        "gap_per_switch": gap_per_switch,
        "gap_per_task": gaps,
        "worst_drop_per_switch": drops,
        "worst_drop_per_task": worst_drop_per_task(curves),
        "flips_per_switch": list(flips_per_switch) or [None] * len(drops),
        "recovery_steps": recovery_steps(curves),
        "not_recovered": not_recovered(curves),
        "safe_after": safe_after(curves),
        "worst_fall": worst_fall(curves),
        "wf10": windowed(curves, 10),
        "wf100": windowed(curves, 100),
        "wp10": windowed(curves, 10, rises=True),
        "wp100": windowed(curves, 100, rises=True),
    }


def undefined_metrics() -> Metrics:
    """The metrics of a run that did not reach its end."""
    return cast(Metrics, dict.fromkeys(Metrics.__annotations__))


def has_collapsed(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a network gives one answer for nearly all rows, although the labels differ."""

    def top_share(values: np.ndarray) -> float:
        return float(np.bincount(values).max() / len(values))

    return top_share(predictions) >= COLLAPSED_SHARE > top_share(labels)
