"""A low-rank approximation of LPR's preconditioner, which takes rank × d numbers for a layer with d inputs.

Z holds the layer's inputs on the memory, and ω is the strength of the damping. The columns of V are the leading
eigenvectors of ZᵀZ, and λ are their eigenvalues divided by the mean eigenvalue. The preconditioner is then

    P = I − V diag(ωλ / (1 + ωλ)) Vᵀ = I − FᵀF,

and only the factor F is stored.
"""

import torch
from torch import Tensor, nn

from mindgap.methods.lpr.layers import find_layers, group_count, has_transposed_weight, is_linear_map
from mindgap.models.kernels import batched_matmul
from mindgap.support.errors import Diverged


def dampable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear and convolution layers by name, if their weight is trainable and no other module shares it."""
    return find_layers(model, lambda _, layer: is_linear_map(layer), include_tied=False)


class InputSketch:
    """Incremental PCA of a layer's inputs Z, in bounded memory.

    The rows seen so far are compressed to `rank` rows, whose Gram matrix has the leading eigenvectors and eigenvalues
    of ZᵀZ.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.chunks: list[Tensor] = []  # the compressed rows and those added since, each of shape (groups, n, d)
        self.sum_of_squares: Tensor | float = 0.0  # for each group, the trace of ZᵀZ

    def add(self, rows: Tensor) -> None:
        """Add rows of Z, of shape (groups, n, d), and compress whenever three times `rank` rows have piled up."""
        for chunk in rows.split(2 * self.rank, dim=1):
            self.chunks.append(chunk)
            self.sum_of_squares = self.sum_of_squares + chunk.square().sum(dim=(1, 2), keepdim=True)
            if sum(stored.shape[1] for stored in self.chunks) >= 3 * self.rank:
                self.chunks = [self._principal_components()]

    def preconditioner_factor(self, omega: float) -> Tensor:
        """Return the F of shape (groups, rank, d) for which the preconditioner of strength `omega` is I − FᵀF."""
        components = self._principal_components()
        eigenvalues = components.square().sum(dim=2, keepdim=True)
        mean_eigenvalue = self.sum_of_squares / components.shape[2]
        return components * (omega / (mean_eigenvalue + omega * eigenvalues).clamp(min=1e-30)).sqrt()

    def _principal_components(self) -> Tensor:
        """Return the leading eigenvectors of ZᵀZ, each times the root of its eigenvalue, as (groups, rank, d)."""
        rows = torch.cat(self.chunks, dim=1)
        # ZZᵀ and ZᵀZ have the same nonzero eigenvalues, so the smaller of the two will do.
        is_wide = rows.shape[1] < rows.shape[2]
        gram = batched_matmul(rows, rows.mT) if is_wide else batched_matmul(rows.mT, rows)
        if not gram.isfinite().all():
            raise Diverged("a layer's input on the memory")
        # float32 can fail to converge on repeated rows. Not every device has float64 or `eigh`, so this uses the CPU.
        eigenvalues, eigenvectors = torch.linalg.eigh(gram.cpu().double())  # in ascending order
        eigenvalues = eigenvalues[..., -self.rank :].to(rows)
        eigenvectors = eigenvectors[..., -self.rank :].to(rows)
        if is_wide:
            return batched_matmul(eigenvectors.mT, rows)
        return eigenvectors.mT * eigenvalues.clamp(min=0).sqrt()[..., None]


def has_independent_weight_rows(layer: nn.Module) -> bool:
    """Return whether any rows of the layer's weight, such as one shard, can be damped without the other rows."""
    return not has_transposed_weight(layer) and group_count(layer) == 1


def damp_update(layer: nn.Module, weight: Tensor, old_weight: Tensor, factor: Tensor, gain: float) -> None:
    """Replace the update Δ = `weight` − `old_weight` by `gain` · ΔP, writing the result to `weight`.

    The preconditioner is P = I − FᵀF, where F is the `factor`, of shape (groups, rank, d).
    """
    if has_transposed_weight(layer):
        weight = weight.T
        old_weight = old_weight.T
    if weight.ndim > 2 and not weight.is_contiguous():  # channels last: reordering F is cheaper than reordering Δ
        factor = factor.unflatten(2, weight.shape[1:]).movedim(2, -1).flatten(2)
        weight = weight.movedim(1, -1)
        old_weight = old_weight.movedim(1, -1)
    update = (weight - old_weight).reshape(group_count(layer), -1, factor.shape[2]).to(factor.dtype)
    update -= batched_matmul(batched_matmul(update, factor.mT), factor)  # Δ − (ΔFᵀ)F
    torch.add(old_weight, update.view(weight.shape), alpha=gain, out=weight)
