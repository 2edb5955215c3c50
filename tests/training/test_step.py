"""The training step with LPR on the update, and under a gradient scaler."""

import copy
from functools import partial

import pytest
import torch
from helpers import Finished
from lightning.pytorch import Callback
from stepping import assembled, fit

from mindgap import Diverged, GradientTransform


class LastUpdate(Callback):
    """The first layer's last change, and the one that a plain Adam makes from the same state and gradients."""

    def on_before_optimizer_step(self, trainer, strategy, optimizer):
        name, self.layer = next(iter(strategy.precondition.lpr.layers.items()))
        parameters = strategy.precondition.lpr._layer_parameters(name)
        twins = [parameter.detach().clone() for parameter in parameters]
        plain = torch.optim.Adam(twins, lr=optimizer.param_groups[0]["lr"])
        for twin, parameter in zip(twins, parameters, strict=True):
            twin.grad, plain.state[twin] = parameter.grad.clone(), copy.deepcopy(optimizer.state[parameter])
        self.before = torch.column_stack(twins)
        plain.step()
        self.name, self.parameters, self.plain = name, parameters, torch.column_stack(twins) - self.before


@pytest.mark.parametrize(
    "part", ["lpr", "lpr_released", "lpr_online", "lpr_adaptive", "lpr protect=all protect.max_move=0"]
)
def test_each_lpr_damps_adams_update(part):
    last = LastUpdate()
    run = ["tasks=2", "steps=2", "strategy=er", "optimizer=adam", "lr=0.001", *f"precondition={part}".split()]
    strategy = fit(*assembled(*run, *["refresh=2"] * (part in ("lpr_online", "lpr_adaptive"))), last)
    expected = last.plain.double() @ strategy.precondition.lpr.state_dict()[last.name][0]
    assert (expected - last.plain).norm() > 0.1 * last.plain.norm()
    if strategy.protection:
        factor = strategy.protection.protector.state_dict()["survey"]["factors"][last.name][0].double()
        expected = 4 * (expected - expected @ factor.T @ factor)
    change = torch.column_stack(last.parameters).detach() - last.before
    assert (change - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("option", ["+optimizer.fused=false", "+optimizer.fused=true", "compile=true"])
def test_under_a_gradient_scaler_transforms_see_true_gradients_and_no_update_is_skipped(option, monkeypatch):
    class Norms(GradientTransform):
        def forward(self, model, batch):
            norms.append(float(model.head.weight.grad.norm()))

    def fitted(scale=None):
        strategy, data = assembled("tasks=1", "steps=4", option if scale else "compile=false")
        strategy.precondition = Norms()
        return fit(strategy, data, scale=scale)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    norms = []
    plain, mixed = fitted(), fitted(2.0**26)  # at this scale, fp16 overflows
    assert norms[4:] == pytest.approx(norms[:4], rel=0.02)
    torch.testing.assert_close(mixed.model.head.weight, plain.model.head.weight, rtol=0, atol=2e-4)
    assert (plain.logged(), mixed.overflow_steps[0]) == ({}, 1)
    assert mixed.logged() == {"train/overflows": len(mixed.overflow_steps)}


def test_gradients_that_overflow_at_any_scale_have_diverged():
    class OverflowAtThree(Callback):
        def on_after_backward(self, trainer, strategy):
            if strategy.step == 2:
                strategy.model.head.weight.grad[0, 0] = torch.inf

    with pytest.raises(Diverged, match="the gradient") as raised:
        fit(*assembled("tasks=1", "steps=4"), OverflowAtThree(), scale=1024)
    assert raised.value.step == 3


def test_an_argument_that_the_optimizer_lacks_is_named(refusal):
    error = refusal("train", *Finished.small("optimizer=sgd", "+optimizer.spread=30"))
    assert "torch.optim.SGD cannot be built: got an unexpected keyword argument 'spread'" in error
