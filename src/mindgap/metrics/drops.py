"""The course of the drop after each switch, as figures and tables show it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mindgap.metrics.accuracy import (
    RECOVERED_WITHIN,
    Metrics,
    drops_after_switches,
)
from mindgap.metrics.history import Curves


class DropCurve(NamedTuple):
    since: np.ndarray  # (looks,) updates since the switch, from 0
    drop: np.ndarray  # (looks,) points below the level before the switch, of the task that is furthest below it
    # The two arrays leave out the search's lows. If one of those is the bottom, this is its step and its drop.
    bottom: tuple[int, float] | None = None

    @property
    def depth(self) -> float:
        return self.bottom[1] if self.bottom else float(self.drop.max())


def _dip(curves: Curves, switch: int, since: np.ndarray, drop: np.ndarray) -> DropCurve:
    """From the drops after a `switch`, which counts from 1. Some may be NaN."""
    is_low = np.isin(since + curves.steps[curves.ends[switch - 1]], curves.lows)
    on_line, lowest = ~np.isnan(drop) & ~is_low, np.nanargmax(drop)
    bottom = (int(since[lowest]), float(drop[lowest])) if is_low[lowest] and drop[lowest] > 0 else None
    return DropCurve(np.append(0, since[on_line]), np.append(0, drop[on_line]), bottom)


def dips(curves: Curves) -> dict[int, DropCurve]:
    """By the number of the new task. A task of 0 steps has none."""
    found = {}
    for task, (since, drops) in enumerate(drops_after_switches(curves), start=2):
        deepest = np.fmax.reduce(drops, axis=1, initial=np.nan)
        if not np.isnan(deepest).all():
            found[task] = _dip(curves, task - 1, since, deepest)
    return found


def dips_of_tasks(curves: Curves) -> dict[int, DropCurve]:
    """By the number of the task that falls: its drop after the switch at which that is deepest."""
    found: dict[int, DropCurve] = {}
    for switch, (since, drops) in enumerate(drops_after_switches(curves), start=1):
        for task, drop in enumerate(drops.T, start=1):
            if not np.isnan(drop).all() and (task not in found or np.nanmax(drop) > found[task].depth):
                found[task] = _dip(curves, switch, since, drop)
    return found


def aligned(several: Sequence[DropCurve]) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which any was seen, and each one's drop there: straight between its looks, NaN after its last."""
    since = np.unique(np.concatenate([dip.since for dip in several]))
    return since, np.array([np.interp(since, dip.since, dip.drop, right=np.nan) for dip in several])


def deepest(curves: Curves) -> DropCurve | None:
    """At each step, the largest drop over all switches. Its depth is `worst_drop`, if anything fell."""
    if not (by_task := dips(curves)):
        return None
    since, drops = aligned(list(by_task.values()))
    return DropCurve(since, np.nanmax(drops, axis=0), max(by_task.values(), key=lambda dip: dip.depth).bottom)


def gain_on_new_tasks(curves: Curves) -> float | None:
    """The points that a new task rises from its first update to its end, on average. None unless both were seen."""
    ends, steps = curves.ends, curves.steps
    gains = [
        curves.accuracy[end, task] - curves.accuracy[start + 1, task]
        for task, (start, end) in enumerate(pairwise(ends), start=1)
        if end > start + 1 and steps[start + 1] == steps[start] + 1
    ]
    return float(np.mean(gains)) if gains and np.isfinite(gains).all() else None


def recoveries(metrics: Metrics, task: int | None = None, switch: int | None = None) -> list[int | None]:
    """The steps until an earlier task was back, or None if it never was: of one `task` or `switch`, which count from 0,
    or else of all. A recovery that the looks do not show is left out."""
    return [
        steps
        for k, counts in enumerate(metrics["recovery_steps"] or [])
        for i, steps in enumerate(counts)
        if switch in (None, k) and task in (None, i) and (steps is not None or _never(metrics, k, i))
    ]


def _never(metrics: Metrics, switch: int, task: int) -> bool:
    if lasting := metrics["not_recovered"]:
        return lasting[switch][task]
    return ((metrics["worst_drop_per_switch"] or [])[switch] or 0) > RECOVERED_WITHIN  # its history is gone


def recovery_in_words(cases: Sequence[int | None]) -> str:
    """What never came back is said first, since an average of the others would hide it."""
    back = [steps for steps in cases if steps is not None]
    if never := len(cases) - len(back):
        return f"{never} of {len(cases)} never" if len(cases) > 1 else "never"
    return "-" if not back else f"within {max(back)} step{'s' * (max(back) > 1)}" if max(back) else "no dip"


def unresolved_dip(curves: Curves, setting: str = "eval.dense") -> str | None:
    """A warning if a task was still falling at the last of the step-by-step looks after a switch, and never lower."""
    for task, (since, drops) in enumerate(drops_after_switches(curves), start=2):
        dense = int((since == np.arange(1, len(since) + 1)).sum())
        if 0 < dense < len(since):
            deepest = np.nan_to_num(drops, nan=-np.inf).max(axis=1)
            if deepest.argmax() == dense - 1 and deepest.max() > RECOVERED_WITHIN:
                return (
                    f"The dip may be deeper than reported: in task {task} its lowest point is the last dense look, at "
                    f"step {dense}, and the next look is {since[dense] - dense} steps later. Raise {setting}."
                )
    return None
