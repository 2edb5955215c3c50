"""A finished run's model: as `mindgap.load` gives it, and as the start of the next run."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from deployed import write_rows
from helpers import PLUGINS, Finished
from hypothesis import given
from hypothesis import strategies as st

import mindgap
from mindgap.store.predictions import read_predictions

OWN = [*PLUGINS, "model._target_=faults.Net", "+model.inputs=6"]
SQUEEZENET = ["model=torchvision/squeezenet1_1", "model.pretrained=false", "model.input_size=20", "lr=0.01"]


def column(run, name):
    return [getattr(line, name) for line in read_predictions(run.folder / "predictions.csv")]


@pytest.mark.parametrize(
    ("shape", "scale"),
    [
        ((6,), lambda x: (x * 9).astype(np.uint8)),
        ((1, 5, 5), lambda x: (x * 240).round()),
        ((1, 5, 5), lambda x: x * 240),
        ((5, 5), lambda x: (x * 255).astype(np.int32)),
        ((5, 5, 3), lambda x: (x * 65535).astype(np.uint16)),
        ((3, 5, 5), lambda x: (x - 0.5) / 0.2),
    ],
)
@pytest.mark.filterwarnings("error:These inputs")
def test_predict_reads_arrays_as_the_run_did(shape, scale, train):
    data, rows = write_rows("data", list("abc"), shape, scale)
    run = train(*data, "steps=40", "lr=0.01", "optimizer=adam")
    model, expected = mindgap.load(run.folder), column(run, "after")
    assert len(set(expected)) > 1
    assert model.predict(rows) == model.predict(list(rows)) == model.predict(torch.from_numpy(rows)) == expected

    @given(st.lists(st.integers(0, len(rows) - 1), max_size=4))
    def whatever_else_is_in_the_batch(chosen):
        assert model.predict(rows[chosen]) == [expected[row] for row in chosen]

    whatever_else_is_in_the_batch()


def test_predict_refuses_inputs_on_another_scale(train):
    data, rows = write_rows("data", list("abc"), (3, 5, 5), lambda x: (x * 255).astype(np.uint8))
    model = mindgap.load(train(*data).folder)
    with pytest.raises(mindgap.UserError, match="normalised already"):
        model.predict(torch.from_numpy((rows / 255 - 0.45) / 0.225))
    with pytest.raises(mindgap.UserError, match="not finite"):
        model.predict(rows * np.nan)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        pytest.param(["strategy=er", "readouts=[ema]"], ["strategy=steady"], marks=pytest.mark.slow),
        (["strategy=aar", *OWN], ["strategy=steady"]),
        pytest.param(["strategy=angular"], ["strategy=ace"], marks=pytest.mark.slow),
        (["strategy=ncm"], ["strategy=er"]),
        pytest.param(["strategy=er", *SQUEEZENET], ["strategy=er", "lr=0.01"], marks=pytest.mark.slow),
    ],
)
def test_each_week_starts_with_last_weeks_answers(first, then, train):
    """Without `model=`, while classes come and go."""
    shape = (3, 4, 4) if SQUEEZENET[0] in first else (6,)
    run = train(*write_rows("w0", ["b", "d", "f"], shape)[0], *first)
    for week, classes in enumerate((["a", "d", "e"], ["c", "g"]), start=1):
        (data, rows), folder = write_rows(f"w{week}", classes, shape, seed=week), Path(f"run-w{week}").absolute()
        served = mindgap.load(run.folder).predict(rows)
        options = [line for line in Finished.small(*data, *then, "steps=5") if not line.startswith("model")]
        mindgap.train([*options, f"init={run.folder}"], folder, config_dir=PLUGINS[1])
        run = Finished(folder)
        assert column(run, "before") == served
        assert mindgap.load(run.folder).network.allowed.all()
    assert sorted(mindgap.load(run.folder).classes) == list("abcdefg")


def test_classes_that_a_run_masked_or_never_learned_stay_silent(train):
    data, rows = write_rows("data", list("abcd"))
    first = train(*data, "benchmark.cut=class", "benchmark.task_count=2", "mask_unseen=true", "strategy=angular")
    second = train(*data, f"init={first.folder}", "steps=0", "strategy=angular")
    served = mindgap.load(first.folder).predict(rows)
    assert len(set(served)) <= 2
    assert column(second, "after") == served == mindgap.load(second.folder).predict(rows)


def test_an_empty_file_of_names(train, refusal):
    run = train()
    Path("names.txt").write_text("\n")
    assert "names.txt is empty" in refusal("train", *Finished.small(f"init={run.folder}", "init_classes=names.txt"))


def with_model(run, node):
    run.summary["config"]["model"] = node
    (run.folder / "summary.json").write_text(json.dumps(run.summary))


def test_load_imports_nothing_from_the_folder(train, monkeypatch):
    run = train(folder=Path("shared").absolute())
    for name in ("inside.py", "package/__init__.py", "package/inner.py"):
        (run.folder / name).parent.mkdir(exist_ok=True)
        (run.folder / name).write_text("import os\nfrom torch.nn import Linear as Net\nos.mkdir('it ran')\n")
    monkeypatch.syspath_prepend(run.folder)
    monkeypatch.syspath_prepend(run.folder.parent)
    monkeypatch.setitem(sys.modules, "shared", __import__("shared"))  # a namespace package, which runs nothing
    nodes = [{"_target_": target} for target in ("inside.Net", "inside:Net", "package.inner.Net", "shared.inside")]
    nodes += [{"_target_": "torch.nn.Sequential", "_args_": nodes[:1]}, {"_target_": "torch.nn.ReLU", "a": nodes[0]}]
    for node in (*nodes, {"_target_": "mindgap.__main__.main"}):
        with_model(run, node)
        with pytest.raises(mindgap.UserError, match="trust=True"):
            mindgap.load(run.folder)
        assert not Path("it ran").exists()


def test_load_leaves_random_state_alone(train, tmp_path, monkeypatch):
    (tmp_path / "seeding.py").write_text(
        "import lightning, torch\n"
        "class Net(torch.nn.Sequential):\n"
        "    def __init__(self):\n"
        "        lightning.seed_everything(1, verbose=False)\n"
        "        super().__init__(torch.nn.Linear(6, 4), torch.nn.Linear(4, 2))\n"
    )
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    run = train(*write_rows("data", ["a", "b"])[0], "model._target_=seeding.Net")

    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.random(), float(torch.rand(()))

    assert draws(lambda: mindgap.load(run.folder)) == draws(lambda: None)


def test_a_truncated_model_is_named(train):
    path = train().folder / "model.pt"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(mindgap.UserError, match=r"model\.pt is damaged or cut short"):
        mindgap.load(path.parent)
