"""The Muon optimizer (Jordan et al. 2024).

torch's version takes neither convolutions nor biases, and older releases of torch lack it.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mindgap.models.kernels import batched_matmul

# Jordan et al.'s linear, cubic and quintic coefficients. They raise small singular values fast, but imprecisely.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4
IMMEDIATE_FRACTION = 0.1  # with `spread`, the fraction of each step that is taken at once


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and all but the smallest singular values from 0.6 to 1.25.

    Each Newton–Schulz iteration replaces the matrix X by (aI + bG + cG²)X, where G = XXᵀ is its Gram matrix. The
    iterations need only the small matrix G, so their factors are collected, and applied to X once at the end.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    normalized = (matrix / matrix.norm().clamp(min=1e-30))[None]  # `batched_matmul` multiplies batches of matrices
    gram = batched_matmul(normalized, normalized.mT)
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        if factors:
            gram = batched_matmul(batched_matmul(factors[-1], gram), factors[-1])
        factor = batched_matmul(gram, gram).mul_(quintic).add_(gram, alpha=cubic)
        factor[0].diagonal().add_(linear)
        factors.append(factor)
    return batched_matmul(reduce(batched_matmul, factors), normalized)[0]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each weight matrix's step made orthogonal, so that rare directions are learned too.

    Biases and normalisation layers take the plain momentum step, without weight decay.

    Args:
        params: The parameters to train.
        lr: The learning rate.
        matrix_rate: A factor on `lr` for the weight matrices' steps, and for their weight decay.
        momentum: The decay of the moving average of the gradients.
        weight_decay: The decoupled weight decay of the weight matrices.
        spread: If given, a tenth of each step is taken at once, and the rest over about this many updates. The noise of
            successive steps then cancels (Ma and Yarats 2019; Defazio et al. 2024).
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.1,
        matrix_rate: float = 0.2,
        momentum: float = 0.8,
        weight_decay: float = 0.02,
        spread: int | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "matrix_rate": matrix_rate,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "spread": spread,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss if there is a closure."""
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    # Lightning steps under autocast, and in 16 bits the iteration's rounding errors blow up.
                    with torch.autocast(parameter.device.type, enabled=False):
                        self._update_parameter(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update_parameter(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Take one step on one parameter, with the settings of its parameter group."""
        spread = group["spread"]
        state = self.state[parameter]
        if not state:
            state["mean"] = torch.zeros_like(parameter)  # the moving average of the gradients
            if spread:
                state["owed"] = torch.zeros_like(parameter)  # what is left of earlier steps, to be taken later

        mean_gradient = state["mean"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(mean_gradient, group["momentum"])  # Nesterov's look-ahead
        rate = group["lr"]
        if parameter.ndim > 1:
            rate *= group["matrix_rate"]
            direction = _matrix_direction(direction, parameter, group["weight_decay"])
        if spread:
            deferred = state["owed"].add_(direction, alpha=rate * (1 - IMMEDIATE_FRACTION))
            parameter.sub_(deferred, alpha=1 / spread)
            deferred.mul_(1 - 1 / spread)
            rate *= IMMEDIATE_FRACTION
        parameter.sub_(direction, alpha=rate)


def _matrix_direction(momentum: Tensor, weight: Tensor, weight_decay: float) -> Tensor:
    """Return the orthogonalized momentum plus weight decay, for a weight that is seen as one row for each output."""
    # The order of the columns does not matter, and this order needs no copy of a channels-last weight.
    channels_last = momentum.movedim(1, -1)
    direction = orthogonalize(channels_last.flatten(1)).reshape(channels_last.shape).movedim(-1, 1)
    # Only rows with a gradient decay. The weight vector of a masked class would otherwise shrink until the class
    # arrives, and from near 0, a single step could turn it towards any feature.
    has_gradient = torch.linalg.vector_norm(direction, dim=tuple(range(1, weight.ndim)), keepdim=True) > 0
    return direction.addcmul_(weight, has_gradient * weight_decay)
