"""The verdict on made-up answers, and on updates that go wrong in the ways that a gate must see."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Finished
from scipy.stats import binomtest
from vectors import adopt, checked, write
from weeks import QUIET, update

import mindgap
from mindgap.cli.main import run_command
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import judge
from mindgap.deploy.gate.table import PairedPredictions
from mindgap.metrics.statistics import dropped_beyond_chance
from mindgap.store.kept import read_kept
from mindgap.store.predictions import read_predictions

pytestmark = pytest.mark.usefixtures("no_figures")


def verdict_on(labels, after):
    classes = list(map(str, range(labels.max() + 1)))
    return judge(
        Evidence(["all"], PairedPredictions(classes, np.ones(len(labels), int), labels, labels, after, classes)), {}
    )


@pytest.mark.parametrize(("flipped", "verdict"), [(1, "PASSED"), (4, "PASSED"), (5, "FAILED")])
def test_a_class_fails_only_beyond_chance(flipped, verdict):
    labels = np.repeat(range(77), 19)
    assert verdict_on(labels, np.where(np.arange(len(labels)) < flipped, 1, labels)).verdict == verdict


def test_a_class_that_loses_its_few_rows_leaves_it_undecided():
    labels = np.repeat([0, 1, 2], [4, 500, 500])
    assert verdict_on(labels, np.maximum(labels, 1)).headline.endswith("Give each at least 20 test examples.")


def test_a_weak_week_does_not_excuse_a_later_one():
    labels, tasks = np.resize([0, 1], 900), np.repeat([1, 2, 3], 300)
    answers = np.where((tasks > 1) & (np.arange(900) % 10 < 4), 1 - labels, labels)
    history = SimpleNamespace(
        start_step=0, summary={}, points_below_best=lambda *_: 0, add_earlier_losses=lambda drop: drop, measures=[]
    )
    evidence = Evidence(list("abc"), PairedPredictions([], tasks, labels, answers, answers, ["0", "1"]), history)
    assert "did not learn the new task 'c'" in judge(evidence, {}).headline


def test_chance_fails_some_class_at_most_one_time_in_twenty():
    rng = np.random.default_rng(0)
    assert np.mean([dropped_beyond_chance(*rng.poisson(4, (2, 77))).any() for _ in range(400)]) <= 0.05
    for lost, gained in ((9, 2), (8, 2), (5, 0), (4, 0)):
        alone = binomtest(lost, lost + gained, alternative="greater").pvalue <= 0.05
        assert dropped_beyond_chance(np.array([lost, 1]), np.array([gained, 0])).tolist() == [alone, False]


def test_classes_that_no_row_covers_leave_it_undecided_and_steady_keeps_them(capsys):
    adopt(range(6), range(4))
    write("new.npz", shift=0.3)
    update("w0", "new.npz", "w1", "steps=100")
    code, result = checked("w1")
    assert (code, "have no test examples: '4', '5'." in result["headline"]) == (3, True)
    write("absent.npz", [4, 5], 200)
    absent = np.load("absent.npz")
    assert np.mean(np.array(mindgap.load("w1").predict(absent["x"]), int) == absent["y"]) > 0.9


def test_before_is_what_the_parent_served():
    adopt(range(4), None, "memory_size=4")
    write("new.npz", shift=0.5)
    run, parent = update("w0", "new.npz", "w1", "strategy=ncm", "steps=40", "lr=0.5"), mindgap.load("w0")
    lines = read_predictions(run.folder / "predictions.csv")
    assert [line.before for line in lines] == parent.predict(np.array(read_kept(run.folder).test.inputs))
    result = checked("w1", "--max-drop", "0", "--max-flips", "0")[1]
    assert result["blends"][0]["limits"] == result["limits"]
    assert result["explanation"]["loss"] == pytest.approx(result["limits"]["max_drop"]["value"])


@pytest.mark.parametrize(
    ("data", "options"),
    [({"shift": 0.7}, ["lr=1e-9"]), ({"labels": np.random.default_rng(0).permutation}, [])],
    ids=["no rate", "shuffled"],
)
def test_an_update_that_learns_nothing_fails_and_is_not_exported(data, options, refusal, capsys):
    adopt()
    write("new.npz", **data)
    update("w0", "new.npz", "w1", "steps=10", *options)
    assert run_command(["check", "w1", "--out", "elsewhere"]) == 1
    assert "did not learn the new task 'new'" in refusal("export", "w1", "--out", "model.safetensors")
    assert run_command(["export", "w1", "--out", "model.safetensors", "--force"]) == 0
    assert (run_command(["repair", "w1", "--out", "w1b"]), Path("w1b").exists()) == (1, False)
    write("next.npz")
    capsys.readouterr()
    update("w1", "next.npz", "w2", "steps=1")
    assert "did not pass its last check" in capsys.readouterr().err.splitlines()[0]
    Path("w1/predictions.csv").unlink()
    assert "predictions.csv is missing" in refusal("check", "w1")


def test_more_of_the_same_data_pass_without_a_gain():
    adopt()
    write("new.npz")
    update("w0", "new.npz", "w1", "steps=5")
    assert checked("w1")[0] == 0


def test_a_repair_keeps_the_limits_of_the_last_check(capsys):
    adopt()
    write("new.npz", seed=1)
    update("w0", "new.npz", "w1", "steps=5")
    checked("w1", "--max-flips", "2.5", "--max-drop", "4", "--max-class-drop", "off", "--max-dip", "50")
    assert run_command(["repair", "w1", "--out", "w1b", "--max-drop", "2"]) == 0
    assert "leaves out --max-dip" in " ".join(capsys.readouterr().err.split())
    limits = json.loads(Path("w1b/check.json").read_text("utf-8"))["limits"]
    assert {name: result["limit"] for name, result in limits.items()} == {
        "max_drop": 2,
        "max_flips": 2.5,
        "max_total_drop": 3,
    }


def test_small_losses_add_up():
    adopt()
    finals = [Finished("w0").metrics["final_acc_per_task"][0]]
    for week in (1, 2, 3):
        write(f"{week}.npz", shift=0.9, seed=week)
        run = update(f"w{week - 1}", f"{week}.npz", f"w{week}", "steps=12", "strategy=finetune", "lr=0.03")
        finals.append(run.metrics["final_acc_per_task"][0])
        shutil.rmtree(f"w{week - 1}")
    total = checked("w3", "--no-explain")[1]["figures"]["total_drops"][0]["value"]
    assert total == pytest.approx(max(finals[:-1]) - finals[-1])
    assert total > finals[-2] - finals[-1] + 1

    already_lost = max(finals[:-1]) - finals[-2]
    checked("w3", "--max-total-drop", "0.5")
    assert f"was already {already_lost:.2f} points below its best" in Path("w3/check.md").read_text("utf-8")


def test_corrected_labels_replace_the_old_ones(capsys):
    adopt()
    write("new.npz", seed=1)
    old, new = np.load("old.npz"), np.load("new.npz")
    np.savez("both.npz", x=np.concatenate([old["x"], new["x"]]), y=np.concatenate([np.minimum(old["y"], 2), new["y"]]))
    kept = read_kept(Path("w0"))
    counts = [side.index.labels.count(3) for side in (kept.test, kept.memory)]
    run = update("w0", "both.npz", "w1", "steps=1")
    assert "corrects the labels of {} old test examples and {} examples".format(*counts) in capsys.readouterr().err
    assert "3" not in {line.label for line in read_predictions(run.folder / "predictions.csv") if line.task == 1}
    assert run.metrics["task_end_acc"][0] == pytest.approx(100 - 100 * counts[0] / len(kept.test.inputs), abs=1)
    assert checked("w1")[1]["limits"]["max_total_drop"]["passed"]


def test_every_class_has_a_row_in_a_small_memory():
    adopt(range(6), None, "memory_size=3")
    write("new.npz", [0, 6, 7])
    update("w0", "new.npz", "w1", "steps=2")
    assert [sorted(read_kept(Path(run)).memory.index.labels) for run in ("w0", "w1")] == [[*range(6)], [*range(8)]]


@pytest.mark.parametrize("name", ["one_", "\uff4f\uff4e\uff45", "One"])
def test_a_name_that_may_be_a_known_class_is_refused(name, refusal):
    write("old.npz", range(2), 100, labels=np.array(["one", "two"]).take)
    write("new.npz", range(2), 100, labels=np.array([name, "two"]).take)
    mindgap.train([*QUIET, "benchmark=folder", "data.path=old.npz", "steps=1"], folder="w0")
    assert "may be the model's class 'one'" in refusal("update", "w0", "new.npz", "--out", "w1")


def test_a_linear_model_on_embeddings_learns_new_classes(capsys):
    for name, classes in (("old.npz", range(4)), ("new.npz", [4, 5])):
        write(name, classes)
        np.savez(name, x=np.load(name)["x"] / 4, y=np.load(name)["y"])
    torch.save({"weight": 8 * torch.eye(4, 8), "bias": torch.zeros(4)}, "deployed.pt")
    linear = ["model._target_=torch.nn.Linear", "+model.in_features=8", "+model.out_features=4", "init=deployed.pt"]
    data = ["benchmark=folder", "data.path=old.npz", "data.unseen=true", "init_classes=sorted", "logger=none"]
    mindgap.train([*linear, *data, "steps=0"], folder="w0")
    update("w0", "new.npz", "w1")
    assert "no test row" not in capsys.readouterr().err
    code, result = checked("w1")
    assert (code, [own["value"] > 95 for own in result["figures"]["new_classes"]]) == (0, [True, True])
    assert re.search(r"Accuracy on the new classes is [\d.]+% on '4' ", capsys.readouterr().out.splitlines()[1])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"shift": 0.65}, ["strategy=finetune", "lr=0.1"]),
        ({"classes": [4, 5]}, ["strategy=finetune", "lr=0.1"]),
        ({"shift": 0.65}, ["strategy=finetune", "lr=0.1", "readouts=[ema]", "average_decay=0.5"]),
    ],
    ids=["shift", "new classes", "averaged"],
)
def test_a_repair_is_an_update_that_passes(data, options, refusal):
    adopt()
    write("new.npz", **data)
    failed = update("w0", "new.npz", "w1", "steps=60", *options)
    code, result = checked("w1")
    share = max(blend["share"] for blend in result["blends"] if blend["passed"])
    assert (code, run_command(["repair", "w1", "--out", "w1b", "--method", "blend"]), checked("w1b")[0]) == (1, 0, 0)
    repaired = Finished("w1b")
    assert (repaired.summary["repair"]["share"], repaired.summary["lineage"]) == (share, failed.summary["lineage"])
    before, after, blend = (next(mindgap.load(run).network.backbone.parameters()) for run in ("w0", "w1", "w1b"))
    torch.testing.assert_close(blend, (1 - share) * before + share * after)
    assert "Choose a new folder" in refusal("repair", "w1", "--out", "w1b", "--max-drop", "2")
    assert "Choose a new folder" in refusal("repair", "w1", "--out", "w1b")
    assert ("measures" in repaired.summary, "is a repair" in refusal("explain", "w1b")) == (False, True)
    assert run_command(["export", "w1b", "--out", "model.safetensors"]) == 0
    write("next.npz")
    assert (
        update("w1b", "next.npz", "w2", "steps=1").metrics["task_end_acc"][:2] == repaired.metrics["final_acc_per_task"]
    )
    attempts = mindgap.report_tables("w0", "w1", "w1b", "w2")["timeline"].query("update == 1")
    assert attempts[["run", "check"]].to_numpy().tolist() == [["w1b", "PASSED"], ["w1", "FAILED"]]
    assert attempts["settings"].str.startswith("finetune steps=60").all()


@pytest.mark.parametrize(
    ("data", "options"),
    [({"shift": 0.65}, []), ({"classes": [4, 5]}, []), ({"shift": 0.65}, ["readouts=[ema]", "average_decay=0.5"])],
    ids=["shift", "new classes", "averaged"],
)
def test_a_distilled_update_is_scored_as_it_is_saved_and_keeps_what_a_blend_does(data, options):
    adopt()
    write("new.npz", **data)
    update("w0", "new.npz", "w1", "steps=60", "strategy=finetune", "lr=0.1", *options)
    distilled, blended = mindgap.repair("w1", "w1b"), mindgap.repair("w1", "w1c", method="blend")
    assert (distilled.verdict, Finished("w1b").summary["repair"]["distilled"]) == ("PASSED", True)
    assert distilled.details["figures"]["new"][0]["value"] >= blended.details["figures"]["new"][0]["value"]
    recorded = [line.after for line in read_predictions(Path("w1b/predictions.csv"))]
    assert mindgap.load("w1b").predict(np.array(read_kept(Path("w1b")).test.inputs)) == recorded
