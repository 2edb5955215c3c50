"""Means, spreads and tests over seeds, and 95% confidence intervals over test examples.

A result that too few values leave undefined is NaN. scipy is imported only where it is used, since that takes a second.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z_95 = NormalDist().inv_cdf(0.975)  # the half-width of a 95% interval, in standard errors
# Equal counts can give percentages that differ by rounding. A spread up to this is no spread to test against.
_ROUNDING_ERROR = 1e-9


class Estimate(NamedTuple):
    """The mean of `n` values, with their standard deviation or the mean's standard error as the `spread`."""

    mean: float
    spread: float
    n: int


class PairedTestResult(NamedTuple):
    """The result of a paired t-test."""

    difference: float  # the mean difference from the baseline
    low: float  # `low` and `high` are the ends of its two-sided 95% confidence interval
    high: float
    p: float  # one-tailed, for being better than the baseline

    @property
    def p_two_sided(self) -> float:
        """The p-value for a difference in either direction."""
        return 2 * min(self.p, 1 - self.p)


class Interval(NamedTuple):
    """A measured value with the ends of its 95% confidence interval, in percent or percentage points."""

    value: float
    low: float
    high: float


def mean_and_spread(values: Sequence[float], spread: str = "sd") -> Estimate:
    """Return the mean of `values` with the sample's standard deviation ("sd") or the mean's standard error ("sem")."""
    count = len(values)
    if count == 0:
        return Estimate(math.nan, math.nan, 0)
    mean = float(np.mean(values))
    deviation = float(np.std(values, ddof=1)) if count > 1 else math.nan
    if spread == "sem":
        return Estimate(mean, deviation / math.sqrt(count), count)
    return Estimate(mean, deviation, count)


def _p_value(t_statistic: float, degrees_of_freedom: float, higher_is_better: bool) -> float:
    """Return the one-tailed p-value of a t-test that the first sample is better."""
    from scipy.special import stdtr  # Student's distribution function; scipy.stats takes a second longer to import.

    return float(stdtr(degrees_of_freedom, -t_statistic if higher_is_better else t_statistic))


def welch_p_value(values: Sequence[float], baseline: Sequence[float], higher_is_better: bool) -> float:
    """Return the one-tailed p-value of Welch's t-test that `values` are better than `baseline`."""
    tested = mean_and_spread(values, "sem")
    reference = mean_and_spread(baseline, "sem")
    standard_error = math.hypot(tested.spread, reference.spread)  # of the difference between the means
    has_spread = standard_error > _ROUNDING_ERROR  # false for NaN too
    if not has_spread:
        return math.nan
    # This is the Welch–Satterthwaite equation.
    degrees_of_freedom = standard_error**4 / sum(sample.spread**4 / (sample.n - 1) for sample in (tested, reference))
    return _p_value((tested.mean - reference.mean) / standard_error, degrees_of_freedom, higher_is_better)


def paired_t_test(differences: Sequence[float], higher_is_better: bool) -> PairedTestResult:
    """Run a one-tailed paired t-test. `differences` holds a method's result minus the baseline's, for each seed."""
    mean, standard_error, count = mean_and_spread(differences, "sem")
    has_spread = standard_error > _ROUNDING_ERROR  # false for NaN too
    if not has_spread:
        return PairedTestResult(mean, math.nan, math.nan, math.nan)
    _, low, high = t_interval(mean, standard_error, count)
    return PairedTestResult(mean, low, high, _p_value(mean / standard_error, count - 1, higher_is_better))


def holm_adjust(p_values: Sequence[float]) -> list[float]:
    """Return p-values adjusted for multiple tests by Holm's method. NaN stays NaN, and does not count as a test."""
    adjusted = np.array(p_values, dtype=float)
    test_count = np.isfinite(adjusted).sum()
    rising_order = np.argsort(adjusted)[:test_count]  # NaN sorts last
    scaled = adjusted[rising_order] * np.arange(test_count, 0, -1)
    adjusted[rising_order] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted.tolist()


