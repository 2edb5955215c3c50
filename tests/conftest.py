import os

os.environ["MINDGAP_OFFLINE"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the same here and in child processes, so that their results agree to the bit

import gc
from pathlib import Path

import pytest
from helpers import Finished, write_idx
from hypothesis import settings

from mindgap.cli.main import run_command
from mindgap.data.readers.mnist import load_mnist_sample

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
FULL_DATA = os.environ.get("MINDGAP_DATA")


def pytest_collection_finish():
    gc.freeze()  # every test's collections would otherwise search all the libraries that any test imports


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A data root with 500 + 200 real digits in MNIST's files."""
    root, sample = tmp_path_factory.mktemp("digits"), load_mnist_sample("")
    train, test = (~sample.is_test).nonzero()[0][::8], sample.is_test.nonzero()[0][::5]
    write_idx(root / "MNIST" / "raw", *((sample.inputs[rows, 0], sample.labels[rows]) for rows in (train, test)))
    return root


@pytest.fixture
def full_data():
    if not FULL_DATA or not (Path(FULL_DATA) / "MNIST").exists():
        pytest.skip("needs the full MNIST in $MINDGAP_DATA")
    return FULL_DATA


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, digits):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINDGAP_DATA", str(digits))
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".wandb"))


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than a small run."""
    from mindgap.report.plots.style import save

    def save_if_drawn(figure, *paths, **options):  # a module that is first imported under the patch keeps it for good
        if figure is not None:
            save(figure, *paths, **options)

    monkeypatch.setattr("mindgap.report.plots.accuracy_figure", lambda *_: None)
    monkeypatch.setattr("mindgap.report.plots.measures_figure", lambda *_: None)
    monkeypatch.setattr("mindgap.report.plots.save", save_if_drawn)
    monkeypatch.setattr("mindgap.report.write.figures", lambda _: [])


@pytest.fixture
def train(tmp_path, no_figures):
    """Runs `mindgap train` in this process, small unless the overrides say otherwise."""
    count = 0

    def run(*overrides, folder=None):
        nonlocal count
        count += 1
        folder = folder or tmp_path / f"run{count}"
        assert run_command(["train", *Finished.small(*overrides), f"hydra.run.dir={folder}"]) == 0
        return Finished(folder)

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that has to be refused, and returns its one line."""

    def run(*arguments):
        capsys.readouterr()
        assert run_command([str(argument) for argument in arguments]) == 2
        message = capsys.readouterr().err
        assert "Traceback" not in message
        assert "Error executing job" not in message
        return message.splitlines()[-1]

    return run
