"""Hydra's flags and features work as in any Hydra app."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import PLUGINS, ROOT, Finished
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from mindgap.cli.main import run_command
from mindgap.config.command_line import read_command_line
from mindgap.config.composer import Composer
from mindgap.config.groups import GROUPS
from mindgap.run.grid import expand_sweep

pytestmark = pytest.mark.usefixtures("no_figures")
LOCAL = ["-m", "hydra.launcher.n_jobs=1", "hydra.sweep.dir=grid"]
CALLBACK = """
from pathlib import Path
from hydra.experimental.callback import Callback

class Note(Callback):
    def on_job_end(self, config, job_return, **_):
        with Path("statuses").open("a") as file:
            print(config.seed, job_return.status.name, file=file)
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def request(*arguments, **places):
    composer, overrides, _ = read_command_line(arguments, **places)
    return composer.resolve_config(overrides)


def jobs(*arguments, **places):
    return [job.resolved_config for job in expand_sweep(*read_command_line(arguments, multirun=True, **places)[:2])]


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--info defaults", "strategy/joint"),
        ("--info searchpath", "conf"),
        ("--hydra-help", "hydra/launcher"),
        ("--cfg job -p eval eval.dense=7", "dense: 7"),
        ("--cfg job --resolve -p loss strategy=aar", "s_min: 2"),
        ("--cfg hydra -p hydra.launcher hydra/launcher=slurm", "mem_gb"),
        ("-sc install=bash", "hydra_bash_completion"),
    ],
)
def test_questions(flags, shown, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    assert run_command(["train", *flags.split()]) == 0
    assert shown in capsys.readouterr().out


def test_completion(monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", "mindgap train strategy=lpr_")
    assert run_command(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == ["strategy=lpr_online", "strategy=lpr_released"]


def test_what_is_unsupported_is_refused_by_name(refusal):
    assert "--experimental-rerun" in refusal("train", "--experimental-rerun", "config.pickle")
    assert "~lr: this setting cannot be removed" in refusal("train", "~lr")
    assert "hydra.runtime.output_dir" in refusal("train", "steps=1", "data.path=${hydra:runtime.output_dir}")


def test_a_setting_of_another_model_names_that_model(refusal):
    assert "It belongs to model=mlp." in refusal("train", "model=resnet18", "model.hidden=[8]")


def test_interpolations_and_deletions(monkeypatch, tmp_path):
    monkeypatch.setenv("LR", "0.25")
    lines = "lr=${oc.env:LR}", "omega=${oc.env:LR}", "data.root=${hydra:runtime.cwd}/sets", "~optimizer.momentum"
    settings = request("strategy=lpr", *lines).settings
    assert (settings.lr, settings.precondition["omega"], settings.data.root) == (0.25, 0.25, str(tmp_path / "sets"))
    assert "momentum" not in settings.optimizer


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_a_primary_config_of_ones_own(flag, train):
    write("mine/study.yaml", "defaults: [config, {override strategy: steady}, _self_]\nlr: 0.07\nseed: 5")
    summary = train(flag, "mine", "--config-name", "study").summary
    assert (summary["strategy"], summary["seed"], summary["config"]["lr"]) == ("steady", 5, 0.07)


def test_searchpath(tmp_path):
    write("extra/loss/sharp.yaml", "_target_: mindgap.methods.losses.AngularLoss\nscale: 3")
    assert request(f"hydra.searchpath=[file://{tmp_path}/extra]", "loss=sharp").settings.loss["scale"] == 3


def test_globs_and_sweeper_params():
    assert [job.settings.choices["strategy"] for job in jobs("strategy=glob(lpr*)")] == [
        "lpr",
        "lpr_online",
        "lpr_released",
    ]
    assert [job.settings.lr for job in jobs("+hydra.sweeper.params={lr:'0.1,0.2'}")] == [0.1, 0.2]


def test_presets_are_announced_and_explicit_settings_win(train, capsys):
    write("mine/experiment/slow.yaml", "# @package _global_\ndefaults: [{override /stream: replay}]\nlr: 0.02")
    (named,) = jobs("experiment=slow", "strategy=steady", config_dir="mine")
    assert (named.settings.lr, named.settings.choices["stream"], named.settings.omega) == (0.02, "replay", 10)
    assert "lr=1" in train("strategy=steady").summary["presets"]
    assert "steady chose stream=joint" in capsys.readouterr().err


def test_a_request_counts_as_chosen_only_what_the_user_chose():
    assert Composer().resolve_config(["strategy=lpr", "lr=0.2"]).explicit_keys == ["lr", "strategy"]


def test_a_runs_hydra_files_and_log(train, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    write(
        "talking.py", "import logging, mindgap\nclass Loss(mindgap.Loss):\n def setup(self, _): logging.info('hello')"
    )
    run = train("lr=0.2", "loss._target_=talking.Loss", "hydra/job_logging=default", "hydra.job.chdir=true")
    assert "hello" in (run.folder / "mindgap.log").read_text()
    assert yaml.safe_load((run.folder / ".hydra" / "config.yaml").read_text())["lr"] == 0.2
    assert "lr=0.2" in yaml.safe_load((run.folder / ".hydra" / "overrides.yaml").read_text())


def test_callbacks_see_each_jobs_status(monkeypatch, refusal):
    write("noting.py", CALLBACK)
    monkeypatch.setenv("FAULT", "raise 3 1")
    callback = "+hydra.callbacks.note._target_=noting.Note"
    assert run_command(["train", *LOCAL, *Finished.small(*PLUGINS, "loss=faulty", "seed=0,1", callback)]) == 1
    refusal("train", *Finished.small("seed=2", "model=resnet18", "strategy=lpr_released", callback))
    assert Path("statuses").read_text().splitlines() == ["0 COMPLETED", "1 FAILED", "2 FAILED"]
    (summary,) = Path("grid").glob("*/*/summary.json")
    assert json.loads(summary.read_text())["seed"] == 0


@pytest.mark.parametrize("group", GROUPS)
def test_files_are_merged_as_hydra_merges_them(group):
    app = Composer(ROOT / "examples" / "plugins").app
    options = app.options(group)
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for line in (f"{group}={option}" for option in {*options[:1], *options[-2:]}):
            theirs = compose("config", [line, f"hydra.searchpath=[file://{ROOT}/examples/plugins]"])
            assert app.compose((line,)).values == OmegaConf.to_container(theirs), line


def test_an_edited_built_in_file_counts_at_once(tmp_path, monkeypatch):
    conf = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    monkeypatch.setattr("mindgap.config.composer.config_dir", lambda: conf)
    assert request("strategy=lpr").settings.omega == 0.01
    file = conf / "precondition" / "lpr.yaml"
    file.write_text(file.read_text("utf-8").replace("0.01", "0.02"), "utf-8")
    assert request("strategy=lpr").settings.omega == 0.02


def test_each_job_of_a_sweep_has_its_own_hydra_files():
    assert run_command(["train", *LOCAL, *Finished.small("strategy=steady", "seed=0,1", "steps=2")]) == 0
    for seed, folder in enumerate(sorted(Path("grid").glob("*/*/.hydra"))):
        config = yaml.safe_load((folder / "config.yaml").read_text())
        assert (config["seed"], config["lr"]) == (seed, 1)
        assert f"seed={seed}" in yaml.safe_load((folder / "overrides.yaml").read_text())
