import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from deployed import write_rows
from helpers import EXAMPLE_PLUGINS, PLUGINS
from safetensors import safe_open
from safetensors.torch import load_file
from torchvision.transforms import functional

import mindgap
from mindgap.cli.main import run_command
from mindgap.deploy.export import formats as export_formats
from mindgap.store.predictions import read_predictions, write_predictions

TIMM = ["model=timm/test_resnet", "model.pretrained=false", "model.input_size=16", "steps=6"]
MASKS = ["benchmark.cut=class", "benchmark.task_count=2", "mask_unseen=true"]
RAW_MEANS = ["strategy=ncm", "readouts.ncm.normalize=false"]
CLASSES = ["a,b", "cat", "çà", "猫"]
SERVER = """
import json, sys
import numpy as np, onnxruntime
session, rows = onnxruntime.InferenceSession("out/model.onnx"), np.load("rows.npy")
scores = [session.run(["scores"], {"inputs": part})[0] for part in (rows[:1], rows[1:])]
np.save("scores.npy", np.concatenate(scores))
assert "torch" not in sys.modules and "mindgap" not in sys.modules
print(json.dumps(json.loads(session.get_modelmeta().custom_metadata_map["mindgap"])))
"""


@pytest.fixture
def export(capsys):
    def run(folder, out, *flags):
        capsys.readouterr()
        assert run_command(["export", str(folder), "--out", out, "--force", *flags]) == 0  # a few steps may collapse
        return capsys.readouterr().out

    return run


def assert_no_paths(file):
    content = Path(file).read_bytes()
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for folder in (Path.cwd(), Path(mindgap.__file__).parent, Path(torch.__file__).parents[1]):
        assert str(folder).encode() not in content


def trained(train, *options, shape=(6,)):
    """A run, its test rows as floats, and its scores for them."""
    data, rows = write_rows("data", CLASSES, shape)
    run, rows = train(*data, *options), torch.from_numpy(rows).float()
    return run.folder, rows, mindgap.load(run.folder)(rows).detach()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the ONNX exporter of torch 2.6 cannot write these models")
