"""Choosing the kernels that suit this CPU, above all the quickest fp32 matrix product.

torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD CPUs. oneDNN uses it, and is twice as fast there.
On Intel CPUs, and without AVX-512, oneDNN is at best as fast, so torch's own choice stands.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FLOATS_PER_VECTOR = 16  # in the widest vector registers, those of AVX-512


def _cpu_capabilities() -> Mapping[str, Any]:
    """Return the CPU's instruction-set extensions by name, or nothing if this version of torch cannot tell."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return {}
    return torch.cpu.get_capabilities()


@cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN's matrix product works here and beats torch's own, as on an AMD CPU with AVX-512."""
    is_amd = _cpu_capabilities().get("sse4a")  # No other maker has this extension.
    if not is_amd or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    # The operator is private, so an unknown version of torch has to show that it still works.
    matrix = torch.arange(6.0).view(2, 3)
    bias = matrix[0]
    try:
        return torch.equal(_onednn_linear(matrix.T, matrix.T, bias), matrix.T @ matrix + bias)
    except (AttributeError, RuntimeError):
        return False


def has_bf16() -> bool:
    """Return whether the CPU is known to have bf16 instructions. Emulating them is slower than using fp32."""
    return any(_cpu_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def is_channels_last_safe(model: nn.Module, device: torch.device) -> bool:
    """Return whether the model can be trained in the channels-last memory layout on this device.

    On a CPU in that layout, oneDNN overruns a buffer for a strided 1×1 convolution whose input channels do not fill
    a vector register. It then crashes or gives wrong gradients: see uxlfoundation/oneDNN#6035.
    """
    if device.type != "cpu":
        return True
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer in convolutions:
        is_strided_pointwise = layer.kernel_size == (1, 1) and layer.stride != (1, 1)
        if is_strided_pointwise and layer.weight.shape[1] < FLOATS_PER_VECTOR:
            return False
    return True


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(inputs, weight, bias)` with oneDNN, without gradients."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _should_use_onednn(tensor: Tensor) -> bool:
    """Return whether a matrix product of this tensor should go to oneDNN rather than to torch's default kernel."""
    if torch.compiler.is_compiling():  # The compiler chooses its own kernels, and this one would split its graph.
        return False
    is_fp32_on_cpu = tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32_on_cpu and tensor.numel() > 0 and is_onednn_faster()


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for shapes (groups, n, k) and (groups, k, m), by the quickest kernel.

    Use it only where no gradient is needed.
    """
    if len(left) == 1 and _should_use_onednn(left):
        return _onednn_linear(left[0], right[0].T)[None]
    return left @ right


class _OneDNNLinear(torch.autograd.Function):
    """`F.linear` with a bias, whose forward and backward passes both use oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return `inputs @ weight.T + bias`."""
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the gradients of the inputs (if needed), of the weight and of the bias."""
        inputs, weight = ctx.saved_tensors
        # A second derivative needs operators that autograd knows.
        linear = F.linear if torch.is_grad_enabled() else _onednn_linear
        input_gradient = linear(output_gradient, weight.T) if ctx.needs_input_grad[0] else None
        weight_gradient = linear(output_gradient.T, inputs.T)
        return input_gradient, weight_gradient, output_gradient.sum(dim=0)


class QuickLinear(nn.Linear):
    """An `nn.Linear` that uses oneDNN on the CPUs where that is faster. It has to have a bias."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer to inputs of shape (N, in_features)."""
        # Exporters trace with a subclass of Tensor, and their files have to run on any machine.
        if type(inputs) is Tensor and _should_use_onednn(inputs):
            return _OneDNNLinear.apply(inputs, self.weight, self.bias)
        return super().forward(inputs)
