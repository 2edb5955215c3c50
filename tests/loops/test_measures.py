"""Regression and multi-label models, users' metrics, names, and limits."""

import copy
import json
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.folder import RunFolder
from mindgap.store.predictions import read_predictions

INPUTS = torch.randn(2, 200, 4, generator=torch.Generator().manual_seed(0)) + torch.tensor(
    [[[2.0, 0, 0, 0]], [[-2, 0, 0, 0]]]
)
VALUES = [(INPUTS[0], 100 * INPUTS[0, :, 1]), (INPUTS[1], -100 * INPUTS[1, :, 1])]
MSE = {"mse": torchmetrics.MeanSquaredError()}


def fit(model, optimizer, task, steps, loss=F.mse_loss, stabilizer=None, watcher=None):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss(model(task[0]).squeeze(1), task[1]) + (stabilizer.replay_loss() if stabilizer else 0)).backward()
        optimizer.step()
        if watcher:
            watcher.step()
            if watcher.stopped:
                break


def deployed(outputs=1, task=VALUES[0], loss=F.mse_loss):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, outputs))
    fit(model, torch.optim.Adam(model.parameters(), 0.1), task, 100, loss)
    return model


def update(folder, stabilized=False, steps=60, **options):
    model = deployed()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    stabilizer = mindgap.Stabilizer(model, optimizer, loss=F.mse_loss) if stabilized else None
    tests = {"summer": VALUES[0], "winter": DataLoader(TensorDataset(*VALUES[1]), 64)}
    name, served = "stabilized" if stabilized else "plain", stabilizer and stabilizer.served
    watcher = mindgap.Watcher(model, tests, folder, **{"metrics": MSE, "name": name, "served": served} | options)
    watcher.end_task()
    if stabilizer:
        stabilizer.start_task(VALUES[0], steps=steps)
    fit(model, optimizer, VALUES[1], steps, stabilizer=stabilizer, watcher=watcher)
    watcher.end_task()
    return watcher, served or model


def errors(model):
    return [F.mse_loss(model(inputs).squeeze(1), targets).item() for inputs, targets in VALUES]


def test_regression_is_watched_stabilized_checked_and_reported(refusal):
    metrics = MSE | {"r2": torchmetrics.R2Score(), "r": (torchmetrics.PearsonCorrCoef(), "higher")}
    (plain, model), (stabilized, served) = update("runs/plain", metrics=metrics), update("runs/stabilized", True)
    mse, r2 = (plain.summary["measures"][name] for name in ("mse", "r2"))
    assert (mse["before"], mse["final"]) == (
        pytest.approx(errors(deployed()), rel=1e-4),
        pytest.approx(errors(model), rel=1e-4),
    )
    curve = [row.value for row in RunFolder(Path("runs/plain")).measures() if (row.name, row.eval_task) == ("mse", 1)]
    assert (mse["worst_drop"], mse["final_drop"]) == (max(curve) - curve[0], curve[-1] - curve[0])
    assert r2["final_drop"] == pytest.approx(mse["final_drop"] / VALUES[0][1].var(correction=0).item(), rel=1e-4)
    assert len(curve) > 30  # the looks follow the fall
    own = stabilized.summary["measures"]["mse"]
    assert own["final"] == pytest.approx(errors(served), rel=1e-4)
    assert (own["worst_drop"] < mse["worst_drop"] / 4, own["final"][1] < own["before"][1] / 2) == (True, True)

    limit = f"mse={(mse['final_drop'] + own['final_drop']) / 2}"
    assert run_command(["check", "runs/plain"]) == 3
    assert [run_command(["check", f"runs/{run}", "--max-measure-drop", limit]) for run in ("plain", "stabilized")] == [
        1,
        0,
    ]
    assert json.loads(Path("runs/plain/check.json").read_text())["measures"]["mse"]["passed"] is False
    assert "no such measure" in refusal("check", "runs/plain", "--max-measure-drop", "mae=1")
    assert "no classes" in refusal("check", "runs/plain", "--max-drop", "1")
    assert "such as mse=0.1" in refusal("check", "runs/plain", "--max-measure-drop", "0.1")
    assert run_command(["report", "runs"]) == 0
    table = mindgap.report_tables("runs")["measures"].query("measure == 'mse'")
    assert table["worst_drop"].tolist() == pytest.approx([mse["worst_drop"], own["worst_drop"]])
    assert all(Path(f"runs/{name}").exists() for name in ("plain/measures.png", "report/figures/measures.png"))


def test_an_update_that_learns_nothing_fails(no_figures):
    watcher = mindgap.Watcher(deployed(), VALUES, "run", metrics=MSE)
    watcher.end_task()
    watcher.step()
    watcher.end_task()
    assert run_command(["check", "run", "--max-measure-drop", "mse=1"]) == 1


def test_a_limit_stops_the_run(no_figures):
    watcher, model = update("run", max_drop={"mse": 500})
    curve = [row.value for row in RunFolder(Path("run")).measures() if row.eval_task == 1]
    assert curve[-2] - curve[0] <= 500 < errors(model)[0] - curve[0]
    assert (watcher.summary["steps"], "mse" in watcher.summary["stopped"]) == ([0, len(curve) - 1], True)
    assert run_command(["check", "run", "--max-measure-drop", "mse=1e9"]) == 1


def test_the_replay_loss_is_the_users_without_broadcasting():
    model = deployed()
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()), loss=F.l1_loss, replay_size=200)
    stabilizer.start_task(VALUES[1], steps=5)
    assert stabilizer.replay_loss().item() == pytest.approx((model(INPUTS[1])[:, 0] - VALUES[1][1]).abs().mean().item())


