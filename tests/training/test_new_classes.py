"""A class that is new to an averaged cosine head takes no answer before it is learned."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mindgap
from mindgap.methods.new_classes import rotate_new_classes_away
from mindgap.models.classifier import CosineHead

FAST_HEAD = ["scale=10", "class_weight_length=null"]  # with these, unmasking makes the live network fall
SLOW_AVERAGE = ["strategy=angular", *FAST_HEAD, "readouts=[ema]", "average_decay=0.999", "eval.every=1"]
DIGITS = ["benchmark=split_mnist", "lr=0.003", "model.hidden=[24,4]", "steps=40", "seed=2"]


@given(st.integers(0, 1000), st.integers(4, 32))
def test_only_the_new_rows_that_would_win_are_turned(seed, width):
    torch.manual_seed(seed)
    head, features = CosineHead(width, 8), 1 + torch.rand(50, width)
    known, new = torch.arange(8) < 3, (torch.arange(8) >= 3) & (torch.arange(8) < 7)
    before = head.weight.detach().clone()
    cosines = F.cosine_similarity(features[:, None], before, dim=2)
    would_win = new & (cosines > cosines[:, :3].amax(dim=1, keepdim=True)).any(dim=0)
    rotate_new_classes_away(head, new, known, features)
    after = F.cosine_similarity(features[:, None], head.weight, dim=2)
    assert torch.equal(after[:, :7].argmax(dim=1), cosines[:, :3].argmax(dim=1))
    assert torch.equal((head.weight != before).any(dim=1), would_win)
    assert torch.allclose(head.weight.norm(dim=1), before.norm(dim=1))


def old_task(run, readout, step):
    (row,) = (row for row in run.history if (row.step, row.readout, row.eval_task) == (step, readout, 1))
    return 100 * row.correct / row.total


def test_unmasking_costs_the_average_nothing_and_changes_no_update(train):
    run = train(*DIGITS, "mask_unseen=true", *SLOW_AVERAGE)
    assert old_task(run, "head", 41) < old_task(run, "head", 40) - 20
    assert old_task(run, "ema", 41) == pytest.approx(old_task(run, "ema", 40), abs=5)
    assert run.same_weights(train(*DIGITS, "mask_unseen=true", "strategy=angular", *FAST_HEAD))


def test_nor_do_the_classes_that_a_loaded_model_lacks(train):
    first = train(*DIGITS, "mask_unseen=true", "tasks=1", "strategy=angular", *FAST_HEAD)
    run = train(*DIGITS[:3], f"init={first.folder}", "steps=[0,2]", "seed=2", *SLOW_AVERAGE)
    assert old_task(run, "head", 1) < old_task(run, "head", 0) - 20
    assert old_task(run, "ema", 1) == pytest.approx(old_task(run, "ema", 0), abs=5)


def test_explain_starts_from_the_rows_that_were_served(train):
    run = train(*DIGITS, "mask_unseen=true", *SLOW_AVERAGE)
    found = mindgap.explain(run.folder)
    assert found.line[0].old_accuracy == pytest.approx(old_task(run, "ema", 40), abs=5)
