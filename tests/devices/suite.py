"""Everything on a second device, against the CPU: the stand-in, or the one that $MINDGAP_TEST_DEVICE names."""

import copy
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import lightning
import numpy as np
import pytest
import tiny_texts
import torch
import torch.nn.functional as F
import vectors
from helpers import PLUGINS, ROOT
from torch import nn
from torch.utils.data import DataLoader
from weeks import adopted, update, write_week

import mindgap
from mindgap.cli.main import run_command
from mindgap.training.strategy import Strategy

if REAL := os.environ.get("MINDGAP_TEST_DEVICE"):
    DEVICE = torch.device(REAL)
else:
    import stand_in

    DEVICE = stand_in.DEVICE

THERE = f"accelerator={REAL or 'auto'}"
STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
BRIEF = ["benchmark=split_mnist", "steps=3", "eval.dense=1", "lr=0.01"]
RESNET = ["model=resnet18", "model.width=2", "augment=true", "mask_unseen=true"]
EVERYTHING = ["strategy=steady", "protect=all", "readouts=[ema_ncm,ema,ncm,head]", "probes=all", "memory=balanced"]


@pytest.fixture(autouse=True)
def _trainer(monkeypatch, no_figures):
    monkeypatch.setattr("mindgap.report.plots.probes.save_with_title", lambda *_: None)
    if not REAL:
        monkeypatch.setattr("mindgap.run.hardware.Trainer", stand_in.trainer)
        monkeypatch.setattr("mindgap.methods.lpr.matrix.DEVICES_WITHOUT_FLOAT64", (DEVICE.type,))
        monkeypatch.setattr("torch.accelerator.empty_cache", lambda: None)  # accelerate calls it
        monkeypatch.setattr("mindgap.deploy.gate.scoring.best_device", lambda: DEVICE)
        monkeypatch.setattr("mindgap.deploy.gate.compared_models.best_device", lambda: DEVICE)
        monkeypatch.setattr("mindgap.deploy.huggingface.repair.best_device", lambda: DEVICE)


def assert_close(theirs, ours):
    for key, value in ours.items():
        torch.testing.assert_close(theirs[key].cpu(), value, atol=1e-3, rtol=1e-3, msg=key)


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device=DEVICE)


@pytest.mark.skipif(bool(REAL), reason="tests the stand-in")
def test_the_stand_in_lacks_what_mps_lacks_and_has_autocast():
    matrix = torch.eye(2).to(DEVICE)
    with pytest.raises(NotImplementedError, match="MPS"):
        matrix.take(torch.tensor([0]).to(DEVICE))
    with pytest.raises(TypeError, match="float64"):
        matrix.double()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert (matrix @ matrix).dtype == torch.bfloat16


@pytest.mark.parametrize("options", [["strategy=er", "optimizer=muon"], ["strategy=steady", "protect=all"]], ids=str)
def test_mixed_precision_stays_close_to_32_bits(options, train):
    mixed, exact = train(*BRIEF, *options, THERE, "precision=bf16-mixed"), train(*BRIEF, *options)
    assert not mixed.same_weights(exact)
    torch.testing.assert_close(mixed.weights, exact.weights, atol=0.03, rtol=0, check_device=False)


@pytest.mark.parametrize(
    "options",
    [
        [*RESNET, "strategy=lpr_online", "refresh=2"],
        EVERYTHING,
        [*PLUGINS, "strategy=er", "loss=adjusted", "optimizer=muon", "+parts.mine._target_=layers.Layers"],
        pytest.param(RESNET + EVERYTHING, marks=pytest.mark.slow),
        *(pytest.param([f"strategy={name}"], marks=pytest.mark.slow) for name in STRATEGIES),
    ],
    ids=" ".join,
)
def test_a_run_equals_the_cpus(options, train):
    there, here = train(*BRIEF, *options, THERE), train(*BRIEF, *options)
    assert there.summary["device"] != "cpu"
    assert_close(there.weights, here.weights)
    np.testing.assert_allclose([row.correct for row in there.history], [row.correct for row in here.history], atol=2)


@pytest.mark.skipif(bool(REAL), reason="tests the stand-in")
def test_the_stand_in_counts_waits():
    vector, on_cpu = torch.ones(2, device=DEVICE), torch.ones(2)
    blocking = [vector.sum().item, vector.cpu, vector.tolist, lambda: vector[vector > 0], lambda: on_cpu.to(DEVICE)]
    free = [vector.sum, lambda: vector[vector.long()], lambda: on_cpu.to(DEVICE, non_blocking=True)]
    for operation in blocking + free:
        stand_in.waits.clear()
        operation()
        assert len(stand_in.waits) == (operation in blocking)


