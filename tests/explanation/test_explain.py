"""What a run records inside the gap, and `explain`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import EXAMPLE_PLUGINS, Finished, write_images
from stepping import assembled, fit
from torch.nn.utils import parameters_to_vector

import mindgap
from mindgap.cli.main import run_command
from mindgap.explanation.findings import ClassAccuracy, Findings, PathPoint
from mindgap.explanation.switch import Switch

RUN = ["benchmark=split_mnist", "strategy=er", "tasks=3", "steps=30", "lr=0.2"]


@pytest.fixture
def no_pictures(monkeypatch, no_figures):
    for name in ("_path_figure", "_class_figure", "_gradient_figure", "as_png"):
        monkeypatch.setattr(f"mindgap.explanation.page.{name}", lambda _: b"")


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("strategy", "scale"), [("er", 1), ("angular", 3)])
def test_every_look_has_its_loss_and_its_classes(strategy, scale):
    own = [*RUN[:1], f"strategy={strategy}", *RUN[2:], "eval.rows=25"]
    run, (trained, data) = mindgap.train(Finished.small(*own), "run"), assembled(*own)
    inputs, labels = data.test.fetch(np.arange(75))
    logits = scale * fit(trained, data).model(inputs).detach()
    losses = F.cross_entropy(logits, labels, reduction="none").view(3, 25).mean(dim=1)
    assert run.measures.query("step == 90")["value"].tolist() == pytest.approx(losses.tolist(), rel=1e-4)
    last = run.class_history.query("step == 90")
    assert last[["class", "correct", "total"]].values.tolist() == [
        [str(c), int((logits.argmax(1)[labels == c] == c).sum()), int((labels == c).sum())] for c in range(6)
    ]
    sums = [frame.groupby("step")[["correct", "total"]].sum() for frame in (run.history, run.class_history)]
    assert sums[0].equals(sums[1])
    assert len(run.measures) == len(run.history)
    other_seed = assembled(*own, "seed=1")[1].test.fetch(np.arange(75))[0]
    assert torch.equal(other_seed, inputs)


@pytest.mark.usefixtures("no_figures")
def test_the_page_agrees_with_the_run_and_with_updates_by_hand(capsys):
    run = mindgap.train(Finished.small(*RUN), "run")
    assert run_command(["explain", "run", "--switch", "1"]) == 0
    found, history = (
        json.loads(Path("run/explain.json").read_text()),
        run.history.query("eval_task == 1 and step <= 60"),
    )
    before, lowest = history.iloc[0], history.loc[history["accuracy"].idxmin()]
    assert found["accuracy"] == pytest.approx([before["accuracy"], lowest["accuracy"], history["accuracy"].iloc[-1]])
    assert f"to {lowest['accuracy']:.1f}% in {lowest['step'] - 30} step" in capsys.readouterr().out
    assert Path("run/explain.html").read_text().count("data:image/png") == 3
    classes = run.class_history.query(f"step == {lowest['step']}").set_index("class")
    for own in found["classes"]:
        assert own["lowest"] == pytest.approx(100 * classes["correct"][own["name"]] / own["rows"])
    losses = run.measures.query("eval_task == 1").set_index("step")["value"]
    assert [own["old_loss"] for own in found["path"][:5]] == pytest.approx(losses[:5].tolist(), rel=1e-4)

    (first, data), (second, other) = (assembled(*RUN[:2], f"tasks={k}", *RUN[3:]) for k in (1, 2))
    first, after, batch = fit(first, data).model, fit(second, other).model, other.batch(second.stream, 30)
    halves = [F.cross_entropy(first(batch.inputs[own]), batch.labels[own]) for own in (~batch.replayed, batch.replayed)]
    incoming, rest = (parameters_to_vector(torch.autograd.grad(own, list(first.parameters()))) for own in halves)
    expected = {"incoming": incoming.norm(), "rest": rest.norm(), "cosine": F.cosine_similarity(incoming, rest, dim=0)}
    assert found["gradients"][0] == pytest.approx({"step": 31} | {k: float(v) for k, v in expected.items()}, rel=1e-3)
    first.load_state_dict(
        {k: v if v.dtype == torch.bool else (v + after.state_dict()[k]) / 2 for k, v in first.state_dict().items()}
    )
    inputs, labels = data.test.fetch(data.test.rows(1))
    assert found["line"][5]["old_loss"] == pytest.approx(F.cross_entropy(first(inputs), labels).item(), rel=1e-4)


@pytest.mark.usefixtures("no_pictures")
def test_a_frozen_networks_head_did_it_and_without_replay_it_is_a_conflict(train):
    run = train(*RUN[:1], "strategy=finetune", "freeze=true", "steps=60", "lr=1")
    found = mindgap.explain(run.folder)
    assert (found.kind, found.has_other_gradients) == ("conflict", False)
    assert [(part.name, part.loss) for part in found.layers.parts] == [("head", 0)]
    assert {name for own in found.classes for name, _ in own.taken_for} <= {"2", "3"}


@pytest.mark.usefixtures("no_pictures")
def test_a_dip_between_the_runs_looks_is_found_and_a_projection_counts(train):
    run = train(*RUN[:1], "strategy=gem", *RUN[2:], "eval.dense=0", "eval.every=1000")
    found = mindgap.explain(run.folder)
    assert found.accuracy[1] == pytest.approx(min(own.old_accuracy for own in found.path.values()))
    assert found.accuracy[0] - found.accuracy[1] > run.metrics["worst_drop"] + 1
    assert found.has_other_gradients


@pytest.mark.parametrize(
    ("accuracy", "on_the_line", "kind"),
    [
        ((90, 89.5, 90), (90, 90), "no gap"),
        ((90, 20, 50), (90, 70), "conflict"),
        ((90, 88.6, 89.2), (90, 90), "detour"),
        ((90, 20, 85), (90, 80), "detour"),
        ((90, 20, 85), (60, 80), "detour"),
        ((90, 20, 85), (50, 80), "new classes"),
        ((90, 20, 85), (90, 40), "barrier"),
    ],
)
def test_the_kinds_of_gap(accuracy, on_the_line, kind):
    line = {share: PathPoint(0, own, 0, 0) for share, own in enumerate((*on_the_line, accuracy[2]))}
    path = {step: PathPoint(0, own, 0, 0) for step, own in enumerate(accuracy)}
    assert Findings(None, "head", [], accuracy, [], None, {}, path, line, 0).kind == kind


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    "overrides",
    [
        ["strategy=steady", "model=resnet18", "model.width=2", "mask_unseen=true", "augment=true"],
        ["strategy=ncm", "parts=[derpp,agem]", "optimizer=adam", "lr=0.01"],
        [*EXAMPLE_PLUGINS, "strategy=joint", "parts=synaptic", "loss=focal"],
    ],
    ids=["steady", "ncm", "plugins"],
)
def test_any_run_is_repeated_exactly(overrides, train):
    run = train("benchmark=split_mnist", "steps=5", *overrides)
    for readout in run.summary["by_readout"]:
        found = mindgap.explain(run.folder, readout=readout)
        assert found.deviation == 0
        assert found.accuracy[0] - found.accuracy[1] == pytest.approx(run.summary["by_readout"][readout]["worst_drop"])


@pytest.mark.usefixtures("no_pictures")
def test_an_update_is_explained_while_its_parent_is_there(train, tmp_path, refusal):
    write_images(tmp_path / "old", ["cat", "dog"], 30), write_images(tmp_path / "new", ["<b>owl", "elk"], 30)
    train("benchmark=folder", "data.path=old", "benchmark.task_count=1", "tasks=1", "steps=40", folder="w0")
    assert run_command(["update", "w0", "new", "--out", "w1", "strategy=lwf", "steps=20", "logger=none"]) == 0
    found = mindgap.explain("w1")
    assert found.accuracy[0] - found.accuracy[1] == pytest.approx(Finished("w1").metrics["worst_drop"])
    assert "<b>owl" not in Path("w1/explain.html").read_text()
    assert "no switch" in refusal("explain", "w0")
    shutil.rmtree("w0")
    assert "the run before it" in refusal("explain", "w1")


@pytest.mark.usefixtures("no_pictures")
def test_refusals(train, refusal):
    run = train(*RUN, folder=Path("run"))
    assert "one of 1, 2" in refusal("explain", "run", "--switch", "3")
    assert "one of head" in refusal("explain", "run", "--readout", "ema")
    Path("run/explain.html").write_text("mine")
    assert "not written by mindgap" in refusal("explain", "run")
    for change, cause in (
        ({"seed": 5}, "does not reproduce this run"),
        ({"loss": {"_target_": "os.getcwd"}}, "--trust"),
    ):
        Path("run/summary.json").write_text(json.dumps(run.summary | {"config": run.summary["config"] | change}))
        assert cause in refusal("explain", "run", "--out", "elsewhere")


@pytest.mark.usefixtures("no_pictures")
def test_an_update_with_another_read_out_is_measured_from_the_model_before_it(train, tmp_path, monkeypatch):
    write_images(tmp_path / "old", ["cat", "dog"], 30), write_images(tmp_path / "new", ["owl", "elk"], 30)
    # An all but untrained head is far worse than class means, so the two read-outs disagree before the update.
    old = train("benchmark=folder", "data.path=old", "benchmark.task_count=1", "tasks=1", "steps=1", "lr=1e-6")
    assert run_command(["update", str(old.folder), "new", "--out", "w1", "strategy=ncm", "steps=3", "logger=none"]) == 0
    monkeypatch.setattr("mindgap.explanation.rerun.MAX_EXPLAINED_EXAMPLES", 5)
    found = mindgap.explain("w1")
    assert found.accuracy[0] == pytest.approx(old.metrics["final_acc"])
    assert found.path[0].old_accuracy > found.accuracy[0] + 2
    assert found.accuracy[0] - found.accuracy[1] == pytest.approx(Finished("w1").metrics["worst_drop"])


@pytest.mark.usefixtures("no_pictures")
def test_the_line_ends_where_training_does_even_on_a_large_test_set(train, monkeypatch):
    monkeypatch.setattr("mindgap.explanation.rerun.MAX_EXPLAINED_EXAMPLES", 7)
    run = train("benchmark=split_mnist", "strategy=er", "lr=0.2")
    found = mindgap.explain(run.folder)
    assert found.line[1].old_accuracy == pytest.approx(run.metrics["final_acc_per_task"][0])
    assert found.layers.loss == pytest.approx(run.metrics["worst_drop"])


def answer(accuracies, line=None, before=None, examples=1000, recorded=None):
    """Return the sentences for a task that has these accuracies at steps 0, 10, 20 and so on after a switch."""
    path = {10 * index: PathPoint(0, accuracy, 0, 0) for index, accuracy in enumerate(accuracies)}
    points = {share: PathPoint(0, value, 0, 0) for share, value in enumerate(line or [accuracies[0], accuracies[-1]])}
    summary = (before or accuracies[0], min(accuracies[1:]), accuracies[-1])
    switch = Switch(1, 0, 10 * (1 + int(np.argmin(accuracies[1:]))), max(path), 1)
    classes = [ClassAccuracy(1, "cat", examples, *summary, [])]
    extra = {"recorded": recorded} if recorded else {}
    return Findings(switch, "head", ["a", "b"], summary, classes, None, {}, path, points, 0, **extra).answer


@pytest.mark.parametrize(
    ("case", "said", "not_said"),
    [
        ({"accuracies": [97.5, 95.1, 95.1]}, "The drop is small, but it lasts: 2.4 points", "conflict"),
        ({"accuracies": [97.5, 10, 20]}, "the two tasks conflict: 77.5 points", "oscillates"),
        ({"accuracies": [100, 2, 100, 2, 100, *[99] * 6]}, "oscillates between 2.0% and 100.0%", "Late"),
        ({"accuracies": [2, 100, 2, 100, 2]}, "oscillates between 2.0% and 100.0%", "detour"),
        ({"accuracies": [99, 2, 99, 99, 99], "recorded": {35: 3}}, "at least 2 times", "conflict"),
        ({"accuracies": [97, 95.5, 96.4, 96.9, 96.4, 97]}, "The drop is a detour", "swings"),
        ({"accuracies": [90, 20, 60], "line": [90, 45, 60]}, "Part of the drop is a detour", "Most"),
        ({"accuracies": [100, 90, 100], "examples": 10}, "only 1 of 10 test examples", "conflict"),
        ({"accuracies": [60, 58, 60], "before": 95}, "before any training", "conflict"),
        ({"accuracies": [0, 0, 0]}, "nothing to lose", "conflict"),
    ],
)
def test_the_sentences_are_in_proportion(case, said, not_said):
    assert said in answer(**case)
    assert not_said not in answer(**case)
