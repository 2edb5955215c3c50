import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mindgap import AARLoss, Loss, UserError
from mindgap.data.readers.mnist import load_mnist
from mindgap.data.tasks import cut_into_tasks
from mindgap.data.timeline import Timeline
from mindgap.methods import streams
from mindgap.methods.averaging import debiased_update_weight, parameters_and_buffers, update_average
from mindgap.methods.losses import ACELoss, BalancedLoss, SmoothedLoss
from mindgap.methods.memory import Order, Reservoir
from mindgap.methods.readouts import NearestClassMean
from mindgap.models.classifier import MASKED_SCORE
from mindgap.training.datamodule import TaskDataModule

OUTPUTS = torch.tensor([[0.5, -0.2, 0.1, 0.3], [0.0, 0.9, -0.4, 0.2], [0.3, 0.3, -1.0, 0.6]])
LABELS, REPLAYED = torch.tensor([2, 2, 0]), torch.tensor([False, False, True])


def entropy(row, scale=1.0, among=range(4)):
    return math.log(sum(math.exp(scale * OUTPUTS[row, c]) for c in among)) - scale * float(OUTPUTS[row, LABELS[row]])


def test_loss_is_the_sum_of_two_means():
    assert Loss()(OUTPUTS, LABELS, REPLAYED).item() == pytest.approx((entropy(0) + entropy(1)) / 2 + entropy(2))
    assert Loss()(OUTPUTS, LABELS, REPLAYED & False).item() == pytest.approx(sum(map(entropy, range(3))) / 3)


@pytest.mark.parametrize(("progress", "incoming", "memory"), [(0, 2, 8), (0.5, 8, 2), (1, 2, 8), (1 / 6, 3.5, 6.5)])
def test_aar(progress, incoming, memory):
    expected = (entropy(0, incoming) + entropy(1, incoming)) / 2 + entropy(2, memory)
    assert AARLoss(2, 8)(OUTPUTS, LABELS, REPLAYED, progress).item() == pytest.approx(expected)


def test_aar_refuses_a_step_number_as_progress():
    with pytest.raises(UserError, match="progress=37"):
        AARLoss()(OUTPUTS, LABELS, REPLAYED, 37)


@pytest.mark.parametrize(("seen", "among"), [([0, 1], [2, 3]), ([], [0, 1, 2, 3]), ([0, 1, 3], [2])])
def test_ace_mask(seen, among):
    loss = ACELoss()
    loss.register_buffer("seen", torch.isin(torch.arange(4), torch.tensor(seen)))
    expected = (entropy(0, among=among) + entropy(1, among=among)) / 2 + entropy(2)
    assert loss(OUTPUTS, LABELS, REPLAYED).item() == pytest.approx(expected)


def test_balanced_and_smoothed():
    shifted = 3 * OUTPUTS + torch.tensor([1.5, 0.5, 2.5, 0.5]).log()
    each = F.cross_entropy(shifted, LABELS, reduction="none")
    assert BalancedLoss(3)(OUTPUTS, LABELS, REPLAYED).item() == pytest.approx(each[:2].mean() + each[2])
    masked = F.pad(OUTPUTS, (0, 2), value=MASKED_SCORE)
    expected = F.cross_entropy(OUTPUTS, LABELS, label_smoothing=0.2)
    assert SmoothedLoss(0.2)(masked, LABELS, REPLAYED & False).item() == pytest.approx(expected)


def test_nearest_class_mean():
    network = SimpleNamespace(classes="abc", scores="the head")
    features, labels = torch.tensor([[0.0, 2], [0, 4], [10, 0]]), torch.tensor([0, 0, 2])
    scorer = NearestClassMean().fit(network, features, labels)
    assert scorer(torch.tensor([[0.0, 0], [4.5, 0], [4.6, 0]])).argmax(1).tolist() == [0, 0, 2]  # the border is at 4.55
    assert NearestClassMean().fit(network, features[:0], labels[:0]) == "the head"


def test_average_forgets_the_initial_weights():
    averaged, live = nn.Linear(1, 1), nn.Linear(1, 1)
    for updates, value in enumerate((2.0, 8.0), start=1):
        live.weight.data.fill_(value)
        update_average(
            parameters_and_buffers(averaged), parameters_and_buffers(live), debiased_update_weight(0.5, updates)
        )
    assert averaged.weight.item() == pytest.approx((0.5 * 2 + 8) / 1.5)


def test_only_weights_and_running_statistics_are_averaged():
    averaged, live = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    for model, value in (averaged, 1.0), (live, 5.0):
        model.register_buffer("mask", torch.tensor([-torch.inf, value]))
        for tensor in model.weight.data, model.running_mean, model.running_var:
            tensor.fill_(value)
    update_average(parameters_and_buffers(averaged), parameters_and_buffers(live), 0.25)
    assert (averaged.weight.item(), averaged.running_mean.item(), averaged.running_var.item()) == (2, 2, 2)
    assert averaged.mask.tolist() == [-torch.inf, 5]


def order(seed, steps=(9, 9), batch=4, repeats=1):
    return Order(seed, Timeline(steps), [0, 12, 24], batch, repeats)


@given(st.integers(0, 99), st.integers(0, 30), st.integers(1, 15), st.integers(1, 3))
def test_reservoir_holds_only_rows_already_used(seed, size, batch, repeats):
    arriving, used = order(seed, batch=batch, repeats=repeats), set()
    memory = Reservoir(arriving, size, np.zeros(arriving.bounds[-1]))
    for step in range(18):
        stored = memory.rows(step).tolist()
        assert len(set(stored)) == len(stored) == min(size, len(used))
        assert set(stored) <= used
        used |= set(arriving.incoming(arriving.timeline.before(step)).tolist())


def test_every_row_has_the_same_chance():
    kept = np.concatenate([Reservoir(order(seed), 6, np.zeros(100)).rows(18) for seed in range(800)])
    assert np.abs(np.bincount(kept, minlength=24) / 800 - 6 / 24).max() < 0.06  # four standard errors


def test_streams(digits):
    sequence = cut_into_tasks(load_mnist(digits, None), "rotation", angles=[0, 60, 120])
    modules = [
        TaskDataModule(sequence, [80] * 3, batch_size=8, replay_size=30, memory_size=m, augment=True)
        for m in (20, 2000)
    ]
    small, large = (module.batch(streams.replay, 170) for module in modules)
    plain = modules[0].batch(streams.current, 170)
    assert torch.equal(small.inputs[:8], large.inputs[:8])
    assert torch.equal(small.inputs[:8], plain.inputs)
    assert (int(small.replayed.sum()), int(large.replayed.sum())) == (20, 30)
    assert set(small.rows[8:]) == set(modules[0].context.memory.rows(170))
    joint = modules[0].batch(streams.joint, 170).rows
    assert (len(joint), set(joint // 500)) == (24, {0, 1, 2})
