"""A blend is a model whose weights lie between those before an update and those after it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.limits import LimitResult
from mindgap.deploy.gate.measures import MeasureChange

STANDARD_ERRORS_IN_INTERVAL = 4  # about as many as a 95% interval is wide


@dataclass(frozen=True)
class Blend:
    """The test results of a model that keeps only a share of an update.

    Attributes:
        share: How much of the update the weights keep, from 0 (the old weights) to 1 (the updated ones).
        new_class_share: The same for the head's weight vectors of new classes. It can differ from `share`, because
            those vectors have no old values that are worth going back to.
        evidence: The statistics of this model against the old one.
        limit_results: The result of each limit on this model.
        has_failures: Whether this model fails a limit or did not learn the new task.
        measure_limits: The limit on each measure other than accuracy that has one.
        is_distilled: Whether the share is of the update after a repair's distillation, and not of the original one.
    """

    share: float
    new_class_share: float
    evidence: Evidence
    limit_results: list[LimitResult]
    has_failures: bool
    measure_limits: Mapping[str, float]
    is_distilled: bool

    @property
    def description(self) -> str:
        """What this model is, in words."""
        if not self.is_distilled:
            return "the whole update" if self.share == 1 else f"a blend that keeps {self.share:.0%} of the update"
        if self.share == 1:
            weakened = f", with the new classes at {self.new_class_share:.0%}" if self.new_class_share < 1 else ""
            return f"a distillation from the old and the updated model{weakened}"
        return f"a distillation from the old and the updated model, blended back to {self.share:.0%}"

    @property
    def forgetting_results(self) -> list[LimitResult]:
        """The results of the limits that protect the earlier tasks."""
        return [result for result in self.limit_results if result.limits_forgetting]

    @property
    def protects_earlier_tasks(self) -> bool:
        """Whether the model meets every limit on the earlier tasks, with a safety margin."""
        for change in self.evidence.measures:
            if not _measure_has_safety_margin(change, self.measure_limits.get(change.name)):
                return False
        return all(result.passed and _has_safety_margin(result) for result in self.forgetting_results)

    @property
    def passes(self) -> bool:
        """Whether the model both protects the earlier tasks and learned the new one."""
        return self.protects_earlier_tasks and not self.has_failures


def first_passing_blend(blends: list[Blend]) -> Blend | None:
    """Return the first blend that passes, or None if none does."""
    return next((blend for blend in blends if blend.passes), None)


def _has_safety_margin(result: LimitResult) -> bool:
    """Return whether every statistic would still meet the limit if it were one standard error worse.

    The share is chosen on these very test examples, so the blend will do a little worse on others.
    """
    if result.name == "max_class_drop":  # Classes have a significance test of their own.
        return True
    for statistic in result.statistics:
        turned_wrong = statistic.turned_wrong
        turned_right = 0 if result.name == "max_flips" else statistic.turned_right
        count_variance = turned_wrong + turned_right - (turned_wrong - turned_right) ** 2 / statistic.total
        standard_error = 100 * math.sqrt(count_variance) / statistic.total
        if result.is_violated_by(statistic.value + standard_error):
            return False
    return True


def _measure_has_safety_margin(change: MeasureChange, limit: float | None) -> bool:
    """Return whether a measure would still meet its limit if it were one standard error worse."""
    if limit is None:
        return True
    interval = change.interval
    standard_error = (interval.high - interval.low) / STANDARD_ERRORS_IN_INTERVAL if interval else 0
    return not change.fails(limit - standard_error)
