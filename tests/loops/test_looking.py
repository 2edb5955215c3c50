"""A look leaves no trace, and `served` runs its own weights, whatever the model does in eval mode."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import mindgap

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore")]
INPUTS = torch.randn(2, 32, 6, generator=torch.Generator().manual_seed(0))
TASKS = [(scale * own, own[:, :3].argmax(1)) for own, scale in zip(INPUTS, (4, 1), strict=True)]


class Merging(nn.Linear):
    """An adapter that eval mode merges into the frozen weight."""

    def __init__(self):
        super().__init__(6, 3)
        self.requires_grad_(False)
        self.change, self.merged = nn.Parameter(torch.zeros(3, 6)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.change.detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.change.T)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.cache, self.calls = None, 0

    def forward(self, x):
        self.calls += self.training
        self.cache = None if self.training else self.weight.clone() if self.cache is None else self.cache
        return x @ (self.weight if self.training else self.cache).T


class Calibrating(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        return super().forward(x / self.largest.copy_(self.largest.maximum(x.abs().max())).clone())


class Renorming(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(40, 3, max_norm=0.5)

    def forward(self, x):
        return self.table(x.abs().long())


class Capturing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.apply_layer = lambda x: self.layer(x)

    def forward(self, x):
        return self.apply_layer(x)


def halving():
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 3))
    original = model.forward
    model.forward = lambda x: original(x / 2)
    return model


def compiled():
    model = Capturing()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def fresh(make):
    torch.manual_seed(0)
    return make()


def train(model, optimizer, after=lambda: None, stabilizer=None, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        (F.cross_entropy(model(TASKS[1][0]), TASKS[1][1]) + (stabilizer.replay_loss() if stabilizer else 0)).backward()
        optimizer.step()
        after()


def adam(model, **more):
    return torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 0.05, **more)


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("make", [Merging, Caching, Calibrating, Renorming])
def test_a_watched_run_ends_as_an_unwatched_one(make):
    watched, alone = fresh(make), fresh(make)
    watcher = mindgap.Watcher(watched, TASKS, "run")
    watcher.end_task()
    train(watched, adam(watched), watcher.step)
    watcher.end_task()
    train(alone, adam(alone))
    assert same(watched, alone)
    assert watcher.summary["measures"]["loss"]["final"][0] == pytest.approx(
        F.cross_entropy(alone.eval()(TASKS[0][0]), TASKS[0][1]).item()
    )


def test_a_model_that_changes_its_weights_when_it_is_run_is_refused():
    model = nn.Linear(6, 3)
    model.register_forward_pre_hook(lambda own, _: own.weight.data.mul_(0.9) is None or None)
    with pytest.raises(mindgap.UserError, match="changes weight"):
        mindgap.Watcher(model, TASKS, "run").end_task()


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("make", [Merging, Caching, Capturing, halving, compiled])
def test_served_answers_as_its_weights_do(make, average):
    model, reloaded, inputs = fresh(make), fresh(make), TASKS[0][0]
    stabilizer = mindgap.Stabilizer(model, optimizer := adam(model), average=average, rank=0)
    stabilizer.start_task(TASKS[0], steps=48)
    train(model, optimizer, lambda: stabilizer.served(inputs), stabilizer)
    answers, live = stabilizer.served(inputs), copy.deepcopy(model.state_dict())
    stabilizer.load_served()
    reloaded.load_state_dict(model.state_dict())
    assert torch.allclose(answers, reloaded.eval()(inputs), atol=1e-5)
    assert all(map(torch.equal, live.values(), model.state_dict().values())) != average


def test_an_ordinary_model_is_served_by_a_copy_that_stands_alone():
    model = nn.Linear(6, 3)
    stabilizer = mindgap.Stabilizer(model, adam(model))
    stabilizer.start_task(TASKS[0], steps=48)
    model.forward = None
    assert stabilizer.served(TASKS[0][0]).shape == (32, 3)


def test_cached_attention_biases_follow_the_average():
    def build():
        return timm.models.levit.Levit(
            img_size=32, num_classes=3, embed_dim=(16,), key_dim=4, depth=(1,), num_heads=(2,)
        )

    model, reloaded, memory = build().eval(), build(), (torch.randn(6, 3, 32, 32), torch.arange(6) % 3)
    model(memory[0])
    stabilizer = mindgap.Stabilizer(model, optimizer := adam(model), max_move=0)
    stabilizer.start_task(memory, steps=24)
    model.train()
    for _ in range(3):
        stabilizer.replay_loss().backward()
        optimizer.step()
        answers = stabilizer.served(memory[0])
    reloaded.load_state_dict(stabilizer.served.state_dict())
    assert torch.allclose(answers, reloaded.eval()(memory[0]), atol=1e-5)


def test_a_users_copy_that_runs_the_live_model_is_refused():
    model = halving()
    with pytest.raises(mindgap.UserError, match="live model's weights"):
        mindgap.Watcher(model, TASKS, "run", served=copy.deepcopy(model)).end_task()


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("change", ["loaded", "assigned", "fused"])
def test_served_is_never_stale(change, started):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
    stabilizer = mindgap.Stabilizer(model, adam(model))
    served, other = stabilizer.served, copy.deepcopy(model)
    if started:
        stabilizer.start_task(TASKS[0], steps=100)
    train(model if change == "fused" else other, adam(model if change == "fused" else other, fused=True))
    if change != "fused":
        model.load_state_dict(other.state_dict(), assign=change == "assigned")
    assert torch.equal(served(TASKS[0][0]), model.eval()(TASKS[0][0]))


class Offset(nn.Sequential):
    """Its logits lie near −100, as GPT-2's do, and it turns autocast on itself, as accelerate makes a model do."""

    def __init__(self, autocast):
        super().__init__(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3))
        self[2].bias.data -= 100
        self.autocast = autocast

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.autocast):
            return super().forward(x.to(self[0].weight)).float()


@pytest.mark.parametrize("bits", ["autocast", "weights"])
def test_the_limit_keeps_as_much_in_bf16(bits):
    changes = []
    for low in (False, True):
        model = fresh(lambda low=low: Offset(low and bits == "autocast")).bfloat16()
        model = model if low and bits == "weights" else model.float()
        model[2].requires_grad_(False)
        before, optimizer = model[0].weight.detach().float().clone(), torch.optim.SGD(model[0].parameters(), 1)
        stabilizer = mindgap.Stabilizer(model, optimizer, max_move=0.002)
        stabilizer.start_task(TASKS[0], steps=20)
        stabilizer.replay_loss()
        for _ in range(20):
            model[0].weight.grad = torch.full_like(model[0].weight, 0.01)
            optimizer.step()
        changes.append((before - model[0].weight).mean().item())
    assert changes[1] == pytest.approx(changes[0], rel=0.25)
    assert 0 < changes[0] < 0.05 * 20 * 0.01 * 4


def test_a_limit_that_stops_learning_is_an_error():
    model = nn.Linear(6, 3)
    stabilizer = mindgap.Stabilizer(model, optimizer := adam(model), max_move=1e-8)
    stabilizer.start_task(TASKS[0], steps=20)
    with pytest.raises(mindgap.UserError, match="too little to learn"):
        train(model, optimizer)


def test_statistics_in_bf16_are_averaged_without_stalling():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)).bfloat16()
    stabilizer = mindgap.Stabilizer(model, optimizer := adam(model))
    stabilizer.start_task(None, steps=12_000)
    model[0].running_var.fill_(2)
    for _ in range(200):
        optimizer.step()
    assert stabilizer.served[0].running_var[0].item() == pytest.approx(2 - 0.999**200, abs=0.01)
