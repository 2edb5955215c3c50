"""One update of each baseline, against its paper's formula. Draws take the whole memory, so no chance is involved."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from scipy.optimize import minimize
from stepping import assembled, fit
from torch.nn.utils import parameters_to_vector, vector_to_parameters

LR, STEPS = 0.1, 6


class Updates(Callback):
    """The network before each update, and after the last one."""

    def __init__(self, *overrides):
        self.models, self.batches = [], []
        own = ["benchmark=split_mnist", "tasks=3", f"steps={STEPS}", f"lr={LR}", "memory_size=24", "replay_size=24"]
        keys = {override.partition("=")[0] for override in overrides}
        self.strategy = fit(*assembled(*(o for o in own if o.partition("=")[0] not in keys), *overrides), self)
        self.models.append(self.strategy.model)
        self.train, self.memory = self.strategy.context.train, self.strategy.context.memory

    def on_train_batch_start(self, trainer, strategy, batch, _):
        self.models.append(copy.deepcopy(strategy.model))
        self.batches.append(batch)

    def gradient(self, step):
        """The one that the update after `step` must have followed."""
        before, after = (parameters_to_vector(self.models[at].parameters()).detach() for at in (step, step + 1))
        return (before - after) / LR

    def loss(self, model, rows):
        inputs, labels = self.train.fetch(rows)
        return F.cross_entropy(model(inputs), labels)

    def incoming(self, step):
        return self.loss(self.models[step], self.batches[step].rows)


def gradient_of(loss, model):
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def assert_follows(run, step, expected, tolerance=1e-3):
    plain = gradient_of(run.incoming(step), run.models[step])
    assert (run.gradient(step) - expected).norm() < tolerance * (expected - plain).norm()


@pytest.mark.parametrize("masked", [False, True])
def test_derpp(masked):
    run = Updates("strategy=derpp", "parts.derpp.alpha=0.7", "parts.derpp.beta=0.3", f"mask_unseen={masked}")
    step, errors = 2 * STEPS + 3, []
    model, stored = run.models[step], run.memory.rows(step)
    for row in stored:
        entered = next(at for at in range(step) if row in run.batches[at].rows)
        inputs, known = run.train.fetch(np.array([row]))[0], 2 * (entered // STEPS + 1) if masked else 10
        then = run.models[entered].head(run.models[entered].backbone(inputs)).detach()
        errors.append((model(inputs) - then)[0, :known])
    loss = run.incoming(step) + 0.7 * torch.cat(errors).square().mean() + 0.3 * run.loss(model, stored)
    assert_follows(run, step, gradient_of(loss, model))
    assert run.strategy.parts["derpp"]._kept[1].shape == (24, 10)  # the memory's rows, and no others


def test_agem():
    run, conflicts = Updates("strategy=agem"), 0
    for step in range(STEPS, 3 * STEPS):
        model, stored = run.models[step], run.memory.rows(step)
        assert stored.max() < run.train.bounds[step // STEPS]
        own, reference = gradient_of(run.incoming(step), model), gradient_of(run.loss(model, stored), model)
        conflicts += bool(own @ reference < 0)
        expected = own - min(0, own @ reference) / (reference @ reference) * reference
        torch.testing.assert_close(run.gradient(step), expected, atol=1e-5, rtol=0)
    assert conflicts


@pytest.mark.parametrize("margin", [0, 0.5])
def test_gem(margin):
    run, step = Updates("strategy=gem", f"parts.gem.margin={margin}"), 2 * STEPS + 2
    model, stored = run.models[step], run.memory.rows(step)
    halves = stored[stored < run.train.bounds[1]], stored[stored >= run.train.bounds[1]]
    g = gradient_of(run.incoming(step), model).double().numpy()
    G = torch.stack([gradient_of(run.loss(model, rows), model) for rows in halves]).double().numpy()
    assert (G @ g).min() < 0
    dual = minimize(
        lambda v: v @ (G @ G.T + 1e-3 * np.eye(2)) @ v / 2 + g @ G.T @ v, [1, 1], bounds=[(margin, None)] * 2
    )
    assert_follows(run, step, torch.from_numpy(g + dual.x @ G).float(), 5e-3)
    assert (G @ run.gradient(step).numpy()).min() > -5e-3


def test_mir():
    run, step = Updates("strategy=mir", "replay_size=5"), 2 * STEPS + 1
    model, stored = run.models[step], run.memory.rows(step)
    earlier, foreseen = stored[stored < run.train.bounds[2]], copy.deepcopy(model)
    moved = parameters_to_vector(model.parameters()) - LR * gradient_of(run.incoming(step), model)
    vector_to_parameters(moved.detach(), foreseen.parameters())
    rises = [(run.loss(foreseen, row) - run.loss(model, row)).item() for row in earlier[:, None]]
    assert 5 < len(earlier) < len(stored)
    assert_follows(run, step, gradient_of(run.incoming(step) + run.loss(model, earlier[np.argsort(rises)[-5:]]), model))


def test_mirs_look_ahead_moves_no_statistics():
    run = Updates("strategy=mir", "replay_size=5", "model=resnet18", "model.width=2", "tasks=2", "steps=2")
    assert {int(count) for name, count in run.models[-1].named_buffers() if "tracked" in name} == {4}


def test_ewc():
    run, step, penalty = Updates("strategy=ewc", "parts.ewc.strength=20"), 2 * STEPS + 3, 0
    now = parameters_to_vector(run.models[step].parameters())
    for task in (1, 2):
        then, fisher, rows = run.models[task * STEPS], 0, run.train.rows(task)
        for log_p in (then(inputs[None])[0].log_softmax(0) for inputs in run.train.fetch(rows)[0]):
            slopes = torch.autograd.grad(log_p, list(then.parameters()), torch.eye(10), is_grads_batched=True)
            fisher += log_p.detach().exp() @ torch.cat([own.flatten(1) for own in slopes], dim=1).square() / len(rows)
        penalty += 20 / 2 * (fisher * (now - parameters_to_vector(then.parameters()).detach()).square()).sum()
    # The part estimates the expectation over classes from random signs.
    assert_follows(run, step, gradient_of(run.incoming(step) + penalty, run.models[step]), 0.05)


def test_lwf():
    run, step = Updates("strategy=lwf", "parts.lwf.strength=3"), 2 * STEPS + 3
    then, now = (run.models[at](run.batches[step].inputs).softmax(1)[:, :4] ** (1 / 2) for at in (2 * STEPS, step))
    then, now = (own / own.sum(1, keepdim=True) for own in (then.detach(), now))
    assert_follows(
        run, step, gradient_of(run.incoming(step) - 3 * (then * now.log()).sum(1).mean(), run.models[step]), 0.01
    )


def test_de_langes_loss_and_memory():
    run, step = Updates("strategy=er", "memory=finished", "loss_weights=[0.3,0.7]"), STEPS + 2
    assert [len(run.memory.rows(at)) for at in (0, STEPS - 1, STEPS)] == [0, 0, 24]
    assert set(run.memory.rows(STEPS)) == set(run.memory.rows(2 * STEPS - 1))
    assert run.train.labels[run.memory.rows(2 * STEPS)].bincount().tolist() == [6] * 4
    torch.testing.assert_close(run.gradient(1), gradient_of(run.incoming(1), run.models[1]), atol=1e-5, rtol=0)
    model, incoming = run.models[step], run.batches[step].rows[:16]
    expected = gradient_of(0.3 * run.loss(model, incoming) + 0.7 * run.loss(model, run.memory.rows(step)), model)
    torch.testing.assert_close(run.gradient(step), expected, atol=1e-5, rtol=0)