@contextmanager
def forbid_waiting():
    if REAL:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        stand_in.waits.clear()
        yield
        assert stand_in.waits == []


@pytest.mark.skipif(REAL == "mps", reason="only CUDA can copy to the device without waiting")
@pytest.mark.parametrize(
    "options",
    [
        ["strategy=steady"],
        ["strategy=derpp"],
        ["strategy=lpr"],
        ["strategy=aar", "augment=true"],
        ["strategy=steady", "recipe=trained"],
        pytest.param(["strategy=steady", "recipe=single_pass", *RESNET], marks=pytest.mark.slow),
        *(
            pytest.param([f"strategy={name}"], marks=pytest.mark.slow)
            for name in ("er", "ace", "joint", "ewc", "lwf", "icarl", "lpr_online")
        ),
    ],
    ids=" ".join,
)
def test_an_ordinary_step_does_not_wait_for_the_device(options, train, monkeypatch):
    """This covers all from the start of task 2's fifth step to that of its seventh, with the making of batches."""
    monkeypatch.setattr("mindgap.data.examples.DEVICES_WITH_SAFE_NON_BLOCKING_COPY", (DEVICE.type,))
    training_step = Strategy.training_step
    watched_steps = []

    def watched_step(strategy, batch):
        if batch.step == 12:
            watching.enter_context(forbid_waiting())
        if batch.step == 14:
            watching.close()
        watched_steps.append(batch.step)
        training_step(strategy, batch)

    monkeypatch.setattr(Strategy, "training_step", watched_step)
    with ExitStack() as watching:
        train("benchmark=split_mnist", "tasks=2", "steps=8", "eval.dense=0", "lr=0.01", *options, THERE)
    assert watched_steps == list(range(16))


