"""Muon, against an SVD in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindgap.methods.muon import Muon, orthogonalize


def by_svd(matrix):
    """Each iteration is a polynomial in the singular values, and leaves the vectors alone."""
    left, values, right = np.linalg.svd(matrix.double().numpy(), full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return torch.from_numpy(left * values @ right).float()


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-6, 1, 1e6]), st.integers(0, 99))
def test_any_shape_and_size(rows, columns, size, seed):
    matrix = size * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    assert torch.allclose(orthogonalize(matrix), by_svd(matrix), atol=1e-3)


def test_singular_values_a_hundred_times_apart_come_out_alike():
    found = orthogonalize(torch.diag(torch.logspace(0, -2, 6))).diagonal()
    assert 0.6 < found.min() < found.max() < 1.25


def test_no_gradient_is_no_step():
    assert not orthogonalize(torch.zeros(3, 4)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_three_steps(layout):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 5, 2).to(memory_format=layout)
    optimizer = Muon(layer.parameters(), lr=0.5, matrix_rate=0.1, momentum=0.7, weight_decay=0.3)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    weight_mean = bias_mean = 0
    for _ in range(3):
        layer.weight.grad, layer.bias.grad = torch.randn_like(weight), torch.randn_like(bias)
        weight_mean, bias_mean = 0.7 * weight_mean + 0.3 * layer.weight.grad, 0.7 * bias_mean + 0.3 * layer.bias.grad
        ahead = (0.7 * weight_mean + 0.3 * layer.weight.grad).reshape(5, 12)
        weight = (1 - 0.05 * 0.3) * weight - 0.05 * by_svd(ahead).view(5, 3, 2, 2)
        bias = bias - 0.5 * (0.7 * bias_mean + 0.3 * layer.bias.grad)
        optimizer.step()
    assert torch.allclose(layer.weight, weight, atol=1e-4)
    assert torch.allclose(layer.bias, bias, atol=1e-6)


def test_a_batchs_gradient_of_low_rank_and_a_real_size():
    torch.manual_seed(0)
    matrix = torch.randn(160, 20) @ torch.randn(20, 1440) + 1e-3 * torch.randn(160, 1440)
    assert torch.allclose(orthogonalize(matrix), by_svd(matrix), atol=1e-4)


def test_the_row_of_a_class_still_to_come_does_not_decay():
    torch.manual_seed(0)
    head = torch.nn.Linear(6, 4, bias=False)
    optimizer, before = Muon(head.parameters(), lr=1, weight_decay=1), head.weight.detach().clone()
    for _ in range(20):
        optimizer.zero_grad()
        head(torch.randn(5, 6))[:, :3].square().sum().backward()
        optimizer.step()
    assert torch.equal(head.weight[3], before[3])
    assert not torch.isclose(head.weight[:3], before[:3]).any()


def test_spread_steps_lie_a_tenth_of_the_way_from_the_plain_ones_average():
    torch.manual_seed(0)
    plain = [torch.randn(4, 6), torch.randn(4)]
    spread, average = ([own.clone() for own in plain] for _ in range(2))
    optimizers = Muon(plain, weight_decay=0), Muon(spread, weight_decay=0, spread=4)
    for _ in range(9):
        for one, other in zip(plain, spread, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
        average = [0.75 * old + 0.25 * new for old, new in zip(average, plain, strict=True)]
    for found, mean, latest in zip(spread, average, plain, strict=True):
        assert torch.allclose(found, 0.9 * mean + 0.1 * latest, atol=1e-5)


def test_autocast_does_not_change_a_step():
    torch.manual_seed(0)
    gradient = torch.randn(160, 20) @ torch.randn(20, 1440)
    steps = []
    for enabled in (False, True):
        weight = torch.zeros_like(gradient)
        weight.grad = gradient
        with torch.autocast("cpu", enabled=enabled):
            Muon([weight], lr=1, matrix_rate=1).step()
        steps.append(weight)
    assert torch.equal(*steps)
    assert torch.linalg.matrix_norm(steps[1], ord=2) < 1.25
