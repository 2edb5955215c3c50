"""`compile=true` changes a result only by rounding."""

import pytest
import torch
from helpers import PLUGINS, ROOT, Finished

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


def test_no_compiler(refusal, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    assert "needs a C++ compiler" in refusal("train", *Finished.small("compile=true"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[f"strategy={name}"] for name in STRATEGIES]
    + [["strategy=lpr_online", "model=resnet18", "model.width=2", "steps=2"]],
    ids=" ".join,
)
def test_with_the_real_compiler(options, train):
    assert_alike(train(*BRIEF, *options, "compile=true"), train(*BRIEF, *options))
