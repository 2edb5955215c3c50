"""Finding the layers that made an update fail a limit."""

import numpy as np

from mindgap.deploy.gate.limits import LimitResult
from mindgap.deploy.gate.scoring import Predictor
from mindgap.deploy.gate.table import PairedPredictions
from mindgap.run.interpolation import MAX_EXPLAINED_EXAMPLES, LayerAttribution, Weights, restore_each_layer_group
from mindgap.support.randomness import generator


def attribute_drop_to_layers(
    predictor: Predictor, predictions: PairedPredictions, failed: LimitResult
) -> LayerAttribution:
    """Restore the old weights of one layer at a time, and return how much of the drop remains with each.

    The drop is that of the task or class that is furthest beyond the `failed` limit, on a sample of its test examples.
    """
    sample = np.sort(generator(0, "explanation").permutation(failed.worst.indices)[:MAX_EXPLAINED_EXAMPLES])
    labels = np.array(predictor.examples.test.index.labels)[sample]
    was_right = predictions.was_right[sample]

    def measure_drop(weights: Weights) -> float:
        """Return the drop in accuracy with `weights` in points, or for `max_flips` the percentage turned wrong."""
        is_right = predictor.predict(weights, predictor.compute_features(weights, sample)) == labels
        if failed.name == "max_flips":
            return 100 * float(np.mean(was_right & ~is_right))
        return 100 * float(was_right.mean() - is_right.mean())

    old_weights = predictor.weights_before
    new_weights = predictor.weights_after
    step = None
    if failed.name == "max_dip" and predictor.weights_at_worst_drop is not None:
        new_weights = predictor.weights_at_worst_drop
        step = predictor.worst_drop_step

    layers = restore_each_layer_group(predictor.network, old_weights, new_weights, measure_drop)
    drop = measure_drop(new_weights)
    drop_with_old_weights = measure_drop(old_weights)
    word = "forgetting" if failed.name == "max_flips" else "drop"  # Examples can turn wrong while the accuracy rises.
    return LayerAttribution(failed.worst.subject, len(sample), step, drop, drop_with_old_weights, layers, word)
