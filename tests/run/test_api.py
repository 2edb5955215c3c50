import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from helpers import PLUGINS, Finished
from hydra import compose, initialize_config_dir

import mindgap

pytestmark = pytest.mark.usefixtures("no_figures")


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic
    return handlers, generators, flags, torch.get_num_threads(), dict(os.environ), list(sys.path), os.getcwd()


def test_it_writes_what_the_command_writes_and_reuses_it(train, tmp_path, capsys):
    overrides = Finished.small("strategy=lpr", "lr=0.5", "omega=0.01")
    run, command = mindgap.train(overrides, folder="my run, é=1"), train("strategy=lpr", "lr=0.5", "omega=0.01")
    assert run.folder == tmp_path / "my run, é=1"
    assert (run.folder / "history.csv").read_bytes() == (command.folder / "history.csv").read_bytes()
    assert run.metrics == command.metrics
    assert mindgap.train(overrides, folder=command.folder).summary["id"] == command.summary["id"]
    assert "already made" in capsys.readouterr().err
    assert mindgap.train(overrides).folder.parent == tmp_path / "outputs" / "rotated_mnist"


def test_the_callers_process_is_left_as_it_was(tmp_path):
    (tmp_path / "theirs.yaml").write_text("value: 1")
    with initialize_config_dir(str(tmp_path), version_base=None):
        before = process_state()
        mindgap.train(Finished.small("threads=2", "strategy=steady", "loss=faulty"), config_dir=PLUGINS[1])
        with pytest.raises(mindgap.UserError, match="lr=-1"):
            mindgap.train(["lr=-1"])
        assert process_state() == before
        assert compose("theirs").value == 1


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_the_callers_new_tf32_settings_survive(request):
    for holder in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):
        request.addfinalizer(partial(setattr, holder, "fp32_precision", holder.fp32_precision))
        holder.fp32_precision = "tf32"
    assert mindgap.train(Finished.small()).summary["tf32"] is False
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_ctrl_c_saves_and_then_reaches_the_caller(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "SIGINT 5 0")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mindgap.train(Finished.small("loss=faulty"), config_dir=PLUGINS[1])
    finally:
        signal.signal(signal.SIGINT, previous)
    mindgap.train(Finished.small("loss=faulty"), config_dir=PLUGINS[1])
    assert "Resuming from step 6." in capsys.readouterr().err


@pytest.mark.parametrize("overrides", ["lr=0.5", ["-m", "lr=1"], ["experiment=quick"], ["lr=0.1,0.5"]])
def test_what_is_not_one_run_is_refused(overrides):
    with pytest.raises(mindgap.UserError, match=r"list of strings|sweep"):
        mindgap.train(overrides)
