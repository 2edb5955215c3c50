import os
import subprocess
import sys

import pytest
from helpers import ROOT, Finished, command, write_images

from mindgap.cli.main import run_command
from mindgap.config.composer import Composer
from mindgap.run.grid import expand_sweep

MISTAKES = {
    "omgea=1": "omgea: there is no such setting. Did you mean omega?",
    "+omgea=1": "omgea: there is no such setting",
    "strategy=lrp": "strategy=lrp: must be one of aar,",
    "lr=-1": "lr=-1: must be a number above 0",
    "lr=nan": "lr=nan: must be a number above 0",
    "strategy=lpr omega=-1": "omega=-1: must be a number ≥ 0",
    "strategy=er +omega=1": "omega: none of the chosen options uses this setting",
    "strategy=aar s_min=9 s_max=2": "s_min=9: must be at most s_max=2",
    "tasks=99": "tasks=99: this benchmark has 4 tasks",
    "steps=[5,5]": "steps=[5, 5]: there are 4 tasks",
    "lr=0.1,0.5": "Add -m",
    "-m strategy=er,joint omega=1,2": "omega: none of the chosen options uses this setting",
    "strategy=steady precondition=none omega=1": "omega: none of the chosen options uses this setting",
    "benchmark=folder": "needs data.path",
    "benchmark=clrs": "train_task<k>.txt",
    "benchmark=mini_imagenet": "mini-imagenet-cache-",
    "benchmark=cifar100": "cs.toronto.edu",
    "init=nowhere.pt": "nowhere.pt does not exist",
}


def test_mistakes_get_one_line_before_torch_is_imported():
    script = (
        "import sys; from mindgap.cli.main import run_command\n"
        f"codes = {{run_command(['train', *typed.split()]) for typed in {list(MISTAKES)}}}\n"
        "print(codes, 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "{2} False\n", result.stderr
    for line, expected in zip(result.stderr.splitlines(), MISTAKES.values(), strict=True):
        assert expected in line


def test_the_checkouts_entry_point_shows_help():
    result = subprocess.run([sys.executable, "-m", "src.train", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert "lpr_released" in result.stdout
    assert "memory_size: 2000" in result.stdout


def config(*overrides):
    return Composer().resolve_config(overrides).settings.config


def test_later_settings_win():
    assert config("benchmark=cifar100")["steps"] == 2500
    assert config("strategy=aar", "precondition=lpr_online")["choices"]["precondition"] == "lpr_online"
    domain, classes = config("strategy=steady"), config("strategy=steady", "benchmark=cifar100")
    assert [(c["choices"]["stream"], c["choices"]["loss"]) for c in (domain, classes)] == [
        ("joint", "smoothed"),
        ("replay", "balanced"),
    ]
    typed = config("strategy=steady", "stream=replay", "lr=0.07", "precondition=none")
    assert (typed["choices"]["stream"], typed["lr"]) == ("replay", 0.07)


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        pytest.param("experiment=thesis", 120, marks=pytest.mark.slow),
        ("experiment=thesis seed=0", 24),
        ("experiment=thesis strategy=joint seed=7", 4),
        ("experiment=aar_paper benchmark=cifar100", 12),
        pytest.param("experiment=aar_small", 15, marks=pytest.mark.slow),
        ("experiment=aar_small strategy=angular,finetune", 6),
        ("strategy=joint,lpr omega=0.1,1 seed=range(2)", 6),
    ],
)
def test_sweeps_expand_to_distinct_jobs(overrides, count):
    assert len({job.name for job in expand_sweep(Composer(), overrides.split())}) == count


@pytest.mark.parametrize("name", ["aar_paper", "aar_cifar100", "aar_lite"])
def test_sweeps_of_the_aar_protocol_use_the_chosen_scales(name):
    jobs = expand_sweep(
        Composer(), [f"experiment={name}", "benchmark=cifar100", "seed=0", "strategy=angular,aar,steady"]
    )
    angular, aar, steady = (job.resolved_config.settings.loss for job in jobs)
    assert (angular["scale"], aar["s_min"], aar["s_max"]) == (5, 5, 10)
    assert steady["scale"] == 10  # its own


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml")])
def test_every_named_sweep_composes_and_has_a_make_target(name):
    assert expand_sweep(Composer(), [f"experiment={name}", "seed=0"])
    assert subprocess.run(["make", "-n", name], cwd=ROOT, capture_output=True).returncode == 0


def test_paths_work_as_typed(tmp_path, monkeypatch, train):
    write_images(tmp_path / "my data, é=1 [x]", ["a,b", "ü=2"])
    monkeypatch.setenv("HOME", str(tmp_path))
    for number, path in enumerate(["my data, é=1 [x]", "~/my data, é=1 [x]"]):
        run = train("benchmark=folder", f"data.path={path}", "tasks=1", folder=tmp_path / f"out, é={number}")
        assert run.summary["classes"] == ["a,b", "ü=2"]


def test_sample_is_announced_and_refused_by_paper_sweeps(tmp_path, train, capsys, refusal):
    run = train(f"data.root={tmp_path / 'empty'}")
    captured = capsys.readouterr()
    assert (run.summary["benchmark"], run.history[0].total) == ("rotated_mnist_sample", 1000)
    assert "SAMPLE" in captured.out
    assert "For the full set" in captured.err
    assert "sample is refused" in refusal("train", "experiment=thesis", "seed=0", "lr=1", f"data.root={tmp_path}/empty")


def test_config_that_hydra_would_ignore(tmp_path, refusal):
    (tmp_path / "mine" / "loss").mkdir(parents=True)
    (tmp_path / "mine" / "loss" / "ace.yaml").touch()
    assert "name of a built-in config" in refusal("train", "--config-dir", "mine")


def test_inspect(tmp_path, capsys):
    assert run_command(["inspect", *Finished.small("benchmark=split_mnist"), "-o", "picture.png"]) == 0
    assert "2 (50/20), 3 (50/20)" in capsys.readouterr().out
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_a_windows_console_that_lacks_some_letters(tmp_path):
    write_images(tmp_path / "data", ["ħund", "고양이"], count=20)
    inspect = command("inspect", "benchmark=folder", "data.path=data")
    for console, arguments in (("cp932", command("train", "--help")), ("cp1252", inspect)):
        result = subprocess.run(arguments, capture_output=True, env=os.environ | {"PYTHONIOENCODING": console})
        assert result.returncode == 0, result.stderr
