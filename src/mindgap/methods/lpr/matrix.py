"""One layer's whole matrix P = (I + ω ZᵀZ)⁻¹: computing it, and multiplying by it, each as precisely as it needs."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mindgap.models.kernels import product
from mindgap.support.errors import Diverged

# Rounding in ZᵀZ is amplified by the largest eigenvalue of ω·ZᵀZ. Up to this trace, a chunk's product in fp32 leaves P
# within about 1e-3 of the exact one, and is several times faster. Sums and the factorisation are always in float64.
FP32_TRACE = 1e4
FP32_TOLERANCE = 1e-4


def _with_float64(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.device.type == "mps" else tensor  # MPS has no float64


def _uses_tf32(tensor: Tensor) -> bool:
    matmul = torch.backends.cuda.matmul  # `fp32_precision` came with torch 2.9
    return tensor.is_cuda and (getattr(matmul, "fp32_precision", None) or matmul.allow_tf32) in ("tf32", True)


class Gram:
    """ZᵀZ, summed chunk by chunk so that memory does not grow with the buffer."""

    def __init__(self) -> None:
        self.total, self.rows = torch.zeros((), dtype=torch.float64), 0

    def add(self, rows: Tensor, strength: float) -> None:
        """`rows` is (groups, n, d). `strength` is the ω that gives this chunk the trace that the whole will have."""
        rows = _with_float64(rows)
        mild = strength * float(vector_norm(rows, dim=(1, 2)).max()) ** 2 <= FP32_TRACE
        rows = rows if mild and not _uses_tf32(rows) else rows.double()
        part = product(rows.mT, rows)
        self.total = self.total.add_(part) if self.rows else part.double()
        self.rows += rows.shape[1]

    def inverse(self, strength: float | Tensor, name: str) -> Tensor:
        matrix = strength * self.total
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        # Finite inputs can still be so large that the identity is lost in rounding. That is divergence too.
        if failed.any() or not matrix.diagonal(dim1=1, dim2=2).isfinite().all():
            raise Diverged(f"LPR's matrix for layer {name}")
        return torch.cholesky_inverse(factor).contiguous()


class Preconditioner:
    """Multiplies by a (groups, d, d) P in fp32, unless so much cancels that rounding would show."""

    def __init__(self, exact: Tensor, device: torch.device) -> None:
        self.exact = exact
        self._move(device)

    def _move(self, device: torch.device) -> None:
        self.exact = self.exact.to("cpu" if device.type == "mps" else device)
        rounded = self.exact.float()
        self.rounding = torch.finfo(torch.float32).eps * vector_norm(rounded, dim=2)[:, None]
        self.rounded = rounded.to(device)
        # Checking each result would make the host wait for an accelerator. There, fp32 has to do for any gradient.
        self.always_safe = device.type != "cpu" and self.is_safe_for_any_gradient()

    def is_safe_for_any_gradient(self) -> bool:
        """‖GP‖ is at least ‖G‖ times P's smallest eigenvalue, and a Cholesky factor shows that to be large enough."""
        shifted = self.exact.clone()
        shifted.diagonal(dim1=1, dim2=2).sub_(self.rounding.max() / FP32_TOLERANCE)
        return not torch.linalg.cholesky_ex(shifted).info.any()

    def __call__(self, gradient: Tensor) -> Tensor:
        if gradient.device != self.rounded.device:
            self._move(gradient.device)
        if gradient.dtype == torch.float32 and (gradient.is_cpu or (self.always_safe and not _uses_tf32(gradient))):
            result = product(gradient, self.rounded.mT)  # P is symmetric, and this layout is the quicker one
            if self.always_safe or vector_norm(gradient * self.rounding) <= FP32_TOLERANCE * vector_norm(result):
                return result
        return _with_float64(gradient).double() @ self.exact