def percentage_interval(count: int, total: int, independent: int | None = None) -> Interval:
    """Return `count` as a percentage of `total`, with Wilson's score interval.

    If the things that are counted come in groups, as tokens come in texts, `independent` is the number of groups.
    """
    share = count / total
    size = independent or total
    weight = _Z_95**2 / size
    centre = (share + weight / 2) / (1 + weight)
    half_width = _Z_95 * math.sqrt((share * (1 - share) + weight / 4) / size) / (1 + weight)
    low = centre - half_width if count > 0 else 0.0
    high = centre + half_width if count < total else 1.0
    return Interval(100 * count / total, 100 * low, 100 * high)


def t_interval(value: float, standard_error: float, sample_size: int) -> Interval:
    """Return a value with Student's confidence interval, given its standard error in a sample of at least two."""
    from scipy.special import stdtrit

    half_width = float(stdtrit(sample_size - 1, 0.975)) * standard_error
    return Interval(value, value - half_width, value + half_width)


def clustered_standard_error(sums: np.ndarray, sizes: np.ndarray) -> float | None:
    """Return the standard error of `sums.sum() / sizes.sum()` if each group is one draw, or None for a single group."""
    if len(sizes) < 2:
        return None
    residuals = sums - sizes * sums.sum() / sizes.sum()
    return math.sqrt(len(sizes) * residuals.var(ddof=1)) / float(sizes.sum())


def paired_drop_interval(turned_wrong: float, turned_right: float, total: int) -> Interval:
    """Return the accuracy drop in points when some of `total` examples turn wrong and others turn right.

    The interval is that of Bonett and Price (2012) for paired proportions, which adds one example to each count.
    """
    wrong_rate = (turned_wrong + 1) / (total + 2)
    right_rate = (turned_right + 1) / (total + 2)
    centre = wrong_rate - right_rate
    half_width = _Z_95 * math.sqrt((wrong_rate + right_rate - centre**2) / (total + 2))
    drop = 100 * (turned_wrong - turned_right) / total
    return Interval(drop, 100 * max(-1, centre - half_width), 100 * min(1, centre + half_width))


def unpaired_drop_interval(
    correct_before: int, correct_after: int, total: int, total_before: int | None = None, independent: int | None = None
) -> Interval:
    """Return the accuracy drop in points from the numbers of right predictions alone, among `total` examples.

    The interval is that of Newcombe (1998). It is wider than a paired one, which knows which examples changed.
    `total_before` is for an old model that had another number of examples, and `independent` is as for
    `percentage_interval`.
    """
    total_before = total_before or total
    before = percentage_interval(correct_before, total_before, independent)
    after = percentage_interval(correct_after, total, independent)
    drop = 100 * (correct_before * total - correct_after * total_before) / (total * total_before)
    width_below = math.hypot(before.value - before.low, after.high - after.value)
    width_above = math.hypot(before.high - before.value, after.value - after.low)
    return Interval(drop, drop - width_below, drop + width_above)


def dropped_beyond_chance(turned_wrong: np.ndarray, turned_right: np.ndarray, level: float = 0.05) -> np.ndarray:
    """Return a mask of the groups, such as classes, in which significantly more examples turned wrong than right.

    Each group gets a sign test, and the chance of a false alarm in any of them is at most `level`. A group with few
    changed examples cannot reach that level, so it does not count among the tests (Tarone 1990).
    """
    from scipy.special import bdtrc  # scipy.stats takes a second longer to import.

    changed = turned_wrong + turned_right
    smallest_possible_p = np.sort(0.5**changed)
    # Find the smallest number of tests k for which at most k groups could reach a p-value of level / k.
    candidate_counts = np.arange(1, len(smallest_possible_p) + 1)
    groups_in_reach = np.searchsorted(smallest_possible_p, level / candidate_counts, side="right")
    test_count = candidate_counts[groups_in_reach <= candidate_counts][0]
    p_values = np.where(turned_wrong > 0, bdtrc(np.maximum(turned_wrong - 1, 0), changed, 0.5), 1.0)
    return p_values <= level / test_count
