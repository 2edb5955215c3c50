"""The code that runs is the code that the run's fingerprint describes."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from helpers import Finished

import mindgap

LOSS = """
import mindgap
from weights_of_mine import WEIGHT

class Mine(mindgap.Loss):
    def logged(self):
        return {"weight": WEIGHT * FACTOR}
"""


@pytest.fixture(autouse=True)
def _plugin(no_figures, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    edit(1, 1)
    yield
    for name in ("loss_of_mine", "weights_of_mine"):
        sys.modules.pop(name, None)


def edit(weight, factor):
    """Within the second and at the size of the last version, which is all that Python's bytecode knows of it."""
    for name, text in {"weights_of_mine": f"WEIGHT = {weight}", "loss_of_mine": f"{LOSS}\nFACTOR = {factor}"}.items():
        file = Path(f"{name}.py")
        before = file.stat().st_mtime_ns if file.exists() else None
        if not before or file.read_text() != text:
            file.write_text(text)
            os.utime(file, ns=(before + 1,) * 2) if before else None


def weight():
    run = mindgap.train(Finished.small("loss._target_=loss_of_mine.Mine", "steps=1"), "run")
    return pd.read_csv(run.folder / "scalars.csv").query("name == 'weight'")["value"].iloc[-1]


def test_an_edit_between_two_calls_takes_effect():
    assert weight() == 1
    edit(1, 2)
    assert weight() == 2
    edit(3, 2)
    assert weight() == 6


def test_so_does_one_after_the_users_own_import(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    import_module("loss_of_mine")
    edit(5, 1)
    assert weight() == 5


def test_a_class_that_is_gone_does_not_run():
    weight()
    Path("loss_of_mine.py").write_text("")
    with pytest.raises(mindgap.UserError, match="cannot be built"):
        weight()
