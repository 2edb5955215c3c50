import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as reference

from mindgap.metrics import statistics as stats


@given(st.integers(0, 1000), st.booleans())
def test_tests_agree_with_scipy(seed, higher):
    a, b = np.random.default_rng(seed).normal(size=(2, 6)) * [[1], [3]]
    side = "greater" if higher else "less"
    assert stats.welch_p_value(a, b[:4], higher) == pytest.approx(
        reference.ttest_ind(a, b[:4], equal_var=False, alternative=side)[1]
    )
    result = stats.paired_t_test(a - b, higher)
    assert result.p == pytest.approx(reference.ttest_rel(a, b, alternative=side).pvalue)
    assert result.p_two_sided == pytest.approx(reference.ttest_rel(a, b).pvalue)
    assert (result.low, result.high) == pytest.approx(tuple(reference.ttest_rel(a, b).confidence_interval()))


def test_holm_and_too_few_values():
    assert stats.holm_adjust([0.04, np.nan, 0.01, 0.03]) == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)
    assert np.isnan(
        [stats.welch_p_value([1], [2, 3], True), stats.paired_t_test([1], True).p, stats.mean_and_spread([]).mean]
    ).all()


def test_rounding_is_no_evidence():
    differences = [100 * (count + 1) / 300 - 100 * count / 300 for count in (7, 100, 250)]  # one row in each seed
    assert len(set(differences)) > 1
    assert np.isnan(
        [stats.paired_t_test(differences, True).p, stats.paired_t_test(differences, True).p_two_sided]
    ).all()
