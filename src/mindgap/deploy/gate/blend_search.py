"""The search for the largest share of an update that meets the limits."""

import numpy as np
import torch

from mindgap.deploy.gate.blends import Blend, first_passing_blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.scoring import Predictor
from mindgap.run.interpolation import Weights, interpolate_weights

GRID_SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)
GRID_SPACING = 0.2
BISECTION_STEPS = 2


class BlendSearch:
    """Builds and judges blends, which are models whose weights lie between those before and after an update.

    Attributes:
        predictor: Runs the update's model with any weights.
        evidence: The statistics of the whole update.
        limits: The user's limits without `max_dip`, which is about the course of training. A blend is not trained.
    """

    def __init__(self, predictor: Predictor, evidence: Evidence, limits: Limits) -> None:
        self.predictor = predictor
        self.evidence = evidence
        self.limits = {name: limit for name, limit in limits.items() if name != "max_dip"}
        new_class_names = {new_class.subject for new_class in evidence.new_classes}
        self._is_new_class = torch.tensor([name in new_class_names for name in predictor.network.classes])
        self._all_test_indices = np.arange(len(predictor.examples.test.inputs))

    def run(self) -> list[Blend]:
        """Return every blend that was tried, the largest share first.

        The search tries a grid of shares, and then bisects the interval above the largest one that protects the earlier
        tasks.
        """
        blends = [self._evaluate_share(share) for share in GRID_SHARES]
        largest_safe_share = max((blend.share for blend in blends if blend.protects_earlier_tasks), default=0)
        if largest_safe_share < 1:
            increment = GRID_SPACING
            for _ in range(BISECTION_STEPS):
                increment /= 2
                blend = self._evaluate_share(round(largest_safe_share + increment, 3))
                blends.append(blend)
                if blend.protects_earlier_tasks:
                    largest_safe_share = blend.share
        return sorted(blends, key=lambda blend: -blend.share)

    def blend_weights(self, share: float, new_class_share: float) -> Weights:
        """Return the `state_dict` that keeps `share` of the update, and `new_class_share` of it for new classes."""
        before = self.predictor.weights_before
        after = self.predictor.weights_after
        if share == 1:
            return after
        weights = interpolate_weights(before, after, share)
        # These are the head's parameters, which have an entry for each class.
        for key in self.predictor.network.per_class_parameters():
            was_changed_by_update = weights[key] is not after[key]
            if was_changed_by_update:
                weights[key][self._is_new_class] = before[key].lerp(after[key], new_class_share)[self._is_new_class]
        return weights

    def _evaluate_share(self, share: float) -> Blend:
        """Return the best blend that keeps `share` of the update.

        If there are new classes, up to three shares are tried for their weight vectors, the largest first. The result
        is the first that passes, or else the first that protects the earlier tasks, or else the last.
        """
        new_class_shares = [share]
        if self._is_new_class.any():
            new_class_shares = list(dict.fromkeys((1.0, (1 + share) / 2, share)))
        # The candidates differ only in the head, so they can share features unless the head is inside the backbone.
        head_is_in_backbone = bool(self.predictor.network.backbone.internal_head_parameters())

        candidates = []
        features = None
        for new_class_share in new_class_shares:
            weights = self.blend_weights(share, new_class_share)
            if features is None or head_is_in_backbone:
                features = self.predictor.compute_features(weights, self._all_test_indices)
            evidence = self.evidence.with_new_predictions(self.predictor.predict(weights, features))
            judgement = judge(evidence, self.limits)
            candidates.append(
                Blend(share, new_class_share, evidence, judgement.limit_results, bool(judgement.failures))
            )

        safe_candidates = [blend for blend in candidates if blend.protects_earlier_tasks]
        if not safe_candidates:
            return candidates[-1]
        return first_passing_blend(safe_candidates) or safe_candidates[0]
