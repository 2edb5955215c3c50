import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from mindgap import LPR, CosineHead, Diverged, LPRWarning
from mindgap.methods.calls import ModelBatch
from mindgap.methods.lpr.adaptive import _LimitedLPR
from mindgap.methods.lpr.low_rank import dampable_layers


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def update(model, optimizer, inputs, closure=False):
    """The change of the parameters in one step, and their plain gradient."""
    before, twin = flat(model.parameters()), copy.deepcopy(model)
    gradient = torch.autograd.grad(twin(inputs).sin().sum(), list(twin.parameters()))

    def backward():
        optimizer.zero_grad()
        model(inputs).sin().sum().backward()

    if closure:
        optimizer.step(backward)
    else:
        backward()
        optimizer.step()
    return flat(model.parameters()) - before, gradient


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("omega", [1e-6, 1e-2, 1, 1e4])
def test_gradient_is_multiplied_by_p(omega, closure):
    layer, memory = nn.Linear(30, 4), torch.rand(10, 30)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    LPR(layer, optimizer, omega).refresh(memory)
    # On the memory's own rows nearly everything cancels, which is the hard case for rounding.
    change, (weight, bias) = update(layer, optimizer, memory, closure)
    expected = torch.linalg.solve(torch.eye(30) + omega * memory.double().T @ memory.double(), weight.double().T).T
    assert (layer.weight.grad - expected).norm() < 2e-4 * expected.norm()
    assert torch.allclose(change, -0.5 * flat([expected, bias]), atol=1e-4)


LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), (5,)),
    "sequence": (lambda: nn.Linear(5, 3), (4, 5)),
    "conv": (lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1), (2, 6, 5)),
    "dilated": (lambda: nn.Conv2d(2, 2, (3, 2), dilation=2, padding="same", padding_mode="reflect"), (2, 6, 5)),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, groups=3, bias=False), (3, 5, 5)),
    "batchnorm": (lambda: nn.BatchNorm2d(3).eval(), (3, 4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_step_solves_the_proximal_problem(name):
    """Δ minimises ⟨G, Δ⟩ + (‖Δ‖² + ω‖change of the outputs on the memory‖²) / 2η."""
    make, shape = LAYERS[name]
    layer, memory = make().double(), torch.randn(70, *shape).double() + 0.5
    for buffer in layer.buffers():
        buffer += 2
    jacobians = jacrev(lambda p: functional_call(layer, p, memory).flatten())(dict(layer.named_parameters()))
    jacobian = torch.cat([block.flatten(1) for block in jacobians.values()], dim=1).detach()
    positions = len(jacobian) / (70 * len(layer.weight))
    omega = 4 / (70 * positions**2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    LPR(layer, optimizer, 4, biases=True, beta=2).refresh(memory)
    change, gradient = update(layer, optimizer, torch.randn(3, *shape).double())
    metric = torch.eye(len(change)) + omega * jacobian.T @ jacobian
    assert torch.allclose(change, -0.1 * torch.linalg.solve(metric, flat(gradient)), atol=1e-9)


def test_cosine_head_sees_unit_inputs():
    head, memory = CosineHead(4, 3), 9 * torch.randn(20, 4)
    optimizer = torch.optim.SGD(head.parameters(), lr=1)
    LPR(head, optimizer, 1).refresh(memory)
    change, (gradient,) = update(head, optimizer, torch.randn(5, 4))
    z = memory / memory.norm(dim=1, keepdim=True)
    assert torch.allclose(change, -flat([gradient @ torch.linalg.inv(torch.eye(4) + z.T @ z)]), atol=1e-5)


def test_gradient_accumulation_with_a_scaler():
    layer, memory = nn.Linear(6, 2, bias=False), torch.randn(20, 6)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=1), torch.amp.GradScaler("cpu")
    LPR(layer, optimizer, 0.5).refresh(memory)
    before = layer.weight.detach().clone()
    for rows in memory.split(10):
        with torch.autocast("cpu"):
            scaler.scale(layer(rows).float().sum()).backward()
    scaler.step(optimizer)
    expected = memory.sum(0).expand(2, 6) @ torch.linalg.inv(torch.eye(6) + 0.5 * memory.T @ memory)
    assert torch.allclose(before - layer.weight, expected, atol=0.02)


def test_unhandled_layers_are_named():
    model = nn.TransformerEncoderLayer(4, 2, 8)
    with pytest.warns(LPRWarning, match=r"self_attn \(MultiheadAttention\), norm1") as built:
        lpr = LPR(model, torch.optim.SGD(model.parameters(), lr=1), 1)
    with pytest.warns(LPRWarning, match="never calls: self_attn.out_proj") as refreshed:
        lpr.refresh(torch.randn(5, 3, 4))
    assert set(lpr.state_dict()) == {"linear1", "linear2"}
    assert {warning.filename for warning in (*built, *refreshed)} == {__file__}


@pytest.mark.filterwarnings("error::mindgap.LPRWarning")
def test_the_plain_optimizer_gets_no_warning():
    model = nn.LayerNorm(4)
    LPR(model, torch.optim.SGD(model.parameters(), lr=1), 0).refresh(torch.randn(5, 4))


def test_each_matrix_has_its_own_layers():
    linear = [nn.Linear(2, 2) for _ in range(4)]
    linear[1].weight = linear[0].weight
    model = nn.Sequential(*linear, nn.Conv1d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Linear(8193, 1))
    linear[2].requires_grad_(False)
    with pytest.warns(LPRWarning):
        assert list(LPR(model, torch.optim.SGD(model.parameters(), lr=1), 1).layers) == ["0", "3", "5", "6"]
    assert list(dampable_layers(model)) == ["3", "4", "5", "7"]


def test_nan_inputs_are_divergence():
    layer = nn.Linear(3, 2)
    with pytest.raises(Diverged):
        LPR(layer, torch.optim.SGD(layer.parameters(), lr=1), 1).refresh(torch.full((4, 3), torch.nan))


@pytest.mark.parametrize("limit", [0.01, 1000])
def test_limited_step(limit):
    layer, memory = nn.Linear(5, 3).double(), torch.randn(40, 5).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    _LimitedLPR(layer, optimizer, 7, limit).fit([ModelBatch((memory,), {})])
    change, (weight, bias) = update(layer, optimizer, torch.randn(4, 5).double())
    z, gradient = torch.cat([memory, torch.ones(40, 1)], 1), torch.cat([weight, bias[:, None]], 1)
    step = gradient @ torch.linalg.inv(torch.eye(6) + 7 * z.T @ z / 40) * 8
    step *= min(1, limit / (gradient * step).sum().sqrt())
    assert torch.allclose(change, -flat([step[:, :5], step[:, 5]]))
