"""LPR that follows the features and limits its own steps: the preconditioner of `steady`."""

from typing import Any

import torch
from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.lpr.dense import DenseLPR, Gram
from mindgap.methods.lpr.transforms import Refreshed
from mindgap.support.randomness import generator


class AdaptiveLPR(Refreshed):
    """Every layer with its bias, from the first step, with P = (1 + ω)(I + ω C)⁻¹.

    C = ZᵀZ / (rows of Z) is the second moment of the layer's inputs, from `rows` of the memory and as many of the
    batch. Directions that the inputs hardly use are sped up by 1 + ω, and those that they share are slowed down.

    With `max_step`, the gradient is scaled down until lr·√⟨G, GP⟩ is at most that. This is the length of the step in
    the metric P⁻¹, which weighs each direction by how far it moves the layers' outputs on those rows."""

    def __init__(self, omega: float = 1.0, refresh: int = 50, rows: int = 32, max_step: float | None = 1.0) -> None:
        super().__init__()
        self.omega, self.interval, self.rows, self.max_step = omega, refresh, rows, max_step

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        # By the unscheduled lr, so that warm-up and cool-down shorten limited steps too.
        limit = self.max_step and self.max_step / optimizer.defaults["lr"]
        self.lpr: _LimitedLPR = _LimitedLPR(model, optimizer, self.omega, limit)

    def forward(self, model: nn.Module, batch: Batch) -> None:
        if batch.step % self.interval == 0:
            stored = self.context.memory.rows(batch.step)
            drawn = generator(self.context.order.seed, "curvature", batch.step).permutation(stored)[: self.rows]
            self.refresh(drawn, batch.inputs[: self.rows])

    def logged(self) -> dict[str, float]:
        return {"train/step_kept": float(self.lpr.kept)}


class _LimitedLPR(DenseLPR):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, omega: float, limit: float | None) -> None:
        super().__init__(model, optimizer, omega, biases=True, beta=1)
        self.limit, self.kept = limit, torch.ones(())

    def _inverse(self, name: str, gram: Gram, examples: int) -> Tensor:
        return super()._inverse(name, gram, examples).mul_(1 + self.omega)

    @torch.no_grad()
    def _precondition(self) -> None:
        if self.limit is None:
            return super()._precondition()
        gradients: list[Any] = [p.grad for p in self.model.parameters() if p.grad is not None]
        plain = [gradient.clone() for gradient in gradients]
        super()._precondition()
        squared = torch.stack([before.mul_(after).sum() for before, after in zip(plain, gradients, strict=True)]).sum()
        self.kept = (self.limit / squared.clamp(min=0).sqrt()).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(self.kept)