def test_resuming_there_and_on_the_cpu(train, monkeypatch):
    options = [*PLUGINS, *BRIEF, *EVERYTHING, "loss=faulty", "optimizer=momentum", "probes=[cka,norms]"]
    options.remove("probes=all")
    monkeypatch.setenv("FAULT", "raise 4 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*options, THERE, "checkpoint_seconds=0", folder="run")
    shutil.copytree("run", "copy")
    unbroken = train(*options).weights
    assert_close(train(*options, THERE, folder="run").weights, unbroken)
    assert_close(train(*options, "accelerator=cpu", folder="copy").weights, unbroken)


def test_update_check_and_export():
    adopted()
    write_week("new", ("cat", "eel"))
    run = update("w0", "new", "w1", "steps=4", THERE)
    assert run.summary["device"] != "cpu"
    assert run_command(["check", "w1", "--min-new", "off", "--allow-undecided"]) == 0
    assert run_command(["export", "w1", "--out", "model.pt2"]) == 0
    model, images = mindgap.load("w1"), torch.rand(5, 3, 6, 6)
    expected = model(images).detach()
    torch.testing.assert_close(torch.export.load("model.pt2").module()(images), expected)
    assert model.to(DEVICE).predict(images) == [model.classes[index] for index in expected.argmax(dim=1)]


@pytest.mark.parametrize("readout", ["ema", "ncm"])
def test_compare_and_repair_predict_there_as_the_run_did(readout):
    adopted()
    write_week("new", ("cat", "eel"))
    write_week("fresh", ("cat", "dog", "owl", "eel"))
    update("w0", "new", "w1", "steps=20", f"readouts=[{readout}]", "accelerator=cpu")
    assert run_command(["repair", "w1", "--out", "w1b", "--min-new", "off", "--allow-undecided"]) == 0
    assert Path("w1b/predictions.csv").read_text() == Path("w1/predictions.csv").read_text()

    torch.save({"state_dict": torch.load("w0/model.pt")["state_dict"], "classes": ["cat", "dog", "owl"]}, "plain.pt")
    assert run_command(["compare", "plain.pt", "w1b", "fresh", "old.model=mlp", "old.model.hidden=[16]"]) == 0


def own_loop(model, rows, device, protect):
    """The model moves after `protect` has seen it, and the rows stay on the CPU, as a DataLoader gives them."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    extra_loss = protect(model, optimizer, device)
    watcher = mindgap.Watcher(model, [rows], f"watched on {device.type}")
    for _ in range(3):
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(rows[0].to(device)), rows[1].to(device)) + extra_loss()).backward()
        optimizer.step()
        watcher.step()
    watcher.end_task()
    return model.state_dict()


@pytest.mark.parametrize("like_cuda", [False] if REAL else [False, True])
@pytest.mark.parametrize("tool", ["LPR", "LPR before the move", "Stabilizer"])
def test_in_ones_own_loop(tool, like_cuda, monkeypatch):
    if like_cuda:
        monkeypatch.setattr(stand_in, "is_like_cuda", True)
        monkeypatch.setattr("mindgap.methods.lpr.matrix.DEVICES_WITHOUT_FLOAT64", ())
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    rows, memory = ((torch.rand(12, 1, 4, 4), torch.arange(12) % 3) for _ in range(2))

    def protect(model, optimizer, device):
        model.to("cpu" if tool.endswith("move") else device)
        if tool == "Stabilizer":
            stabilizer = mindgap.Stabilizer(model, optimizer)
            stabilizer.start_task(memory, steps=3)
            stabilizer.load_state_dict(stabilizer.state_dict())
            assert stabilizer.served(rows[0].to(device)).device.type == device.type
            return stabilizer.replay_loss
        mindgap.LPR(model, optimizer, omega=1, biases=True).refresh(memory[0])
        model.to(device)
        return lambda: 0

    there, here = (
        own_loop(copy.deepcopy(nn.Sequential(*layers)), rows, d, protect) for d in (DEVICE, torch.device("cpu"))
    )
    assert_close(there, here)


class PartlyFrozen(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, inputs, labels=None):
        logits = self.layers(inputs)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers[2].parameters(), 0.1)


def fit_with_lightning(model, batch, callback, on_cpu, precision):
    make_trainer = lightning.Trainer if REAL else stand_in.trainer
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"max_steps": 3, "precision": precision, "accumulate_grad_batches": 2, "callbacks": [callback]}
    trainer = make_trainer(accelerator="cpu" if on_cpu else REAL or "auto", devices=1, **options, **quiet)
    trainer.fit(model, DataLoader([batch] * 6, batch_size=None))


def fit_with_transformers(model, batch, callback, on_cpu, precision):
    import transformers

    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    options |= {"use_cpu": on_cpu, "dataloader_pin_memory": False, "report_to": "none", "save_strategy": "no"}
    examples = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_TORCH_DEVICE", "cpu" if on_cpu else str(DEVICE))
        arguments = transformers.TrainingArguments("out", **options)
        transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[callback]).train()
    assert model.layers[2].weight.device.type == ("cpu" if on_cpu else DEVICE.type)


@pytest.mark.parametrize(
    ("fit", "precision"),
    [(fit_with_lightning, "32-true"), (fit_with_lightning, "bf16-mixed"), (fit_with_transformers, "32-true")],
)
def test_the_callbacks(fit, precision):
    torch.manual_seed(0)
    old, new = ({"inputs": torch.randn(16, 4), "labels": torch.arange(16) % 3} for _ in range(2))
    callback_class = mindgap.WatcherCallback if fit is fit_with_lightning else mindgap.TrainerWatcher
    scores = []
    for on_cpu in (False, True):
        model = PartlyFrozen()
        callback = callback_class([old, new], f"run {on_cpu}", switches=[0], memory=[old])
        fit(model, new, callback, on_cpu, "32-true" if on_cpu else precision)
        device = model.layers[2].weight.device
        assert {weight.device for weight in callback.served.parameters()} == {device}
        scores.append(callback.served(old["inputs"].to(device))["logits"].cpu())
    torch.testing.assert_close(*scores, atol=1e-4 if precision == "32-true" else 0.03, rtol=0)


def test_an_update_is_distilled_there():
    vectors.adopt(range(4), None, "accelerator=cpu")
    vectors.write("new.npz", [4, 5])
    update("w0", "new.npz", "w1", "steps=60", "strategy=finetune", "lr=0.1", "accelerator=cpu")
    assert any(blend["distilled"] and blend["best"] for blend in mindgap.repair("w1", "w1b").details["blends"])


@pytest.mark.slow
def test_hugging_face_models_are_repaired_there():
    tiny_texts.write_classifiers(Path())
    tiny_texts.write_language_models(Path())
    assert mindgap.repair("widened", "gated", base="deployed", old_data="old_topics.jsonl", new_data="new_topics.jsonl")
    assert tiny_texts.accuracy_of("gated", tiny_texts.on_topics(100, list(tiny_texts.TOPICS), 7)) > 95
    assert mindgap.repair("tuned", "fixed", base="base", new_data="new.jsonl")
    assert tiny_texts.loss_of("fixed", tiny_texts.counting(100, 1, 7)) < 0.15
