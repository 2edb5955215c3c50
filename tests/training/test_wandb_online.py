"""The real W&B client, against a stand-in server."""

import json
import os
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import wandb
from click.testing import CliRunner
from helpers import PLUGINS, Finished, call, write_images
from wandb.cli.cli import cli
from wandb_server import KEY, WandbServer

from mindgap.cli.main import run_command

FAULTY = (*PLUGINS, "loss=faulty", "logger=wandb")


@pytest.fixture
def server(tmp_path):
    """A user who has never logged in, and whose client can reach nothing but this server."""
    wandb.teardown()
    server, home = WandbServer(), tmp_path / "home"
    home.mkdir()
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    own = {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false", "MINDGAP_OFFLINE": ""}
    own |= {"HOME": str(home), "NETRC": str(home / "netrc"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    own |= {f"WANDB_{kind}_DIR": str(home / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    own |= dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy"), server.url)
    with patch.dict(os.environ, kept | own, clear=True):
        yield server
        wandb.teardown()
    server.shutdown()
    server.server_close()
    assert server.strays == []


def type_wandb(*arguments):
    """As in a shell: what lasts is only what the command stored."""
    wandb.teardown()
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    wandb.teardown()


@pytest.fixture
def logged_in(server):
    os.environ["WANDB_API_KEY"] = KEY
    return server


def curve(stored):
    return [(row["_step"], row["acc/task_1"]) for row in stored.history if "acc/task_1" in row]


def true_curve(run):
    return [(row.step, 100 * row.correct / row.total) for row in run.history if row.eval_task == 1]


def offline_runs(run):
    return len(list(run.folder.glob("wandb/offline-run-*")))


def break_at(step, train):
    os.environ["FAULT"] = f"raise {step} 0"
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*FAULTY, folder="run")


@pytest.mark.parametrize("with_host", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_arrives_after_wandb_login(with_host, server, train, capsys):
    type_wandb("login", *["--host", server.url] * with_host, KEY)
    if with_host:
        del os.environ["WANDB_BASE_URL"]
    assert wandb.setup().settings.base_url == server.url
    run = train("logger=wandb", "lr=0.2")
    ((name, stored),) = server.runs.items()
    assert curve(stored) == true_curve(run)
    assert (stored.summary["worst_drop"], stored.summary["status"]) == (run.metrics["worst_drop"], "complete")
    assert (stored.config["lr"], stored.fields["project"], stored.exit_code) == (0.2, "mindgap", 0)
    assert f"/me/mindgap/runs/{name}" in capsys.readouterr().err


def test_without_a_login_nothing_is_sent(server, train, refusal):
    assert offline_runs(train("logger=wandb")) == 1
    assert "not logged in" in refusal("dashboard")
    assert server.requests == []


@pytest.mark.parametrize(
    ("switch", "kept_offline"),
    [
        ("offline", 1),
        ("disabled", 0),
        pytest.param("WANDB_MODE=offline", 1, marks=pytest.mark.slow),
        pytest.param("WANDB_MODE=dryrun", 1, marks=pytest.mark.slow),
        pytest.param("WANDB_MODE=disabled", 0, marks=pytest.mark.slow),
        ("MINDGAP_OFFLINE=1", 1),
    ],
)
def test_uploads_that_are_switched_off_stay_off(switch, kept_offline, logged_in, train, refusal):
    if "=" in switch:
        os.environ.update([switch.split("=")])
    else:
        type_wandb(switch)
    assert offline_runs(train("logger=wandb")) == kept_offline
    assert "out of reach" in refusal("dashboard")
    assert logged_in.requests == []


def test_switching_off_holds_within_one_process(logged_in, train):
    train("logger=wandb")
    os.environ["WANDB_MODE"] = "offline"
    assert offline_runs(train("logger=wandb")) == 1
    del os.environ["WANDB_MODE"]
    assert CliRunner().invoke(cli, ["offline"]).exit_code == 0
    assert offline_runs(train("logger=wandb")) == 1
    assert len(logged_in.runs) == 1


def test_wandb_offline_holds_when_hydra_changes_the_directory(logged_in, train):
    type_wandb("offline")
    assert offline_runs(train("logger=wandb", "hydra.job.chdir=true")) == 1
    assert logged_in.requests == []


def test_own_settings_rank_below_typed_ones_and_above_the_defaults(logged_in, train):
    type_wandb("init", "--project", "from-file", "--entity", "team")
    os.environ |= {"WANDB_NAME": "first try", "WANDB_RUN_GROUP": "week 1"}
    train("logger=wandb")
    os.environ["WANDB_PROJECT"] = "from-variable"
    train("logger=wandb")
    train("logger=wandb", "wandb.project=2025", "wandb.group=typed")
    assert [[run.fields[key] for key in ("project", "entity", "groupName")] for run in logged_in.runs.values()] == [
        ["from-file", "team", "week 1"],
        ["from-variable", "team", "week 1"],
        ["2025", "team", "typed"],
    ]
    assert {run.fields["displayName"] for run in logged_in.runs.values()} == {"first try"}


def test_a_resumed_run_is_one_run_with_each_step_once(logged_in, train):
    break_at(18, train)
    (stored,) = logged_in.runs.values()
    assert (curve(stored)[-1][0], stored.exit_code) == (18, 1)
    run = train(*FAULTY, folder="run")
    assert list(logged_in.runs.values()) == [stored]
    assert (curve(stored), stored.exit_code) == (true_curve(run), 0)


@pytest.mark.parametrize("status", [410, pytest.param(409, marks=pytest.mark.slow)])  # the client retries a 409
def test_a_run_deleted_in_wandb_gets_a_new_id_and_keeps_it(status, logged_in, train):
    logged_in.deleted_status = status
    break_at(15, train)
    logged_in.delete(*logged_in.runs)
    break_at(20, train)
    run = train(*FAULTY, folder="run")
    (stored,) = logged_in.runs.values()
    assert (curve(stored), offline_runs(run)) == (true_curve(run), 0)


@pytest.mark.slow
def test_a_run_made_again_after_both_copies_were_deleted(logged_in, train):
    train("logger=wandb", folder="run").folder.rename("bin")
    logged_in.delete(*logged_in.runs)
    run = train("logger=wandb", folder="run")
    assert list(logged_in.runs) == [run.summary["id"]]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sweep_is_a_group_with_one_run_per_job(workers, logged_in, no_figures):
    overrides = Finished.small("logger=wandb", "seed=0,1", f"hydra.launcher.n_jobs={workers}", "hydra.sweep.dir=grid")
    command = "train", "-m", *overrides
    assert (run_command(list(command)) if workers == 1 else call(*command).returncode) == 0
    runs = [Finished(folder) for folder in Path("grid/rotated_mnist").iterdir()]
    assert {name: curve(s) for name, s in logged_in.runs.items()} == {r.summary["id"]: true_curve(r) for r in runs}
    assert [stored.fields["groupName"] for stored in logged_in.runs.values()] == ["grid", "grid"]


def test_the_callers_own_run_stays_open(logged_in, train):
    with wandb.init(project="mine") as own:
        run = train("logger=wandb")
        own.log({"best": 1})
    assert curve(logged_in.runs[run.summary["id"]]) == true_curve(run)
    assert logged_in.runs[own.id].summary["best"] == 1


def test_a_refused_key_costs_no_run(logged_in, train, refusal, capsys):
    logged_in.accepts_key = False
    assert offline_runs(train("logger=wandb")) == 1
    assert "logs offline" in capsys.readouterr().err
    assert "W&B refused" in refusal("dashboard")


def test_a_team_that_refuses_the_run_costs_no_run(logged_in, train, capsys):
    assert offline_runs(train("logger=wandb", "wandb.entity=strangers")) == 1
    assert "permission denied" in capsys.readouterr().err


@pytest.mark.slow
def test_a_server_that_is_down_costs_no_run(logged_in, train):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert offline_runs(train("logger=wandb")) == 1


def test_dashboard_is_saved(logged_in, capsys):
    assert run_command(["dashboard"]) == 0
    assert "/me/mindgap?nw=" in capsys.readouterr().out
    os.environ |= {"WANDB_PROJECT": "theirs", "WANDB_ENTITY": "team"}
    assert run_command(["dashboard"]) == run_command(["dashboard", "--project", "typed", "--tasks", "7"]) == 0
    places = [(view["entityName"], view["projectName"]) for view in logged_in.views]
    assert places == [("me", "mindgap"), ("team", "theirs"), ("team", "typed")]
    assert "acc/task_7" in json.dumps(json.loads(logged_in.views[-1]["spec"]))


def test_own_data_are_uploaded_only_on_request(logged_in, no_figures):
    write_images(Path("photos"), ["secret", "other"], count=20)
    write_images(Path("week"), ["secret", "other"], count=21, size=9)
    own = [line for line in Finished.small("benchmark=folder", "data.path=photos", "tasks=1") if "logger" not in line]
    assert run_command(["train", *own, "hydra.run.dir=w0"]) == 0
    assert run_command(["update", "w0", "week", "--out", "w1", "steps=2"]) == 0
    assert (logged_in.runs, len(list(Path().glob("w?/wandb/offline-run-*")))) == ({}, 2)
    assert run_command(["train", *own, "logger=wandb", "hydra.run.dir=asked"]) == 0
    (stored,) = logged_in.runs.values()
    assert "photos" in str(stored.fields)
    assert str(Path.cwd()) not in str(stored.fields)


def start_trial(run_id):
    """Sets the variables that `wandb agent` gives to the command of a trial."""
    wandb.teardown()
    os.environ |= {"WANDB_SWEEP_ID": "search", "WANDB_RUN_ID": run_id, "WANDB_PROJECT": "tuning"}


def test_each_trial_of_an_agent_reports_its_metrics_and_no_names(logged_in, no_figures, refusal):
    write_images(Path("photos"), ["secret", "other"], count=20)
    own = [line for line in Finished.small("benchmark=folder", "data.path=photos", "tasks=1") if "logger" not in line]
    for run_id in ("first", "repeated"):  # The second trial has the same settings, so it reuses the first one's run.
        start_trial(run_id)
        assert run_command(["train", *own, "hydra.run.dir=run"]) == 0
        stored = logged_in.runs[run_id]
        assert stored.summary["final_acc"] == stored.history[-1]["final_acc"] == Finished("run").metrics["final_acc"]
        assert (stored.fields["project"], stored.fields["sweep"], stored.exit_code) == ("tuning", "search", 0)
        assert "photos" not in str(stored)
    assert "cannot be a sweep itself" in refusal("train", "-m", "seed=0,1")


def test_a_trial_that_the_caller_has_opened_gets_the_results(logged_in, train):
    start_trial("trial")
    with wandb.init() as trial:
        run = train("logger=wandb")
        trial.log({"own": 1})
    assert list(logged_in.runs) == ["trial"]
    assert logged_in.runs["trial"].summary.items() >= {"own": 1, "final_acc": run.metrics["final_acc"]}.items()
