"""What the second release stored still opens whole."""

import json
from functools import partial
from pathlib import Path

import format2_cases as cases
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Finished
from release_cases import queries
from stored import assert_outcome, assert_trains_again, contents, run, train

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.migrations import upgrade_description
from mindgap.training.callbacks.checkpoint import Checkpoints

FORMAT = 2
pytestmark = pytest.mark.usefixtures("released")


def test_models_load_and_answer_the_same(expected):
    for name, scores in expected["scores"].items():
        model = mindgap.load(f"runs/{name}")
        np.testing.assert_allclose(model(torch.from_numpy(queries(model.shape))).detach(), scores, rtol=1e-4, atol=1e-5)
        if name in expected["answers"]:
            assert model.predict(sorted(Path("oblong2").glob("*/*.png"))) == expected["answers"][name]


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_finished_run_trains_again_and_keeps_its_old_files(name, capsys):
    assert_trains_again(cases.FINISHED[name], f"runs/{name}", capsys)


def test_a_finished_run_gets_the_current_evaluation_schedule(capsys):
    summary = Path("runs/vectors/summary.json")
    stored = json.loads(summary.read_text())
    stored["explicit"].remove("eval.dense")  # so its schedule was the default one
    summary.write_text(json.dumps(stored))
    assert_trains_again(cases.FINISHED["vectors"].replace("eval.dense=2", ""), "runs/vectors", capsys)
    assert "search" in Finished("runs/vectors").summary


def test_a_finished_update_is_never_replaced(refusal):
    before = contents("runs")
    for name, line in cases.UPDATES.items():
        assert "too old to reuse" in refusal("update", *line.split(), "--out", f"runs/{name}")
    assert contents("runs") == before


@pytest.mark.parametrize("name", [*cases.STOPPED, "stopped_update"])
def test_a_stopped_run_goes_on_with_its_own_settings(name, expected, capsys):
    if name in cases.STOPPED:
        train(cases.STOPPED[name], f"runs/{name}")
    else:
        run(f"update {cases.STOPPED_UPDATE} --out runs/{name}")
    assert "Resuming from step" in capsys.readouterr().err
    assert_outcome(f"runs/{name}", expected["outcomes"][name], resnet=False)


def test_a_stopped_single_pass_goes_on_with_the_recipe_that_it_had(capsys):
    train(cases.SINGLE_PASS, "single_pass")
    assert "Resuming from step" in capsys.readouterr().err
    config = json.loads(Path("single_pass/summary.json").read_text())["config"]
    assert (config["choices"]["loss"], config["parts"], config["optimizer"]["spread"]) == ("balanced", {}, None)


@pytest.mark.parametrize(
    ("masked", "optimizer", "head", "averaged", "fault"),
    [
        (True, "muon", "linear", False, "Muon's weight decay"),
        (True, "sgd", "cosine", True, "averaged cosine head"),
        (True, "sgd", "cosine", False, None),
        (True, "sgd", "linear", True, None),
        (False, "muon", "cosine", True, None),
    ],
)
def test_a_run_that_masked_classes_is_marked_if_a_fix_would_change_it(masked, optimizer, head, averaged, fault):
    stored = json.loads(Path("runs/single_pass/summary.json").read_text()) | {"head": head}
    config = stored["config"]
    config["mask_unseen"], config["choices"]["optimizer"] = masked, optimizer
    config["readouts"]["ncm"]["averaged"] = averaged
    found = upgrade_description(stored, lambda _: [])["fingerprints"].get("fault")
    assert fault in found if fault else found is None


def test_it_keeps_them_when_it_is_stopped_again(expected, monkeypatch):
    line, observe = (
        f"train {cases.STOPPED['stopped_with_sgd']} hydra.run.dir=runs/stopped_with_sgd",
        Checkpoints.observe,
    )
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "observe", lambda self, step: (self._on_signal(15, None), observe(self, step)))
        run(line, 128 + 15)
    run(line)
    assert_outcome("runs/stopped_with_sgd", expected["outcomes"]["stopped_with_sgd"], resnet=False)


