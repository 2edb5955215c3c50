import os
import random
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from forked import Forked
from helpers import Finished
from weeks import COLOURS, QUIET, adopted, contents, update, write_week

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.kept import read_kept
from mindgap.store.predictions import read_predictions

pytestmark = pytest.mark.usefixtures("no_figures")


def counts(run, step):
    served = (row for row in run.history if row.step == step and row.readout == run.summary["readout"])
    return {row.eval_task: (row.correct, row.total) for row in served}


def test_adopting_trains_nothing_and_scores_every_task():
    run, source = adopted(), Finished("elsewhere")
    assert counts(run, 0) == counts(source, 80)
    assert {row.step for row in run.history} == {0}
    assert run.same_weights(source)
    assert (run.metrics["worst_drop"], run.metrics["final_acc"]) == (None, source.metrics["final_acc"])
    assert all(
        p.before == p.after and Path("weeks", p.row).is_file() for p in read_predictions(run.folder / "predictions.csv")
    )


def test_adopted_data_without_tasks_are_one_task():
    adopted()
    write_week("photos", COLOURS)
    run = mindgap.train([*QUIET, "benchmark=folder", "data.path=photos", "init=w0", "steps=0"])
    assert run.summary["task_names"] == ["photos"]


def test_a_chain_needs_only_its_latest_folder(capsys):
    previous = adopted()
    for gone in ("weeks", "elsewhere"):
        shutil.rmtree(gone)
    for week, classes in enumerate([("cat", "dog", "owl"), ("cat", "eel"), ("dog",)], start=1):
        write_week(f"in/week{week}", classes)
        earlier, untouched = read_predictions(previous.folder / "predictions.csv"), contents(previous.folder)
        run = update(str(previous.folder), f"in/week{week}", f"w{week}", *["steps=60"] * (week == 1))
        assert contents(previous.folder) == untouched
        assert run.summary["steps"] == [0] * (week + 1) + [60]
        start = counts(run, 0)
        assert set(start) == set(range(1, week + 3))
        assert start.items() >= counts(previous, sum(previous.summary["steps"])).items()
        now = read_predictions(run.folder / "predictions.csv")
        assert [p[:4] for p in now[: len(earlier)]] == [(*p[:3], p.after) for p in earlier]
        assert len(read_kept(run.folder).memory.inputs) == 24
        shutil.rmtree(previous.folder)
        shutil.rmtree(f"in/week{week}")
        previous = Finished(run.folder.rename(f"moved{week}"))
    printed = capsys.readouterr()
    assert "New classes: eel." in printed.err
    assert printed.out.count("before update") == 3  # Only the first run knows the accuracy "when learned".
    assert run.summary["task_names"] == ["first", "second", "week1", "week2", "week3"]
    assert (run.summary["strategy"], len(run.summary["lineage"])) == ("steady", 3)
    assert min(run.metrics["final_acc_per_task"]) > 80
    model = mindgap.load(previous.folder)
    assert model.classes == ["cat", "dog", "owl", "eel"]
    assert model.predict(np.array(read_kept(previous.folder).test.inputs)) == [p.after for p in now]


def test_settings_come_from_the_run_unless_given():
    adopted()
    for week in "abc":
        write_week(week)
    first = update("w0", "a", "w1", "strategy=er", "lr=0.02", "steps=3", "repeats=2").summary["config"]
    same = update("w1", "b", "w2", "strategy=er", "batch_size=4").summary["config"]
    other = update("w2", "c", "w3").summary["config"]
    assert (first["batch_size"], same["batch_size"], other["batch_size"]) == (16, 4, 4)
    assert (same["lr"], same["repeats"], other["repeats"], other["model"]["hidden"]) == (0.02, 2, 2, [16])
    assert other["lr"] != 0.02  # that rate was chosen for another strategy


def test_a_protections_setting_is_inherited():
    adopted()
    for week in "ab":
        write_week(week)
    first = update("w0", "a", "w1", "strategy=er", "steps=3", "protect=distillation", "protect.distillation=2")
    second = update("w1", "b", "w2", "strategy=er")
    assert first.summary["config"]["protect"] == second.summary["config"]["protect"] == {"distillation": 2}


def test_learned_data_are_refused_and_repeated_rows_left_out(refusal, capsys):
    adopted()
    shutil.copytree("weeks/second", "again")
    assert "already learned, as the task 'second'" in refusal("update", "w0", "again", "--out", "w1")
    assert not Path("w1").exists()
    write_week("more")
    shutil.copytree("more/cat", "again/fox")
    update("w0", "again", "w1", "steps=2")
    assert "Leaving out" in capsys.readouterr().err
    kept = read_kept(Path("w1"))
    rows = [row.tobytes() for side in (kept.test, kept.memory) for row in side.inputs]
    assert len(set(rows[: len(kept.test.inputs)])) == len(kept.test.inputs)
    assert not set(rows[: len(kept.test.inputs)]) & set(rows[len(kept.test.inputs) :])


