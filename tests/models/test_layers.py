import torch
import torch.nn.functional as F

from mindgap import CosineHead
from mindgap.models.kernels import QuickLinear


def test_cosine_head_with_zero_features():
    head, features = CosineHead(2, 2), torch.tensor([[3.0, 4.0], [0.0, 0.0]], requires_grad=True)
    head.weight.data = torch.tensor([[2.0, 0.0], [0.0, -5.0]])
    assert torch.allclose(head(features), torch.tensor([[0.6, -0.8], [0, 0]]))
    head(features).sum().backward()
    assert features.grad.abs().max() <= 1


def test_quick_linear_is_linear():
    layer, inputs = QuickLinear(37, 21), torch.randn(50, 37, requires_grad=True)
    results = [layer(inputs), F.linear(inputs, layer.weight, layer.bias)]
    gradients = [torch.autograd.grad(result.sin().sum(), [inputs, *layer.parameters()]) for result in results]
    torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), atol=1e-4, rtol=1e-4)
