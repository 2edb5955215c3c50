"""LPR that follows the features and limits its own steps: the preconditioner of `steady`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.lpr.dense import DenseLPR, DirectionOf
from mindgap.methods.lpr.matrix import Gram
from mindgap.methods.lpr.transforms import Refreshed
from mindgap.support.randomness import generator


class AdaptiveLPR(Refreshed):
    """Every layer with its bias, from the first step, with P = (1 + ω)(I + ω C)⁻¹.

    C = ZᵀZ / (rows of Z) is the second moment of the layer's inputs, from `rows` of the memory and as many of the
    batch. Directions that the inputs hardly use are sped up by 1 + ω, and those that they share are slowed down.

    With `max_step`, an update Δ is scaled down until √⟨Δ, ΔP⟩ is at most that, times the schedule. This is the length
    of the step in the metric P⁻¹, which weighs each direction by how far it moves the layers' outputs on those rows."""

    def __init__(
        self,
        omega: float = 1.0,
        refresh: int = 50,
        rows: int = 32,
        max_step: float | None = 1.0,
        *,
        on_gradient: bool = False,
    ) -> None:
        super().__init__(on_gradient)
        self.omega, self.interval, self.rows, self.max_step = omega, refresh, rows, max_step

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        # By the unscheduled lr, so that warm-up and cool-down shorten limited steps too.
        limit = self.max_step and self.max_step / optimizer.defaults["lr"]
        self.lpr: _LimitedLPR = _LimitedLPR(model, optimizer, self.omega, limit, self.on_gradient)

    def forward(self, model: nn.Module, batch: Batch) -> None:
        if batch.step % self.interval == 0:
            stored = self.context.memory.rows(batch.step)
            drawn = generator(self.context.order.seed, "curvature", batch.step).permutation(stored)[: self.rows]
            self.refresh(drawn, batch.inputs[: self.rows])

    def logged(self) -> dict[str, float]:
        return {"train/step_kept": float(self.lpr.kept)}


class _LimitedLPR(DenseLPR):
    """`limit` is the longest step for each unit of the learning rate."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        omega: float,
        limit: float | None,
        on_gradient: bool = False,
    ) -> None:
        super().__init__(model, optimizer, omega, biases=True, beta=1, on_gradient=on_gradient)
        self.limit, self.kept = limit, torch.ones(())

    def _inverse(self, name: str, gram: Gram, examples: int) -> Tensor:
        return super()._inverse(name, gram, examples).mul_(1 + self.omega)

    def _damped(self) -> Iterable[Tensor]:
        return super()._damped() if self.limit is None else (p for p in self.model.parameters() if p.requires_grad)

    def _precondition(self, direction_of: DirectionOf) -> None:
        if self.limit is None:
            return super()._precondition(direction_of)
        directions = [own for own in map(direction_of, self.model.parameters()) if own is not None]
        plain = [direction.clone() for direction in directions]
        super()._precondition(direction_of)
        squared = torch.stack([before.mul_(after).sum() for before, after in zip(plain, directions, strict=True)]).sum()
        limit = self.limit if self.on_gradient else self.limit * float(self.optimizer.param_groups[0]["lr"])
        self.kept = torch.where(squared <= 0, 1, limit / squared.sqrt()).clamp(max=1)
        for direction in directions:
            direction.mul_(self.kept)
