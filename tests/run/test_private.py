"""Users' rows and names stay theirs, whatever the names are."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from helpers import Finished, write_images

import mindgap
from mindgap.cli.main import run_command
from mindgap.report.plots.style import save
from mindgap.support.files import read_csv, write_csv

OWN = ["benchmark=folder", "data.path=photos", "data.root=root", "benchmark.task_count=1", "tasks=1"]


def test_copies_of_rows_are_readable_by_the_user_alone(train, monkeypatch):
    monkeypatch.setattr("mindgap.run.preview.save", save)
    write_images(Path("photos"), ["a", "b"], count=20)
    write_images(Path("week"), ["a", "c"], count=21, size=9)
    train(*OWN, f"init={train(*OWN).folder}", "steps=0", folder="w0")
    assert run_command(["update", "w0", "week", "--out", "w1", "steps=2", "data.root=root"]) == 0
    run_command(["check", "w1"])
    assert run_command(["inspect", *Finished.small(*OWN), "-o", "examples.png"]) == 0
    copies = [*Path().glob("w?/kept/*"), *Path("root/cache").glob("[!.]*"), Path("w1/check.html"), Path("examples.png")]
    assert len(copies) == 12
    assert [str(path) for path in copies if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("name", ["${x}", "a\\${oc.env:HOME}", "é=,'[", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_any_folder_can_hold_data_and_runs(name, no_figures, monkeypatch):
    write_images(Path(name, "photos"), ["a", "b"], count=20)
    write_images(Path(name, "week"), ["a", "c"], count=21, size=9)
    first = mindgap.train(Finished.small(*OWN, f"data.path={name}/photos"), f"{name}/w0")
    assert json.loads((first.folder / "summary.json").read_text())["config"]["data"]["path"].endswith(f"{name}/photos")
    assert run_command(["update", f"{name}/w0", f"{name}/week", "--out", f"{name}/w1", "steps=2"]) == 0
    assert run_command(["train", *Finished.small(*OWN, f"data.path={name}/photos"), f"hydra.run.dir={name}/w2"]) == 0
    assert Path(name, "w2", "summary.json").exists()
    monkeypatch.chdir(name)
    assert run_command(["train", "-m", *Finished.small(*OWN), "hydra.launcher.n_jobs=1"]) == 0
    assert len(pd.read_csv("multirun/sweep/report/runs.csv")) == 1


def test_any_text_comes_back_from_a_csv_file():
    rows = [["a\rb", "c\nd"], ["e\r\n", '"f",']]
    write_csv(Path("rows.csv"), ["x", "y"], rows)
    assert read_csv(Path("rows.csv"), ["x", "y"], list) == rows
    assert Path("rows.csv").read_bytes().startswith(b"x,y\n")


def test_a_name_from_hugging_face_points_to_the_loops(refusal):
    for name in ("distilbert/distilgpt2", "bert-base-uncased"):
        assert "TrainerWatcher" in refusal("train", f"model={name}")
