"""95% intervals for what is counted on test rows, in percent. They tell the luck of the rows, not that of the seed."""

import math
from statistics import NormalDist
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def share(count: int, rows: int) -> Interval:
    """Wilson's score interval."""
    from scipy.stats import binomtest  # takes a second to import

    low, high = binomtest(count, rows).proportion_ci(method="wilson")
    return Interval(100 * count / rows, 100 * float(low), 100 * float(high))


def paired_loss(lost: int, gained: int, rows: int) -> Interval:
    """The fall in accuracy when `lost` rows turn wrong and `gained` turn right (Bonett and Price 2012)."""
    down, up = (lost + 1) / (rows + 2), (gained + 1) / (rows + 2)
    margin = Z * math.sqrt((down + up - (down - up) ** 2) / (rows + 2))
    return Interval(100 * (lost - gained) / rows, 100 * max(-1, down - up - margin), 100 * min(1, down - up + margin))


def unpaired_loss(before: int, after: int, rows: int) -> Interval:
    """The same from the counts alone (Newcombe 1998). It is wider, since it cannot use that the rows are the same."""
    then, now = share(before, rows), share(after, rows)
    loss = 100 * (before - after) / rows
    below, above = (then.value - then.low, now.high - now.value), (then.high - then.value, now.value - now.low)
    return Interval(loss, loss - math.hypot(*below), loss + math.hypot(*above))
