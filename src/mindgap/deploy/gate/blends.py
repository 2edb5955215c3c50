"""Models between the one before an update and the one after it, and the largest share that keeps the limits."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import TOLERANCE, Limits, Outcome
from mindgap.deploy.gate.scoring import Scorer
from mindgap.run.interpolation import Weights, on_the_line

SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)
HALVINGS = 2  # of the gap above the largest of those that keeps the limits


@dataclass(frozen=True)
class Blend:
    share: float
    new_class_share: float  # of the head's rows for new classes, which have no earlier values worth going back to
    evidence: Evidence
    judgement: Judgement

    @property
    def is_safe(self) -> bool:
        """Whether it keeps the limits on losses, with a margin."""
        return all(o.passed and _has_margin(o) for o in self.judgement.outcomes if o.name != "min_new")

    @property
    def is_good(self) -> bool:
        return self.is_safe and not self.judgement.failures


def _has_margin(outcome: Outcome) -> bool:
    """One standard error: these rows choose the share, so others look a little worse. Classes have their own test."""
    for figure in outcome.figures if outcome.name != "max_class_drop" else ():
        gained = 0 if outcome.name == "max_flips" else figure.lost - (figure.before or 0) + figure.after
        error = 100 * math.sqrt(figure.lost + gained - (figure.lost - gained) ** 2 / figure.rows) / figure.rows
        if outcome.excess(figure.interval.value + error) > TOLERANCE:
            return False
    return True


def best_of(blends: list[Blend]) -> Blend | None:
    return next((blend for blend in blends if blend.is_good), None)


class Blender:
    def __init__(self, scorer: Scorer, evidence: Evidence, limits: Limits) -> None:
        self.scorer, self.evidence = scorer, evidence
        self.limits = {name: limit for name, limit in limits.items() if name != "max_dip"}  # a blend has no course
        new = {figure.subject for figure in evidence.new_classes}
        self._is_new = torch.tensor([name in new for name in scorer.network.classes])
        self._rows = np.arange(len(scorer.kept.test.inputs))

    def search(self) -> list[Blend]:
        """All that were tried, the largest share first."""
        blends = [self._blend(share) for share in SHARES]
        low, gap = max((blend.share for blend in blends if blend.is_safe), default=0), SHARES[-1]
        for _ in range(HALVINGS if low < 1 else 0):
            blends.append(self._blend(round(low + (gap := gap / 2), 3)))
            low = blends[-1].share if blends[-1].is_safe else low
        return sorted(blends, key=lambda blend: -blend.share)

    def weights(self, share: float, new_class_share: float) -> Weights:
        before, after = self.scorer.before, self.scorer.after
        if share == 1:
            return after
        weights = on_the_line(before, after, share)
        for key in (key for key in self.scorer.network.class_rows() if weights[key] is not after[key]):
            weights[key][self._is_new] = before[key].lerp(after[key], new_class_share)[self._is_new]
        return weights

    def _blend(self, share: float) -> Blend:
        """With new classes, the best of three shares for their rows. Those cost no further pass over the rows."""
        tried, features = [], None
        for own in dict.fromkeys((1.0, (1 + share) / 2, share) if self._is_new.any() else (share,)):
            weights = self.weights(share, own)
            if features is None or self.scorer.network.backbone.own_head():
                features = self.scorer.features(weights, self._rows)
            evidence = self.evidence.with_answers(self.scorer.answers(weights, features))
            tried.append(Blend(share, own, evidence, judge(evidence, self.limits)))
        return best_of(tried) or next((blend for blend in tried if blend.is_safe), tried[-1])
