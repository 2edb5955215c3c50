"""What the third release stored still opens whole."""

import io
import json
from pathlib import Path

import format3_cases as cases
import numpy as np
import pandas as pd
import pytest
import torch
from format2_cases import OwnLoop
from helpers import Finished
from release_cases import queries
from stored import contents, run, train, with_the_defaults_of_format_3

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.folder import RunFolder

FORMAT = 3
pytestmark = pytest.mark.usefixtures("released")


def test_models_load_and_predict_the_same(expected):
    for name, scores in expected["scores"].items():
        model = mindgap.load(f"runs/{name}")
        np.testing.assert_allclose(model(torch.from_numpy(queries(model.shape))).detach(), scores, rtol=1e-4, atol=1e-5)


def test_finished_runs_keep_their_metrics():
    for path in Path("runs").glob("*/summary.json"):
        opened = RunFolder(path.parent).summary()["by_readout"]
        for metrics in opened.values():  # These two are newer, and come from the history.
            changes = np.subtract(metrics["final_acc_per_task"], metrics["task_end_acc"])[:-1]
            assert metrics.pop("bwt") == (pytest.approx(changes.mean()) if len(changes) else None)
            assert metrics.pop("avg_inc_acc") > 0
        assert opened == json.loads(path.read_text())["by_readout"]


def test_a_finished_run_in_a_folder_that_the_user_names_is_reused_untouched(capsys):
    before, exact = contents("runs"), [name for name in cases.FINISHED if name != "screened"]
    for name in exact:
        train(with_the_defaults_of_format_3(cases.FINISHED[name]), f"runs/{name}")
    run(f"update {cases.UPDATES['w1']} --out runs/w1")
    assert capsys.readouterr().err.count("already made") == len(exact) + 1
    assert contents("runs") == before


def test_a_screened_run_says_so_and_is_made_again():
    assert "screening" in RunFolder(Path("runs/screened")).summary()["notes"][-1]
    train(with_the_defaults_of_format_3(cases.SCREENED), "runs/screened")
    assert Finished("runs/screened").summary["eval_path"] == "plain"
    assert Finished("runs/screened/superseded/1").summary["eval_path"] == "screened"


@pytest.mark.parametrize("name", cases.STOPPED)
def test_a_stopped_run_goes_on_with_its_own_defaults(name, expected, capsys):
    train(cases.STOPPED[name].replace(" eval.exact=false", ""), f"runs/{name}")
    assert "Resuming from step" in capsys.readouterr().err
    outcome = expected["outcomes"][name]
    history, then = pd.read_csv(f"runs/{name}/history.csv"), pd.read_csv(io.StringIO(outcome["history"]))
    # The release also evaluated for as long as a fall went on. Its fixed schedule is what remains.
    dense = 5 if name == "stopped_screened" else 20
    assert set(history["step"]) == {50, *range(60, 61 + dense), 100, 120}
    then = then[then["step"].isin(history["step"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(history.drop(columns="correct"), then.drop(columns="correct"))
    assert ((history["correct"] - then["correct"]).abs() <= np.maximum(2, then["total"] / 150)).all()
    saved = torch.load(f"runs/{name}/model.pt")
    for key in ("state_dict", "live_state_dict"):
        np.testing.assert_allclose(saved[key]["head.weight"], outcome[key], atol=5e-4)


def test_a_stopped_run_on_the_papers_benchmark_keeps_its_width():
    train(cases.CIFAR, "cifar_run")
    assert Finished("cifar_run").weights["head.weight"].shape == (100, 8 * 20)


def test_under_its_default_name_a_stopped_run_goes_on_and_a_finished_one_is_searched_anew(capsys):
    before = contents("outputs/rotated_mnist")
    run(f"train {cases.UNNAMED['stopped']}")
    assert "Resuming from step" in capsys.readouterr().err
    run(f"train {cases.UNNAMED['finished']}")
    assert sorted("search" in Finished(path).summary for path in Path("outputs/rotated_mnist").iterdir()) == [0, 1]
    assert before.items() <= contents("outputs/rotated_mnist").items()


def test_runs_that_followed_a_fall_are_not_pooled_with_a_fixed_schedule(capsys):
    run(f"train {cases.SWEEP.replace('seed=0,1', 'seed=1')} eval.search=false")
    assert "of which 1 to run" in capsys.readouterr().err
    assert sorted(mindgap.report_tables("sweep")["runs"]["benchmark"].value_counts()) == [1, 2]


def test_a_run_with_a_fixed_schedule_pools_with_a_new_seed():
    train(f"{with_the_defaults_of_format_3(cases.FINISHED['fixed'])} seed=1", "new")
    assert set(mindgap.report_tables("runs/fixed", "new")["summary"]["n"]) == {2}


def test_everything_is_reported():
    runs = mindgap.report_tables("runs", "sweep", "watched", "outputs")["runs"]
    assert runs["run"].nunique() == len(list(Path().rglob("summary.json")))
    assert "search" not in set(runs["minima"])


def test_a_chain_is_checked_and_goes_on_with_the_search():
    then = json.loads(Path("runs/w1/check.json").read_text())
    run_command(["check", "runs/w1"])
    now = json.loads(Path("runs/w1/check.json").read_text())["limits"]
    assert now.keys() == then["limits"].keys()
    for name, limit in then["limits"].items():
        assert now[name]["interval"] == pytest.approx(limit.pop("interval"), rel=1e-12)
        assert now[name].items() >= limit.items()
    run("update runs/w1 week2 --out runs/w2 steps=14 data.root=data")
    assert "search" in Finished("runs/w2").summary


def test_an_export_is_adopted():
    data = f"{cases.IMAGES.replace('photos', 'week3')} model=resnet18 model.width=2"
    train(f"{data} init=exports/w1.safetensors steps=0 data.unseen=true", "adopted")
    rows = pd.read_csv("adopted/predictions.csv")
    assert rows["after"].tolist() == mindgap.load("runs/w1").predict([f"week3/{row}" for row in rows["row"]])


def test_a_watcher_goes_on_in_the_middle_of_its_task(expected):
    loop, saved = OwnLoop(), torch.load("loop.pt")
    watcher = mindgap.Watcher(loop.model, loop.sets, "again", served=loop.stabilizer.served)
    for name, owner in {"model": loop.model, "stabilizer": loop.stabilizer, "watcher": watcher}.items():
        owner.load_state_dict(saved[name])
    loop.train(1, 35, watcher.step)
    watcher.end_task()
    history, then = pd.read_csv("again/history.csv"), pd.read_csv(io.StringIO(expected["watched"]))
    assert set(history["step"]) == {*range(21), 40}
    assert np.abs(history.values[:, 4] - then[then["step"].isin(history["step"])].values[:, 4]).max() <= 1
    assert "search" not in watcher.summary
