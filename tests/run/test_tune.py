"""`mindgap tune` is fair, never sees a test example, and can be stopped."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from forked import Forked
from helpers import EXAMPLE_PLUGINS, PLUGINS, Finished

import mindgap
from mindgap.cli.main import run_command
from mindgap.config.search_space import Choice, Interval, parse_dimension
from mindgap.run.tuning.search import Search, Trial

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = ["steps=6", "eval.dense=0", "hydra.launcher.n_jobs=1"]


def arguments(folder, *overrides):
    return ["tune", *Finished.small(*QUICK, *overrides), f"hydra.sweep.dir={folder}"]


def trials_in(folder):
    return pd.read_csv(f"{folder}/trials/trials.csv")


def test_each_method_gets_the_budget_and_its_best_trial_is_tested(capsys):
    command = arguments(
        "tuned", *EXAMPLE_PLUGINS, "benchmark=split_mnist", "strategy=aar,si", "tune.trials=3", "seed=0"
    )
    assert run_command([*command, "stream=replay"]) == 0
    trials = trials_in("tuned")
    assert trials["strategy"].tolist() == ["aar"] * 3 + ["si"] * 3
    assert trials["settings"][0] == "lr=0.01 s_min=2 s_max=4"
    assert "parts.synaptic.strength=" in trials["settings"][4]
    for trial in trials.itertuples():
        summary = Finished(f"tuned/trials/{trial.run}").summary
        assert (summary["seed"], summary["config"]["data"]["validation"]) == (1000, 0.1)

    tables = mindgap.report_tables("tuned")  # This must not take in the trials.
    assert len(tables["runs"]) == 2
    for row in tables["tuning"].itertuples():
        own = trials[trials["strategy"] == row.strategy]
        assert (row.chosen, row.trials, row.budget) == (own["settings"][own["wc_acc"].idxmax()], 3, 3)
    assert "lr: 0.00033 to 0.3 (log); s_min: 0.5 to 8 (log)" in Path("tuned/report/report.md").read_text()

    # The stored config gives the very run that was tested.
    (tested,) = Path("tuned").glob("split_mnist/aar_*")
    assert Finished(tested).summary["config"]["data"]["validation"] == 0
    capsys.readouterr()
    assert run_command(["train", "--config-path", "tuned/best", "--config-name", "aar", f"hydra.run.dir={tested}"]) == 0
    assert "This run was already made" in capsys.readouterr().err


def test_the_test_examples_have_no_say():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 4
    inputs = (2 * np.eye(4)[labels] + rng.normal(size=(400, 4))).astype("float32")
    results = []
    for name, test_labels in (("true", labels[300:]), ("wrong", labels[300:] ^ 1)):
        np.savez(f"{name}.npz", x_train=inputs[:300], y_train=labels[:300], x_test=inputs[300:], y_test=test_labels)
        settings = ["benchmark=folder", f"data.path={name}.npz", "strategy=er", "tune.space.lr=choice(0.1,0.3)"]
        assert run_command(arguments(name, *settings, "eval.final_test=true", "data.validation=0.2")) == 0
        results.append(trials_in(name).drop(columns="run"))
    assert len(results[0]) == 2  # The default is not among the choices.
    pd.testing.assert_frame_equal(*results)


def test_a_replaced_winner_leaves_the_reports():
    fixed = ["s_min=2", "s_max=4"]
    for rate in (0.01, 0.02):
        assert (
            run_command(
                arguments("tuned", "benchmark=split_mnist", "strategy=aar", *fixed, f"tune.space.lr=choice({rate})")
            )
            == 0
        )
    assert mindgap.report_tables("tuned")["runs"]["lr"].tolist() == [0.02]
    assert len(list(Path("tuned/superseded").glob("aar_lr0.01_*/summary.json"))) == 1


def test_a_method_without_a_complete_trial_is_shown_as_failed():
    earlier_winner = Path("tuned/best/er.yaml")
    earlier_winner.parent.mkdir(parents=True)
    earlier_winner.write_text("lr: 0.1", "utf-8")
    assert run_command(arguments("tuned", "strategy=er", "tune.space.lr=choice(1e20)")) == 1
    assert not earlier_winner.exists()
    assert "no trial of er was complete" in Path("tuned/report/report.md").read_text("utf-8")


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_result():
    settings = [*PLUGINS, "loss=faulty", "benchmark=split_mnist", "strategy=er"]
    assert run_command(arguments("killed", *settings, "tune.trials=8")) == 0
    killed = Forked(*arguments("killed", *settings, "tune.trials=10"), env={"FAULT": "SIGKILL 8 1000"}).wait()
    assert killed.returncode == -signal.SIGKILL
    for folder in ("killed", "unbroken"):
        assert run_command(arguments(folder, *settings, "tune.trials=10")) == 0
    pd.testing.assert_frame_equal(trials_in("killed"), trials_in("unbroken"))
    assert len(list(Path("killed/trials").glob("*/*"))) == 10


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_the_search_beats_chance_and_a_failure_never_wins(higher_is_better, monkeypatch):
    def distance_of_winner(seed):
        search = Search(dict.fromkeys("abc", Interval(1e-4, 1.0, is_logarithmic=True)), higher_is_better, seed)
        for _ in range(5):
            for values in search.propose(4):
                distance = np.linalg.norm([np.log10(float(value) / 0.02) for value in values.values()])
                score = -distance if higher_is_better else distance
                search.trials.append(Trial(values, "complete", None if float(values["a"]) > 0.2 else score, ""))
        return abs(search.best.score)

    guided = [distance_of_winner(seed) for seed in range(8)]
    assert distance_of_winner(0) == guided[0]
    monkeypatch.setattr("mindgap.run.tuning.search.RANDOM_TRIALS", 20)
    assert np.mean(guided) < 0.75 * np.mean([distance_of_winner(seed) for seed in range(8)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("around(10)", Interval(0.03, 3, True)),
        ("tag(log, interval(1e-3, 1))", Interval(0.001, 1, True)),
        ("int(interval(1,8))", Interval(1, 8, False)),
        ("choice(sgd, adam)", Choice(("sgd", "adam"))),
        ("range(1,4)", Choice(("1", "2", "3"))),
    ],
)
def test_the_ways_to_declare_a_space(text, expected):
    assert parse_dimension("key", text, default=0.3) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=0,1000", "also tune.seed"),
        ("omega=interval(0.1,1)", "no method of this command has a value of omega"),
        ("lrr=interval(0.1,1)", "Did you mean lr?"),
        ("tune.trials=10,20", "tune.trials does not tell one run from another"),
        ("threads=1,2", "threads does not tell one run from another"),
        ("lr=interval(1,0.1)", "the interval must rise"),
        ("lr=interval(-2,-1)", "must be a number above 0"),
        ("tune.space.lr=0.1", "no range of values"),
        ("data.test_share=interval(0.1,0.2)", "cannot be tuned"),
        ("tune.metric=final_test_acc", "never scores a test example"),
        ("tune.metric=accuracy", "must be one of"),
    ],
)
def test_refusals(override, message, refusal):
    assert message in refusal(*arguments("refused", "benchmark=split_mnist", "strategy=er", override))
