import pytest
import torch
from helpers import PLUGINS

from mindgap.models.networks import ResNet18
from mindgap.training.evaluators import Evaluator
from mindgap.training.folded_evaluator import use_fast_layout


def test_folding_keeps_the_counts(train, monkeypatch):
    options = "strategy=ncm", "benchmark=split_mnist", "model=resnet18", "model.width=4", "steps=5", "eval.every=1"
    folded = train(*options)
    monkeypatch.setattr("mindgap.training.callbacks.evaluation.choose_evaluator", lambda *_: Evaluator)
    plain = train(*options)
    assert (folded.summary["eval_path"], plain.summary["eval_path"]) == ("folded", "plain")
    assert folded.history == plain.history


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


def test_unknown_model_takes_the_plain_path(train):
    run = train(*PLUGINS, "model._target_=faults.Net", "steps=2")
    assert run.summary["eval_path"] == "plain"
