import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mindgap.data.timeline import Timeline
from mindgap.methods.memory import Balanced, Carried, Order, sample_balanced_indices


def arriving(seed, counts, steps):
    """One class for each task."""
    bounds = [0, *np.cumsum(counts).tolist()]
    return Order(seed, Timeline(steps), bounds, batch_size=1), np.repeat(np.arange(len(counts)), counts)


@given(st.integers(0, 99), st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 40))
def test_a_balanced_memory_shares_its_room_equally(seed, counts, size):
    order, labels = arriving(seed, counts, counts)
    rows = Balanced(order, size, labels).rows(sum(counts))
    held = np.bincount(labels[rows], minlength=len(counts))
    assert len(set(rows)) == len(rows) == min(size, sum(counts))
    assert all(own == count or own >= held.max() - 1 for own, count in zip(held, counts, strict=True))


def test_within_a_class_every_row_has_the_same_chance():
    kept = []
    for seed in range(600):
        order, labels = arriving(seed, [12, 6], [12, 6])
        kept += Balanced(order, 6, labels).rows(18).tolist()
    np.testing.assert_allclose(np.bincount(kept) / 600, [3 / 12] * 12 + [3 / 6] * 6, atol=0.07)


def test_a_flood_of_new_rows_evicts_no_carried_one():
    order, labels = arriving(0, [10, 10, 500], [0, 0, 500])
    rows = Carried(order, 20, labels).rows(500)
    assert np.bincount(labels[rows]).tolist() == [10, 10, 2]


def test_the_kept_memory_has_every_class_and_task():
    tasks, labels = np.repeat([1, 1, 2, 2], [100, 2, 100, 100]), np.repeat([0, 1, 0, 2], [100, 2, 100, 100])
    assert np.bincount((3 * tasks + labels)[sample_balanced_indices(tasks, labels, 14, seed=0)]).tolist() == [
        0,
        0,
        0,
        4,
        2,
        0,
        4,
        0,
        4,
    ]
    assert all(sorted(labels[sample_balanced_indices(tasks, labels, 3, seed)]) == [0, 1, 2] for seed in range(10))


def test_the_setting_chooses_the_memory(train):
    options = "benchmark=split_mnist", "strategy=er", "memory_size=8"
    assert not train(*options, "memory=balanced").same_weights(train(*options, "memory=reservoir"))
