"""Finding out whether an accuracy goes up and down repeatedly, and not just down and back once."""

from collections.abc import Sequence

import numpy as np


def find_troughs(accuracies: Sequence[float], min_swing: float) -> list[int]:
    """Return the index of the lowest point of each separate drop.

    A drop has to be at least `min_swing` points deep. It ends once accuracy has risen by as much again.
    """
    troughs: list[int] = []
    peak = accuracies[0]
    is_down = False
    for index, accuracy in enumerate(accuracies):
        if not is_down:
            peak = max(peak, accuracy)
            if peak - accuracy >= min_swing:
                is_down = True
                troughs.append(index)
        elif accuracy < accuracies[troughs[-1]]:
            troughs[-1] = index
        elif accuracy - accuracies[troughs[-1]] >= min_swing:
            is_down = False
            peak = accuracy
    return troughs


def moves_both_ways(accuracies: Sequence[float], min_swing: float) -> bool:
    """Return whether the accuracies both drop and rise by at least `min_swing` points, in either order."""
    largest_drop = np.max(np.maximum.accumulate(accuracies) - accuracies)
    largest_rise = np.max(accuracies - np.minimum.accumulate(accuracies))
    return bool(min(largest_drop, largest_rise) >= min_swing)
