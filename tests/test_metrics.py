import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as reference

from mindgap import UserError, metrics_from_csv
from mindgap.core import stats
from mindgap.core.history import Row, curves, write_history
from mindgap.core.metrics import all_metrics, gap_seen_at, has_collapsed
from mindgap.core.schedules import WarmupCooldown, fade_in_fade_out
from mindgap.core.timeline import Position, Timeline

# Three tasks that end at steps 10, 30 and 50: {step: the accuracy of each seen task}.
WORKED = {5: [60], 10: [90], 11: [70, 20], 12: [50, 30], **{t: [80, 40] for t in range(13, 21)}}
WORKED |= {25: [89, 60], 30: [92, 80], **{t: [93, 79, 10] for t in range(31, 41)}, 45: [85, 50, 40], 50: [88, 70, 76]}


def rows(table):
    return [Row(t, len(seen), i, "head", a, 100) for t, seen in table.items() for i, a in enumerate(seen, start=1)]


def metrics(table):
    return all_metrics(curves(rows(table), "head"))


def test_history_worked_by_hand():
    found = metrics(WORKED)
    assert found.pop("anytime_acc") == pytest.approx(
        (5 * 60 + 5 * 90 + 45 + 40 + 8 * 60 + 5 * 74.5 + 5 * 86 + 10 * 182 / 3 + 5 * 175 / 3 + 5 * 78) / 50
    )
    assert found.pop("wc_acc") == pytest.approx(76 / 3 + 2 / 3 * 50)
    assert found == {
        "final_acc": 78,
        "stability_gap": (40 - 1) / 2,  # a rise is not clipped
        "worst_drop": 40,
        "min_acc": 50,
        "forgetting": (4 + 10) / 2,
        "final_acc_per_task": [88, 70, 76],
        "task_end_acc": [90, 80, 76],
        "gap_per_switch": [40, -1],
        "gap_per_task": [[40], [-1, 1]],
        "worst_drop_per_switch": [40, 30],  # the postponed dip counts
        "recovery_steps": [[15], [None, None]],
        "safe_after": [15, None],
    }


@pytest.mark.parametrize(
    ("looks", "gaps"), [((1, 5, 10), [20, -1]), ((2,), [40, -1]), ((5, 15), [10, 7]), ((1, 12), [None, None])]
)
def test_gap_seen_at_some_steps(looks, gaps):
    assert gap_seen_at(curves(rows(WORKED), "head"), looks) == gaps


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


def test_looks():
    assert Timeline([4, 3, 6]).looks(every=5, dense=2) == [4, 5, 6, 7, 8, 9, 10, 13]
    assert Timeline([0, 3]).looks(every=100, dense=1) == [0, 1, 3]


def test_schedules_at_their_edges():
    scales = [fade_in_fade_out(progress, 2, 10) for progress in (0, 0.25, 0.5, 1)]
    assert np.allclose(scales, [(2, 10), (6, 6), (10, 2), (2, 10)])
    factors = [WarmupCooldown(0.1, 0.5)(Position(2, step, 100)) for step in (0, 9, 50, 75, 99)]
    assert factors == pytest.approx([0.1, 1, 1, 0.5, 0.02])


@given(st.integers(0, 1000), st.booleans())
def test_tests_agree_with_scipy(seed, higher):
    a, b = np.random.default_rng(seed).normal(size=(2, 6)) * [[1], [3]]
    side = "greater" if higher else "less"
    assert stats.welch(a, b[:4], higher) == pytest.approx(
        reference.ttest_ind(a, b[:4], equal_var=False, alternative=side)[1]
    )
    result = stats.paired(a - b, higher)
    assert result.p == pytest.approx(reference.ttest_rel(a, b, alternative=side).pvalue)
    assert (result.low, result.high) == pytest.approx(tuple(reference.ttest_rel(a, b).confidence_interval()))


def test_holm_and_too_few_values():
    assert stats.holm([0.04, np.nan, 0.01, 0.03]) == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)
    assert np.isnan([stats.welch([1], [2, 3], True), stats.paired([1], True).p, stats.estimate([]).mean]).all()


LONG = "step,eval_task,accuracy\n" + "".join(f"{r.step},{r.eval_task},{r.correct}\n" for r in rows(WORKED))
WIDE = "Step;acc/task_0;acc/task_1;acc/task_2\r\n" + "".join(
    f"{step};{';'.join(f'{a / 100}'.replace('.', ',') for a in seen)}\r\n" for step, seen in WORKED.items()
)


@pytest.mark.parametrize("text", [LONG, WIDE, "My log\n\n" + LONG.replace("\n", "%\n").replace("y%", "y (%)")])
def test_metrics_from_a_csv(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, "utf-8-sig")
    found, expected = metrics_from_csv(tmp_path / "log.csv"), metrics(WORKED)
    for key in ("final_acc", "stability_gap", "wc_acc", "anytime_acc"):
        assert found[key] == pytest.approx(expected[key])


def test_a_history_is_such_a_csv(tmp_path):
    write_history(tmp_path / "history.csv", rows(WORKED))
    assert metrics_from_csv(tmp_path / "history.csv") == metrics(WORKED)


def test_csv_with_future_tasks_needs_the_switches(tmp_path):
    (tmp_path / "log.csv").write_text("step,task_1,task_2\n1,90,10\n2,60,50\n3,80,70\n")
    with pytest.raises(UserError, match="when the tasks switch"):
        metrics_from_csv(tmp_path / "log.csv")
    assert metrics_from_csv(tmp_path / "log.csv", switches=[1])["worst_drop"] == 30


@pytest.mark.parametrize(("line", "cause"), [("1,1,high", "not a number"), ("1,1,140", "between"), ("5,1,1", "second")])
def test_bad_csv_names_the_line(line, cause, tmp_path):
    (tmp_path / "log.csv").write_text(f"step,task,acc\n5,1,50\n{line}\n")
    with pytest.raises(UserError, match=f"line 3.*{cause}"):
        metrics_from_csv(tmp_path / "log.csv")
