"""`compile=true` changes a result only by rounding."""

from importlib import import_module

import pytest
import torch
from helpers import PLUGINS, ROOT, Finished
from torch import nn

from mindgap.models.networks import ResNet18
from mindgap.training.compiled import CompiledForward

STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
BRIEF = ["benchmark=split_mnist", "steps=6", "lr=0.01", "eval.dense=2"]
STATEFUL = [*PLUGINS, *BRIEF, "strategy=steady", "loss=faulty", "refresh=2", "probes=cka", "readouts=[ema,ncm]"]


@pytest.fixture
def graphs(monkeypatch):
    """Traces as usual, but generates no C++, which takes a minute. Lists what was traced."""
    traced, compile = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    torch.compiler.reset()
    return traced


def assert_alike(compiled, eager):
    torch.testing.assert_close(compiled.weights, eager.weights, atol=1e-4, rtol=1e-4)
    assert all(
        abs(ours.correct - theirs.correct) <= 1 for ours, theirs in zip(compiled.history, eager.history, strict=True)
    )


def test_lpr_probes_and_read_outs_cause_no_recompiling_and_resuming_is_exact(train, graphs, monkeypatch):
    whole = train(*STATEFUL, "compile=true")
    assert len(graphs) == 1
    assert_alike(whole, train(*STATEFUL))
    monkeypatch.setenv("FAULT", "raise 8 0")
    with pytest.raises(RuntimeError, match="user's loss"):
        train(*STATEFUL, "compile=true", folder="broken")
    assert train(*STATEFUL, "compile=true", folder="broken").same_weights(whole)


def test_no_compiler(refusal):
    with import_module("torch._inductor.config").patch({"cpp.cxx": ("no-such-compiler",)}):
        assert "needs a C++ compiler" in refusal("train", *Finished.small("compile=true"))


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_with_the_real_compiler(name, train):
    assert_alike(train(*BRIEF, f"strategy={name}", "compile=true"), train(*BRIEF, f"strategy={name}"))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "layout"), [(2, torch.contiguous_format), (20, torch.channels_last)])
def test_a_compiled_resnets_gradient_is_that_of_float64(width, layout):
    """Its weights cannot be compared: in a ResNet, a few steps amplify any rounding."""
    torch.manual_seed(0)
    model = ResNet18((1, 28, 28), width).to(memory_format=layout)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # each channel far from ReLU's kink, so that no rounding flips one
            layer.bias.data = 8 * (-1.0) ** torch.arange(layer.num_features)
    images, direction = torch.rand(32, 1, 28, 28), torch.randn(32, model.width)

    def gradient(forward, dtype):
        loss = (forward(images.to(dtype)) * direction.to(dtype)).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    compiled = gradient(CompiledForward(model, {32}, torch.device("cpu")), torch.float32)
    exact = gradient(model.double(), torch.float64)
    assert (compiled - exact).norm() < 1e-3 * exact.norm()