def test_runs_are_found_under_the_names_that_they_got(expected, capsys):
    folders = sorted(Path("outputs").glob("*/*"))
    for line in cases.UNNAMED.values():
        run(f"train {line}")
    said = capsys.readouterr().err
    assert ("too old to reuse" in said, "Resuming from step" in said) == (True, True)
    assert sorted(Path("outputs").glob("*/*")) == folders
    assert_outcome(folders[1], expected["outcomes"]["unnamed"], resnet=False)


def test_a_sweep_pools_with_new_seeds(capsys):
    run(f"train {cases.SWEEP.replace('seed=0,1', 'seed=2')}")
    assert "of which 2 to run" in capsys.readouterr().err
    assert set(mindgap.report_tables("sweep")["summary"]["n"]) == {3}


def test_checks_give_the_figures_that_they_gave():
    for name in cases.UPDATES:
        then = json.loads(Path(f"runs/{name}/check.json").read_text())
        assert run_command(["check", f"runs/{name}"]) in (0, 1, 3)
        now = json.loads(Path(f"runs/{name}/check.json").read_text())
        assert {k: v["value"] for k, v in then["limits"].items()} == {
            k: now["limits"][k]["value"] for k in then["limits"]
        }
        assert bool(now["explanation"]) == (not all(limit["passed"] for limit in now["limits"].values()))


@pytest.mark.parametrize(("parent", "data"), [("w2", "week3"), ("vit1", "oblong2")])
def test_a_chain_goes_on_from_what_it_served(parent, data):
    run(f"update runs/{parent} {data} --out runs/next steps=2 data.root=data")
    old, new = (pd.read_csv(f"runs/{name}/predictions.csv") for name in (parent, "next"))
    assert new["before"][: len(old)].tolist() == old["after"].tolist()
    assert Finished("runs/next").summary["lineage"][-1] == Finished(f"runs/{parent}").summary["id"]


def test_everything_is_reported():
    tables = mindgap.report_tables("runs", "sweep", "watched", "outputs")
    frames = [frame for name, frame in tables.items() if name.endswith("timeline")]
    assert sorted(len(frame) for frame in frames) == [2, 3]
    assert tables["runs"]["run"].nunique() == len(list(Path().rglob("summary.json")))
    assert set(tables["problems"]["status"]) <= {"unfinished", "collapsed"}


def test_a_watchers_folder_is_checked_and_pools_with_a_new_one(monkeypatch):
    run("check watched --max-drop 100 --max-flips 100 --max-class-drop 100 --max-total-drop 100")
    monkeypatch.setattr(mindgap, "Watcher", partial(mindgap.Watcher, search=False))  # the upgrade step
    cases.OwnLoop().watch("again", seed=1)
    assert set(mindgap.report_tables("watched", "again")["summary"]["n"]) == {2}


def test_a_stabilizer_goes_on_in_the_middle_of_its_task(expected):
    loop, saved = cases.OwnLoop(), torch.load("stabilizer.pt")
    loop.model.load_state_dict(saved["model"])
    loop.stabilizer.load_state_dict(saved["stabilizer"])
    loop.train(1, 20)
    np.testing.assert_allclose(loop.served_scores(), expected["served"], rtol=1e-3, atol=1e-4)


def test_an_export_is_adopted_with_the_runs_answers():
    data = cases.RESNET.replace("photos", "week3")
    train(f"{data} init=exports/w2.safetensors steps=0 data.unseen=true", "adopted")
    rows = pd.read_csv("adopted/predictions.csv")
    assert rows["after"].tolist() == mindgap.load("runs/w2").predict([f"week3/{row}" for row in rows["row"]])


def test_a_run_is_exported_as_it_was():
    from safetensors.torch import load_file

    run("export runs/vit1 --out new.safetensors --force")
    torch.testing.assert_close(load_file("new.safetensors"), load_file("exports/vit.safetensors"))
