"""Computing and applying one layer's full preconditioner P = (I + ω ZᵀZ)⁻¹, in float32 where that is precise enough.

Z, of shape (groups, n, d), holds the layer's inputs on the memory, and ω is the strength of the damping.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mindgap.models.kernels import batched_matmul
from mindgap.support.errors import Diverged

# Rounding errors in ZᵀZ are amplified by the largest eigenvalue of ω·ZᵀZ, which is at most its trace. Up to this trace,
# multiplying a chunk in float32 leaves P within about 1e-3 of the exact one, and is several times faster. The sum over
# chunks and the factorisation are always in float64.
MAX_FLOAT32_TRACE = 1e4
MAX_FLOAT32_ERROR = 1e-4  # the relative error that is accepted when multiplying by P
DEVICES_WITHOUT_FLOAT64 = ("mps",)


def to_float64_capable_device(tensor: Tensor) -> Tensor:
    """Return the tensor, moved to the CPU if it is on MPS, which has no float64."""
    return tensor.cpu() if tensor.device.type in DEVICES_WITHOUT_FLOAT64 else tensor


def _uses_tf32(tensor: Tensor) -> bool:
    """Return whether float32 products on the tensor's device use CUDA's less precise TensorFloat-32."""
    if not tensor.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32  # `fp32_precision` came with torch 2.9
    return precision in ("tf32", True)


class Gram:
    """The Gram matrix ZᵀZ of a layer's inputs Z. It is summed chunk by chunk, so Z is never held as a whole."""

    def __init__(self) -> None:
        self.total = torch.zeros((), dtype=torch.float64)  # of shape (groups, d, d) once a chunk has been added
        self.row_count = 0

    def add(self, rows: Tensor, omega: float) -> None:
        """Add a chunk of Z to the sum.

        Args:
            rows: The chunk, of shape (groups, n, d).
            omega: The ω that gives this chunk's ω·ZᵀZ the trace that the whole will have. It only decides whether the
                product needs float64.
        """
        rows = to_float64_capable_device(rows)
        largest_trace = omega * float(vector_norm(rows, dim=(1, 2)).max()) ** 2
        float32_suffices = largest_trace <= MAX_FLOAT32_TRACE and not _uses_tf32(rows)
        if not float32_suffices:
            rows = rows.double()
        chunk_gram = batched_matmul(rows.mT, rows)
        self.total = self.total.add_(chunk_gram) if self.row_count else chunk_gram.double()
        self.row_count += rows.shape[1]

    def regularized_inverse(self, omega: float | Tensor, layer_name: str) -> Tensor:
        """Return P = (I + ω ZᵀZ)⁻¹ in float64, of shape (groups, d, d), or raise `Diverged` if it cannot be found."""
        matrix = omega * self.total
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        cholesky_factor, failed = torch.linalg.cholesky_ex(matrix)
        # Finite inputs can still be so large that the identity is lost in rounding. That is divergence too.
        if failed.any() or not matrix.diagonal(dim1=1, dim2=2).isfinite().all():
            raise Diverged(f"LPR's matrix for layer {layer_name}")
        return torch.cholesky_inverse(cholesky_factor).contiguous()


class Preconditioner:
    """Multiplies gradients or updates by a matrix P of shape (groups, d, d).

    It uses float32, unless so much of the product cancels that rounding errors would show. Then it uses float64.

    Attributes:
        exact: P in float64.
        rounded: P in float32.
        rounding_errors: An estimate of float32's error in the product, for each unit in a column of the gradient. Its
            shape is (groups, 1, d).
        always_safe: Whether float32 is used without checking each result.
    """

    def __init__(self, exact: Tensor, device: torch.device) -> None:
        self.exact = exact
        self._move_to(device)

    def _move_to(self, device: torch.device) -> None:
        """Prepare P for gradients on this device. For MPS, which has no float64, the exact P stays on the CPU."""
        self.exact = self.exact.to("cpu" if device.type in DEVICES_WITHOUT_FLOAT64 else device)
        rounded = self.exact.float()
        self.rounding_errors = torch.finfo(torch.float32).eps * vector_norm(rounded, dim=2)[:, None]
        self.rounded = rounded.to(device)
        # Checking each result would make the CPU wait for an accelerator. So there, float32 is used only if it is
        # precise enough for every possible gradient.
        self.always_safe = device.type != "cpu" and self.is_safe_for_any_gradient()

    def is_safe_for_any_gradient(self) -> bool:
        """Return whether float32 is precise enough for the product GP, whatever the gradient G.

        ‖GP‖ is at least ‖G‖ times the smallest eigenvalue of P. That eigenvalue exceeds a threshold exactly if P minus
        the threshold times I has a Cholesky factor.
        """
        threshold = self.rounding_errors.max() / MAX_FLOAT32_ERROR
        shifted = self.exact.clone()
        shifted.diagonal(dim1=1, dim2=2).sub_(threshold)
        return not torch.linalg.cholesky_ex(shifted).info.any()

    def __call__(self, gradient: Tensor) -> Tensor:
        """Return `gradient @ P` for a gradient of shape (groups, outputs, d). It may be in float64, and on the CPU."""
        if gradient.device != self.rounded.device:
            self._move_to(gradient.device)
        may_use_float32 = gradient.is_cpu or (self.always_safe and not _uses_tf32(gradient))
        if gradient.dtype == torch.float32 and may_use_float32:
            result = batched_matmul(gradient, self.rounded.mT)  # P is symmetric, and this layout is the faster one
            if self.always_safe:
                return result
            if vector_norm(gradient * self.rounding_errors) <= MAX_FLOAT32_ERROR * vector_norm(result):
                return result
        return to_float64_capable_device(gradient).double() @ self.exact
