"""Means, spreads and tests over seeds, and 95% intervals over test rows. What too few values do not define is NaN."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_SIDES = {True: "greater", False: "less"}
_ROUNDING = 1e-9  # equal counts give percentages that differ by less, which is no spread to test against


class Estimate(NamedTuple):
    mean: float
    spread: float
    n: int


class Paired(NamedTuple):
    difference: float
    low: float  # of the two-sided 95% confidence interval
    high: float
    p: float  # one-tailed

    @property
    def p_two_sided(self) -> float:
        return 2 * min(self.p, 1 - self.p)


def estimate(values: Sequence[float], spread: str = "sd") -> Estimate:
    """The mean with the sample's standard deviation (`sd`) or the mean's standard error (`sem`)."""
    n = len(values)
    sd = float(np.std(values, ddof=1)) if n > 1 else math.nan
    return Estimate(float(np.mean(values)) if n else math.nan, sd / math.sqrt(n) if spread == "sem" and n else sd, n)


def welch(ours: Sequence[float], baseline: Sequence[float], higher_is_better: bool) -> float:
    """The one-tailed p of Welch's test that `ours` is better."""
    a, b = estimate(ours), estimate(baseline)
    if not a.spread + b.spread > _ROUNDING:
        return math.nan
    from scipy.stats import ttest_ind_from_stats  # takes a second to import

    return float(ttest_ind_from_stats(*a, *b, equal_var=False, alternative=_SIDES[higher_is_better]).pvalue)


def paired(differences: Sequence[float], higher_is_better: bool) -> Paired:
    """A one-tailed t-test on ours − baseline, one difference for each seed."""
    mean, error, n = estimate(differences, "sem")
    if not error > _ROUNDING:
        return Paired(mean, math.nan, math.nan, math.nan)
    from scipy.stats import t, ttest_1samp

    low, high = t.interval(0.95, n - 1, mean, error)
    p = ttest_1samp(differences, 0, alternative=_SIDES[higher_is_better]).pvalue
    return Paired(mean, float(low), float(high), float(p))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values. Undefined ones stay so, and do not count."""
    p = np.array(p_values, dtype=float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    p[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)))
    return p.tolist()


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


def paired_loss(lost: float, gained: float, rows: int) -> Interval:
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


def beyond_chance(lost: np.ndarray, gained: np.ndarray, level: float = 0.05) -> np.ndarray:
    """Which groups lost more rows than they gained, by sign tests that err for any of them at `level` at most.

    A group with few changed rows cannot reach the level, so it does not count among the tests (Tarone 1990)."""
    from scipy.stats import binom

    lowest = np.sort(0.5 ** (lost + gained))
    tests = np.arange(1, len(lowest) + 1)
    counted = tests[np.searchsorted(lowest, level / tests, side="right") <= tests][0]
    return binom.sf(lost - 1, lost + gained, 0.5) <= level / counted
