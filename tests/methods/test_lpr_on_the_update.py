"""With any optimizer but plain SGD, a step is ΔP, where Δ is that of a twin without LPR."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from mindgap import LPR, Stabilizer, UserError
from mindgap.methods.calls import ModelBatch
from mindgap.methods.lpr.adaptive import _LimitedLPR
from mindgap.methods.muon import Muon


class Shrinking(Adam):
    """Fires the hooks twice, and changes the weights on both sides of the inner step."""

    def __init__(self, parameters, lr):
        Adam([torch.zeros(1)])  # torch gives a class its hooks when it is first built
        super().__init__(parameters, lr=lr)

    def step(self, closure=None):
        self.shrink()
        loss = super().step(closure)
        self.shrink()
        return loss

    @torch.no_grad()
    def shrink(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.99)


class Signed(SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.sign_()
        return super().step()


OPTIMIZERS = {
    "adam": Adam,
    "adamw": partial(AdamW, weight_decay=0.5),
    "fused": partial(AdamW, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "muon": Muon,
    "nested": Shrinking,
}


def flat(layer):
    return torch.cat([layer.weight, layer.bias[:, None]], dim=1).detach().double()


class Twins:
    """A layer, and a copy that takes each step from the same weights without LPR."""

    def __init__(self, make, dtype=torch.float32):
        torch.manual_seed(0)
        self.layer = nn.Linear(12, 3, dtype=dtype)
        self.twin, self.memory = copy.deepcopy(self.layer), torch.rand(5, 12, dtype=dtype)
        self.optimizer, self.plain = (make(own.parameters(), lr=0.01) for own in (self.layer, self.twin))
        self.rows = torch.cat([self.memory.double(), torch.ones(5, 1)], dim=1)

    def matrix(self, omega, biases=True):
        rows = self.rows if biases else self.rows * (torch.arange(13) < 12)
        return torch.linalg.inv(torch.eye(13) + omega * rows.T @ rows)

    def step(self, take=None):
        """The layer's change, and the twin's."""
        self.twin.load_state_dict(self.layer.state_dict())
        before, inputs = flat(self.layer), torch.rand(8, 12, dtype=self.memory.dtype)
        for layer, optimizer in (self.layer, self.optimizer), (self.twin, self.plain):
            optimizer.zero_grad()
            (take or plainly)(optimizer, lambda layer=layer: layer(inputs).square().mean())
        return flat(self.layer) - before, flat(self.twin) - before

    def assert_damped(self, matrix, take=None):
        for _ in range(3):
            change, plain = self.step(take)
            assert plain.norm() > 1e-3
            torch.testing.assert_close(change, plain @ matrix, rtol=0, atol=2e-7)
        return change, plain


def plainly(optimizer, loss):
    loss().backward()
    optimizer.step()


def in_a_closure(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("take", [plainly, in_a_closure])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_is_multiplied_by_p(name, take, biases):
    twins = Twins(OPTIMIZERS[name])
    LPR(twins.layer, twins.optimizer, 100, biases=biases).refresh(twins.memory)
    change, plain = twins.assert_damped(twins.matrix(100, biases), take)
    if biases:
        assert (change @ twins.rows.T).norm() < 0.02 * (plain @ twins.rows.T).norm()


@pytest.mark.parametrize(("make", "take"), [(Signed, plainly), (partial(torch.optim.LBFGS, max_iter=3), in_a_closure)])
def test_a_subclass_of_sgd_and_an_optimizer_that_takes_several_steps_in_one(make, take):
    twins = Twins(make)
    LPR(twins.layer, twins.optimizer, 1, biases=True).refresh(twins.memory)
    twins.assert_damped(twins.matrix(1), take)


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_under_a_scaler_that_skips_a_step(fused):
    def scaled(optimizer, loss, factor=1.0):
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            scaler.scale(loss() * factor).backward()
        scaler.step(optimizer)

    twins = Twins(partial(AdamW, fused=fused))
    LPR(twins.layer, twins.optimizer, 1, biases=True).refresh(twins.memory)
    assert not twins.step(partial(scaled, factor=torch.inf))[0].any()
    twins.assert_damped(twins.matrix(1), scaled)


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_wrapped_optimizer(library):
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    twins = Twins(Adam)
    wrap = Accelerator(cpu=True).prepare if library == "accelerate" else LightningOptimizer
    wrapped = wrap(twins.optimizer)
    LPR(twins.layer, wrapped, 1, biases=True).refresh(twins.memory)
    if library == "accelerate":  # Lightning's steps only inside a Trainer
        twins.optimizer = wrapped
    twins.assert_damped(twins.matrix(1))


def test_a_compiled_step():
    twins = Twins(Shrinking)
    LPR(twins.layer, twins.optimizer, 1, biases=True).refresh(twins.memory)
    twins.optimizer.step = torch.compile(twins.optimizer.step, backend="eager")
    twins.assert_damped(twins.matrix(1))


def test_a_refresh_inside_the_closure_counts_for_that_step():
    twins = Twins(Adam)
    lpr = LPR(twins.layer, twins.optimizer, 1, biases=True)

    def take(optimizer, loss):
        in_a_closure(optimizer, lambda: (lpr.refresh(twins.memory), copy.deepcopy(lpr), loss())[-1])

    twins.assert_damped(twins.matrix(1), take)


def test_a_step_that_raised_leaves_nothing_behind():
    twins = Twins(Adam)
    LPR(twins.layer, twins.optimizer, 1, biases=True).refresh(twins.memory)
    with pytest.raises(ZeroDivisionError):
        twins.optimizer.step(lambda: 1 / 0)
    twins.layer.reset_parameters()
    twins.assert_damped(twins.matrix(1))


@pytest.mark.parametrize("case", ["zero", "adaptive zero", "not refreshed", "removed"])
def test_the_plain_optimizer_bit_for_bit(case):
    twins = Twins(AdamW)
    if case == "adaptive zero":
        _LimitedLPR(twins.layer, twins.optimizer, 0, 100).fit([ModelBatch((twins.memory,), {})])
    else:
        lpr = LPR(twins.layer, twins.optimizer, 0 if case == "zero" else 1)
        lpr.refresh(twins.memory[: 0 if case == "not refreshed" else 5])
        if case == "removed":
            lpr.remove()
    assert all(torch.equal(*twins.step()) for _ in range(3))


def test_on_gradient_is_applied_once():
    twins = Twins(Shrinking)
    LPR(twins.layer, twins.optimizer, 1, on_gradient=True).refresh(twins.memory)
    twins.step()
    torch.testing.assert_close(
        twins.layer.weight.grad, twins.twin.weight.grad @ twins.matrix(1, False)[:12, :12].float()
    )


@pytest.mark.parametrize("schedule", [0, 0.25, 1])
@pytest.mark.parametrize("max_step", [0.001, 10])
def test_the_limit_bounds_the_update_and_follows_the_schedule(max_step, schedule):
    twins = Twins(Adam, torch.float64)
    _LimitedLPR(twins.layer, twins.optimizer, 7, max_step / 0.01).fit([ModelBatch((twins.memory,), {})])
    for optimizer in twins.optimizer, twins.plain:
        optimizer.param_groups[0]["lr"] *= schedule
    change, plain = twins.step()
    damped = plain @ (8 * twins.matrix(7 / 5))
    length = (plain * damped).sum().sqrt()
    torch.testing.assert_close(change, damped * (max_step * schedule / length if length > max_step else 1))


@pytest.mark.parametrize("lpr_first", [False, True])
def test_a_stabilizer_serves_the_damped_update(lpr_first):
    twins, made = Twins(Adam), {}
    for kind in (LPR, Stabilizer) if lpr_first else (Stabilizer, LPR):
        made[kind] = kind(twins.layer, twins.optimizer, **({"omega": 1, "biases": True} if kind is LPR else {}))
    made[LPR].refresh(twins.memory)
    made[Stabilizer].start_task(None, steps=1)  # so short that the average is the latest update
    twins.assert_damped(twins.matrix(1))
    torch.testing.assert_close(flat(made[Stabilizer].served), flat(twins.layer))


def test_lpr_that_could_change_nothing_is_refused():
    twins = Twins(Adam)
    with pytest.raises(UserError, match="trains none"):
        LPR(twins.layer, twins.plain, 1)
    with pytest.raises(UserError, match="would change nothing"):
        LPR(twins.layer, twins.optimizer, 1, exclude=[twins.layer]).refresh(twins.memory)
