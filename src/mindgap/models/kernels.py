"""Which kernels suit this CPU, above all the quickest fp32 matrix product.

torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD CPUs. oneDNN uses it, and is twice as fast there.
On Intel CPUs, and without AVX-512, it is at best as fast, so torch's own choice stands."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _capabilities() -> Mapping[str, Any]:
    """Empty with a torch that cannot tell."""
    return getattr(torch.cpu, "get_capabilities", dict)()


@cache
def has_onednn() -> bool:
    is_amd = _capabilities().get("sse4a")  # no other maker has this extension
    if not is_amd or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    rows = torch.arange(6.0).view(2, 3)
    try:  # the operator is private, so an unknown torch version has to show that it still works
        return torch.equal(_onednn(rows.T, rows.T, rows[0]), rows.T @ rows + rows[0])
    except (AttributeError, RuntimeError):
        return False


def has_bf16() -> bool:
    """Whether the CPU is known to have bf16 instructions. Emulating them is slower than fp32."""
    return any(_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def trains_channels_last(model: nn.Module, device: torch.device) -> bool:
    """Whether that layout is safe. In it, oneDNN overruns a buffer for a strided 1×1 convolution whose input channels
    do not fill a vector (of up to 16), and crashes or gives wrong gradients: uxlfoundation/oneDNN#6035."""
    pointwise = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1))
    return device.type != "cpu" or all(layer.stride == (1, 1) or layer.weight.shape[1] >= 16 for layer in pointwise)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _suits(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():  # the compiler chooses its own kernels, and this one would split its graph
        return False
    plain = tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and tensor.numel() > 0 and has_onednn()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for (groups, n, k) and (groups, k, m), without gradients."""
    return _onednn(left[0], right[0].T)[None] if len(left) == 1 and _suits(left) else left @ right


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        # A second derivative needs the operators that autograd knows.
        times = F.linear if torch.is_grad_enabled() else _onednn
        to_inputs = times(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return to_inputs, times(gradient.T, inputs.T), gradient.sum(dim=0)


class QuickLinear(nn.Linear):
    """For (N, features) inputs, with a bias."""

    def forward(self, inputs: Tensor) -> Tensor:
        # Exporters trace with a subclass of Tensor, and their files have to run on any machine.
        quick = type(inputs) is Tensor and _suits(inputs)
        return _Linear.apply(inputs, self.weight, self.bias) if quick else super().forward(inputs)
