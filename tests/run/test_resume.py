"""Real processes and real signals: no interruption loses or changes a result."""

import contextlib
import pkgutil
import signal
import time

import pytest
from forked import Forked
from helpers import PLUGINS, Finished, call

from mindgap.cli.main import main
from mindgap.store.folder import RunFolder
from mindgap.support.termination import raise_on_sigterm

# A memory, a preconditioner, a schedule, an average, momentum, dropout and a probe all have state to lose.
STATEFUL = [*PLUGINS, "strategy=steady", "stream=replay", "loss=faulty", "refresh=5", "optimizer=momentum", "lr=0.02"]
STATEFUL += ["model._target_=faults.Net", "tasks=3", "eval.every=4", "probes=cka", "readouts=[ema,ncm]"]


def broken(fault, *overrides):
    return Forked("train", *Finished.small(*STATEFUL, *overrides), "hydra.run.dir=run", env={"FAULT": fault}).wait()


@pytest.mark.parametrize(
    ("fault", "code", "resumes_from"),
    [
        ("SIGTERM 16 0", 128 + signal.SIGTERM, 17),
        pytest.param("SIGINT 11 0", 128 + signal.SIGINT, 12, marks=pytest.mark.slow),
        pytest.param("SIGKILL 18 0", -signal.SIGKILL, 12, marks=pytest.mark.slow),
        ("saving 18 0", -signal.SIGKILL, 12),
        ("full 18 0", 1, 12),
    ],
)
def test_resumed_run_equals_an_unbroken_one(fault, code, resumes_from, train, tmp_path, capsys):
    result = broken(fault)
    assert result.returncode == code, result.said
    assert "Traceback" not in result.said
    assert not (tmp_path / "run" / "summary.json").exists()
    resumed = train(*STATEFUL, folder=tmp_path / "run")
    assert f"Resuming from step {resumes_from}." in capsys.readouterr().err
    unbroken = train(*STATEFUL)
    for name in ("history.csv", "scalars.csv"):
        assert (resumed.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()
    assert resumed.same_weights(unbroken)
    assert not list(resumed.folder.glob("*checkpoint*"))


def test_checkpoints_by_time(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "raise 7 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*STATEFUL, "checkpoint_seconds=0", folder=tmp_path / "run")
    train(*STATEFUL, folder=tmp_path / "run")
    assert "Resuming from step 7." in capsys.readouterr().err


def test_another_lr_is_refused_and_a_finished_run_reused(train, refusal, capsys):
    run = train("lr=0.1")
    assert "lr was 0.1, and is now 0.2" in refusal("train", *Finished.small("lr=0.2"), f"hydra.run.dir={run.folder}")
    assert train("lr=0.1", folder=run.folder).summary == run.summary
    assert "already made" in capsys.readouterr().err


def test_one_process_at_a_time(tmp_path, refusal):
    with RunFolder(tmp_path / "run").locked(wait=False):
        assert "Another process" in refusal("train", "hydra.run.dir=run")


def test_folder_that_cannot_be_written():
    result = call("train", "hydra.run.dir=/proc/mindgap")  # read-only for root too
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "/proc/mindgap" in result.stderr


def test_newer_format_is_refused(train, refusal):
    run = train()
    (run.folder / "summary.json").write_text('{"format": 99}')
    assert "Upgrade mindgap" in refusal("train", *Finished.small(), f"hydra.run.dir={run.folder}")


def send_signal_from(monkeypatch, method, number):
    """Makes the first call of a method send a signal to its own process."""
    original = pkgutil.resolve_name(method)

    def signal_and_call(*arguments, **options):
        monkeypatch.setattr(method, original)
        signal.raise_signal(number)
        return original(*arguments, **options)

    monkeypatch.setattr(method, signal_and_call)


BEFORE_TRAINING = "mindgap.training.callbacks.base.StepCallback.on_train_start"
IN_THE_LAST_STEP = "mindgap.training.strategy.Strategy.training_step"


@pytest.mark.parametrize("moment", [BEFORE_TRAINING, IN_THE_LAST_STEP])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_either_end_of_training_gives_its_exit_code(moment, number, train, monkeypatch):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("mindgap.cli.main.keep_freed_memory", lambda: None)
    send_signal_from(monkeypatch, moment, number)
    with pytest.raises(SystemExit) as stop:
        main(["train", *Finished.small("tasks=1", "steps=1"), "hydra.run.dir=run"])
    assert stop.value.code == 128 + number
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
    assert train("tasks=1", "steps=1", folder="run").summary["status"] != "diverged"


def test_sigterm_to_explain(train):
    run = train()

    def prepare():
        send_signal_from(pytest.MonkeyPatch(), BEFORE_TRAINING, signal.SIGTERM)

    # A forked command lacks the handler that `main` installs, as a Python caller does, so the signal itself ends it.
    assert Forked("explain", run.folder, prepare=prepare).wait().returncode == -signal.SIGTERM


def test_a_sigterm_that_a_library_hides_is_repeated(monkeypatch):
    monkeypatch.setattr("mindgap.support.termination._SECONDS_UNTIL_REPEAT", 0.01)
    deadline = time.monotonic() + 5
    with pytest.raises(SystemExit, match="143"), raise_on_sigterm():  # noqa: PT012
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.01)
    assert time.monotonic() < deadline