def test_multi_label(no_figures):
    tasks, loss = [(own, (own[:, 1:] > 0).float()) for own in INPUTS], F.binary_cross_entropy_with_logits
    model = deployed(3, tasks[0], loss)
    stabilizer = mindgap.Stabilizer(model, optimizer := torch.optim.Adam(model.parameters(), 0.01), loss=loss)
    metrics = {"hits": torchmetrics.classification.MultilabelAccuracy(3, average=None)}
    watcher = mindgap.Watcher(model, tasks, "run", metrics=metrics, served=stabilizer.served)
    watcher.end_task()
    stabilizer.start_task(tasks[0], steps=20)
    fit(model, optimizer, tasks[1], 20, loss, stabilizer, watcher)
    watcher.end_task()
    hits = [((stabilizer.served(inputs)[:, 2] > 0) == labels[:, 2]).float().mean().item() for inputs, labels in tasks]
    assert watcher.summary["measures"]["hits/2"]["final"] == pytest.approx(hits)


def test_predict_takes_any_batches_and_classes_have_names(no_figures):
    torch.manual_seed(0)
    model, labels = nn.Linear(4, 2), (INPUTS[0, :, 1] > 0).long()
    batches = [
        {"rows": list(x), "answers": y.tolist(), "who": "me"}
        for x, y in zip(INPUTS[0].split(50), labels.split(50), strict=True)
    ]

    def predict(own, batch):
        return own(2 * torch.stack(batch["rows"])).softmax(1), torch.tensor(batch["answers"])

    names = {"task_names": ["=old", "new"], "class_names": {0: "no", 1: "yes"}}
    watcher = mindgap.Watcher(
        model,
        [batches, batches],
        "run",
        predict=predict,
        metrics={"f1": torchmetrics.F1Score("multiclass", num_classes=2)},
        **names,
    )
    watcher.end_task()
    watcher.step()
    watcher.end_task()
    logits, summary = model(2 * INPUTS[0]), watcher.summary
    assert summary["measures"]["loss"]["final"][0] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert summary["measures"]["f1"]["final"][0] == pytest.approx(summary["metrics"]["final_acc"] / 100)
    assert (summary["task_names"], summary["classes"]) == (["=old", "new"], ["no", "yes"])
    answers = [row.after for row in read_predictions(Path("run/predictions.csv"))][:200]
    assert answers == [["no", "yes"][place] for place in logits.argmax(1)]


def test_a_regressor_of_transformers_has_its_own_loss(no_figures):
    model = tiny.hf.BertForSequenceClassification(tiny.hf.BertConfig(**tiny.TEXT, num_labels=1)).eval()
    batch = tiny.rows("bert", 0) | {"labels": torch.tensor([0.0, 1.0] * 4)}
    watcher = mindgap.Watcher(model, [batch], "run")
    watcher.end_task()
    assert watcher.summary["measures"]["loss"]["final"] == pytest.approx([model(**batch).loss.item()])
    assert watcher.summary["metrics"]["final_acc"] is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give metrics="),
        ({"metrics": {"r": torchmetrics.PearsonCorrCoef()}}, "should rise"),
        ({"metrics": {"mse": F.mse_loss}}, "torchmetrics object"),
        ({"metrics": {"f1": torchmetrics.F1Score("binary")}}, "The metric f1"),
        ({"metrics": MSE, "max_drop": {"mae": 1}}, "mae is not measured"),
        ({"metrics": MSE, "max_drop": 1}, "must map"),
        ({"metrics": MSE, "task_names": ["one", "two"]}, "2 names for 1"),
        ({"metrics": MSE, "predict": lambda model, batch: model(batch[0])}, "outputs, targets"),
    ],
)
def test_bad_input_is_named(options, words):
    ratings = INPUTS[0], torch.arange(200) % 5 + 1
    with pytest.raises(mindgap.UserError, match=words):
        mindgap.Watcher(nn.Linear(4, 1), [ratings], "run", **copy.deepcopy(options)).end_task()


@pytest.mark.usefixtures("no_figures")
def test_a_limit_in_points_on_a_fraction_is_refused(refusal):
    metrics = {"accuracy": torchmetrics.Accuracy("multilabel", num_labels=4)}
    tasks = [(inputs, (inputs > 0).long()) for inputs in INPUTS]
    with pytest.raises(mindgap.UserError, match=r"For 5 points, give 0\.05"):
        mindgap.Watcher(nn.Linear(4, 4), tasks, "run", metrics=metrics, max_drop={"accuracy": 5}).end_task()
    watcher = mindgap.Watcher(nn.Linear(4, 4), tasks, "run", metrics=metrics)
    watcher.end_task(), watcher.step(), watcher.end_task()
    assert "is a fraction" in refusal("check", "run", "--max-measure-drop", "accuracy=5")


@pytest.mark.parametrize(("starts", "remedy"), [(False, "Call start_task"), (True, "Add replay_loss")])
def test_a_stabilizer_that_is_half_used_refuses_to_learn(starts, remedy):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 0.001)
    stabilizer = mindgap.Stabilizer(model, optimizer, loss=F.mse_loss)
    if starts:
        stabilizer.start_task(VALUES[0], steps=2)
    optimizer.step()  # without gradients, as in torch's loading of a distributed checkpoint
    with pytest.raises(mindgap.UserError, match=remedy):
        fit(model, optimizer, VALUES[1], 1)
