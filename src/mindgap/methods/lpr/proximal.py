"""The matrix P = (I + ω ZᵀZ)⁻¹ of one layer: summing ZᵀZ, inverting it, and multiplying by it."""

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


class Gram:
    """ZᵀZ, summed chunk by chunk so that memory does not grow with the buffer."""

    def __init__(self) -> None:
        self.total, self.rows = torch.zeros((), dtype=torch.float64), 0

    def add(self, rows: Tensor, strength: float) -> None:
        """`rows` is (groups, n, d). `strength` is the ω that gives this chunk the trace that the whole will have."""
        rows = _with_float64(rows)
        mild = strength * float(vector_norm(rows, dim=(1, 2)).max()) ** 2 <= FP32_TRACE
        rows = rows if mild else rows.double()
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
        self.exact = exact.to("cpu" if device.type == "mps" else device)
        self.rounded = self.exact.float()
        self.rounding = torch.finfo(torch.float32).eps * vector_norm(self.rounded, dim=2)[:, None]

    def __call__(self, gradient: Tensor) -> Tensor:
        gradient = _with_float64(gradient)
        if gradient.is_cpu and gradient.dtype == torch.float32:  # on a GPU, the check would make the host wait
            result = product(gradient, self.rounded.mT)  # P is symmetric, and this layout is the quicker one
            if vector_norm(gradient * self.rounding) <= FP32_TOLERANCE * vector_norm(result):
                return result
        return gradient.double() @ self.exact
