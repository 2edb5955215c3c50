import numpy as np
import pytest

from mindgap.metrics.statistics import paired_drop_interval, percentage_interval, unpaired_drop_interval


def test_values_worked_by_hand():
    assert percentage_interval(0, 20) == pytest.approx((0, 0, 100 * 1.96**2 / (20 + 1.96**2)), abs=0.01)
    assert paired_drop_interval(10, 0, 20) == pytest.approx((50, 21.13, 69.78), abs=0.01)
    assert unpaired_drop_interval(20, 20, 20) == pytest.approx((0, -16.11, 16.11), abs=0.01)


@pytest.mark.parametrize(("rows", "down", "up"), [(20, 0.1, 0.0), (200, 0.05, 0.02), (2000, 0.01, 0.01)])
def test_the_paired_interval_covers_the_true_loss(rows, down, up):
    draws = np.random.default_rng(0).multinomial(rows, [down, up, 1 - down - up], 2000)
    intervals = [paired_drop_interval(lost, gained, rows) for lost, gained, _ in draws]
    covered = np.mean([low <= 100 * (down - up) <= high for _, low, high in intervals])
    assert 0.94 <= covered <= (0.98 if rows > 20 else 1)  # so few rows leave it on the safe side
