"""Decide which run groups a report puts first. A small drop counts only together with a high final accuracy."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean

from mindgap.metrics.learning import LearningEvidence, progress_on_new_tasks, why_not_learned
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.significance import closest_baseline, find_baselines

ACCURACY_TOLERANCE = 1.0  # a final accuracy within this many points of the best one counts as equally good
MAX_FEATURED = 7  # as many as the figures have colours

# An experiment's tasks are meant to be new. So one that gains less than a point has to be nearly solved already.
_MIN_GAIN_POINTS = 1.0
_REACHABLE_ACCURACY = 95.0


def sort_by_worst_drop(groups: Iterable[RunGroup]) -> list[RunGroup]:
    """Return the run groups that can be ranked, the smallest worst drop first.

    That takes a worst drop and a final accuracy. A log from another tool may have one without the other.
    """
    rankable = [group for group in groups if group.has_metric("worst_drop") and group.has_metric("final_acc")]
    return sorted(rankable, key=lambda group: group.mean("worst_drop"))


def evidence_of_no_learning(group: RunGroup) -> str:
    """Return a phrase that says how we know that a run group does not learn, or an empty string if it does learn.

    Not learning is the easiest way to avoid an accuracy drop, so such a group must not win.
    """
    class_count = len(group.runs[0].summary.get("classes", ()))
    chance = 100 / class_count if class_count > 1 else None
    reason = why_not_learned(LearningEvidence(after=group.mean("final_acc"), chance=chance))
    if reason:
        return f"at the end, {reason}"

    mean_progress = _mean_progress_on_new_tasks(group)
    reason = why_not_learned(mean_progress) if mean_progress else None
    return f"on new tasks, {reason}" if reason else ""


def _mean_progress_on_new_tasks(group: RunGroup) -> LearningEvidence | None:
    """Return the progress on a new task, averaged over the group's runs and tasks, or None if it was not measured."""
    tasks: list[LearningEvidence] = []
    for run in group.complete_runs:
        # A read-out such as the nearest class mean can learn in one step, so the read-out that gains most decides.
        tasks_by_readout = [progress_on_new_tasks(curves) for curves in run.curves.values()]
        tasks += max(tasks_by_readout, key=_total_gain, default=[])
    if not tasks:
        return None
    weakest_earlier = fmean(min(task.earlier_tasks) for task in tasks)
    return LearningEvidence(
        after=fmean(task.after for task in tasks),
        before=fmean(task.before or 0 for task in tasks),
        earlier_tasks=[weakest_earlier],
        stood_still=_total_gain(tasks) / len(tasks) < _MIN_GAIN_POINTS,
        reachable=_REACHABLE_ACCURACY,
    )


def _total_gain(tasks: list[LearningEvidence]) -> float:
    """Return the points that these tasks gained while they were trained, in all."""
    return sum(task.after - (task.before or 0) for task in tasks)


def find_contenders(groups: Iterable[RunGroup]) -> list[RunGroup]:
    """Return the run groups that learn and have no failed run, the smallest worst drop first.

    Either condition is skipped if no group meets it.
    """
    ranked = sort_by_worst_drop(groups)
    learning = [group for group in ranked if not evidence_of_no_learning(group)] or ranked
    return [group for group in learning if not group.failure_count] or learning


def near_best_accuracy(groups: list[RunGroup]) -> list[RunGroup]:
    """Return the run groups whose final accuracy is within `ACCURACY_TOLERANCE` of the best, in the same order."""
    best_accuracy = max((group.mean("final_acc") for group in groups), default=0)
    return [group for group in groups if group.mean("final_acc") >= best_accuracy - ACCURACY_TOLERANCE]


def find_winner(groups: Iterable[RunGroup]) -> RunGroup | None:
    """Return the run group with the smallest worst drop among those within a point of the best final accuracy.

    Groups that do not learn or have a failed run win only if there is no other. None if no group has a worst drop.
    """
    finalists = near_best_accuracy(find_contenders(groups))
    return finalists[0] if finalists else None


def winner_per_category(groups: Iterable[RunGroup], category_of: Callable[[RunGroup], Hashable]) -> list[RunGroup]:
    """Return the best run group of each category, or its first group if none has a worst drop."""
    groups_by_category = defaultdict(list)
    for group in groups:
        groups_by_category[category_of(group)].append(group)
    return [find_winner(members) or members[0] for members in groups_by_category.values()]


def reference_groups(comparison: ComparisonGroup, baseline: str | None) -> list[RunGroup]:
    """Return the run groups that the verdict compares the others with.

    These are the baseline's groups. If there are none, or if there is nothing but them, it is the winner alone.
    """
    ranked = sort_by_worst_drop(comparison.main_groups)
    baselines = [group for group in find_baselines(comparison, baseline) if group in ranked]
    if 0 < len(baselines) < len(ranked):
        return baselines
    winner = find_winner(comparison.main_groups)
    return [winner] if winner else []


def choose_featured_groups(comparison: ComparisonGroup, baseline: str | None) -> list[RunGroup]:
    """Return the run groups that the verdict and the first figure show: the winner, then the rest by worst drop.

    If there are more than `MAX_FEATURED`, the places go to the winner, its baseline, the best group of each strategy,
    the group with the smallest drop and the group with the highest final accuracy, in that order.
    """
    ranked = sort_by_worst_drop(comparison.main_groups)
    winner = find_winner(ranked)
    if winner is None:
        return []
    if len(ranked) > MAX_FEATURED:
        candidates = [
            winner,
            closest_baseline(winner, reference_groups(comparison, baseline)),
            *winner_per_category(ranked, lambda group: group.strategy),
            ranked[0],
            max(ranked, key=lambda group: group.mean("final_acc")),
        ]
        distinct_candidates = list(dict.fromkeys(candidates))
        ranked = sort_by_worst_drop(distinct_candidates[:MAX_FEATURED])
    return [winner, *(group for group in ranked if group is not winner)]
