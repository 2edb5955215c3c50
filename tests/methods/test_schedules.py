import numpy as np
import pytest

from mindgap.data.timeline import Position
from mindgap.methods.schedules import WarmupCooldown, fade_in_fade_out


def test_schedules_at_their_edges():
    scales = [fade_in_fade_out(progress, 2, 10) for progress in (0, 0.25, 0.5, 1)]
    assert np.allclose(scales, [(2, 10), (6, 6), (10, 2), (2, 10)])
    factors = [WarmupCooldown(0.1, 0.5)(Position(2, step, 100)) for step in (0, 9, 50, 75, 99)]
    assert factors == pytest.approx([0.1, 1, 1, 0.5, 0.02])
