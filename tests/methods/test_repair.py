"""The proximal step against the least-squares problem that it solves, and distillation against known weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mindgap.methods.repair import distillation, proximal
from mindgap.methods.repair.teacher import Teacher


def teachers(model, old_inputs, new_inputs):
    """Two teachers, of which the second has randomly updated weights."""
    before = copy.deepcopy(model.state_dict())
    after = {name: weight + 0.3 * torch.randn_like(weight) for name, weight in before.items()}
    return Teacher(before, list(old_inputs), model), Teacher(after, list(new_inputs), model)


@pytest.mark.parametrize(
    ("make_layer", "input_shape"),
    [
        (lambda: nn.Linear(4, 3), (4,)),
        (lambda: nn.Linear(4, 9, bias=False), (4,)),
        (lambda: Conv1D(3, 4), (4,)),
        (lambda: nn.Conv2d(1, 2, 2), (1, 3, 3)),
    ],
    ids=["linear", "many outputs", "transposed", "convolution"],
)
def test_the_step_minimises_its_objective(make_layer, input_shape):
    """Its gradient is 0 for: new outputs' error + ε · distance from the update + ω · old outputs' error."""
    torch.manual_seed(0)
    layer = make_layer()
    old_inputs, new_inputs = torch.randn(1, 40, *input_shape) + 1, torch.randn(1, 25, *input_shape)
    old, new = teachers(layer, old_inputs, new_inputs)
    proximal.take_proximal_step(layer, old, new, lambda _: None)

    def mean_squared_error(teacher, inputs):
        errors = layer(inputs) - torch.func.functional_call(layer, teacher.weights, inputs)
        return errors.square().sum(dim=1).mean()

    rows = nn.functional.unfold(new_inputs[0], 2).mT.flatten(0, 1) if len(input_shape) == 3 else new_inputs[0]
    mean_squares = [*rows.square().mean(dim=0).tolist(), *([] if layer.bias is None else [1])]
    distance = sum((weight - new.weights[name]).square().sum() for name, weight in layer.named_parameters())
    objective = mean_squared_error(new, new_inputs[0]) + 0.1 * np.mean(mean_squares) * distance
    (objective + 0.5 * mean_squared_error(old, old_inputs[0])).backward()
    assert max(float(weight.grad.abs().max()) for weight in layer.parameters()) < 1e-4


def test_little_memory_gives_the_same_weights_and_frozen_layers_stay(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 2))
    old, new = teachers(model, torch.randn(3, 20, 6), torch.randn(3, 20, 6))
    model[2].requires_grad_(False)
    new.weights.update({name: old.weights[name] for name in ("2.weight", "2.bias")})
    proximal.take_proximal_step(model, old, new, lambda _: None)
    in_one_pass = copy.deepcopy(model.state_dict())

    monkeypatch.setattr(proximal, "MIN_MEMORY_BYTES", 0)
    monkeypatch.setattr(proximal, "MEMORY_FACTOR", 0)
    progress = []
    proximal.take_proximal_step(model, old, new, progress.append)
    assert progress == [0.5, 1]
    torch.testing.assert_close(model.state_dict(), in_one_pass)
    assert torch.equal(model[2].weight, old.weights["2.weight"])
    torch.testing.assert_close(model[1].bias.data, 0.3 * old.weights["1.bias"] + 0.7 * new.weights["1.bias"])


def test_distillation_imitates_each_teacher_on_its_own_examples():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 3, bias=False), nn.Dropout(0.9))
    # The old examples use the first four inputs and the new ones the others, so one model can satisfy both teachers.
    old, new = teachers(model, *(torch.randn(300, 16, 8) * (torch.arange(8) // 4 == half) for half in (0, 1)))
    targets = distillation.record_targets(model, old), distillation.record_targets(model, new)
    distillation.distill(model, old, new, targets, lambda _: None)
    expected = torch.cat([old.weights["0.weight"][:, :4], new.weights["0.weight"][:, 4:]], dim=1)
    torch.testing.assert_close(model[0].weight.log_softmax(dim=0), expected.log_softmax(dim=0), atol=0.02, rtol=0)
