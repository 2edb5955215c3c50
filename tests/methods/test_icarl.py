"""iCaRL against its paper's formulas, and the limits on any memory that a plugin chooses."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from stepping import assembled, fit

import mindgap

STEPS = 6
RUN = ["benchmark=split_mnist", "tasks=3", f"steps={STEPS}", "memory_size=20"]


class Snapshots(Callback):
    """The network before each update and after the last one, and each update's batch."""

    def __init__(self, *overrides):
        self.models = []
        self.batches = []
        self.strategy = fit(*assembled(*RUN, *overrides), self)
        self.models.append(self.strategy.model)
        self.train = self.strategy.context.train
        self.memory = self.strategy.context.memory

    def on_train_batch_start(self, trainer, strategy, batch, _):
        self.models.append(copy.deepcopy(strategy.model))
        self.batches.append(batch)


@pytest.fixture
def icarl():
    return Snapshots("strategy=icarl", "lr=0.1")


def algorithm_4(features, count):
    """p_k = argmin ‖μ − (φ(x) + Σ φ(p_j)) / k‖, by trying every example."""
    picked = []
    for k in range(1, count + 1):
        distances = {
            index: np.linalg.norm(features.mean(axis=0) - (feature + features[picked].sum(axis=0)) / k)
            for index, feature in enumerate(features)
            if index not in picked
        }
        picked.append(min(distances, key=distances.get))
    return picked


def test_the_exemplars_are_those_of_algorithms_4_and_5(icarl):
    labels = icarl.train.labels.numpy()
    exemplars = {}
    for task, per_class in ((1, 10), (2, 5), (3, 3)):
        assert len(icarl.memory.rows(task * STEPS - 1)) == (0 if task == 1 else 20)
        for label in (2 * task - 2, 2 * task - 1):
            examples = np.flatnonzero(labels == label)
            features = F.normalize(icarl.models[task * STEPS].backbone(icarl.train.fetch(examples)[0]))
            exemplars[label] = examples[algorithm_4(features.detach().double().numpy(), per_class)]
        expected = np.concatenate([examples[:per_class] for examples in exemplars.values()])
        assert icarl.memory.rows(task * STEPS).tolist() == expected.tolist()


def test_an_update_follows_the_loss_of_algorithm_3(icarl):
    step = STEPS + 3
    model, batch = icarl.models[step], icarl.batches[step]
    assert 0 < batch.replayed.sum() < 16 == len(batch.rows)
    g = model(batch.inputs).sigmoid()
    q = icarl.models[STEPS](batch.inputs).sigmoid().detach()
    log_likelihood = 0
    for old in (0, 1):
        log_likelihood += q[:, old] * g[:, old].log() + (1 - q[:, old]) * (1 - g[:, old]).log()
    for new in (2, 3):
        log_likelihood += torch.where(batch.labels == new, g[:, new], 1 - g[:, new]).log()
    gradients = torch.autograd.grad(-log_likelihood.mean(), list(model.parameters()))
    for before, gradient, after in zip(model.parameters(), gradients, icarl.models[step + 1].parameters(), strict=True):
        torch.testing.assert_close(after, before - 0.1 * gradient, atol=1e-6, rtol=1e-5)


def test_stored_outputs_stay_with_an_example_that_moves_in_the_memory():
    run = Snapshots("strategy=derpp", "memory=herding")
    # Those in the task's last batch have that update's outputs.
    first_task = np.setdiff1d(run.memory.rows(3 * STEPS)[:6], run.batches[STEPS - 1].rows)
    expected = run.models[STEPS](run.train.fetch(first_task)[0])
    torch.testing.assert_close(run.strategy.parts["derpp"].recall(first_task), expected.detach())


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (lambda candidates: candidates[:21], "returns 21 examples, but memory_size=20"),
        (lambda candidates: candidates[[0, 0]], "more than once"),
        (lambda candidates: np.arange(5) + 100 * (candidates[0] == 0), "neither in the memory nor in the finished"),
        (lambda candidates: None, "has to return a list of example indices"),
    ],
)
def test_a_chosen_memory_is_held_to_its_size_and_its_candidates(choice, message, monkeypatch):
    monkeypatch.setattr("mindgap.methods.chosen_memory.Herding.choose", lambda _, candidates, task: choice(candidates))
    with pytest.raises(mindgap.UserError, match=message):
        fit(*assembled(*RUN, "strategy=er", "memory=herding"))


class OwnBuffer(mindgap.Part):
    """Replays four examples in each step, out of `count` from the first task."""

    def __init__(self, count, hook):
        self.count = count
        self.hook = hook

    def examples(self, batch):
        return (4 * batch.position.step + np.arange(4)) % self.count

    def choose(self, batch):
        return self.examples(batch) if self.hook == "choose" and batch.position.task > 1 else None

    def loss(self, outputs, batch):
        if self.hook == "loss" and batch.position.task > 1:
            replayed = self.replay(self.examples(batch), batch.step)
            return F.cross_entropy(self.model(replayed.inputs), replayed.labels)
        return None


@pytest.mark.parametrize("hook", ["choose", "loss"])
def test_a_part_may_replay_only_as_many_examples_as_the_memory_holds(hook):
    def train_with(count):
        strategy, data = assembled(*RUN, "strategy=finetune")
        strategy.parts["own"] = OwnBuffer(count, hook)
        return fit(strategy, data)

    assert train_with(20).step == 3 * STEPS
    with pytest.raises(mindgap.UserError, match="21 different examples of earlier tasks, but the memory holds only 20"):
        train_with(21)
