import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from forked import Forked
from helpers import PLUGINS, Finished, call

from mindgap.cli.main import run_command

FAULTY = [*PLUGINS, "loss=faulty", "hydra.launcher.n_jobs=2"]


def arguments(*overrides):
    return ["train", "-m", *Finished.small(*overrides), "hydra.sweep.dir=grid"]


def sweep(*overrides):
    return run_command(arguments(*overrides, "hydra.launcher.n_jobs=1"))


def finished():
    """When each job ended, by seed."""
    return {json.loads(p.read_text())["seed"]: p.stat().st_mtime_ns for p in Path("grid").glob("*/*/summary.json")}


def failures():
    return pd.read_csv("grid/report/problems.csv").query("status == 'failed'")


def started(fault, *overrides):
    """A sweep in a process group of its own, once its job has reached the fault."""
    process = Forked(*arguments(*overrides), env={"FAULT": fault})
    deadline = time.monotonic() + 200
    while not list(Path().glob("fault-*")):
        assert process.poll() is None, process.said
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return process


def test_a_wider_sweep_does_only_what_is_missing(no_figures, capsys):
    assert sweep("seed=0,1") == 0
    before = finished()
    assert sweep("seed=0,1,2") == 0
    assert finished().items() > before.items()
    assert "3/3 done, 0 running, 0 failed" in capsys.readouterr().err
    assert pd.read_csv("grid/report/runs.csv")["seed"].tolist() == [0, 1, 2]


def test_a_failed_job_is_named_and_the_others_finish(no_figures, monkeypatch):
    monkeypatch.setenv("FAULT", "raise 3 0")
    assert sweep(*PLUGINS, "loss=faulty", "seed=0,1") == 1
    ((name, status, detail),) = failures().values
    assert ("seed0" in name, status, detail) == (True, "failed", "RuntimeError: a bug in the user's loss")
    assert set(finished()) == {1}
    assert sweep(*PLUGINS, "loss=faulty", "seed=0,1") == 0
    assert set(finished()) == {0, 1}
    assert "user&#39;s loss" not in Path("grid/report/report.html").read_text("utf-8")


def test_changed_code_or_data_is_not_reused(no_figures, tmp_path, digits, capsys):
    (tmp_path / "mine" / "loss").mkdir(parents=True)
    (tmp_path / "mine" / "loss" / "edited.yaml").write_text("_target_: edited_loss.Mine")
    (tmp_path / "mine" / "edited_loss.py").write_text("import edited_helper, mindgap\nclass Mine(mindgap.Loss): ...")
    (tmp_path / "mine" / "edited_helper.py").write_text("WEIGHT = 1")
    shutil.copytree(digits / "MNIST" / "raw", tmp_path / "data")
    labels = tmp_path / "data" / "train-labels-idx1-ubyte"
    changes = {
        "your code": lambda: (tmp_path / "mine" / "edited_helper.py").write_text("WEIGHT = 2"),
        "the data": lambda: labels.write_bytes(labels.read_bytes()[:-1] + b"\0"),
    }
    options = "--config-dir", "mine", "loss=edited", "data.path=data"
    assert sweep(*options) == 0
    for cause, change in changes.items():
        before = finished()
        change()
        assert sweep(*options) == 0
        assert finished() != before
        assert f"because {cause} changed" in capsys.readouterr().err
    assert len(list(Path("grid").glob("*/*/superseded/*/summary.json"))) == 2
    assert len(pd.read_csv("grid/report/runs.csv")) == 1


def test_another_version_is_reused_with_a_notice(no_figures, monkeypatch, capsys):
    sweep()
    before = finished()
    monkeypatch.setattr("mindgap.run.fingerprints.hash_mindgap_code", lambda: "other")
    assert (sweep(), finished()) == (0, before)
    assert "another version of mindgap" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_that_are_new_interpreters_find_the_users_code():
    result = call(*arguments(*FAULTY, "seed=0,1", "tasks=1"))
    assert (result.returncode, set(finished())) == (0, {0, 1}), result.stderr


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_worker_that_always_dies_fails_alone(forks, no_figures, monkeypatch):
    monkeypatch.setenv("FAULT", "die 15 1")
    line = arguments(*FAULTY, "seed=0,1,2")
    assert (Forked(*line).wait() if forks else call(*line)).returncode == 1
    assert set(finished()) == {0, 2}
    assert ["seed1" in name for name in failures()["run"]] == [True]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_goes_on(number, train, capsys):
    process = started("wait 15 2", *FAULTY, "seed=0,1,2")
    os.killpg(process.pid, number)
    assert process.wait().returncode == (130 if number == signal.SIGINT else -number), process.said
    before = finished()
    assert before
    assert 2 not in before
    assert sweep(*PLUGINS, "loss=faulty", "seed=0,1,2") == 0
    assert finished().items() > before.items()
    assert f"Resuming from step {16 if number == signal.SIGINT else 12}." in capsys.readouterr().err
    (resumed,) = Path("grid").glob("*/*seed2*")
    assert Finished(resumed).history == train("seed=2").history


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_to_a_sweep_gives_its_exit_code(workers):
    line = arguments(*PLUGINS, "loss=faulty", "seed=0", f"hydra.launcher.n_jobs={workers}")
    process = Forked(*line, env={"FAULT": "SIGTERM 3 0"}).wait()
    assert process.returncode == 143, process.said
    assert len(list(Path("grid").glob("*/*/checkpoint.pt"))) == 1


@pytest.mark.slow
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="needs a Slurm cluster, named by $SLURM_CONF")
@pytest.mark.parametrize("preempt", [["scontrol", "requeue"], ["scancel", "--signal=USR2"]], ids=["requeue", "warning"])
def test_preempted_slurm_job_is_requeued_and_resumes(preempt, train):
    slurm = "hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1"
    process = started("wait 15 0", *PLUGINS, "loss=faulty", "seed=0", *slurm)
    job = subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()[0]
    subprocess.run([*preempt, job], check=True)
    while process.poll() is None:  # Slurm holds a requeued job back for two minutes
        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True)
        time.sleep(2)
    assert process.returncode == 0, process.said
    assert "Resuming from step 16." in "".join(log.read_text() for log in Path("grid").rglob("*_log.err"))
    (resumed,) = Path("grid").glob("*/*seed0*")
    assert Finished(resumed).history == train().history
