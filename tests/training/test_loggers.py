"""Lightning's loggers, read back with their own tools."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import PLUGINS, Finished
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import mindgap

FAULTY = (*PLUGINS, "loss=faulty", "lr=0.05")


def true_curve(run):
    rows = [row for row in run.history if (row.eval_task, row.readout) == (1, run.summary["readout"])]
    return np.array([(row.step, 100 * row.correct / row.total) for row in rows])


def read_tensorboard(folder):
    events = EventAccumulator(str(folder / "logs" / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    start = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    return scalars, {key: getattr(value, value.WhichOneof("kind")) for key, value in start.hparams.items()}


def read_csv(folder):
    newest = max((folder / "logs" / "csv").iterdir())
    table = pd.read_csv(newest / "metrics.csv", index_col="step")
    scalars = {name: list(column.dropna().items()) for name, column in table.items()}
    return scalars, yaml.safe_load((newest / "hparams.yaml").read_text())


@pytest.mark.parametrize("first_logger", [None, "same", "none"], ids=["unbroken", "resumed", "added on resuming"])
@pytest.mark.parametrize(("logger", "read"), [("tensorboard", read_tensorboard), ("csv", read_csv)])
def test_curves_metrics_and_settings_arrive(logger, read, first_logger, train, monkeypatch, capsys):
    if first_logger:
        monkeypatch.setenv("FAULT", "raise 18 0")
        with pytest.raises(RuntimeError, match="user's loss"):
            train(*FAULTY, f"logger={logger if first_logger == 'same' else 'none'}", folder="run")
    run = train(*FAULTY, f"logger={logger}", folder="run")
    assert ("Resuming from step 12" in capsys.readouterr().err) == bool(first_logger)
    scalars, settings = read(run.folder)
    assert np.array(scalars["acc/task_1"]) == pytest.approx(true_curve(run))
    assert len(scalars["train/loss"]) == len(true_curve(run))
    for name in ("worst_drop", "final_acc"):
        assert scalars[name] == [(24, pytest.approx(run.metrics[name]))]
    assert (settings["lr"], settings["strategy"], scalars["diverged"]) == (0.05, "joint", [(24, 0)])


class Unruly(CSVLogger):
    """Draws from every random stream, and fails in the method that is named."""

    def __init__(self, save_dir, fails_in, token=None):
        super().__init__(save_dir)
        self.fails_in = fails_in
        self._enter("init")

    def _enter(self, method):
        torch.rand(1), np.random.rand(), random.random()
        if method == self.fails_in:
            raise ConnectionError("the server is down")

    def log_hyperparams(self, params):
        self._enter("log_hyperparams")
        super().log_hyperparams(params)

    def log_metrics(self, metrics, step=None):
        self._enter("log_metrics")
        super().log_metrics(metrics, step)

    def finalize(self, status):
        self._enter("finalize")


def own_logger(text):
    Path("conf/logger").mkdir(parents=True, exist_ok=True)
    Path("conf/logger/mine.yaml").write_text(text)
    return "--config-dir", "conf", "logger=mine"


def test_no_logger_stops_or_changes_a_run(train, capsys, monkeypatch):
    monkeypatch.setattr("helpers.Unruly", Unruly, raising=False)
    monkeypatch.syspath_prepend(PLUGINS[1])
    with_dropout = "model._target_=faults.Net"
    alone = train(with_dropout)
    own = own_logger("_target_: helpers.Unruly\nfails_in: nowhere\ntoken: a secret\n")
    for method in ("init", "log_hyperparams", "log_metrics", "finalize", "nowhere"):
        run = train(with_dropout, *own, f"logger.fails_in={method}")
        assert capsys.readouterr().err.count("Unruly failed (the server is down)") == (method != "nowhere")
        assert run.same_weights(alone)
    (settings,) = run.folder.glob("logs/*/*/hparams.yaml")
    assert "a secret" not in settings.read_text()
    assert mindgap.load(run.folder).classes == run.summary["classes"]


def test_own_file_may_choose_the_folder(train):
    text = "# @package _global_\nlogger:\n  _target_: lightning.pytorch.loggers.CSVLogger\n  save_dir: elsewhere\n"
    run = train(*own_logger(text))
    assert (len(list(Path("elsewhere").rglob("metrics.csv"))), (run.folder / "logs").exists()) == (1, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("_target_: lightning.pytorch.loggers.CSVLoger", "CSVLoger"),
        ("_target_: lightning.pytorch.loggers.CSVLogger\nnmae: x", "nmae"),
        ("_target_: torch.nn.Identity", "not a Lightning logger"),
        ("csv:\n  _target_: lightning.pytorch.loggers.CSVLogger", "needs a _target_"),
    ],
)
def test_a_mistake_in_the_file_is_refused(text, words, refusal):
    assert words in refusal("train", *Finished.small(*own_logger(text)), "hydra.run.dir=run")
