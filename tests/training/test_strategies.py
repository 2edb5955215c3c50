"""What every strategy owes its user, and the contracts for plugins."""

import os
import pickle
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import EXAMPLE_PLUGINS, PLUGINS, ROOT, Finished
from stepping import assembled, fit

import mindgap
from mindgap.cli.main import run_command
from mindgap.methods.stack import PartStack
from mindgap.report.contents import Report
from mindgap.report.paper import paper_table

STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
BASELINES = ["derpp", "agem", "gem", "mir", "ewc", "lwf"]
RUN = ["benchmark=split_mnist", "tasks=3", "steps=5", "eval.dense=2", "replay_size=8", "lr=0.05"]


def stop_at(step, *overrides, folder="stopped"):
    """Time runs out at that step."""
    with pytest.MonkeyPatch.context() as patch:
        deadline = property(lambda own: 0 if own.strategy.step == step else np.inf, lambda *_: None)
        patch.setattr("mindgap.training.callbacks.checkpoint.Checkpoints.deadline", deadline, raising=False)
        assert run_command(["train", *Finished.small(*overrides), f"hydra.run.dir={folder}"]) == 124


def assert_resumes(train, *overrides):
    for step in (7, 10):
        stop_at(step, *overrides)
    resumed, whole = train(*overrides, folder="stopped"), train(*overrides)
    assert resumed.same_weights(whole)
    for name in ("history.csv", "scalars.csv", "measures.csv", "classes.csv"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()
    return whole


@pytest.mark.parametrize("name", [n if n in BASELINES else pytest.param(n, marks=pytest.mark.slow) for n in STRATEGIES])
def test_each_resumes_exactly_with_lpr_and_an_average(name, train):
    own = [*RUN, f"strategy={name}", "augment=true", "mask_unseen=true", "optimizer=momentum", "readouts=[ema]"]
    own += ["parts.ewc.rows=20"] * (name == "ewc")
    whole = assert_resumes(train, *own, "precondition=lpr_online", "refresh=3")
    assert list(whole.summary["by_readout"]) == ["ema", "head"]
    assert not whole.same_weights(train(*own, "precondition=none"))


@pytest.mark.parametrize("name", [n if n == "icarl" else pytest.param(n, marks=pytest.mark.slow) for n in STRATEGIES])
def test_each_resumes_exactly_under_a_blur_and_a_fade(name, train):
    scenario = ["benchmark.blur=0.2", "benchmark.fade=4", "benchmark.task_sizes=[4,2,2,2]", "readouts=[ncm,task_aware]"]
    assert_resumes(train, *RUN, f"strategy={name}", *scenario, *["parts.ewc.rows=20"] * (name == "ewc"))


@pytest.mark.usefixtures("no_figures")
def test_the_baselines_sweep_and_a_later_seed_joins_their_report():
    grid = ["train", "-m", *Finished.small(*RUN), "hydra/launcher=basic"]
    assert run_command([*grid, f"strategy={','.join(BASELINES)}", "parts.ewc.strength=1,10", "parts.ewc.rows=20"]) == 0
    assert run_command([*grid, "strategy=gem", "seed=1"]) == 0
    seeds = pd.read_csv("multirun/sweep/report/runs.csv").groupby("setting").size().to_dict()
    single = [
        "agem",
        "derpp",
        "lwf",
        "mir",
        *(f"ewc parts.ewc.strength={value} parts.ewc.rows=20" for value in (1, 10)),
    ]
    assert seeds == dict.fromkeys(single, 1) | {"gem": 2}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_parts_stack(precision, train):
    runs = [
        train(
            *RUN,
            "strategy=aar",
            "protect=all",
            f"precision={precision}",
            "parts.ewc.rows=5",
            f"parts=[{','.join(names)}]",
        )
        for names in (BASELINES, ["ewc", "lwf"], ["ewc"])
    ]
    assert {run.summary["status"] for run in runs} <= {"complete", "collapsed"}
    assert not runs[0].same_weights(runs[1])
    assert not runs[1].same_weights(runs[2])


def test_the_hooks_come_in_order_and_see_each_rows_task():
    class Noting(mindgap.Part):
        def start_task(self, task):
            calls.append(f"start {task}")

        def end_task(self, task):
            calls.append(f"end {task}")

        def choose(self, batch):
            return [0, self.context.train.bounds[1]]

        def remember(self, outputs, batch):
            return batch.labels

        def gradients(self, batch):
            stored = self.context.memory.rows(batch.step)
            assert torch.equal(self.recall(stored), self.context.train.labels[stored])
            calls.append(batch.tasks[-3:].tolist())

    calls, (strategy, data) = [], assembled("benchmark=split_mnist", "tasks=4", "steps=[0,0,2,1]", "strategy=er")
    strategy.parts["mine"] = Noting()
    fit(strategy, data)
    assert calls == ["end 1", "end 2", "start 3", [3, 1, 2], [3, 1, 2], "end 3", "start 4", [4, 1, 2], "end 4"]


def test_any_attribute_of_a_plugin_resumes(train):
    plugins = ["+parts.mine._target_=stateful.Hoarder", "precondition._target_=stateful.Momentum"]
    assert_resumes(train, *PLUGINS, *RUN, "strategy=er", "optimizer=momentum", *plugins)


def test_what_a_part_does_to_the_model_and_the_rates_resumes(train):
    own = ["+parts.mine._target_=stateful.Surgeon", "model=resnet18", "model.width=2", "schedule=warmup_cooldown"]
    run = assert_resumes(train, *PLUGINS, *RUN, "strategy=er", "eval.rows=10", *own)
    logged = pd.read_csv(run.folder / "scalars.csv").pivot(index="step", columns="name", values="value")
    assert (logged["train/lr"] / logged["extra_lr"])[[5, 10, 15]].tolist() == pytest.approx(
        [50 / 3, 25 / 3, 12.5 / 3], rel=1e-3
    )


@pytest.mark.parametrize("change", ["gradient", "output", "layer", "optimizer"])
def test_a_late_change_that_no_checkpoint_holds_is_refused(change, refusal, no_figures, capsys):
    own = [*PLUGINS, *RUN, "+parts.mine._target_=stateful.Late", f"+parts.mine.change={change}"]
    stop_at(7, *own)
    assert "cannot resume" in capsys.readouterr().err
    assert "since its setup" in refusal("train", *Finished.small(*own), "hydra.run.dir=stopped")


@pytest.mark.parametrize(
    ("name", "method", "cause"),
    [
        ("end_tasks", lambda self, task: None, "end_tasks would never be called"),
        ("after_backward", lambda self: None, "after_backward would never be called"),
        ("penalty", lambda self: None, "would do nothing"),
        ("loss", lambda self, outputs, batch: outputs.sum().item(), "without a gradient"),
        ("loss", lambda self, outputs, batch: self.model.state_dict()["head.weight"].norm(), "without a gradient"),
        ("loss", lambda self, outputs, batch: self.row_losses(outputs, batch), "one number"),
        ("gradients", lambda self, batch: [], "would be ignored"),
        ("choose", lambda self, batch: batch.rows > 3, "no mask"),
        ("choose", lambda self, batch: [-1], "example indices"),
        ("remember", lambda self, outputs, batch: outputs[:2], "each example"),
        ("logged", lambda self: {"mine": torch.ones(3)}, "one number"),
        ("logged", lambda self: {"train/loss": 1}, "recorded already"),
    ],
)
def test_a_mistake_in_a_part_is_named(name, method, cause):
    strategy, data = assembled(*RUN, "strategy=er")

    def run():
        strategy.parts = PartStack({"mine": type("Mine", (mindgap.Part,), {name: method})()})
        fit(strategy, data).logged()

    with pytest.raises(mindgap.UserError, match=f"Mine.*{cause}"):
        run()


def test_a_probe_has_gradients_of_its_own_and_may_not_write(train, refusal, monkeypatch):
    monkeypatch.setattr("mindgap.report.plots.probes.save", lambda *_: None)
    own = [*PLUGINS, *RUN, "+probes.mine._target_=stateful.Slope"]
    assert set(pd.read_csv(train(*own).folder / "probes" / "mine.csv")["value"]) == {1}
    assert "has changed head.weight" in refusal("train", *Finished.small(*own), "+probes.mine.writes=true")


def test_a_plugin_can_be_a_strategy_with_a_name_of_its_own(train):
    own, plain = (
        train(*EXAMPLE_PLUGINS, *RUN, *more) for more in (["strategy=si"], ["strategy=finetune", "parts=synaptic"])
    )
    assert (own.summary["strategy"], own.same_weights(plain)) == ("si", True)


def test_an_average_is_named_by_its_read_out(train):
    run = train(*RUN, "strategy=ncm", "readouts=[ncm,ema_ncm,ema]")
    rows = {
        row["Method"]: row["Final accuracy"]
        for row in paper_table(Report([run.folder], paper_names=True).comparison_groups[0], "sd", ["final_acc"]).rows
    }
    names = {"ER": "head", "ER, averaged": "ema", "NCM": "ncm", "NCM, averaged": "ema_ncm"}
    assert rows == {name: f"{run.summary['by_readout'][own]['final_acc']:.2f}" for name, own in names.items()}


def test_what_cannot_be_kept_is_refused(refusal, no_figures, capsys):
    locked = [*PLUGINS, *RUN, "+parts.mine._target_=stateful.Locked"]
    assert "cannot hold Locked.lock" in refusal("train", *Finished.small(*locked))
    stop_at(7, *locked, "+parts.mine.late=true")
    assert "cannot resume" in capsys.readouterr().err
    assert "Locked.lock" in refusal("train", *Finished.small(*locked), "+parts.mine.late=true", "hydra.run.dir=stopped")
    assert "subclass of mindgap.Part" in refusal("train", *Finished.small("+parts.mine._target_=torch.nn.ReLU"))
    assert "belongs to parts=[gem]" in refusal("train", *Finished.small("parts.gem.margin=1"))


def test_a_checkpoint_runs_no_code(refusal, no_figures):
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("it ran",)

    stop_at(7, *RUN, "strategy=lwf")
    saved = torch.load("stopped/checkpoint.pt")
    saved["attributes"]["plugins"]["parts.lwf"] = torch.tensor(list(pickle.dumps(Planted())), dtype=torch.uint8), []
    torch.save(saved, "stopped/checkpoint.pt")
    assert "mkdir" in refusal("train", *Finished.small(*RUN, "strategy=lwf"), "hydra.run.dir=stopped")
    assert not os.path.exists("it ran")


def test_a_users_probe_is_recorded_and_changes_nothing(train, monkeypatch):
    monkeypatch.setattr("mindgap.report.plots.probes.save", lambda *_: None)
    own = [*PLUGINS, *RUN, "model._target_=faults.Net"]
    probed = assert_resumes(train, *own, "+probes.mine._target_=stateful.Meddler")
    assert probed.same_weights(train(*own))
    rows = pd.read_csv(probed.folder / "probes" / "mine.csv")
    assert rows.query("name == 'looks'")[["step", "value"]].values.tolist() == [
        [step, look] for look, step in enumerate([5, 6, 7, 10, 11, 12, 15], start=1)
    ]


@pytest.mark.usefixtures("no_figures")
def test_plugins_from_a_notebook_run_again_only_when_edited(monkeypatch):
    monkeypatch.setattr("mindgap.report.plots.probes.save", lambda *_: None)
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    cell = """
import mindgap
def size(weight): return STRENGTH * weight.square().sum()
class Decay(mindgap.Part):
    def loss(self, outputs, batch): return size(self.model.head.weight)
class Norm(mindgap.Probe):
    def measure(self, step): return {"head": FACTOR * self.model.head.weight.norm()}
"""
    overrides = Finished.small(*RUN, "+parts.decay._target_=__main__.Decay", "+probes.norm._target_=__main__.Norm")
    runs = []
    for strength, factor in ((0.1, 1), (0.1, 1), (0.1, 2), (1.0, 2)):
        exec(f"STRENGTH, FACTOR = {strength}, {factor}\n{cell}", vars(notebook))
        runs.append(mindgap.train(overrides, "run").summary)
    assert [run["id"] == runs[0]["id"] for run in runs] == [True, True, False, False]
    assert [run["measures"] == runs[0]["measures"] for run in runs] == [True, True, True, False]
    assert "task" in mindgap.explain("run").answer


def test_max_time_stops_a_run_and_says_what_to_carry(train, capsys, tmp_path, refusal):
    with pytest.raises(mindgap.Interrupted, match=r"step 1, after max_time.*checkpoint.pt \(\S+ kB\) and run.json \("):
        mindgap.train(Finished.small("max_time=0.001"), "run")
    (tmp_path / "run" / "checkpoint.pt").unlink()
    train("max_time=1:30:00", folder="run")
    assert "no checkpoint.pt, so the run starts from its beginning" in capsys.readouterr().err
    assert "such as 90min" in refusal("train", "max_time=soon")


@pytest.mark.parametrize(
    "order", ["['2, 3','0, 1','2, 3']", "[2, 3, 0, 1, 2, 3]", "[2, 3; 0, 1; 2, 3]", '["2,3","0,1","2,3"]']
)
def test_tasks_are_ordered_by_their_names_and_may_return(order, train):
    run = train("benchmark=split_mnist", f"benchmark.order={order}", "tasks=null", "steps=[2,3,1]")
    assert (run.summary["task_names"], run.summary["steps"]) == (["2, 3", "0, 1", "2, 3"], [2, 3, 1])
