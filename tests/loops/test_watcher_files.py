"""A Watcher's arguments, and the folder that it shares with its user."""

import json
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.folder import ALL_RUN_FILES, MEASUREMENT_FILES, RunFolder

TEST_SET = torch.eye(4), torch.arange(4)
pytestmark = pytest.mark.usefixtures("no_figures")


def watch(folder="run", meanwhile=lambda: None, **options):
    watcher = mindgap.Watcher(nn.Linear(4, 4), [TEST_SET, TEST_SET], folder, **options)
    for _ in range(2):
        watcher.step()
        watcher.end_task()
        meanwhile, _ = lambda: None, meanwhile()
    return watcher.summary


@dataclass
class Options:
    root: Path = Path("data")


def test_settings_are_made_plain():
    given = {"path": Path("a"), "lr": np.float32(0.5), "sizes": (np.int64(1), torch.tensor(2)), "clip": float("inf")}
    given |= {"args": Namespace(fast=np.True_), "node": OmegaConf.create({"a": [1], "b": "${a}"}), "own": Options()}
    given |= {"dtype": torch.float32, "layer": nn.ReLU, "data": "mnist"}
    summary = watch(config=given, seed=np.int64(3), every=np.int32(5))
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert summary["config"] == {
        **{"path": "a", "lr": 0.5, "sizes": [1, 2], "clip": "Infinity", "args": {"fast": True}},
        **{"node": {"a": [1], "b": [1]}, "own": {"root": "data"}, "dtype": "torch.float32", "data": "mnist"},
        **{
            "layer": "torch.nn.modules.activation.ReLU",
            "seed": 3,
            "eval": {"every": 5, "dense": 10, "search": True, "search_budget": 1},
        },
    }


def test_a_seed_in_the_config_alone_is_pointed_out():
    with pytest.warns(UserWarning, match="Pass seed="):
        watch(config={"seed": 4})


@pytest.mark.parametrize("make", [lambda *a, **k: mindgap.Watcher(nn.Linear(4, 4), *a, **k), mindgap.WatcherCallback])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": 0.5}, "seed=0.5"),
        ({"seed": None}, "seed=None"),
        ({"name": ""}, "name=''"),
        ({"name": 3}, "name=3"),
        ({"every": 0}, "every ≥ 1"),
        ({"config": "fast"}, "config='fast'"),
        ({"config": {"net": nn.ReLU()}}, "holds a ReLU"),
    ],
)
def test_bad_options_are_refused_at_once(make, options, words):
    with pytest.raises(mindgap.UserError, match=words):
        make([TEST_SET], "run", **options)
    assert not Path("run").exists()


def test_only_a_callback_chooses_a_name_for_none():
    with pytest.raises(mindgap.UserError, match="name=None"):
        mindgap.Watcher(nn.Linear(4, 4), [TEST_SET], "run", name=None)
    assert not Path("run").exists()
    assert mindgap.WatcherCallback([TEST_SET], "run", name=None)._watcher_arguments["name"] == "custom"


@pytest.mark.parametrize(
    ("test_sets", "words"),
    [
        ([], "at least one"),
        (DataLoader(TensorDataset(*TEST_SET)), "a list"),
        ({"input": TEST_SET[0], "labels": TEST_SET[1]}, "a list"),
        ([TEST_SET, iter([TEST_SET])], "generator"),
        ([TEST_SET, (torch.eye(4), torch.arange(3))], "Test set 2: There are 4 inputs but 3 labels"),
        ([TEST_SET, TensorDataset(*TEST_SET)], "Test set 2: These are single examples"),
        ([TEST_SET, [{"input": torch.eye(4)}]], "Test set 2: A batch has no labels"),
        ([TEST_SET, (torch.empty(0, 4), torch.empty(0))], "Test set 2: It is empty"),
    ],
)
def test_bad_test_sets_are_refused_at_once(test_sets, words):
    with pytest.raises(mindgap.UserError, match=words):
        mindgap.Watcher(nn.Linear(4, 4), test_sets, "run")


@pytest.mark.parametrize("when", ["before", "meanwhile", "between two runs"])
def test_a_users_file_stays_as_it_is(when):
    for name in ALL_RUN_FILES:
        if name.endswith(".png") and when == "between two runs":
            continue  # the user would have replaced the Watcher's own figure
        folder = Path(f"with {name}")
        folder.mkdir()

        def save(path=folder / name):
            path.write_text("mine")

        if when == "between two runs":
            watch(folder)
        if when == "meanwhile":
            watch(folder, save)
            (summary,) = (path for path in folder.rglob("summary.json") if path.read_text() != "mine")
            assert len(RunFolder(summary.parent).history()) == 3
        elif save() or name in {"run.json", *MEASUREMENT_FILES} - {"predictions.csv"}:
            with pytest.raises(mindgap.UserError, match="not written by a Watcher"):
                watch(folder)
        else:
            assert watch(folder)["steps"] == [1, 1]
        assert (folder / name).read_text() == "mine"


def test_its_own_earlier_run_is_kept_and_a_trained_run_is_refused(train):
    watch(seed=1)
    watch(seed=2)
    assert [RunFolder(Path(path)).summary()["seed"] for path in ("run/superseded/1", "run")] == [1, 2]
    assert Path("run/superseded/1/predictions.csv").exists()
    with pytest.raises(mindgap.UserError, match="not written by a Watcher"):
        watch(train().folder)


def test_a_check_moves_with_its_run():
    watch()
    run_command(["check", "run"])
    watch()
    names = "check.json", "check.md", "check.html", "verdict.json"
    assert [(Path("run", name).exists(), Path("run/superseded/1", name).exists()) for name in names] == [
        (False, True)
    ] * 4


def test_two_watchers_at_once_keep_both_results():
    watch(seed=1, meanwhile=lambda: watch(seed=2))
    assert [RunFolder(Path(path)).summary()["seed"] for path in ("run/watcher-1", "run")] == [1, 2]
