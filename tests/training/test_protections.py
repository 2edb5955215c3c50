"""`steady` on a model that is already trained, and the parts that it picks."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from mindgap import UserError
from mindgap.config.composer import Composer
from mindgap.config.parts import strategy_arguments
from mindgap.methods.protect.protections import CLASSIFIER_PROTECTIONS, Protections
from mindgap.support.errors import Interrupted
from mindgap.training.callbacks.checkpoint import Checkpoints

PRETRAINED = ["benchmark=split_mnist", "model=timm/resnet18"]
COMPOSER = Composer()


def settings(*overrides):
    return COMPOSER.resolve_config(list(overrides)).settings


def test_the_files_of_the_protections_have_the_stabilizers_defaults():
    assert Protections(**settings("strategy=er", "protect=all").protect) == CLASSIFIER_PROTECTIONS


def test_steady_and_the_stabilizer_have_one_recipe():
    own = settings("strategy=steady", *PRETRAINED)
    assert strategy_arguments(own)["protect"] == CLASSIFIER_PROTECTIONS
    assert (own.choices["optimizer"], own.lr, own.average_decay) == ("adamw", 0.0004, "auto")
    assert (own.choices["precondition"], own.choices["stream"]) == ("none", "replay")


@pytest.mark.parametrize(
    ("typed", "optimizer", "lr"),
    [
        ("lr=0.0001", "adamw", 0.0001),
        ("lr=0.05", "adamw", 0.05),
        ("optimizer=sgd", "sgd", 0.1),
        ("optimizer=adam", "adam", 0.0004),
    ],
)
def test_the_rate_follows_the_optimizer_and_never_chooses_it(typed, optimizer, lr):
    own = settings("strategy=steady", *PRETRAINED, typed)
    assert (own.choices["optimizer"], own.lr) == (optimizer, lr)


@pytest.mark.parametrize(
    "typed", [[], pytest.param(["benchmark=split_mnist"], marks=pytest.mark.slow), [*PRETRAINED, "recipe=scratch"]]
)
def test_runs_from_scratch_keep_the_classic_recipe(typed):
    steady, classic = (settings(f"strategy={name}", *typed).config for name in ("steady", "steady_classic"))
    names = {"choices": None, "recipe": None}
    assert steady | names == classic | names


def test_any_strategy_takes_any_of_the_protections():
    own = settings("strategy=ace", "protect=[statistics,distillation]", "protect.distillation=2")
    assert strategy_arguments(own)["protect"] == Protections(frozen_statistics=True, distillation=2)
    with pytest.raises(UserError, match=r"protect\.rank=-1"):
        settings("protect=lpr", "protect.rank=-1")


def test_a_loaded_model_learns_new_classes_with_a_smaller_drop_than_replay(train):
    task = ["benchmark=split_mnist", "eval.every=5", "eval.dense=10"]
    deployed = train(*task, "strategy=er", "tasks=1", "steps=80").folder
    er, steady = (train(*task, f"strategy={name}", f"init={deployed}", "steps=[0,60]") for name in ("er", "steady"))
    assert "protect=all" in steady.summary["presets"]
    assert steady.summary["by_readout"]["head"]["worst_drop"] < er.metrics["worst_drop"]
    assert steady.metrics["final_acc"] > er.metrics["final_acc"] - 1


@pytest.mark.parametrize("freeze", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_feature_vectors_of_a_new_class_are_learned_by_default(freeze, train):
    rng, labels = np.random.default_rng(0), np.arange(400) % 4
    features = rng.normal(size=(4, 16))[labels] + 0.5 * rng.normal(size=(400, 16))
    np.savez("rows.npz", x=features.astype("float32"), y=labels, task=labels // 3)
    task = ["benchmark=folder", "data.path=rows.npz", "benchmark.cut=given", "eval.dense=0"]
    deployed = train(*task, "strategy=er", "tasks=1", "steps=60", "lr=0.1").folder
    run = train(*task, "strategy=steady", f"init={deployed}", "steps=[0,40]", f"freeze={freeze}")
    assert min(run.metrics["final_acc_per_task"]) > 85


def test_a_protected_run_resumes_exactly_with_its_statistics_frozen(train, tmp_path, monkeypatch):
    run = ["benchmark=split_mnist", "model=resnet18", "model.width=2", "strategy=er", "protect=all", "optimizer=adamw"]
    run += ["lr=0.01", "readouts=[ema]", "average_decay=auto", "steps=[3,14]", "eval.dense=0"]
    whole, observe, first = train(*run), Checkpoints.observe, {}

    def stop_once(self, step):
        if step == 3:
            first.update(copy.deepcopy(self.strategy.model.state_dict()))
        self.signalled = 2 if step == 8 else None
        observe(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "observe", stop_once)
        with pytest.raises((AssertionError, Interrupted)):
            train(*run, folder=tmp_path / "broken")
    assert (tmp_path / "broken" / "checkpoint.pt").exists()
    resumed = train(*run, folder=tmp_path / "broken")
    assert resumed.same_weights(whole)
    assert resumed.history == whole.history
    unchanged = {key.rpartition(".")[2] for key, value in whole.weights.items() if torch.equal(value, first[key])}
    assert unchanged >= {"running_mean", "running_var"}
    assert "weight" not in unchanged


@pytest.mark.slow
def test_compiling_changes_only_rounding(train, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # the graphs, without the C++
    run = [
        "benchmark=split_mnist",
        "model=resnet18",
        "model.width=2",
        "strategy=er",
        "protect=all",
        "steps=3",
        "lr=0.01",
    ]
    plain, compiled = train(*run).weights, train(*run, "compile=true").weights
    assert all(torch.allclose(value.float(), compiled[key].float(), atol=1e-5) for key, value in plain.items())
