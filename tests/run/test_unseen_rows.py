"""No row that a model was trained on is ever scored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Finished, write_images
from PIL import Image

from mindgap.cli.main import run_command

OWN = ["benchmark=folder", "benchmark.task_count=1", "tasks=1", "strategy=finetune"]
ROWS = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
LABELS = np.arange(400) % 2


def write(name, train, test=None):
    """Rows by their numbers. Without `test`, the file has no split."""
    rows = np.array([*train, *(test or ())])
    split = {"split": np.where(np.arange(len(rows)) < len(train), "train", "test")} if test else {}
    np.savez(name, x=ROWS[rows], y=LABELS[rows], **split)
    return rows


def scored(run, rows):
    table = pd.read_csv(run.folder / "predictions.csv")
    return set(rows[table["row"][table["task"] == table["task"].max()].astype(int)].tolist())


def test_test_rows_that_are_also_training_rows_are_left_out(train, refusal):
    rows = write("data.npz", range(100), range(90, 130))
    assert scored(train(*OWN, "data.path=data.npz"), rows) == set(range(100, 130))
    write("same.npz", range(100), range(20))
    assert "all 20 test examples" in refusal("train", *Finished.small(*OWN, "data.path=same.npz"))


@pytest.mark.parametrize("more", [[], ["init_classes=[]"], ["steps=0"]], ids=str)
def test_a_checkpoint_needs_test_rows_or_the_users_word(more, train, refusal):
    write("data.npz", range(200))
    saved = torch.load(train(*OWN, "data.path=data.npz").folder / "model.pt")
    torch.save({key: saved[key] for key in ("state_dict", "classes")}, "deployed.pt")
    adopting = [*OWN, "init=deployed.pt", *more]
    assert "data.unseen=true" in refusal("train", *Finished.small(*adopting, "data.path=data.npz"))
    train(*adopting, "data.path=data.npz", "data.unseen=true")
    write("split.npz", range(200), range(200, 240))
    train(*adopting, "data.path=split.npz")
    assert "data.validation" in refusal(
        "train", *Finished.small(*adopting, "data.path=split.npz", "data.validation=.2")
    )


def test_a_model_that_loads_itself_is_no_exception(refusal):
    write("data.npz", range(200))
    model = "model._target_=torch.nn.Linear", "+model.in_features=6", "+model.out_features=2"
    assert "data.unseen=true" in refusal("train", *Finished.small(*OWN, *model, "data.path=data.npz", "steps=0"))


@pytest.mark.parametrize("remembers", [True, False])
def test_a_run_that_goes_on_scores_none_of_the_earlier_training_rows(remembers, train):
    write("first.npz", range(150), range(150, 200))
    first = train(*OWN, "data.path=first.npz")
    if not remembers:
        (first.folder / "trained_rows.npy").unlink()
    rows = write("grown.npz", range(300))
    second = train(*OWN, "data.path=grown.npz", f"init={first.folder}")
    assert len(found := scored(second, rows)) > 15
    assert min(found) >= 150
    rows = write("third.npz", range(300, 350), [*range(300), *range(350, 400)])
    assert scored(train(*OWN, "data.path=third.npz", f"init={second.folder}"), rows) == found | set(range(350, 400))


def test_a_run_whose_rows_are_unknown_counts_as_a_checkpoint(train, refusal):
    write("first.npz", range(150), range(150, 200))
    first = train(*OWN, "data.path=first.npz")
    (first.folder / "trained_rows.npy").unlink()
    Path("first.npz").unlink()
    write("grown.npz", range(300))
    assert "data.unseen" in refusal("train", *Finished.small(*OWN, "data.path=grown.npz", f"init={first.folder}"))


def test_an_update_remembers_more_rows_than_it_keeps(train):
    write("first.npz", range(150), range(150, 200))
    first = train(*OWN, "data.path=first.npz", "memory_size=10")
    rows = write("grown.npz", range(400))
    assert run_command(["update", str(first.folder), "grown.npz", "--out", "next", "steps=2"]) == 0
    assert min(scored(Finished("next"), rows)) >= 200


def test_a_papers_set_keeps_its_rows_but_validates_on_none_that_were_trained_on(train, refusal):
    first = train()
    assert train(f"init={first.folder}").history[0].total == 200
    assert "data.validation" in refusal("train", *Finished.small(f"init={first.folder}", "data.validation=0.1"))
    tuned = train("data.validation=0.1")
    train(f"init={tuned.folder}", "data.validation=0.1")


def test_only_adoptions_and_updates_keep_rows(train):
    write("data.npz", range(200))
    ordinary = train(*OWN, "data.path=data.npz")
    assert not (ordinary.folder / "kept").exists()
    adopted = train(*OWN, "data.path=data.npz", f"init={ordinary.folder}", "steps=0")
    shutil.move("data.npz", "gone.npz")
    write("new.npz", range(200, 400))
    assert run_command(["update", str(adopted.folder), "new.npz", "--out", "next", "steps=2"]) == 0
    assert np.load("next/kept/test.npy").shape[1:] == (6,)


def test_the_users_word_holds_only_for_the_data_that_it_was_given_for(train, refusal):
    write("trained.npz", range(200))
    saved = torch.load(train(*OWN, "data.path=trained.npz").folder / "model.pt")
    torch.save({key: saved[key] for key in ("state_dict", "classes")}, "deployed.pt")
    write("fresh.npz", range(200, 400))
    adopted = train(*OWN, "init=deployed.pt", "steps=0", "data.path=fresh.npz", "data.unseen=true")
    assert "data.unseen" in refusal("train", *Finished.small(*OWN, "data.path=trained.npz", f"init={adopted.folder}"))


def test_images_that_come_again_as_arrays_are_not_taken_for_new(train, refusal):
    files = sorted(write_images(Path("photos"), ["0", "1"], count=30).glob("*/*.png"))
    first = train(*OWN, "data.path=photos")
    np.savez("same.npz", x=[np.asarray(Image.open(f)) for f in files], y=[int(f.parent.name) for f in files])
    assert "data.unseen" in refusal("train", *Finished.small(*OWN, "data.path=same.npz", f"init={first.folder}"))


def test_an_update_refuses_trained_rows_of_which_its_chain_knows_only_some(train, refusal):
    write("first.npz", range(150), range(150, 200))
    first = train(*OWN, "data.path=first.npz", "memory_size=40")
    (first.folder / "trained_rows.npy").unlink()
    write("grown.npz", range(400))
    assert "did not record all of their training examples" in refusal(
        "update", first.folder, "grown.npz", "--out", "next", "steps=2"
    )
    write("fixed.npz", range(200, 400), range(150, 200))
    assert "needs some of its own" in refusal("update", first.folder, "fixed.npz", "--out", "next", "steps=2")
