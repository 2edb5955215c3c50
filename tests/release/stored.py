"""Running commands on what a release stored, and comparing with what it got."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.folder import RunFolder
from mindgap.store.migrations import FORMAT


def run(line, code=0):
    assert run_command(line.split()) == code


def train(line, folder):
    run(f"train {line} hydra.run.dir={folder}")


def with_the_defaults_of_format_3(line):
    """The command after the upgrade steps of version 0.4."""
    line = line.replace("eval.follow=false", "eval.search=false").replace(" eval.exact=false", "")
    if "strategy=ncm" in line:
        line += " readouts.ncm.normalize=false"
    if "ema_ncm" in line:
        line += " readouts.ema_ncm.normalize=false"
    if "strategy=aar" in line:
        line += " s_min=10 s_max=20 class_weight_length=null"
    if "strategy=angular" in line:
        line += " scale=10 class_weight_length=null"
    return line


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_trains_again(line, folder, capsys):
    """The command trains in a finished run's folder, keeps the old files, and is then reused like any other."""
    folder = Path(folder)
    summary = folder / "summary.json"  # the archives' runs say that their inputs were in /moved
    summary.write_text(summary.read_text().replace("/moved", Path.cwd().as_posix()))
    before = contents(folder)
    train(line, folder)
    assert "too old to reuse" in capsys.readouterr().err
    assert RunFolder(folder).summary()["format"] == FORMAT
    old_folder = folder / "superseded" / "1"
    assert contents(old_folder) == {old_folder / path.relative_to(folder): data for path, data in before.items()}
    assert mindgap.load(old_folder, trust=True).classes == mindgap.load(folder, trust=True).classes
    train(line, folder)
    assert "already made" in capsys.readouterr().err


def assert_outcome(folder, outcome, resnet):
    """Another CPU rounds otherwise, which can move a close call. It moves losses and weights far less than a fault.

    The tiny ResNets amplify rounding step by step, and their scores nearly tie. So their counts are not compared, nor
    is anything after step 30."""
    room, last = (20, 30) if resnet else (1, np.inf)
    history, then = pd.read_csv(f"{folder}/history.csv"), pd.read_csv(io.StringIO(outcome["history"]))
    pd.testing.assert_frame_equal(history.drop(columns="correct"), then.drop(columns="correct"))
    assert resnet or (history["correct"] - then["correct"]).abs().max() <= 2
    scalars = (pd.read_csv(file) for file in (f"{folder}/scalars.csv", io.StringIO(outcome["scalars"])))
    pd.testing.assert_frame_equal(*(frame[frame["step"] <= last] for frame in scalars), rtol=1e-3 * room, atol=1e-5)
    if history["step"].max() <= last:
        saved = torch.load(f"{folder}/model.pt")
        for key in ("state_dict", "live_state_dict"):
            np.testing.assert_allclose(saved[key]["head.weight"], outcome[key], atol=5e-4 * room)