def test_onnx_needs_only_onnxruntime(train, export):
    folder, rows, expected = trained(train, *TIMM, "strategy=er", "readouts=[ema_ncm]", shape=(3, 23, 37))
    assert "match the run's on all 32 test examples." in export(folder, "out/model.onnx")
    np.save("rows.npy", rows)
    said = json.loads(subprocess.run([sys.executable, "-c", SERVER], capture_output=True, check=True).stdout)
    np.testing.assert_allclose(np.load("scores.npy"), expected, atol=1e-4, rtol=1e-4)
    assert (said["format"], said["classes"], said["shape"]) == (4, mindgap.load(folder).classes, [3, 23, 37])
    geometry = {"size": [16, 16], "crop": 0.95, "crop_mode": "center", "interpolation": "bilinear"}
    assert said["preprocessing"] == geometry | {"mean": [0.5] * 3, "std": [0.5] * 3}
    assert_no_paths("out/model.onnx")
    assert [path.name for path in Path("out").iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("options", [["strategy=aar", "readouts=[ema]", *MASKS], ["strategy=ncm", *MASKS]])
def test_pt2_has_the_served_read_out(options, train, export):
    folder, rows, expected = trained(train, *options)
    export(folder, "model.pt2")
    extra = {"mindgap.json": ""}
    module = torch.export.load("model.pt2", extra_files=extra).module()
    torch.testing.assert_close(torch.cat([module(rows[:1]), module(rows[1:])]), expected)
    assert sorted(json.loads(extra["mindgap.json"])["classes"]) == sorted(CLASSES)
    assert_no_paths("model.pt2")


@pytest.mark.parametrize("options", [["readouts=[ema]", *MASKS], RAW_MEANS, ["strategy=ncm"], ["strategy=aar"]])
def test_safetensors_load_strictly_in_timm(options, train, export):
    folder, rows, expected = trained(train, *TIMM, *options, shape=(3, 16, 16))
    said = export(folder, "model.safetensors")
    with safe_open("model.safetensors", "pt") as file:
        facts = json.loads(file.metadata()["mindgap"])
    module = timm.create_model(facts["model"]["name"], **facts["model"]["arguments"]).eval()
    module.load_state_dict(load_file("model.safetensors"), strict=True)
    scores = module(functional.normalize(rows, facts["preprocessing"]["mean"], facts["preprocessing"]["std"]))
    if options in (["strategy=aar"], ["strategy=ncm"]):
        assert "rank the classes in the same order" in said
        offset = 0.5 if options == ["strategy=ncm"] else 0  # half the squared length of a normalised class mean
        scores, expected = (torch.nn.functional.normalize(values + offset) for values in (scores, expected))
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", [[], [*PLUGINS, "model._target_=faults.Net", "+model.inputs=6"]])
def test_safetensors_serve_as_init(model, train, export):
    folder, _, expected = trained(train, *model, *RAW_MEANS)
    export(folder, "model.safetensors")
    torch.testing.assert_close(trained(train, *model, "steps=0", "init=model.safetensors")[2], expected)


def test_a_run_without_test_rows_is_verified_on_random_ones(train, export):
    assert "32 seeded random inputs" in export(train().folder, "model.pt2")


def test_a_run_whose_data_are_gone_is_verified_on_random_rows(train, export):
    folder = trained(train)[0]
    assert "all 32 test examples" in export(folder, "model.safetensors")
    Path("data.npz").unlink()
    assert "32 seeded random inputs" in export(folder, "model.safetensors")


def test_a_failure_leaves_every_file_as_it_was(train, refusal, monkeypatch):
    folder, *_ = trained(train, "steps=60", "lr=0.5")
    Path("out").mkdir()
    Path("out/model.safetensors").write_text("deployed")

    def refused(run=folder, out="out/model.safetensors"):
        message = refusal("export", run, "--out", out)
        assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"model.safetensors": "deployed"}
        return message

    assert "end in .onnx, .pt2, .safetensors" in refused(out="out/model.pt")
    assert "holds no model" in refused(run="out")
    shutil.copytree(folder, "edited")
    lines = read_predictions(folder / "predictions.csv")
    other = next(name for name in CLASSES if name != lines[-1].after)
    write_predictions(Path("edited/predictions.csv"), [*lines[:-1], lines[-1]._replace(after=other)])
    assert "cut short or edited" in refused(run="edited")
    write_predictions(Path("edited/predictions.csv"), lines[::-1])  # the same counts, of other rows
    assert "does not give the predictions in predictions.csv" in refused(run="edited", out="out/new/model.safetensors")
    linear_form = export_formats.linear_form
    monkeypatch.setattr(export_formats, "linear_form", lambda *given: [v.roll(1, 0) for v in linear_form(*given)])
    assert "scores differ from the run's" in refused()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "needs onnxscript: pip install onnxscript" in refused(out="out/model.onnx")


def test_what_cannot_be_exported_is_named(train, refusal):
    folder = train(*write_rows("data", CLASSES)[0], *EXAMPLE_PLUGINS, "strategy=er", "readouts=[neighbour]").folder
    assert "cannot be written as a head's weights" in refusal("export", folder, "--out", "model.safetensors")
    Path("branching.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, rows):\n"
        "        return super().forward(rows if rows.sum() > -1 else -rows)\n"
        "def net():\n"
        "    return Net(nn.Linear(6, 4))\n"
    )
    folder = train(*write_rows("data", CLASSES)[0], "model._target_=branching.net").folder
    assert "add --trust" in refusal("export", folder, "--out", "model.pt2")
    assert "cannot be exported as .pt2: " in refusal("export", folder, "--out", "model.pt2", "--trust")
    assert not list(Path().glob("*model.*"))


def test_a_collapsed_run_is_refused(train, refusal):
    folder, *_ = trained(train, *TIMM, "strategy=er", "readouts=[ema_ncm]", shape=(3, 23, 37))
    assert "collapsed. To export it anyway, add --force" in refusal("export", folder, "--out", "model.pt2")


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_nothing(train):
    folder, *_ = trained(train)
    script = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); from mindgap.cli.main import main; "
    )
    script += "import mindgap.deploy.export.api; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); main()"
    arguments = [sys.executable, "-c", script, "export", folder, "--out", "out/model.pt2", "--force"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, "File too large" in result.stderr, list(Path().glob("out/*"))) == (1, True, [])
