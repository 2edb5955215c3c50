"""LPR's matrix in width × rank numbers: P = I − V diag(ωλ / (1 + ωλ)) Vᵀ.

V holds the leading eigenvectors of ZᵀZ, and λ their eigenvalues as multiples of the mean one."""

import torch
from torch import Tensor, nn

from mindgap.methods.lpr.layers import CONVOLUTIONS, find_layers, groups
from mindgap.models.kernels import product
from mindgap.support.errors import Diverged


def dampable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers and convolutions that train a weight of their own."""
    kinds = (nn.Linear, *CONVOLUTIONS)
    return find_layers(model, lambda _, layer: isinstance(layer, kinds) or _is_transposed(layer), tied=False)


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")  # GPT-2's linear layer, with an (in, out) weight


class Sketch:
    """Incremental PCA: `rank` rows whose Gram matrix is the leading part of that of all rows so far."""

    def __init__(self, rank: int) -> None:
        self.rank, self.blocks, self.energy = rank, list[Tensor](), 0.0

    def add(self, rows: Tensor) -> None:
        """`rows` is (groups, n, d)."""
        for block in rows.split(2 * self.rank, dim=1):
            self.blocks.append(block)
            self.energy = self.energy + block.square().sum(dim=(1, 2), keepdim=True)  # type: ignore[assignment]
            if sum(held.shape[1] for held in self.blocks) >= 3 * self.rank:
                self.blocks = [self._leading()]

    def factor(self, omega: float) -> Tensor:
        """F of shape (groups, rank, d), such that P = I − FᵀF."""
        rows = self._leading()  # each is √eigenvalue · eigenvector
        mean = self.energy / rows.shape[2]
        return rows * (omega / (mean + omega * rows.square().sum(dim=2, keepdim=True)).clamp(min=1e-30)).sqrt()

    def _leading(self) -> Tensor:
        rows = torch.cat(self.blocks, dim=1)
        wide = rows.shape[1] < rows.shape[2]  # the smaller of the two Gram matrices will do
        gram = product(rows, rows.mT) if wide else product(rows.mT, rows)
        if not gram.isfinite().all():
            raise Diverged("a layer's input on the memory")
        # In float64, because fp32 can fail to converge on repeated rows. Not every device has that, or eigh.
        values, vectors = (part[..., -self.rank :].to(rows) for part in torch.linalg.eigh(gram.cpu().double()))
        return product(vectors.mT, rows) if wide else vectors.mT * values.clamp(min=0).sqrt()[..., None]


def damps_rows_apart(layer: nn.Module) -> bool:
    """Whether any of its weight's rows can be damped without the others."""
    return not _is_transposed(layer) and groups(layer) == 1


def damp(layer: nn.Module, weight: Tensor, before: Tensor, factor: Tensor, gain: float) -> None:
    """Turn the change Δ that the layer's `weight` has just had into gain · ΔP."""
    weight, before = (weight.T, before.T) if _is_transposed(layer) else (weight, before)
    if weight.ndim > 2 and not weight.is_contiguous():  # channels last: reordering F is cheaper than reordering Δ
        factor = factor.unflatten(2, weight.shape[1:]).movedim(2, -1).flatten(2)
        weight, before = weight.movedim(1, -1), before.movedim(1, -1)
    change = (weight - before).reshape(groups(layer), -1, factor.shape[2]).to(factor.dtype)
    change.baddbmm_(product(change, factor.mT), factor, alpha=-1)
    torch.add(before, change.view(weight.shape), alpha=gain, out=weight)
