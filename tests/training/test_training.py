"""Whole runs: that the numbers are the right ones."""

import json
import math

import pytest
import torch
from helpers import PLUGINS, ROOT, Finished

import mindgap
from mindgap.cli.main import run_command
from mindgap.config.composer import Composer
from mindgap.methods.memory import sample_indices_per_task
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
RESNET = ["benchmark=split_mnist", "model=resnet18", "model.width=4", "steps=3", "augment=true"]


def built(*overrides):
    return assemble(Planner().plan(Composer().resolve_config(Finished.small(*overrides))))


@pytest.mark.parametrize("benchmark", ["rotated_mnist", "split_mnist"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_learns(strategy, benchmark, train):
    lr = 0.03 if strategy in ("angular", "aar") else 0.2  # a cosine head's scale multiplies the gradient
    run = train(f"strategy={strategy}", f"benchmark={benchmark}", "steps=80", f"lr={lr}", "eval.dense=10")
    assert (run.summary["status"], run.summary["strategy"]) == ("complete", strategy)
    assert run.metrics["task_end_acc"][0] > (35 if benchmark == "rotated_mnist" else 80)
    assert math.isfinite(run.metrics["stability_gap"])
    assert "head" in run.summary["by_readout"]


@pytest.mark.parametrize("model", [RESNET, [*PLUGINS, "model._target_=faults.Net", "strategy=er"]])
def test_looking_changes_nothing(model, train):
    sparse = train("strategy=er", *model, "eval.every=50", "eval.dense=0")
    busy = train("strategy=er", *model, "eval.every=1", "probes=[cka,norms]", "readouts=[head,ncm,ema]")
    assert sparse.same_weights(busy)
    assert [row.step for row in sparse.history] == [n * sparse.summary["steps"][0] for n in (1, 2, 2)]


def test_seeds(train):
    first, again, other = train("seed=0"), train("seed=0"), train("seed=1")
    assert first.history == again.history != other.history


def test_strategies_are_paired():
    (er, data), (aar, same) = (built(f"strategy={name}", "benchmark.cut=class", "seed=3") for name in ("er", "aar"))
    assert [task.name for task in data.sequence.tasks] == [task.name for task in same.sequence.tasks]
    assert all(map(torch.equal, er.model.backbone.parameters(), aar.model.backbone.parameters()))
    assert torch.equal(data.batch(er.stream, 15).inputs, same.batch(aar.stream, 15).inputs)


def test_special_cases_coincide(train):
    joint = train("strategy=joint")
    assert train("strategy=lpr", "omega=0").same_weights(joint)
    assert not train("strategy=lpr", "omega=1").same_weights(joint)
    assert train("strategy=aar", "s_min=7", "s_max=7").same_weights(train("strategy=angular", "scale=7"))
    assert train("strategy=ncm").same_weights(train("strategy=er"))


@pytest.mark.parametrize("strategy", ["lpr", "lpr_released"])
def test_first_update_of_task_two_by_hand(strategy, train):
    options = f"strategy={strategy}", "omega=0.1", "lr=0.3", "precondition.rows=40"
    before, after = train(*options, "tasks=1").weights, train(*options, "steps=[12,1]").weights
    module, data = built(*options, "steps=[12,1]")
    module.model.load_state_dict(before)
    batch = data.batch(module.stream, 12)
    torch.nn.functional.cross_entropy(module.model(batch.inputs), batch.labels).backward()
    z = data.train.fetch(sample_indices_per_task(data.context.order, 40, 1 if strategy == "lpr" else 2))[0].flatten(1)
    hidden = z @ before["backbone.layers.0.0.weight"].T + before["backbone.layers.0.0.bias"]
    inputs = {
        "backbone.layers.0.0.weight": z,
        "backbone.layers.1.0.weight": hidden.relu() if strategy == "lpr" else hidden,
    }
    for name, parameter in module.model.named_parameters():
        step = parameter.grad.double()
        if name in inputs:
            z = inputs[name].double()
            step = step @ torch.linalg.inv(torch.eye(z.shape[1]) + 0.1 * z.T @ z)
        assert torch.allclose((after[name] - before[name]).double(), -0.3 * step, atol=1e-6), name


def test_collapse_is_flagged(train, capsys):
    assert train("lr=8", "steps=30").summary["status"] == "collapsed"
    assert "COLLAPSED" in capsys.readouterr().out


@pytest.mark.parametrize(
    "overrides", [["strategy=lpr"], ["strategy=lpr_online", "refresh=1"], ["strategy=steady", "max_step=null"]]
)
def test_divergence_is_recorded(overrides, train):
    run = train(*overrides, "lr=1e30")
    assert (run.summary["status"], run.metrics["final_acc"]) == ("diverged", None)
    assert 1 <= run.summary["diverged_at"] <= 12


def test_divergence_names_its_step(train, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "nan 14 0")
    assert train(*PLUGINS, "loss=faulty").summary["diverged_at"] == 15
    assert "step 15" in capsys.readouterr().out


@pytest.mark.parametrize("memory", [0, 1])
def test_ncm_with_next_to_no_memory(memory, train):
    run = train("strategy=ncm", "benchmark=split_mnist", f"memory_size={memory}", "eval.every=1", "probes=[cka,norms]")
    assert run.history[0].step == 1
    assert math.isfinite(run.metrics["wc_acc"])


def test_frozen_backbone_keeps_its_statistics(train):
    trained = train(*RESNET, "strategy=lpr_online", "refresh=1", "freeze=true").weights
    start = built(*RESNET)[0].model.state_dict()
    assert {key for key in start if not torch.equal(start[key], trained[key])} == {"head.weight", "head.bias"}


def test_optimizer_state_is_kept_unless_reset(train):
    kept, reset = (train("optimizer=momentum", "steps=[12,1]", f"reset_optimizer={flag}") for flag in (False, True))
    before = train("optimizer=momentum", "tasks=1").weights["head.bias"]
    earlier = train("optimizer=momentum", "tasks=1", "steps=11").weights["head.bias"]
    assert torch.allclose(kept.weights["head.bias"] - reset.weights["head.bias"], 0.9 * (before - earlier), atol=1e-6)


def test_masking_unseen_classes(train):
    run = train("benchmark=split_mnist", "tasks=1", "mask_unseen=true")
    start = built("benchmark=split_mnist")[0].model.head.weight
    assert (run.weights["head.weight"] != start).any(dim=1).tolist() == [True] * 2 + [False] * 8


def test_repeats_reuse_the_incoming_batch():
    module, data = built("strategy=er", "repeats=3")
    rows = [data.batch(module.stream, step).rows[:16].tolist() for step in range(4)]
    assert rows[0] == rows[1] == rows[2] != rows[3]


def test_mixed_precision_is_recorded_and_close(train):
    mixed, plain = train("strategy=lpr", "precision=bf16-mixed"), train("strategy=lpr")
    assert mixed.summary["precision"] == "bf16-mixed"
    assert 0 < (mixed.weights["head.weight"] - plain.weights["head.weight"]).abs().max() < 0.01


def test_run_folder_and_probes(tmp_path):
    overrides = Finished.small("strategy=aar", "precondition=lpr_online", "probes=all")
    assert run_command(["train", *overrides]) == 0
    (folder,) = (tmp_path / "outputs" / "rotated_mnist").iterdir()
    assert {path.name for path in folder.glob("[!.]*")} == {
        "classes.csv",
        "measures.csv",
        *("accuracy.png", "history.csv", "model.pt", "probes", "run.json", "scalars.csv", "summary.json"),
    }
    assert {path.stem for path in folder.glob("probes/*.png")} == {"cka", "norms", "tsne"}
    assert (folder / "history.csv").read_text().startswith("step,train_task,eval_task,readout,correct,total\n")
    assert "13,scale/incoming,2.0\n" in (folder / "scalars.csv").read_text()
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["format"], summary["mindgap"]) == (4, mindgap.__version__)
    assert {"setup", "training", "evaluation"} <= set(summary["seconds"])


@pytest.mark.slow
def test_the_main_command_on_full_mnist(full_data, tmp_path):
    overrides = ["strategy=lpr", "lr=0.5", "omega=0.01", "logger=none", "threads=1", f"data.root={full_data}"]
    assert run_command(["train", *overrides, "hydra.run.dir=run"]) == 0
    metrics = Finished(tmp_path / "run").metrics
    assert metrics["stability_gap"] < 2
    assert metrics["final_acc"] > 95.7
