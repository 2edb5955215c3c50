"""What is saved is what was scored, and plugins can own layers."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGINS, Finished
from weeks import adopted, update, write_week

import mindgap
from mindgap.cli.main import run_command
from mindgap.data.readers.mnist import load_mnist

SPLIT = [*PLUGINS, "benchmark=split_mnist"]


def part(name):
    return f"+parts.mine._target_=layers.{name}"


def scores_by_hand(weights, images):
    """The MLP with the three layers of `Layers`."""

    def linear(inputs, name):
        return F.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

    inputs = images.flatten(1) + weights["added_layers.prompt.layer.offset"]
    low_rank = linear(linear(inputs, "added_layers.lora.layer.0"), "added_layers.lora.layer.1")
    hidden = (linear(inputs, "backbone.layers.0.0") + low_rank).relu()
    features = linear(hidden, "backbone.layers.1.0").relu()
    return linear(linear(features, "added_layers.adapter.layer"), "head")


def test_added_layers_are_trained_averaged_saved_loaded_and_exported(train, digits, refusal):
    options = [*SPLIT, part("Layers"), "strategy=er", "readouts=[ema]", "freeze=true"]
    run = train(*options, "steps=60")
    untrained = train(*options, "steps=1", "lr=1e-9")
    saved = torch.load(run.folder / "model.pt")
    for key, live in saved["live_state_dict"].items():
        assert torch.allclose(live, untrained.weights[key]) == (key.startswith("backbone") or key == "allowed"), key
        if key.startswith("added_layers"):
            assert not torch.allclose(live, saved["state_dict"][key]), key

    data = load_mnist(digits, None)
    is_first_task = data.is_test & (data.labels < 2)
    images = torch.from_numpy(data.inputs[is_first_task]) / 255
    expected = scores_by_hand(saved["state_dict"], images)
    accuracy = 100 * np.mean(expected.argmax(dim=1).numpy() == data.labels[is_first_task])
    assert run.metrics["final_acc_per_task"][0] == pytest.approx(accuracy)
    torch.testing.assert_close(mindgap.load(run.folder)(images), expected)
    assert run_command(["export", str(run.folder), "--out", "model.pt2", "--force"]) == 0
    torch.testing.assert_close(torch.export.load("model.pt2").module()(images), expected)
    assert "holds no code" in refusal("export", run.folder, "--out", "model.safetensors", "--force")


def test_a_run_with_added_layers_resumes_exactly(train, monkeypatch):
    options = [*SPLIT, part("Layers"), "strategy=steady", "loss=faulty", "optimizer=adam", "lr=0.01"]
    options += ["+parts.lwf._target_=mindgap.methods.baselines.lwf.LwF", "checkpoint_seconds=0", "steps=4"]
    monkeypatch.setenv("FAULT", "raise 6 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*options, folder="broken")
    runs = train(*options, folder="broken"), train(*options)
    resumed, unbroken = (torch.load(run.folder / "model.pt")["state_dict"] for run in runs)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "key"), [("Layers", "added_layers.prompt.layer.offset"), ("Wraps", "backbone.layers.0.1.offset")]
)
def test_later_updates_keep_and_train_the_layers(name, key, no_figures):
    adopted()
    write_week("new", ("cat", "eel"))
    write_week("newer", ("dog", "eel"))
    first = update("w0", "new", "w1", *PLUGINS, part(name), "freeze=true", "steps=6", "strategy=er")
    second = update("w1", "newer", "w2", "strategy=ace")  # without the part
    assert torch.equal(torch.load("w2/switch.pt")["before"][key], first.weights[key])
    assert not torch.equal(second.weights[key], first.weights[key])
    assert run_command(["check", "w2"]) in (0, 1, 3)
    assert torch.equal(mindgap.load("w2").network.get_parameter(key), second.weights[key])


def test_a_models_file_cannot_name_any_code_as_its_part(train):
    run = train(*SPLIT, part("Layers"), "steps=1")
    saved = torch.load(run.folder / "model.pt")
    torch.save(saved | {"layer_parts": {"mine": {"_target_": "os.mkdir", "path": "it ran"}}}, run.folder / "model.pt")
    with pytest.raises(mindgap.UserError, match=r"would call os\.mkdir"):
        mindgap.load(run.folder)
    assert run_command(["train", *Finished.small(*SPLIT, f"init={run.folder}")]) == 2
    assert not Path("it ran").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([part("HookInSetup"), "strategy=er"], "If HookInSetup changes what the model computes"),
        ([part("HookInSetup"), "strategy=steady"], "If HookInSetup changes what the model computes"),
        ([part("HookInSetup"), "strategy=ncm"], "If HookInSetup changes what the model computes"),
        ([part("OwnHook"), "strategy=steady"], "would not repeat this run's evaluation"),
        ([part("ChangesLater")], "would not repeat this run's evaluation"),
        ([part("Drifts")], "Evaluating this model changes its outputs"),
        ([part("TooLate"), "strategy=steady"], "only in a part's `add_layers` method"),
        ([part("NeverRun")], "would never run"),
        ([part("Random"), "+parts.mine.extra=1"], "the head needs 24"),
        ([part("Misplaced")], "with `model.backbone` or a module inside it"),
        (["model=custom", "model._target_=layers.Net", "+model.flaw=unsaved"], "not in the model's state_dict"),
        (["model=custom", "model._target_=layers.Net", "+model.flaw=remembers"], "changes its outputs"),
    ],
)
def test_a_run_whose_model_is_not_what_was_scored_is_an_error(options, cause, refusal):
    assert cause in refusal("train", *Finished.small(*SPLIT, *options, "hydra.run.dir=run"))
    assert not [path.name for path in Path("run").glob("*") if "model.pt" in path.name or path.name == "summary.json"]


@pytest.mark.parametrize("flaw", ["random", "parametrized"])
def test_unusual_models_are_accepted(flaw, train):
    run = train(*SPLIT, "model=custom", "model._target_=layers.Net", f"+model.flaw={flaw}", "strategy=lwf")
    assert run.summary["status"] == "complete"


def test_layers_on_a_loaded_model_have_to_leave_its_predictions_as_they_were(train, refusal):
    parent = train(*SPLIT, part("Normalises"), "+parts.mine.scale=4")
    going_on = [*SPLIT, f"init={parent.folder}", "steps=[0,2]"]
    again = [*going_on, part("Normalises")]
    assert "trained with parts.mine.scale=4" in refusal("train", *Finished.small(*again))
    assert "before any training" in refusal("train", *Finished.small(*going_on, "+parts.b._target_=layers.Random"))
    child = train(*again, "+parts.mine.scale=4", "+parts.mine.unused=1")
    assert child.metrics["task_end_acc"][0] == parent.metrics["final_acc_per_task"][0]


def test_a_new_batch_norm_goes_on_learning_after_a_resume(train, monkeypatch):
    options = [*SPLIT, f"init={train(*SPLIT).folder}", "steps=[0,4]", part("Normalises"), "strategy=steady"]
    options += ["loss=faulty", "checkpoint_seconds=0"]
    monkeypatch.setenv("FAULT", "raise 2 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*options, folder="broken")
    assert train(*options, folder="broken").weights["added_layers.norm.layer.norm.num_batches_tracked"] == 4


@pytest.mark.parametrize("name", ["lwf", "teacher"])
def test_a_part_that_copies_a_librarys_model_resumes(name, train, monkeypatch):
    options = [*SPLIT, "model=timm/test_vit", "model.pretrained=false", "model.input_size=32", f"parts={name}"]
    options += ["strategy=er", "loss=faulty", "steps=2", "checkpoint_seconds=0", "eval.rows=4", "batch_size=2"]
    monkeypatch.setenv("FAULT", "raise 3 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*options, folder="broken")
    assert train(*options, folder="broken").same_weights(train(*options))
