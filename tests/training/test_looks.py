"""By default, the looks see the bottom of a fall, and every row is computed."""

import pytest
import torch
from helpers import PLUGINS, Finished

import mindgap
from mindgap.cli.main import run_command

SLOW_FALL = ["benchmark=split_mnist", "strategy=er", "steps=150", "lr=0.01", "replay_size=1", "eval.every=150"]


def test_the_dense_looks_follow_a_fall_to_its_end(train):
    every_step = train(*SLOW_FALL, "eval.every=1")
    followed, fixed = train(*SLOW_FALL), train(*SLOW_FALL, "eval.dense=20")
    first_task = [row for row in every_step.history if row.eval_task == 1 and row.step > 150]
    assert min(first_task, key=lambda row: row.correct).step > 170
    assert followed.metrics["worst_drop"] == every_step.metrics["worst_drop"] > fixed.metrics["worst_drop"]
    assert {row.step for row in fixed.history} == {*range(150, 171), 300}
    assert len(followed.history) < len(every_step.history) / 2
    assert followed.same_weights(fixed)


def test_a_run_that_resumes_within_a_fall_has_the_same_looks(train, monkeypatch, tmp_path):
    line = [*PLUGINS, *SLOW_FALL, "loss=faulty"]
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGTERM 174 0")
        assert run_command(["train", *Finished.small(*line), "hydra.run.dir=run"]) == 128 + 15
    history = train(*line, folder=tmp_path / "run").history
    assert history == train(*line).history
    assert 176 in {row.step for row in history}


def test_seeds_with_different_looks_are_pooled_and_drawn(train):
    from mindgap.report.contents import Report
    from mindgap.report.plots.details import curves_figure

    runs = [train(*SLOW_FALL, f"seed={seed}") for seed in (0, 1)]
    assert len({len(run.history) for run in runs}) == 2
    ((setting,),) = (block.settings for block in Report([run.folder for run in runs]).blocks)
    line = curves_figure([setting]).axes[0].lines[0]
    assert line.get_ydata()[-1] == pytest.approx(sum(run.metrics["final_acc_per_task"][0] for run in runs) / 2)


@pytest.mark.parametrize(("dense", "drop"), [(None, 45), (20, 20)])
def test_a_watcher_follows_it_too(dense, drop):
    """Task 1 loses a row of 100 at each of 45 steps, and then has them all back."""
    model = torch.nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.zeros(2)})
    rows = torch.arange(100.0)[:, None] + 0.5, torch.ones(100, dtype=torch.long)
    watcher = mindgap.Watcher(model, [rows, rows], "run", every=1000, dense=dense)
    watcher.end_task()
    for step in range(1, 101):
        model.bias.data[0] = step if step <= 45 else 0
        watcher.step()
    watcher.end_task()
    assert watcher.summary["metrics"]["worst_drop"] == drop
