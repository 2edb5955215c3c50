"""The rule for saying that a model did not learn a task, which the gate and the reports share.

Not learning is the easiest way to avoid an accuracy drop, so a small drop counts only together with this rule.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mindgap.metrics.history import Curves

# An accuracy has to be at least this many points above guessing.
MIN_POINTS_ABOVE_CHANCE = 2
# A new task that is within this many points of an earlier task may have left little to learn.
LARGE_SHORTFALL = 5
# Training has to close more than this fraction of the distance to the weakest earlier task.
MIN_FRACTION_CLOSED = 0.1


class LearningEvidence(NamedTuple):
    """What is known about the training on one task. All accuracies are in percent.

    Attributes:
        after: The task's accuracy after training.
        before: Its accuracy before training, or None if that was not measured.
        earlier_tasks: The accuracy of each earlier task before this training. They show what the model can reach.
        chance: The accuracy of guessing, or None if it is unknown.
        interval: The 95% confidence interval of `after`, or None to take `after` as exact.
        stood_still: Whether training is known to have improved nothing on this task.
        reachable: An accuracy that the task is assumed to allow. By default, that is the best earlier task's.
    """

    after: float
    before: float | None = None
    earlier_tasks: Sequence[float] = ()
    chance: float | None = None
    interval: tuple[float, float] | None = None
    stood_still: bool = False
    reachable: float | None = None


def why_not_learned(evidence: LearningEvidence) -> str | None:
    """Return a phrase with the sign that the task was not learned, or None if there is no such sign."""
    after, before, earlier_tasks, chance, interval, stood_still, reachable = evidence
    lowest_plausible, highest_plausible = interval or (after, after)
    reachable = reachable or max(earlier_tasks, default=0)
    weakest = min(earlier_tasks, default=0)
    far_below_weakest = highest_plausible < weakest - LARGE_SHORTFALL

    if stood_still and highest_plausible < reachable - LARGE_SHORTFALL:
        return f"training improved nothing, although the accuracy is only {after:.1f}%"
    if far_below_weakest and before is not None and after - before <= MIN_FRACTION_CLOSED * (weakest - before):
        return f"the accuracy of {after:.1f}% stays far below the weakest earlier task's {weakest:.0f}%"
    if chance is not None:
        clearly_at_chance = highest_plausible < chance + MIN_POINTS_ABOVE_CHANCE
        if clearly_at_chance or (far_below_weakest and lowest_plausible <= chance):
            return f"the accuracy of {after:.1f}% is no better than guessing, which gives {chance:.3g}%"
    return None


def progress_on_new_tasks(curves: Curves) -> list[LearningEvidence]:
    """Return the progress on each task after the first, from its first update to its end.

    A run does not evaluate a task before it begins. A task whose first update was not evaluated either is left out.
    """
    progress = []
    for task_index, (switch_index, end_index) in enumerate(pairwise(curves.task_end_indices), start=1):
        first_index = switch_index + 1
        if end_index <= first_index or curves.steps[first_index] != curves.steps[switch_index] + 1:
            continue
        before, after = curves.accuracy[[first_index, end_index], task_index]
        earlier_tasks = curves.accuracy[switch_index, :task_index].tolist()
        if np.isfinite([before, after, *earlier_tasks]).all():
            progress.append(LearningEvidence(after, before, earlier_tasks))
    return progress
