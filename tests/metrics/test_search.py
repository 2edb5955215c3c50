"""The search, on made-up margins whose true minimum is known."""

import numpy as np
import pytest

from mindgap.metrics.search import Baseline, Cost, Sample, Search


def wandering(seed, examples, steps=200, dip_at=140, dip=0.6):
    """(steps, 1, examples) margins that drift, with a dip of one step."""
    rng = np.random.default_rng(seed)
    margins = rng.normal(1.5, 1, examples) + np.cumsum(rng.normal(0, 0.01, (steps, examples)), axis=0)
    margins += rng.normal(0, 0.03, (steps, 1))
    margins[dip_at] -= dip
    return margins[:, None].astype(np.float32)


def run_search(margins, budget=None, batch_size=50):
    """Returns the search, the lowest accuracy that it had evaluated, and the examples scored at each step."""
    steps, _, examples = margins.shape
    search, lowest, scored = Search(budget), 100.0, np.zeros(steps)
    for index, now in enumerate(margins):

        def score(samples, index=index, now=now):
            scored[index] += len(samples[1])
            return [now[:, samples[1]]]

        search.count_update(batch_size)
        if index == steps - 1 or search.wants_evaluation(index + 1, 2, steps - index - 1, Cost(1), score):
            search.see_evaluation(index + 1, 2, examples, [now])
            scored[index] += examples
            lowest = min(lowest, 100 * (now > 0).mean())
    return search, lowest, scored


@pytest.mark.parametrize(("examples", "most"), [(10_000, 0.1), (500, 0.25)])
@pytest.mark.parametrize("dip", [0, 0.2, 0.6])
def test_it_finds_the_minimum_with_a_small_share(examples, most, dip):
    for seed in range(3):
        margins = wandering(seed, examples, dip=dip)
        search, lowest, scored = run_search(margins)
        assert lowest - 100 * (margins > 0).mean(axis=2).min() <= 0.25 + 1e-9
        assert search.summary()["share"] == pytest.approx(scored.sum() / margins.size)
        assert search.summary()["share"] < most


@pytest.mark.parametrize("tied", [True, False])
def test_it_finds_a_few_confident_examples_that_turn_wrong_while_no_other_moves(tied):
    margins = np.ones((30, 1, 2000), np.float32) + (0 if tied else np.linspace(0, 9, 2000, dtype=np.float32))
    margins[20, 0, -40:] = -1
    assert run_search(margins)[1] == 98


def test_the_estimate_is_unbiased_and_the_bounds_hold():
    before, now = wandering(0, 3000, steps=2, dip_at=1, dip=0.3)
    truth, bounds = (now > 0).sum(), []
    for seed in range(300):
        sample = Sample(Baseline(before), 256, np.random.default_rng(seed))
        drawn = sample.grow()
        assert len(drawn) == 256
        sample.margins[:, drawn] = now[:, drawn]
        bounds.append(np.ravel(sample.bounds()))
    lower, upper = np.array(bounds).T
    assert (before > 0).sum() - truth > 100
    assert np.mean((lower + upper) / 2) == pytest.approx(truth, abs=3)
    assert np.mean(lower <= truth) > 0.97


def test_a_budget_is_kept_and_is_spent_most_densely_after_the_switch():
    search, _, scored = run_search(wandering(0, 500, steps=400), budget=1, batch_size=5)
    assert 0.9 * 3 * 5 * 400 < scored[:-1].sum() <= 3 * 5 * 400 + 2 * 500  # the last test may end in an evaluation
    assert np.count_nonzero(scored[:50]) > 2 * np.count_nonzero(scored[-50:]) > 0
    assert search.summary()["stride"] == np.diff(np.flatnonzero(scored)).max() > 1
