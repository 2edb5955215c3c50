import numpy as np
import pytest
import torch
from helpers import PLUGINS, write_idx

from mindgap.data.readers.mnist import load_sample
from mindgap.models.networks import ResNet18
from mindgap.training.fast import use_fast_layout


@pytest.fixture(scope="module")
def large_test_set(tmp_path_factory):
    """10,000 test rows: the sample, and the sample moved by a pixel."""
    folder, sample = tmp_path_factory.mktemp("large"), load_sample("")
    images = sample.inputs[:, 0]
    test = np.concatenate([images, np.roll(images, 1, axis=2)]), np.tile(sample.labels, 2)
    write_idx(folder, (images[~sample.is_test], sample.labels[~sample.is_test]), test)
    return folder


def largest_difference(fast, exact):
    assert [row[:4] for row in fast.history] == [row[:4] for row in exact.history]
    assert fast.summary["status"] == exact.summary["status"]
    return max(abs(a.correct - b.correct) / a.total for a, b in zip(fast.history, exact.history, strict=True))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(["lr=0.5"], id="dip"),
        pytest.param(["lr=5"], id="collapsing"),
        pytest.param(["strategy=lpr", "lr=0.1"], id="calm", marks=pytest.mark.slow),
        pytest.param(["strategy=steady"], id="averaged", marks=pytest.mark.slow),
        pytest.param([*PLUGINS, "loss=faulty"], id="diverging", marks=pytest.mark.slow),
    ],
)
def test_screening_keeps_the_counts(case, large_test_set, train, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "nan 70 0")
    runs = []
    for exact in (False, True):
        (tmp_path / "fault-nan-70").unlink(missing_ok=True)
        runs.append(
            train(
                *case,
                f"data.path={large_test_set}",
                "steps=[60,25]",
                "batch_size=128",
                "eval.every=1",
                f"eval.exact={exact}",
            )
        )
    assert [run.summary["eval_path"] for run in runs] == ["screened", "plain"]
    assert largest_difference(*runs) <= 2e-4


def test_folding_keeps_the_counts(train):
    options = "strategy=ncm", "benchmark=split_mnist", "model=resnet18", "model.width=4", "steps=5", "eval.every=1"
    fast, exact = train(*options), train(*options, "eval.exact=true")
    assert fast.summary["eval_path"] == "folded"
    assert largest_difference(fast, exact) == 0


@pytest.mark.parametrize(("width", "channels_last"), [(4, False), (7, False), (16, True), (20, True)])
def test_a_resnets_layout_keeps_its_gradient_right(width, channels_last):
    """In channels-last, the narrow ones crash or get wrong gradients on a CPU with only AVX2."""
    torch.manual_seed(0)
    network = torch.nn.Module()
    network.backbone = ResNet18((3, 16, 16), width)
    use_fast_layout(network, torch.device("cpu"))
    shortcut = network.backbone.layers.stage2[0].shortcut[0]
    seen = []
    shortcut.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    network.backbone(torch.rand(32, 3, 16, 16))
    inputs, output = seen
    assert inputs.is_contiguous(memory_format=torch.channels_last) == channels_last
    upstream = torch.randn_like(output)
    (gradient,) = torch.autograd.grad(output, shortcut.weight, upstream)
    exact = torch.einsum("nohw,nihw->oi", upstream.double(), inputs[:, :, ::2, ::2].double())
    assert (gradient.flatten(1) - exact).norm() < 1e-5 * exact.norm()


def test_unknown_model_takes_the_plain_path(train, large_test_set):
    run = train(*PLUGINS, "model._target_=faults.Net", f"data.path={large_test_set}", "steps=2")
    assert run.summary["eval_path"] == "plain"


@pytest.mark.slow
def test_screening_on_full_mnist(full_data, train):
    options = (
        f"data.root={full_data}",
        "model=mlp",
        "lr=0.5",
        "batch_size=256",
        "steps=[200,60]",
        "eval.every=1",
        "threads=2",
    )
    assert largest_difference(train(*options), train(*options, "eval.exact=true")) <= 2e-4
