import math

import pytest

from mindgap.metrics.measures import MeasureRow, summarise_measures


@pytest.mark.parametrize(
    ("before", "final", "expected"), [(0.9, 0.5, 0.4), (0.9, math.nan, None), (math.nan, math.nan, 0.1)]
)
def test_a_value_that_becomes_nan_leaves_the_final_drop_unknown(before, final, expected):
    looks = {(1, 1): [0.8], (2, 2): [0.8, before], (3, 3): [0.7, final, 0.9]}
    rows = [
        MeasureRow(*at, task, "head", "r", value)
        for at, values in looks.items()
        for task, value in enumerate(values, 1)
    ]
    assert summarise_measures(rows, "head", {"r": True}, {})["r"]["final_drop"] == pytest.approx(expected)