def test_bad_input_harms_nothing(refusal, capsys):
    adopted()
    for week in ("good", "broken", "other"):
        write_week(week)
    write_week("shouting", labels={"cat": "CAT"})
    Path("empty").mkdir()
    Path("broken/cat/cat3.png").write_bytes(b"not an image")
    np.savez("vectors.npz", x=np.random.default_rng(0).random((40, 5)), y=np.arange(40) % 2)
    update("w0", "good", "w1", "steps=2")
    before = contents(".")
    for arguments, cause in {
        "w0 empty --out next": "empty",
        "w0 broken --out next": "cat3.png",
        "w0 nowhere --out next": "does not exist",
        "w0 shouting --out next": "may be the model's class 'cat'",
        "w0 vectors.npz --out next": "shape",
        "good other --out next": "is not a run folder",
        "w0 other --out w0": "never changes",
        "w0 other --out w0/next": "never changes",
        "w0 other --out good": "exists",
        "w0 other --out w1 steps=2": "holds another run",
        "w0 good --out w1 steps=3": "holds another run",
        "w0 other --out next model=resnet18": "model: an update takes this from its run",
        "w0 other --out next steps=0": "one whole number",
    }.items():
        assert cause in refusal("update", *arguments.split()), arguments
    update("w0", "good", "w1", "steps=2")
    assert "already made" in capsys.readouterr().err
    assert contents(".") == before
    with Path("w1/kept/test.npy").open("r+b") as file:
        file.truncate(300)
    assert "cut short" in refusal("update", "w1", "other", "--out", "next")


def test_a_sweeps_job_can_be_updated_while_its_data_last(refusal):
    write_week("first")
    write_week("second")
    grid = ["benchmark=folder", "data.path=first", "benchmark.task_count=1", "model=mlp", "steps=30", *QUIET]
    assert run_command(["train", "-m", *grid, "hydra.sweep.dir=grid", "hydra.launcher.n_jobs=1"]) == 0
    (job,) = Path("grid/folder").iterdir()
    assert counts(update(str(job), "second", "w1", "steps=2"), 0)[1] == counts(Finished(job), 30)[1]
    shutil.rmtree("first")
    assert "kept no copies of its examples" in refusal("update", job, "second", "--out", "w2")


def kill_at_rename(fatal):
    replace, calls = os.replace, count()
    os.replace = lambda *paths: signal.raise_signal(signal.SIGKILL) if next(calls) == fatal else replace(*paths)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_update_killed_at_random_moments_ends_as_an_unbroken_one():
    adopted()
    write_week("new", ("cat", "eel"))
    options, before = ["steps=14", "checkpoint_seconds=0"], contents("w0")
    unbroken, draw = update("w0", "new", "whole", *options), random.Random(0)
    moments = [0, *(draw.randrange(2, 6) for _ in range(3)), *draw.sample(range(7, 12), 3)]
    line = "update", "w0", "new", "--out", "w1", *options
    codes = [Forked(*line, prepare=partial(kill_at_rename, fatal)).wait().returncode for fatal in moments]
    assert codes.count(-signal.SIGKILL) >= 5
    resumed = update("w0", "new", "w1", *options)
    for name in ("history.csv", "predictions.csv", "kept/test.npy", "kept/memory.npy"):
        assert (resumed.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()
    assert resumed.same_weights(unbroken)
    assert contents("w0") == before


def test_columns_and_the_cache_are_inherited():
    for week in ("a", "b"):
        write_week(week)
        lines = [
            f"{file.relative_to(week)},{file.parent.name},{'xy'[n % 2]}"
            for n, file in enumerate(Path(week).glob("*/*"))
        ]
        Path(week, "list.csv").write_text("\n".join(["path,animal,label", *lines]))
    mine = ["data.path=a/list.csv", "data.columns={label:animal}", "data.root=mine"]
    mindgap.train([*QUIET, "benchmark=folder", *mine, "steps=1"], folder="w0")
    cached = len(list(Path("mine/cache").iterdir()))
    assert update("w0", "b/list.csv", "w1").summary["classes"] == ["cat", "dog", "owl"]
    assert len(list(Path("mine/cache").iterdir())) > cached


def test_only_typed_dense_steps_have_to_fit_into_the_update(refusal):
    adopted()  # with eval.dense=3
    write_week("week", count=10)
    assert "more than 2 steps" in refusal("update", "w0", "week", "--out", "w1", "steps=2", "eval.dense=3")
    assert {row.step for row in update("w0", "week", "w1", "steps=2").history} == {0, 1, 2}
