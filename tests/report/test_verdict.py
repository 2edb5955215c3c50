"""The verdict claims no more than the runs show."""

from pathlib import Path

import pytest
from report.made_up import write_own, write_run

from mindgap.report.contents import Report


def verdict():
    (only,) = Report([Path("runs")]).verdicts().values()
    return only


def write_seeds(overrides, gaps, final=90, **options):
    """The worst drop is at the third switch: the gap plus 3."""
    for seed, gap in enumerate(gaps):
        write_run(f"{overrides} lr=0.5", seed, gap=gap, final=final + seed / 10, **options)


def test_a_clear_win():
    write_seeds("strategy=joint", [30, 33, 36])
    write_seeds("strategy=steady", [1, 2, 3], final=93)
    result = verdict()
    assert result.answer == (
        "steady has both the smallest worst drop (5.00 points) and the highest final accuracy (93.10%). "
        "The next smallest worst drop is that of joint (36.00 points). "
        "The difference is statistically significant over 3 seeds."
    )
    assert result.points[0].startswith("steady compared with joint: its worst drop of 5.00 points is better by 31.00. ")
    assert not result.cautions


def test_a_difference_without_spread_is_not_called_significant():
    write_seeds("strategy=joint", [30, 31, 32])
    write_seeds("strategy=lpr", [1, 2, 3])
    result = verdict()
    assert result.answer.endswith("The difference is the same in all 3 seeds.")
    assert "better by 29.00 (equally in every seed)" in result.points[0]


@pytest.mark.parametrize(("ours", "theirs"), [([1], [30]), ([1, 20, 3], [9, 10, 11])])
def test_one_seed_or_a_wide_spread_proves_nothing(ours, theirs):
    write_seeds("strategy=joint", theirs)
    write_seeds("strategy=lpr", ours)
    result = verdict()
    assert result.answer.endswith("the difference may be chance.")
    assert ("(only one seed)" if len(ours) == 1 else "(not significant)") in result.points[0]
    assert any("Only 1 seed" in caution for caution in result.cautions) == (len(ours) == 1)


def test_a_difference_says_if_it_leaves_seeds_out():
    write_seeds("strategy=joint", [30])
    write_seeds("strategy=lpr", [2, 8])
    assert "worst drop of 8.00 points is better by 28.00 on the shared seed (only one seed)" in verdict().points[0]


def test_a_small_drop_that_costs_accuracy_does_not_win():
    write_seeds("strategy=joint", [30, 33, 36])
    write_seeds("strategy=lpr", [1, 2, 3], final=82)
    result = verdict()
    assert result.answer.startswith("joint has the highest final accuracy")
    assert result.answer.endswith(
        "lpr has a smaller worst drop (5.00 points), but its final accuracy is 8.00 points lower."
    )
    assert "final accuracy of 82.10% is worse by 8.00" in result.points[0]


@pytest.mark.parametrize("state", [{"collapsed_at": 500}, {"diverged_at": 7}])
def test_a_run_group_with_a_failed_run_does_not_win(state):
    write_seeds("strategy=joint", [30, 33, 36])
    write_seeds("strategy=lpr", [1, 2, 3], final=95)
    write_run("strategy=lpr lr=0.5", 3, **state)
    result = verdict()
    assert result.answer.startswith("joint has a worst drop")
    assert "lpr (1 of 4 runs)" in result.cautions[0]


def test_a_run_group_that_does_not_learn_does_not_win():
    write_seeds("strategy=joint", [30, 33, 36], final=70)
    write_seeds("strategy=lpr", [1, 2, 3], final=70, learns=False)
    result = verdict()
    assert result.answer.startswith("joint has a worst drop")
    assert "lpr (on new tasks, training improved nothing" in result.cautions[0]


def test_chance_is_no_result():
    write_seeds("strategy=lpr", [-3], final=10.5)
    assert verdict().answer.startswith("lpr does not learn")


def test_nothing_to_judge():
    write_run("", diverged_at=3)
    assert verdict().answer == "No run completed, so there is no result."


@pytest.mark.parametrize("steps", [[5], [0], [0, 0, 0]])
def test_no_switch(steps):
    write_own("adopted", steps=steps)
    result = verdict()
    assert "no accuracy drop to measure" in result.answer
    assert result.points == ["adopted has a final accuracy of 95.00%."]


def test_without_a_baseline_the_others_are_compared_with_the_leader():
    write_own("ours")
    write_own("theirs", accuracy=lambda task, done, *_: 75 if done == 2 else 95)
    assert (
        verdict()
        .points[0]
        .startswith("theirs compared with ours: its worst drop of 20.00 points is worse by 17.00 (only one seed)")
    )


@pytest.mark.parametrize("steady_gap", [1, 60])
def test_averaged_against_live_weights_is_said_whoever_wins(steady_gap):
    write_run("strategy=steady", gap=steady_gap)
    write_run("strategy=er readouts=[head,ema]", gap=20)
    text = " ".join(verdict().points)
    assert "compares averaged weights (steady lr=1) with live ones" in text
    assert f"the one being trained, has a worst drop of {steady_gap + 3}.00 points" in text
    assert "With averaged weights too, er lr=0.1 [ema] has a worst drop of 23.00 points" in text
    assert "compares averaged weights" in Report([Path("runs")]).tables[0].paper.note


def test_a_watchers_served_model_against_a_live_one_is_said():
    write_own("stabilized", readouts=("served", "head"))
    write_own("plain")
    assert any("served weights (stabilized) with live ones" in point for point in verdict().points)


def verdict_on_logs(**rows_by_name):
    for name, rows in rows_by_name.items():
        Path(f"{name}.csv").write_text("step,task_1,task_2\n" + rows.replace(" ", "\n"))
    (only,) = Report([Path(f"{name}.csv") for name in rows_by_name], switches=[5]).verdicts().values()
    return only


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        ("5,90, 6,70,50 9,80,", "log has a worst drop of 20.00 points. It has no final accuracy"),
        ("5,90, 6,,50 9,,60", "No earlier task was evaluated both at a switch and after it"),
    ],
)
def test_a_log_without_a_final_accuracy_still_completed(rows, answer):
    assert verdict_on_logs(log=rows).answer.startswith(answer)


def test_a_log_without_a_final_accuracy_is_not_ranked():
    result = verdict_on_logs(cut="5,90, 6,85,50 9,85,", whole="5,90, 6,70,50 9,90,60")
    assert result.answer == "whole has a worst drop of 20.00 points and a final accuracy of 75.00%."
    assert result.points[-1].startswith("cut has a worst drop of 5.00 points. It has no final accuracy")
