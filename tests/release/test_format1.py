"""What the first release stored still opens whole, and its settings still give its results."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Finished
from release_cases import CURVES, FINISHED, OWN_STRATEGY, STOPPED, SWEEP, queries
from stored import assert_outcome, assert_trains_again, contents, run, train, with_the_defaults_of_format_3

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.folder import RunFolder

FORMAT = 1
pytestmark = pytest.mark.usefixtures("released")


def skip_unless_same_torchvision():
    if Finished("runs/adopted").summary["versions"]["torchvision"] != version("torchvision"):
        pytest.skip("its model's code is torchvision's, so another version counts as changed code")


def follow_the_changelog():
    file, text = Path("mine/strategy/old_paths.yaml"), OWN_STRATEGY.replace("strategies.LPR", "strategies.LPRStrategy")
    text = text.replace("parts.networks", "models.networks").replace("parts.preconditioners", "methods.lpr.transforms")
    file.write_text(text.replace("mindgap.parts.", "mindgap.methods.").replace("mindgap.core.", "mindgap.methods."))


def upgraded(line):
    """With the changelog's upgrade steps."""
    if "strategy=steady benchmark=split_mnist" in line:
        return f"{line} parts=none"
    return with_the_defaults_of_format_3(line)


# Each strategy has a curve in the quick suite.
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("rotated" in n)) for n in CURVES])
def test_curves(name, expected):
    train(upgraded(CURVES[name]), "new")
    assert_outcome("new", expected["outcomes"][name], "resnet" in CURVES[name])


@pytest.mark.parametrize("name", FINISHED)
def test_a_model_loads_and_predicts_the_same(name, expected):
    model = mindgap.load(f"runs/{name}")
    scores = model(torch.from_numpy(queries(model.shape))).detach()
    np.testing.assert_allclose(scores, expected["scores"][name], rtol=1e-4, atol=1e-5)


def test_a_run_whose_gradients_were_wrong_says_so():
    assert "gradients wrong" in RunFolder(Path("runs/images")).summary()["notes"][-1]


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_trains_again_and_keeps_its_old_files(name, capsys):
    follow_the_changelog()
    assert_trains_again(FINISHED[name], f"runs/{name}", capsys)


@pytest.mark.parametrize("change", ["lr=0.2", "strategy=lpr_released", "seed=1"])
def test_another_command_does_not_replace_a_finished_run(change, refusal):
    before = contents("runs/lpr")
    assert "holds another run" in refusal("train", *FINISHED["lpr"].split(), change, "hydra.run.dir=runs/lpr")
    assert contents("runs/lpr") == before


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes(name, expected, capsys):
    train(STOPPED[name], f"runs/{name}")
    assert "Resuming from step" in capsys.readouterr().err
    assert_outcome(f"runs/{name}", expected["outcomes"][name], "resnet" in STOPPED[name])


def test_a_sweep_trains_again_and_counts_each_seed_once(capsys):
    assert run_command(["train", *SWEEP.split()]) == 0
    assert "of which 4 to run" in capsys.readouterr().err
    assert len(list(Path("sweep").glob("*/*/superseded/1/summary.json"))) == 4
    assert mindgap.report_tables("sweep")["runs"]["setting"].value_counts().tolist() == [2, 2]


def test_a_run_is_found_under_its_old_name_after_its_data_moved(capsys):
    skip_unless_same_torchvision()
    Path("outputs/folder").mkdir(parents=True)
    Path("runs/adopted").rename("outputs/folder/er_lr0.1_seed0_00000000")
    Path("vectors.npz").rename("moved.npz")
    assert run_command(["train", *FINISHED["adopted"].replace("vectors.npz", "moved.npz").split()]) == 0
    assert "er_lr0.1_seed0_00000000/superseded/1" in capsys.readouterr().err
    assert len(list(Path("outputs/folder").iterdir())) == 1


def test_a_run_that_goes_on_keeps_the_releases_test_rows():
    train(f"{FINISHED['images']} init=runs/images steps=[0,2]", "next")
    old, new = (pd.read_csv(f"{folder}/history.csv") for folder in ("runs/images", "next"))
    first_task = "eval_task == 1 and readout == 'head'"
    assert new.query(first_task).iloc[0, -2:].tolist() == old.query(first_task).iloc[-1, -2:].tolist()
    assert mindgap.load("next").classes == mindgap.load("runs/images").classes


def test_a_users_file_trains_as_it_did():
    follow_the_changelog()
    train(FINISHED["own_yaml"], "new")
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{f}/scalars.csv") for f in ("new", "runs/own_yaml")), rtol=1e-3)


def test_reports_pool_old_runs_with_new_ones():
    assert run_command(["train", *SWEEP.replace("seed=0,1", "seed=2").split()]) == 0
    assert mindgap.report_tables("sweep")["runs"]["setting"].value_counts().tolist() == [3, 3]
    assert run_command(["report", "runs", "sweep", "watched", "--out", "all"]) == 0
    assert pd.read_csv("all/runs.csv")["run"].nunique() == len(FINISHED) + 6 + 1


def test_metrics_that_came_later_are_taken_from_the_history():
    train(FINISHED["lpr"], "new")
    old, new = (RunFolder(Path(folder)).summary()["metrics"] for folder in ("runs/lpr", "new"))
    assert old["worst_drop_per_task"][:-1] == pytest.approx(new["worst_drop_per_task"][:-1], abs=0.7)
    assert old["transient_drop"] == pytest.approx(new["transient_drop"], abs=0.7)


def test_a_run_is_checked_and_updated():
    assert run_command(["check", "runs/images", "--max-drop", "100"]) == 1  # it collapsed
    wide = ["check", "runs/adopted", "--min-new", "off", "--max-drop", "100", "--max-total-drop", "100"]
    assert (run_command(wide), run_command([*wide, "--max-class-drop", "off", "--max-flips", "off"])) == (3, 0)
    summary = Path("runs/images/summary.json")  # it kept no rows, so its data have to be where they were
    summary.write_text(summary.read_text().replace("/moved", Path.cwd().as_posix()))
    run("update runs/images week1 --out next steps=2 data.root=data")
    before = Finished("next").metrics["task_end_acc"][:-1]
    assert before == Finished("runs/images").metrics["final_acc_per_task"]
