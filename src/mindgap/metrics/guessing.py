"""The rule for saying that a model is clearly better than guessing. Only such a model has anything to forget."""

import math

import numpy as np

MIN_STANDARD_ERRORS = 2
MIN_SHARE_OF_HEADROOM = 0.05  # Among very many examples, even a useless advantage is significant.


def beats_guessing(hits: int, expected_hits: float, variance: float, most_hits: int) -> bool:
    """Return whether a number of right predictions is clearly above what guessing gives.

    Args:
        hits: The model's number of right predictions.
        expected_hits: The mean number that guessing gives.
        variance: The variance of the number that guessing gives.
        most_hits: The number that a perfect model has.
    """
    advantage = hits - expected_hits
    is_significant = advantage > MIN_STANDARD_ERRORS * math.sqrt(variance)
    return is_significant and advantage >= MIN_SHARE_OF_HEADROOM * (most_hits - expected_hits)


def count_ordered_pairs(higher: np.ndarray, lower: np.ndarray) -> float:
    """Return in how many pairs the score from `higher` exceeds that from `lower`. A tie counts as half a pair."""
    ordered = np.sort(lower)
    return float(np.searchsorted(ordered, higher, "left").sum() + np.searchsorted(ordered, higher, "right").sum()) / 2


def ranks_better_than_guessing(positives: np.ndarray, negatives: np.ndarray) -> bool:
    """Return whether the scores of a class's examples are clearly above the others', by Mann and Whitney's test."""
    pair_count = len(positives) * len(negatives)
    variance = pair_count * (len(positives) + len(negatives) + 1) / 12
    return beats_guessing(round(count_ordered_pairs(positives, negatives)), pair_count / 2, variance, pair_count)


def beats_shuffled_predictions(hits: int, label_counts: np.ndarray, prediction_counts: np.ndarray, total: int) -> bool:
    """Return whether predictions are clearly better than the same predictions would be in a random order.

    This is Cohen's idea of chance, so always predicting the commonest class does not count as knowing anything.

    Args:
        hits: The number of right predictions.
        label_counts: How many of the examples belong to each class.
        prediction_counts: How many of them the model assigns to each class.
        total: The number of examples.
    """
    if total < 2:
        return False
    label_shares = label_counts / total
    expected_by_class = prediction_counts * label_shares
    variance_by_class = expected_by_class * (1 - label_shares) * (total - prediction_counts) / (total - 1)
    # The hits of two classes rise and fall together, which doubles the variance. With more classes it adds less.
    variance = 2 * float(variance_by_class.sum())
    return beats_guessing(hits, float(expected_by_class.sum()), variance, int(label_counts.sum()))
