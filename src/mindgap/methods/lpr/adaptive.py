"""Adaptive LPR, the preconditioner of `strategy=steady`. It follows the features, and limits the length of a step."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.lpr.dense import DenseLPR, GetDirection
from mindgap.methods.lpr.matrix import Gram
from mindgap.methods.lpr.transforms import LPRTransform
from mindgap.support.randomness import generator


class AdaptiveLPR(LPRTransform):
    """LPR on every layer and its bias, from the first update, with the preconditioner P = (1 + ω)(I + ω C)⁻¹.

    C is the second moment of a layer's inputs: ZᵀZ divided by the number of rows of Z, which holds those inputs.
    Directions that the inputs hardly use are sped up by 1 + ω, and those that many inputs share are slowed down.

    Args:
        omega: The strength ω of the damping.
        refresh: The number of updates after which P is computed again.
        rows: Z comes from this many examples of the memory, and as many of the current batch.
        max_step: An update Δ is scaled down until √⟨Δ, ΔP⟩ is at most this, times the schedule's factor. That is the
            length of the step ΔP in the metric P⁻¹, which weighs each direction by how far it moves the layers' outputs
            on those examples. None sets no limit.
        on_gradient: Multiply the gradient by P, instead of the update, whatever the optimizer.
    """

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
        self.omega = omega
        self.refresh_interval = refresh
        self.sample_size = rows
        self.max_step = max_step

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Hook LPR and the step limit into the optimizer."""
        # The limit is relative to the learning rate before any schedule, so warm-up and cool-down shorten it too.
        limit = self.max_step / optimizer.defaults["lr"] if self.max_step else self.max_step
        self.lpr: _LimitedLPR = _LimitedLPR(model, optimizer, self.omega, limit, self.on_gradient)

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """At regular intervals, compute P again from a sample of the memory and the start of the batch."""
        if batch.step % self.refresh_interval == 0:
            stored = self.context.memory.rows(batch.step)
            shuffled = generator(self.context.order.seed, "curvature", batch.step).permutation(stored)
            self.refresh(shuffled[: self.sample_size], batch.inputs[: self.sample_size])

    def logged(self) -> dict[str, float]:
        """Return the fraction of the latest update that the step limit allowed."""
        return {"train/step_kept": float(self.lpr.kept_fraction)}


class _LimitedLPR(DenseLPR):
    """`DenseLPR` with P multiplied by 1 + ω, and with a limit on the length of each step.

    `limit` is the longest step for each unit of the learning rate, or None for no limit.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        omega: float,
        limit: float | None,
        on_gradient: bool = False,
    ) -> None:
        # With beta=1, ZᵀZ is divided by the number of rows of Z.
        super().__init__(model, optimizer, omega, biases=True, beta=1, on_gradient=on_gradient)
        self.limit = limit
        self.kept_fraction = torch.ones(())

    def _compute_preconditioner(self, name: str, gram: Gram, example_count: int) -> Tensor:
        """Return the ordinary P times 1 + ω."""
        return super()._compute_preconditioner(name, gram, example_count).mul_(1 + self.omega)

    def _affected_parameters(self) -> Iterable[Tensor]:
        """Return the parameters whose step may be changed. The limit affects all trainable ones."""
        if self.limit is None:
            return super()._affected_parameters()
        return (parameter for parameter in self.model.parameters() if parameter.requires_grad)

    def _precondition(self, get_direction: GetDirection) -> None:
        """Turn each gradient or update Δ into ΔP, and then scale them all down if √⟨Δ, ΔP⟩ exceeds the limit."""
        if self.limit is None:
            super()._precondition(get_direction)
            return
        directions = [direction for direction in map(get_direction, self.model.parameters()) if direction is not None]
        originals = [direction.clone() for direction in directions]
        super()._precondition(get_direction)  # changes `directions` in place

        dot_products = [original.mul_(damped).sum() for original, damped in zip(originals, directions, strict=True)]
        squared_length = torch.stack(dot_products).sum()
        max_length = self.limit
        if not self.on_gradient:  # an update, unlike a gradient, already includes the learning rate
            max_length *= float(self.optimizer.param_groups[0]["lr"])
        self.kept_fraction = torch.where(squared_length <= 0, 1, max_length / squared_length.sqrt()).clamp(max=1)
        for direction in directions:
            direction.mul_(self.kept_fraction)
