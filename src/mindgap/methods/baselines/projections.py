"""GEM and A-GEM, which change the gradient as little as is needed to keep it from raising the loss on the memory.

Here g is the batch's gradient, flattened to one vector over all D parameters. Each row of the (K, D) matrix G is the
gradient on one *reference batch* of old examples. To first order, a step along −g raises a reference's loss if the dot
product of their gradients is negative. Both methods then replace g by g + Gᵀv, and differ in G and the multipliers v.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part

RIDGE = 1e-3  # added to the eigenvalues of GGᵀ, as in the authors' code, because the tasks' gradients may be parallel


class _GradientProjection(Part):
    """What GEM and A-GEM share. A subclass chooses the reference batches, and solves for the multipliers."""

    def gradients(self, batch: Batch) -> None:
        """If the gradient conflicts with that of a reference batch, add multiples of the references' gradients."""
        references = self.reference_batches(self.context.earlier(batch.step), batch.step)
        if not references:
            return
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        batch_gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        reference_gradients = []
        for reference in references:
            loss = self.row_losses(self.model(reference.inputs), reference).mean()
            reference_gradients.append(torch.autograd.grad(loss, parameters, materialize_grads=True))

        reference_matrix = torch.stack([_flatten(gradients) for gradients in reference_gradients])  # G: (K, D)
        dot_products = reference_matrix @ _flatten(batch_gradients)  # Gg: (K,)
        if not (dot_products < 0).any():
            return
        multipliers = self.solve_multipliers(reference_matrix @ reference_matrix.T, dot_products)  # v: (K,)
        corrections = (multipliers @ reference_matrix).split([parameter.numel() for parameter in parameters])
        for gradient, correction in zip(batch_gradients, corrections, strict=True):
            gradient.add_(correction.view(gradient.shape))

    def reference_batches(self, old_indices: np.ndarray, step: int) -> list[Batch]:
        """Return the batches whose losses must not rise, given the memory's examples from earlier tasks."""
        raise NotImplementedError

    def solve_multipliers(self, gram: Tensor, dot_products: Tensor) -> Tensor:
        """Return how much of each of the K references' gradients to add.

        Args:
            gram: The dot products of the references' gradients with each other, GGᵀ, of shape (K, K).
            dot_products: Their dot products with the batch's gradient, Gg, of shape (K,).
        """
        raise NotImplementedError


class AGEM(_GradientProjection):
    """Averaged Gradient Episodic Memory (Chaudhry et al. 2019), equation 11 of the paper.

    If the batch's gradient g conflicts with the gradient r on a sample of the memory, it becomes g − (g·r / r·r) r.

    Args:
        rows: The number of examples in that sample.
    """

    def __init__(self, rows: int = 256) -> None:
        self.rows = rows

    def reference_batches(self, old_indices: np.ndarray, step: int) -> list[Batch]:
        """Return one random batch of old examples, or no batch if the memory has none."""
        return [self.replay(old_indices, step, self.rows)] if len(old_indices) else []

    def solve_multipliers(self, gram: Tensor, dot_products: Tensor) -> Tensor:
        """Return −g·r / r·r, of shape (1,), which makes the gradient orthogonal to the reference's."""
        return -dot_products / gram[0]


class GEM(_GradientProjection):
    """Gradient Episodic Memory (Lopez-Paz and Ranzato 2017), equation 11 of the paper.

    Each row of G is the gradient on all that the memory holds of one earlier task. If the batch's gradient g conflicts
    with any of them, it becomes g + Gᵀv.

    Args:
        margin: The lower bound on each of the multipliers v.
    """

    def __init__(self, margin: float = 0.5) -> None:
        self.margin = margin

    def reference_batches(self, old_indices: np.ndarray, step: int) -> list[Batch]:
        """Return one batch for each earlier task, with all of its examples in the memory."""
        tasks = self.context.train.tasks_of(old_indices)
        return [self.replay(old_indices[tasks == task], step) for task in np.unique(tasks)]

    def solve_multipliers(self, gram: Tensor, dot_products: Tensor) -> Tensor:
        """Return the v ≥ `margin` that minimises ½ vᵀGGᵀv + vᵀGg, where `gram` is GGᵀ and `dot_products` is Gg."""
        if not gram.isfinite().all():
            return dot_products * torch.nan  # the trainer then reports that the run has diverged
        # Factor GGᵀ = RᵀR, and let u = v − margin. The problem becomes non-negative least squares: find the u ≥ 0 that
        # minimises ‖Ru + offset‖, where offset = R⁻ᵀGg + R·margin.
        eigenvalues, eigenvectors = np.linalg.eigh(gram.cpu().double().numpy())
        root = np.sqrt(eigenvalues.clip(min=0) + RIDGE)[:, None] * eigenvectors.T  # R
        offset = np.linalg.solve(root.T, dot_products.cpu().double().numpy()) + self.margin * root.sum(axis=1)
        above_margin, _ = nnls(root, -offset)
        return torch.from_numpy(above_margin + self.margin).float().to(gram.device)


def _flatten(gradients: Sequence[Tensor]) -> Tensor:
    """Join the gradients of several parameters into one vector."""
    return torch.cat([gradient.reshape(-1) for gradient in gradients])
