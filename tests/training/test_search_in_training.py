"""By default, a run finds the bottom of every dip, and records only full evaluations."""

import numpy as np
import pytest
from helpers import PLUGINS, Finished
from weeks import write_week

import mindgap
from mindgap.cli.main import run_command
from mindgap.config.composer import Composer
from mindgap.report.contents import Report
from mindgap.report.plots.details import curves_figure
from mindgap.run.grid import expand_sweep
from mindgap.store.summary import minima_in_words

SLOW_FALL = ["benchmark=split_mnist", "strategy=er", "steps=150", "lr=0.01", "replay_size=1", "eval.every=150"]
UNLIMITED = "eval.search_budget=null"


def steps_of(run):
    return {row.step for row in run.history}


def test_it_finds_a_late_minimum_that_a_fixed_schedule_misses(train):
    every_step = train(*SLOW_FALL, "eval.every=1")
    searched, fixed = train(*SLOW_FALL, UNLIMITED), train(*SLOW_FALL, "eval.dense=20")
    first_task = [row for row in every_step.history if row.eval_task == 1 and row.step > 150]
    assert min(first_task, key=lambda row: row.correct).step > 170
    assert searched.metrics["worst_drop"] == every_step.metrics["worst_drop"] > fixed.metrics["worst_drop"]
    assert searched.history == [row for row in every_step.history if row.step in steps_of(searched)]
    assert len(searched.history) < len(every_step.history) / 4
    assert searched.same_weights(fixed)
    assert steps_of(fixed) == {*range(150, 171), 300}
    assert "search" not in fixed.summary
    search = searched.summary["search"]
    assert (search["tolerance"], search["stride"]) == (0.25, 1)
    assert set(search["steps"]) == steps_of(searched) - {*range(150, 161), 300}


