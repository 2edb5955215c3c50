"""The search for the largest share of an update that meets the limits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.measures import MeasureLimits
from mindgap.deploy.gate.scoring import Predictor
from mindgap.run.interpolation import Weights, interpolate_weights

GRID_SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)
GRID_SPACING = 0.2
BISECTION_STEPS = 2
# What a distilled model still gets wrong is mostly old examples that a new class takes. So the new classes' weights are
# the first to be taken back.
DISTILLED_NEW_CLASS_SHARES = (1.0, 0.9, 0.8, 0.7, 0.6)


@dataclass(frozen=True)
class BlendSearch:
    """Builds and judges blends, which are models whose weights lie between those before and after an update.

    Attributes:
        before: The weights before the update.
        after: The weights after it.
        evaluate: A function that runs the model with any such weights, and returns its evidence against the old model.
        limits: The user's limits on accuracy.
        measure_limits: The user's limits on other measures.
        head_parameters: The names of the weights that have an entry for each class.
        is_new_class: A mask of the classes that the old model did not have, or None if the model has no classes.
        is_distilled: Whether `after` is the result of a repair's distillation.
    """

    before: Weights
    after: Weights
    evaluate: Callable[[Weights], Evidence]
    limits: Limits
    measure_limits: MeasureLimits
    head_parameters: Sequence[str] = ()
    is_new_class: Tensor | None = None
    is_distilled: bool = False

    def run(self, whole_update: Blend | None = None) -> list[Blend]:
        """Return every blend that was tried, the largest share first.

        The search goes down a grid of shares until one protects the earlier tasks, and bisects the interval above that.

        Args:
            whole_update: The result of `evaluate_share(1.0)`, if the caller already has it.
        """
        blends = []
        largest_safe_share = 0.0
        for share in GRID_SHARES:
            blends.append(whole_update if whole_update and share == 1 else self.evaluate_share(share))
            if blends[-1].protects_earlier_tasks:
                largest_safe_share = share
                break
        if largest_safe_share < 1:
            increment = GRID_SPACING
            for _ in range(BISECTION_STEPS):
                increment /= 2
                blend = self.evaluate_share(round(largest_safe_share + increment, 3))
                blends.append(blend)
                if blend.protects_earlier_tasks:
                    largest_safe_share = blend.share
        return sorted(blends, key=lambda blend: -blend.share)

    def weights_of(self, blend: Blend) -> Weights:
        """Return the weights of one of this search's blends."""
        return self._with_new_class_share(self._interpolate(blend.share), blend.new_class_share)

    def evaluate_share(self, share: float) -> Blend:
        """Return the best blend that keeps `share` of the update.

        If there are new classes, several shares are tried for their weight vectors, the largest first. The result
        is the first that passes, or else the first that protects the earlier tasks, or else the last.
        """
        new_class_shares = [share]
        if self.is_new_class is not None and self.is_new_class.any():
            new_class_shares = list(dict.fromkeys((1.0, (1 + share) / 2, share)))
            if self.is_distilled and share == 1:
                new_class_shares = list(DISTILLED_NEW_CLASS_SHARES)

        weights = self._interpolate(share)
        candidates = []
        for new_class_share in new_class_shares:
            evidence = self.evaluate(self._with_new_class_share(weights, new_class_share))
            judgement = judge(evidence, self.limits, self.measure_limits)
            blend = Blend(
                share,
                new_class_share,
                evidence,
                judgement.limit_results,
                has_failures=bool(judgement.failures),
                measure_limits=judgement.measure_limits,
                is_distilled=self.is_distilled,
            )
            if blend.passes:
                return blend
            candidates.append(blend)
        return next((blend for blend in candidates if blend.protects_earlier_tasks), candidates[-1])

    def _interpolate(self, share: float) -> Weights:
        return self.after if share == 1 else interpolate_weights(self.before, self.after, share)

    def _with_new_class_share(self, weights: Weights, share: float) -> Weights:
        """Return blended weights in which the head's entries for new classes keep `share` of their update."""
        if self.is_new_class is None or (weights is self.after and share == 1):
            return weights
        weights = dict(weights)
        for name in self.head_parameters:
            for_new_classes = self.before[name].lerp(self.after[name], share)[self.is_new_class]
            weights[name] = weights[name].index_put((self.is_new_class,), for_new_classes)
        return weights


def search_for_run(predictor: Predictor, evidence: Evidence, limits: Limits) -> BlendSearch:
    """Return the search among the blends of a run's update, whose `evidence` is given, on the run's test examples."""
    network = predictor.network
    all_indices = np.arange(len(predictor.examples.test.inputs))
    # Blends that differ only in the head can share their features, unless the head is inside the backbone.
    outside_backbone = () if network.backbone.internal_head_parameters() else network.per_class_parameters()
    latest_weights: Mapping[str, Tensor] = {}
    latest_features = None

    def evaluate(weights: Weights) -> Evidence:
        nonlocal latest_weights, latest_features
        if weights is predictor.weights_after and evidence.predictions:
            return evidence.with_new_predictions(evidence.predictions.after)
        is_same = all(
            tensor is latest_weights.get(name) or name in outside_backbone for name, tensor in weights.items()
        )
        if latest_features is None or not is_same:
            latest_weights = weights
            latest_features = predictor.compute_features(weights, all_indices)
        return evidence.with_new_predictions(predictor.predict(weights, latest_features))

    new_class_names = {new_class.subject for new_class in evidence.new_classes}
    return BlendSearch(
        predictor.weights_before,
        predictor.weights_after,
        evaluate,
        limits={name: limit for name, limit in limits.items() if name != "max_dip"},  # A blend is not trained.
        measure_limits={},
        head_parameters=list(network.per_class_parameters()),
        is_new_class=torch.tensor([name in new_class_names for name in network.classes]),
    )
