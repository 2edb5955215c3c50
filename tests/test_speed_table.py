"""The machinery of `make bench` and `make test-gpu`. No test here depends on how long anything takes."""

import re

import pytest
import torch

import mindgap
from benchmarks.speed import gpu
from benchmarks.speed.measure import Failed, measure
from benchmarks.speed.rows import ROWS
from mindgap.cli.main import COMMANDS

# Results, errors and base classes do no work of their own. One row trains with plugins.
NOT_TIMED = {"Run", "Verdict", "Diverged", "Interrupted", "UserError", "LPRWarning", "Batch", "Context"}
PLUGIN_CLASSES = {"Part", "Probe", "Readout", "Loss", "GradientTransform", "ChosenMemory"}


def test_every_command_and_public_name_has_a_row():
    commands = {row.name.split()[1].rstrip(",") for row in ROWS if row.name.startswith("mindgap ")}
    assert commands == set(COMMANDS)
    names = {word for row in ROWS if not row.name.startswith("mindgap ") for word in re.findall(r"\w+", row.name)}
    assert set(mindgap.__all__) - names == NOT_TIMED | PLUGIN_CLASSES


def test_a_process_is_measured_by_its_own_clock_if_it_has_one(tmp_path):
    cost = measure(("-c", "held = b'x' * 300_000_000; print('Seconds of work: {steps}')"), tmp_path, scale=10)
    assert cost.seconds == 1000
    assert cost.megabytes > 300


def test_a_crash_is_not_a_timing_but_a_verdict_is(tmp_path):
    with pytest.raises(Failed, match="ZeroDivisionError"):
        measure(("-c", "1 / 0", "check"), tmp_path, scale=1)
    verdict = "print('FAILED: too many flips'); raise SystemExit(1)"
    assert measure(("-c", verdict, "check"), tmp_path, scale=1).seconds > 0
    with pytest.raises(Failed):
        measure(("-c", verdict, "train"), tmp_path, scale=1)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_passes(capsys):
    assert gpu.main([]) == 2
    assert "nothing was tested" in capsys.readouterr().err


@pytest.mark.parametrize("outcome", ["True", "False"])
def test_the_summary_of_a_gpu_reports_failures(outcome, tmp_path, monkeypatch):
    (tmp_path / "test_one.py").write_text(f"def test_it():\n    assert {outcome}, {str(gpu.ROOT)!r}")
    monkeypatch.setattr(gpu, "PRINT_DEVICE", ("-c", "print('cuda')"))
    monkeypatch.setattr(gpu, "DEVICE_TESTS", (*gpu.DEVICE_TESTS[:-1], str(tmp_path / "test_one.py")))
    monkeypatch.setattr(gpu, "SUMMARY_FILE", tmp_path / "summary.md")
    exit_code = gpu.main(["--help"])
    summary = (tmp_path / "summary.md").read_text()
    assert exit_code == (outcome == "False")
    assert ("The device tests passed" in summary) == (outcome == "True")
    assert ("test_one.py::test_it - AssertionError" in summary) == (outcome == "False")
    assert str(gpu.ROOT) not in summary
