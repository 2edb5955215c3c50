"""Which settings a report puts first. A small drop counts only together with a high final accuracy."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean

from mindgap.metrics.drops import gain_on_new_tasks
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.significance import baselines, counterpart
from mindgap.report.table import number

CLOSE = 1.0  # points of final accuracy that still count as the best
FEATURED = 7  # as many as there are colours
_NEAR_CHANCE, _LEAST_GAIN, _ALREADY_KNOWN = 2.0, 1.0, 90.0


def measured(settings: Iterable[RunGroup]) -> list[RunGroup]:
    """Those with a worst drop, the smallest first."""
    return sorted((s for s in settings if s.by_seed("worst_drop")), key=lambda s: s.mean("worst_drop"))


def idleness(setting: RunGroup) -> str:
    """The evidence that a setting does not learn, which is the easiest way not to drop. Empty if there is none."""
    classes, final = len(setting.runs[0].summary.get("classes", ())), setting.mean("final_acc")
    if classes > 1 and final < 100 / classes + _NEAR_CHANCE:
        return f"it ends at {number(final)}%, and chance is {100 / classes:.3g}%"
    # A read-out such as the nearest class mean can learn in one step, so the one that gains most decides.
    gains = [[gain_on_new_tasks(curves) for curves in run.curves.values()] for run in setting.complete]
    known = [max(gain for gain in own if gain is not None) for own in gains if any(gain is not None for gain in own)]
    if known and fmean(known) < _LEAST_GAIN:
        last = fmean([curves.accuracy[-1, -1] for curves in setting.curves()])
        if last < _ALREADY_KNOWN:
            return f"new tasks gain {number(fmean(known))} points in training, and the last ends at {number(last)}%"
    return ""


def contenders(settings: Iterable[RunGroup]) -> list[RunGroup]:
    """The measured settings that learn and never failed; or, if there are none, the nearest thing."""
    everyone = measured(settings)
    learning = [setting for setting in everyone if not idleness(setting)] or everyone
    return [setting for setting in learning if not setting.failures] or learning


def leader(settings: Iterable[RunGroup]) -> RunGroup | None:
    """The smallest worst drop among the contenders that end within a point of the best of them."""
    field = contenders(settings)
    top = max((setting.mean("final_acc") for setting in field), default=0)
    return next((setting for setting in field if setting.mean("final_acc") >= top - CLOSE), None)


def leaders(settings: Iterable[RunGroup], kind: Callable[[RunGroup], Hashable]) -> list[RunGroup]:
    """One setting of each kind."""
    alike = defaultdict(list)
    for setting in settings:
        alike[kind(setting)].append(setting)
    return [leader(members) or members[0] for members in alike.values()]


def references(block: ComparisonGroup, baseline: str | None) -> list[RunGroup]:
    """What the verdict compares with: the baselines, or without any to tell from the rest, the leader."""
    found = [setting for setting in baselines(block, baseline) if setting.by_seed("worst_drop")]
    first = leader(block.main)
    return found if 0 < len(found) < len(measured(block.main)) else [first] if first else []


def featured(block: ComparisonGroup, baseline: str | None) -> list[RunGroup]:
    """The settings of the first screen, the leader first. Of many, these are the best of each strategy."""
    everyone = measured(block.main)
    if (first := leader(everyone)) is None:
        return []
    if len(everyone) > FEATURED:
        reference = counterpart(first, references(block, baseline))
        best = [*leaders(everyone, lambda setting: setting.strategy), everyone[0]]
        best.append(max(everyone, key=lambda setting: setting.mean("final_acc")))
        everyone = measured(list(dict.fromkeys([first, reference, *best]))[:FEATURED])
    return list(dict.fromkeys([first, *everyone]))
