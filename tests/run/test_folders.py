"""A run knows its own folder again, and never replaces what is not its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PLUGINS, Finished, write_images
from hypothesis import given
from hypothesis import strategies as st

import mindgap
from mindgap.store.folder import ALL_RUN_FILES, RunFolder
from mindgap.support.files import escape_formula, unescape_formula

pytestmark = pytest.mark.usefixtures("no_figures")
OWN = Finished.small("benchmark=folder", "tasks=1", "steps=2")


def test_moved_data_keep_their_run_and_other_data_get_another():
    write_images(Path("here"), ["a", "b"], count=20)
    first = mindgap.train([*OWN, "data.path=here"])
    Path("here").rename("there")
    assert mindgap.train([*OWN, "data.path=there"]) == first
    assert mindgap.train([*OWN, "data.path=there"], folder=first.folder) == first
    write_images(Path("other"), ["a", "c"], count=20)
    assert mindgap.train([*OWN, "data.path=other"]).folder != first.folder
    with pytest.raises(mindgap.UserError, match=r"data\.path was"):
        mindgap.train([*OWN, "data.path=other"], folder=first.folder)


def test_a_probe_belongs_to_the_same_run():
    plain = mindgap.train(Finished.small("strategy=er"))
    probed = mindgap.train(Finished.small("strategy=er", "probes=norms"))
    assert (probed.folder, probed.metrics) == (plain.folder, plain.metrics)
    assert (probed.folder / "probes" / "norms.csv").exists()
    assert mindgap.train(Finished.small("strategy=er")) == probed


@pytest.mark.parametrize("name", sorted(set(ALL_RUN_FILES) - {"wandb", "logs"}))
def test_a_users_file_is_never_replaced(name, refusal):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    assert name in refusal("train", *Finished.small(), "hydra.run.dir=mine")
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {name: "mine"}


def test_a_run_does_not_start_from_its_own_result(train, refusal):
    first = train()
    second = train(f"init={first.folder}")
    before = (second.folder / "model.pt").read_bytes()
    refusal("train", *Finished.small(), f"init={second.folder}", f"hydra.run.dir={second.folder}")
    assert (second.folder / "model.pt").read_bytes() == before


def test_a_checkpoint_that_cannot_be_trusted_is_refused(train, refusal, monkeypatch):
    monkeypatch.setenv("FAULT", "raise 15 0")
    options = [*PLUGINS, "strategy=steady", "loss=faulty", "optimizer=momentum", "lr=0.01"]
    with pytest.raises(RuntimeError):
        train(*options, folder="stopped")
    saved = torch.load("stopped/checkpoint.pt")
    without_matrices = {key: value for key, value in saved["strategy"].items() if not key.startswith("precondition")}
    damages = {
        "no run.json": lambda: Path("copy/run.json").unlink(),
        "lacks the state of optimizer": lambda: torch.save(saved | {"optimizer": None}, "copy/checkpoint.pt"),
        "precondition": lambda: torch.save(saved | {"strategy": without_matrices}, "copy/checkpoint.pt"),
        "Delete it": lambda: Path("copy/checkpoint.pt").write_bytes(Path("stopped/checkpoint.pt").read_bytes()[:5000]),
    }
    for cause, damage in damages.items():
        shutil.copytree("stopped", "copy", dirs_exist_ok=True)
        damage()
        assert cause in refusal("train", *Finished.small(*options), "hydra.run.dir=copy")


def test_a_history_cut_anywhere_is_noticed(train, refusal):
    run = train("eval.dense=2")
    path = run.folder / "history.csv"
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(mindgap.UserError, match=r"cut short|missing"):
            RunFolder(run.folder).history()
    assert "cut short" in refusal("train", *Finished.small("eval.dense=2"), f"hydra.run.dir={run.folder}")


def test_users_data_are_scored_exactly(train):
    labels = np.arange(10_000) % 2
    np.savez("rows", x_train=np.eye(2)[labels[:40]], y_train=labels[:40], x_test=np.eye(2)[labels] / 2, y_test=labels)
    assert train("benchmark=folder", "data.path=rows.npz", "tasks=1").summary["eval_path"] == "plain"


def test_a_lone_row_under_batchnorm_is_refused_before_training(refusal):
    labels = np.array([0] * 9 + [1])
    np.savez("rows", x_train=np.eye(2)[labels], y_train=labels, x_test=np.eye(2) / 2, y_test=[0, 1])
    model = [*PLUGINS, "model._target_=faults.Net", "+model.inputs=2", "strategy=finetune", "benchmark.task_count=2"]
    assert "one training example" in refusal("train", *Finished.small(*model, "benchmark=folder", "data.path=rows.npz"))


@given(st.text("'=+-@\t1.a", max_size=5))
def test_text_survives_as_a_cell(text):
    assert unescape_formula(escape_formula(text)) == text
    assert not escape_formula(text).startswith(("=", "+", "@", "\t"))
