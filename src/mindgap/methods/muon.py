"""Muon (Jordan et al. 2024). torch's own takes neither convolutions nor biases, and older versions lack it."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mindgap.models.kernels import product

POLYNOMIAL = 3.4445, -4.7750, 2.0315  # Jordan et al.'s: it lifts small singular values fast, at the cost of precision
ITERATIONS = 4
AT_ONCE = 0.1


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and all but its least singular values between 0.6 and 1.25."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = POLYNOMIAL
    rows = (matrix / matrix.norm().clamp(min=1e-30))[None]
    # Each iteration multiplies the rows by a polynomial in their Gram matrix, so it can run on that small one alone.
    gram = product(rows, rows.mT)
    factors: list[Tensor] = []
    for _ in range(ITERATIONS):
        gram = product(product(factors[-1], gram), factors[-1]) if factors else gram
        factors.append(product(gram, gram).mul_(quintic).add_(gram, alpha=cubic))
        factors[-1][0].diagonal().add_(linear)
    return product(reduce(product, factors), rows)[0]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each weight matrix's step made orthogonal, so that rare directions are learned too.

    Such a step has the rate `lr · matrix_rate`, and so has its weight decay. Biases and norms take the plain step.

    With `spread`, a tenth of each step is taken at once, and the rest over about that many updates, where the noise of
    successive steps cancels (Ma and Yarats 2019; Defazio et al. 2024)."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.1,
        matrix_rate: float = 0.2,
        momentum: float = 0.8,
        weight_decay: float = 0.02,
        spread: int | None = None,
    ) -> None:
        defaults = {"lr": lr, "matrix_rate": matrix_rate, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"spread": spread})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    # Lightning steps under autocast, and in 16 bits the iteration's rounding errors blow up.
                    with torch.autocast(parameter.device.type, enabled=False):
                        self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        spread = group.get("spread")  # a checkpoint of format 2 has none
        if not (state := self.state[parameter]):
            state["mean"] = torch.zeros_like(parameter)
            if spread:
                state["owed"] = torch.zeros_like(parameter)
        direction = gradient.lerp(state["mean"].lerp_(gradient, 1 - group["momentum"]), group["momentum"])
        rate = group["lr"]
        if parameter.ndim > 1:
            rate *= group["matrix_rate"]
            # The order of the columns does not matter, and this one needs no copy of a channels-last weight.
            rows = direction.movedim(1, -1)
            direction = orthogonalized(rows.flatten(1)).reshape(rows.shape).movedim(-1, 1)
            # A masked class's row must not decay while it waits: from near 0, one step would turn it to any feature.
            learns = torch.linalg.vector_norm(direction, dim=tuple(range(1, parameter.ndim)), keepdim=True) > 0
            direction.addcmul_(parameter, learns * group["weight_decay"])
        if spread:
            owed = state["owed"].add_(direction, alpha=rate * (1 - AT_ONCE))
            parameter.sub_(owed, alpha=1 / spread)
            owed.mul_(1 - 1 / spread)
            rate *= AT_ONCE
        parameter.sub_(direction, alpha=rate)