@pytest.mark.parametrize(
    "options",
    [
        ["readouts=[ema,ncm,ema_ncm]", "lr=0.3"],
        pytest.param(
            [
                "model=resnet18",
                "model.width=4",
                "+model.downscale=2",
                "augment=true",
                "strategy=aar",
                "mask_unseen=true",
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["read-outs", "resnet"],
)
def test_every_readout_gets_its_own_minima(options, train):
    line = ["benchmark=split_mnist", "strategy=er", "tasks=3", "steps=40", *options]
    every_step, searched = train(*line, "eval.every=1"), train(*line, UNLIMITED)
    assert searched.summary["search"]["steps"]
    assert searched.same_weights(every_step)
    for readout, metrics in searched.summary["by_readout"].items():
        for key in ("worst_drop_per_switch", "min_acc", "stability_gap"):
            assert metrics[key] == every_step.summary["by_readout"][readout][key]


def test_the_lows_that_it_finds_do_not_pull_anytime_accuracy_down(train):
    searched, fixed = train(*SLOW_FALL, UNLIMITED), train(*SLOW_FALL, "eval.dense=10")
    assert steps_of(searched) > steps_of(fixed)
    assert searched.metrics["anytime_acc"] == fixed.metrics["anytime_acc"]


def test_the_share_is_what_the_network_was_given(train, monkeypatch):
    from mindgap.models.networks import MLP

    forward, scored = MLP.forward, []

    def counting(self, inputs):
        if not self.training:
            scored.append(len(inputs))
        return forward(self, inputs)

    monkeypatch.setattr(MLP, "forward", counting)
    searched = train(*SLOW_FALL, UNLIMITED)
    in_searched_run = sum(scored)
    scored.clear()
    at_every_step = sum(row.total for row in train(*SLOW_FALL, "eval.every=1").history)

    # Every run also scores a few examples to check its invariants, and those are no evaluations.
    for_invariants = sum(scored) - at_every_step
    assert 0 < for_invariants < 100
    by_search = in_searched_run - for_invariants
    assert searched.summary["search"]["share"] == pytest.approx(by_search / at_every_step)


def test_a_small_budget_skips_steps_and_says_so(train, capsys):
    run = train(*SLOW_FALL, "eval.search_budget=0.1")
    assert run.summary["search"]["stride"] > 1
    said = " ".join("".join(capsys.readouterr()).split())
    assert said.count("The search for minima skipped some steps") == 1
    assert f"up to {run.summary['search']['stride']} steps apart" in minima_in_words([run.summary])
    assert "eval.search_budget" in said


@pytest.mark.parametrize("budget", ["null", "0.2"])
def test_a_run_that_resumes_within_a_fall_has_the_same_history(budget, train, monkeypatch, tmp_path):
    line = [*PLUGINS, *SLOW_FALL, "loss=faulty", f"eval.search_budget={budget}"]
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGTERM 174 0")
        assert run_command(["train", *Finished.small(*line), "hydra.run.dir=run"]) == 128 + 15
    resumed, unbroken = train(*line, folder=tmp_path / "run"), train(*line)
    assert resumed.history == unbroken.history
    assert resumed.summary["search"] == unbroken.summary["search"]
    assert max(resumed.summary["search"]["steps"]) > 175


def test_seeds_that_were_evaluated_at_different_steps_are_pooled_and_drawn(train):
    runs = [train(*SLOW_FALL, f"seed={seed}") for seed in (0, 1)]
    assert steps_of(runs[0]) != steps_of(runs[1])
    ((setting,),) = (block.run_groups for block in Report([run.folder for run in runs]).comparison_groups)
    line = curves_figure([setting]).axes[0].lines[0]
    assert line.get_ydata()[-1] == pytest.approx(np.mean([run.metrics["final_acc_per_task"][0] for run in runs]))


def test_lines_join_scheduled_evaluations_and_the_bottom_is_a_mark(train):
    searched, fixed = train(*SLOW_FALL, UNLIMITED), train(*SLOW_FALL, "eval.dense=10")
    drawn, plain = (curves_figure(Report([run.folder]).comparison_groups[0].run_groups) for run in (searched, fixed))
    for panel in (0, 1):
        np.testing.assert_array_equal(*(figure.axes[panel].lines[0].get_xydata() for figure in (drawn, plain)))
    (bottom,) = drawn.axes[1].collections[0].get_offsets()
    assert bottom[1] == searched.metrics["worst_drop"] > fixed.metrics["worst_drop"]


def test_a_budget_without_a_search_is_refused_and_a_sweep_leaves_it_out(refusal):
    assert "Add eval.search=true" in refusal("train", "eval.dense=5", "eval.search_budget=2")
    assert len(expand_sweep(Composer(), ["eval.search=true,false", "eval.search_budget=0.1,null"])) == 3


def test_a_report_says_where_the_minima_come_from_and_keeps_them_apart(train):
    origins = {UNLIMITED: "search", "eval.dense=3": "fixed schedule", "eval.every=1": "every step"}
    folders = {train("steps=20", override).folder: origin for override, origin in origins.items()}
    report = Report(list(folders))
    assert dict(zip(report.runs["run"], report.runs["minima"], strict=True)) == {f.name: o for f, o in folders.items()}
    for block, origin in zip(report.comparison_groups, origins.values(), strict=True):
        assert origin in block.minima_in_words()


def test_an_update_searches_unless_it_is_given_a_fixed_schedule(no_figures):
    for week in ("w0", "w1"):
        write_week(week, count=10)
    first = ["benchmark=folder", "data.path=w0", "benchmark.task_count=1", "model=mlp", "steps=30", "logger=none"]
    mindgap.train([*first, "hydra.run.dir=first"])
    for name, typed in {"searched": [], "fixed": ["eval.dense=2"]}.items():
        assert run_command(["update", "first", "w1", "--out", name, *typed]) == 0
    assert "search" in Finished("searched").summary
    assert steps_of(Finished("fixed")) == {0, 1, 2, 25, 30}
    timeline = mindgap.report_tables("searched", "fixed")["timeline"].set_index("run")["minima"]
    assert (timeline["searched"], timeline["fixed"]) == ("search", "fixed schedule")


@pytest.mark.parametrize("override", ["eval.search_budget=0", "eval.search=often", "eval.follow=false"])
def test_bad_settings_are_named(override, refusal):
    assert override.partition("=")[0] in refusal("train", override)


def test_a_removed_setting_in_a_users_file_is_not_ignored(refusal, tmp_path):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "old.yaml").write_text("# @package _global_\neval:\n  follow: false\n")
    assert "eval.follow: there is no such setting" in refusal("train", "--config-dir", "mine", "experiment=old")
