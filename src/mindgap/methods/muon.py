"""Muon (Jordan et al. 2024). torch's own takes neither convolutions nor biases, and older versions lack it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mindgap.models.kernels import product

POLYNOMIAL = 3.4445, -4.7750, 2.0315  # Jordan et al.'s: it lifts small singular values fast, at the cost of precision
ITERATIONS = 4


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and all but its least singular values between 0.6 and 1.25."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = POLYNOMIAL
    rows = (matrix / matrix.norm().clamp(min=1e-30))[None]
    for _ in range(ITERATIONS):
        gram = product(rows, rows.mT)
        factor = product(gram, gram).mul_(quintic).add_(gram, alpha=cubic)
        factor[0].diagonal().add_(linear)
        rows = product(factor, rows)
    return rows[0]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each weight matrix's step made orthogonal, so that rare directions are learned too.

    Such a step has the rate `lr · matrix_rate`, and so has its weight decay. Biases and norms take the plain step."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.1,
        matrix_rate: float = 0.2,
        momentum: float = 0.8,
        weight_decay: float = 0.02,
    ) -> None:
        defaults = {"lr": lr, "matrix_rate": matrix_rate, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["mean"] = torch.zeros_like(parameter)
        direction = gradient.lerp(state["mean"].lerp_(gradient, 1 - group["momentum"]), group["momentum"])
        rate = group["lr"]
        if parameter.ndim > 1:
            rate *= group["matrix_rate"]
            # The order of the columns does not matter, and this one needs no copy of a channels-last weight.
            rows = direction.movedim(1, -1)
            direction = orthogonalized(rows.flatten(1)).reshape(rows.shape).movedim(-1, 1)
            parameter.mul_(1 - rate * group["weight_decay"])
        parameter.sub_(direction, alpha=rate)
