"""GEM and A-GEM: the gradient is changed as little as keeps it from raising the loss on the memory."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part

RIDGE = 1e-3  # as in the authors' code: the tasks' gradients may be parallel


class _Projection(Part):
    def gradients(self, batch: Batch) -> None:
        if not (references := self.references(self.context.earlier(batch.step), batch.step)):
            return
        trained = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        own = [parameter.grad for parameter in trained if parameter.grad is not None]
        losses = (self.row_losses(self.model(rows.inputs), rows).mean() for rows in references)
        others = [torch.autograd.grad(loss, trained, materialize_grads=True) for loss in losses]
        with torch.autocast(batch.inputs.device.type, enabled=False):
            matrix = torch.stack([_flat(gradient) for gradient in others])
            if ((agreements := matrix @ _flat(own)) < 0).any():
                change = self.multipliers(matrix @ matrix.T, agreements) @ matrix
                for gradient, piece in zip(own, change.split([p.numel() for p in trained]), strict=True):
                    gradient.add_(piece.view(gradient.shape))

    def references(self, earlier: np.ndarray, step: int) -> list[Batch]:
        """The batches whose losses must not rise."""
        raise NotImplementedError

    def multipliers(self, gram: Tensor, agreements: Tensor) -> Tensor:
        """How much of each reference's gradient to add."""
        raise NotImplementedError


class AGEM(_Projection):
    """Chaudhry et al. (2019), their equation 11: g − (g·r / r·r) r, for the gradient r of `rows` drawn rows."""

    def __init__(self, rows: int = 256) -> None:
        self.rows = rows

    def references(self, earlier: np.ndarray, step: int) -> list[Batch]:
        return [self.replay(earlier, step, self.rows)] if len(earlier) else []

    def multipliers(self, gram: Tensor, agreements: Tensor) -> Tensor:
        return -agreements / gram[0]


class GEM(_Projection):
    """Lopez-Paz and Ranzato (2017), their equation 11: g + Gᵀv, where v ≥ `margin` minimises ½ vᵀGGᵀv + gᵀGᵀv.

    Each row of G is the gradient of all that the memory holds of one earlier task."""

    def __init__(self, margin: float = 0.5) -> None:
        self.margin = margin

    def references(self, earlier: np.ndarray, step: int) -> list[Batch]:
        tasks = self.context.train.tasks_of(earlier)
        return [self.replay(earlier[tasks == task], step) for task in np.unique(tasks)]

    def multipliers(self, gram: Tensor, agreements: Tensor) -> Tensor:
        if not gram.isfinite().all():
            return agreements * torch.nan  # the trainer reports the divergence
        # With GGᵀ = RᵀR, this is a least-squares problem in v − margin ≥ 0.
        values, vectors = np.linalg.eigh(gram.cpu().double().numpy())
        root = np.sqrt(values.clip(min=0) + RIDGE)[:, None] * vectors.T
        target = np.linalg.solve(root.T, agreements.cpu().double().numpy()) + self.margin * root.sum(axis=1)
        return torch.from_numpy(nnls(root, -target)[0] + self.margin).float().to(gram.device)


def _flat(gradients: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in gradients])
