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


class Dip(NamedTuple):
    since: np.ndarray  # (looks,) updates since the switch, from 0
    drop: np.ndarray  # (looks,) points below the level before the switch, of the task that is furthest below it


def dips(curves: Curves) -> dict[int, Dip]:
    """By the number of the new task. A task of 0 steps has none."""
    found = {}
    for task, (since, drops) in enumerate(drops_after_switches(curves), start=2):
        deepest = np.fmax.reduce(drops, axis=1, initial=np.nan)
        if (known := ~np.isnan(deepest)).any():
            found[task] = Dip(np.append(0, since[known]), np.append(0, deepest[known]))
    return found


def dips_of_tasks(curves: Curves) -> dict[int, Dip]:
    """By the number of the task that falls: its drop after the switch at which that is deepest."""
    found: dict[int, Dip] = {}
    for since, drops in drops_after_switches(curves):
        for task, drop in enumerate(drops.T, start=1):
            if (known := ~np.isnan(drop)).any() and (task not in found or drop[known].max() > found[task].drop.max()):
                found[task] = Dip(np.append(0, since[known]), np.append(0, drop[known]))
    return found


def aligned(several: Sequence[Dip]) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which any was seen, and each one's drop there: straight between its looks, NaN after its last."""
    since = np.unique(np.concatenate([dip.since for dip in several]))
    return since, np.array([np.interp(since, *dip, right=np.nan) for dip in several])


def deepest(curves: Curves) -> Dip | None:
    """At each step, the largest drop over all switches. Its peak is `worst_drop`, if anything fell."""
    if not (by_task := dips(curves)):
        return None
    since, drops = aligned(list(by_task.values()))
    return Dip(since, np.nanmax(drops, axis=0))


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
