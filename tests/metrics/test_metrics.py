import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worked_history import WORKED, metrics, rows

from mindgap.metrics.accuracy import all_metrics, gap_seen_at, has_collapsed
from mindgap.metrics.drops import list_recovery_times, recovery_in_words
from mindgap.metrics.history import Curves, HistoryRow, curves_from_history


def test_history_worked_by_hand():
    found = metrics(WORKED)
    assert found.pop("anytime_acc") == pytest.approx(
        (5 * 60 + 5 * 90 + 45 + 40 + 8 * 60 + 5 * 74.5 + 5 * 86 + 10 * 182 / 3 + 5 * 175 / 3 + 5 * 78) / 50
    )
    assert found.pop("wc_acc") == pytest.approx(76 / 3 + 2 / 3 * 50)
    assert found == {
        "final_acc": 78,
        "final_test_acc": None,
        "worst_fall": 40,
        **dict.fromkeys(("wf10", "wf100", "wp10", "wp100")),
        "stability_gap": (40 - 1) / 2,  # a rise is not clipped
        "worst_drop": 40,
        "transient_drop": 40,  # task 2's drop of 30 is 20 better in the end
        "worst_drop_per_task": [40, 30, None],
        "negative_flips": None,
        "flips_per_switch": [None, None],
        "min_acc": 50,
        "forgetting": (4 + 10) / 2,
        "avg_inc_acc": pytest.approx((90 + 86 + 78) / 3),
        "bwt": (-2 - 10) / 2,
        "final_acc_per_task": [88, 70, 76],
        "task_end_acc": [90, 80, 76],
        "gap_per_switch": [40, -1],
        "gap_per_task": [[40], [-1, 1]],
        "worst_drop_per_switch": [40, 30],  # the postponed dip counts
        "recovery_steps": [[15], [None, None]],
        "not_recovered": [[False], [True, True]],
        "safe_after": [15, None],
    }


@pytest.mark.parametrize(
    ("looks", "gaps"), [((1, 5, 10), [20, -1]), ((2,), [40, -1]), ((5, 15), [10, 7]), ((1, 12), [None, None])]
)
def test_gap_seen_at_some_steps(looks, gaps):
    assert gap_seen_at(curves_from_history(rows(WORKED), "head"), looks) == gaps


def test_one_task_defines_no_gap():
    found = metrics({5: [60], 10: [90]})
    assert found["final_acc"] == 90
    assert {found[key] for key in ("stability_gap", "worst_drop", "min_acc", "wc_acc", "forgetting")} == {None}


@pytest.mark.parametrize("looks", [[11, 15, 20, 30], list(range(11, 20))], ids=["sparse", "short task"])
def test_uncovered_window_has_no_gap(looks):
    found = metrics({10: [90]} | {step: [89.5, 50] for step in looks} | {looks[-1]: [89, 50]})
    assert found["stability_gap"] is None
    assert (found["worst_drop"], found["recovery_steps"]) == (1, [[0]])


@given(st.lists(st.integers(0, 100), min_size=15, max_size=15))
def test_gap_is_at_most_the_worst_drop(values):
    found = metrics({1: [values[0]]} | {step: [value, 50] for step, value in enumerate(values[1:], start=2)})
    assert found["stability_gap"] == values[0] - min(values[1:11]) <= found["worst_drop"]
    assert found["wc_acc"] <= found["final_acc"]


def test_collapse_needs_varied_labels():
    assert has_collapsed(np.full(100, 3), np.arange(100) % 10)
    assert not has_collapsed(np.full(100, 3), np.full(100, 3))
    assert not has_collapsed(np.arange(100) % 2, np.arange(100) % 10)


@pytest.mark.parametrize(
    ("later", "steps", "words"),
    [
        ({1: 60, 2: 89.5, 3: 70, 4: 65}, None, "did not recover"),
        ({1: 60, 2: 89.5, 3: 70, 4: 89, 5: 91}, 4, "within 4 steps"),
        ({1: 90, 40: 90}, 0, "stayed within 1 point"),
        ({40: 90}, None, "-"),
        ({20: 90, 40: 90}, None, "-"),
        ({40: 70}, None, "did not recover"),
    ],
)
def test_recovered_means_seen_to_stay_back(later, steps, words):
    rows = [HistoryRow(0, 1, 1, "head", 900, 1000)]
    rows += [HistoryRow(step, 2, task, "head", int(10 * own), 1000) for step, own in later.items() for task in (1, 2)]
    metrics = all_metrics(curves_from_history(rows, "head"))
    assert (metrics["recovery_steps"], metrics["safe_after"]) == ([[steps]], [steps])
    assert recovery_in_words(list_recovery_times(metrics)) == words
    assert (metrics["transient_drop"] is None) == (len(later) == 1)


@given(st.lists(st.integers(0, 100), min_size=30, max_size=30), st.lists(st.integers(0, 100), min_size=12, max_size=12))
def test_falls_and_rises_within_windows(first, second):
    def largest(values, window, sign):
        return max(sign * (a - b) for i, a in enumerate(values) for b in values[i : i + window])

    table = np.array([first, [np.nan] * 18 + second], dtype=float).T
    own = Curves(np.arange(1, 31), np.repeat([1, 2], [18, 12]), table)
    metrics = all_metrics(own)
    for name, window, sign in (("wf10", 10, 1), ("wf100", 100, 1), ("wp10", 10, -1), ("wp100", 100, -1)):
        assert metrics[name] == (largest(first, window, sign) + largest(second, window, sign)) / 2
    assert metrics["worst_fall"] == max(largest(first, 30, 1), largest(second, 30, 1))
    sparse = all_metrics(Curves(2 * own.steps, own.train_task, table))
    assert (sparse["wf10"], sparse["worst_fall"]) == (None, metrics["worst_fall"])
