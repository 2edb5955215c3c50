"""The published variants of LPR, as gradient transforms for the trainer.

They differ in the layers that they precondition, the examples that the preconditioners come from, and when they
*refresh* them, which means computing them again.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mindgap.methods.calls import ModelBatch
from mindgap.methods.context import Batch, Context, GradientTransform
from mindgap.methods.lpr.dense import DenseLPR
from mindgap.methods.memory import sample_indices_per_task
from mindgap.models.networks import MLP
from mindgap.support.errors import UserError


class LPRTransform(GradientTransform):
    """The base class of the trainer's LPR variants. It refreshes a `DenseLPR`, and checkpoints it with the run.

    A subclass creates `lpr` in `attach`, and calls `refresh` from `forward` when that is due. The preconditioning
    itself happens inside the optimizer's step.

    Args:
        on_gradient: Precondition the gradient, instead of the update, whatever the optimizer.
    """

    lpr: DenseLPR

    def __init__(self, on_gradient: bool = False) -> None:
        super().__init__()
        self.on_gradient = on_gradient

    def setup(self, context: Context) -> None:
        """Keep the context, which gives the training examples and the memory."""
        self.context = context

    def refresh(self, indices: np.ndarray, *extra_inputs: Tensor) -> None:
        """Compute the preconditioners from the training examples with these indices, and any extra input batches."""
        stored_inputs = (inputs for inputs, _ in self.context.train.chunks(indices))
        self.lpr.fit(ModelBatch((inputs,), {}) for inputs in chain(stored_inputs, extra_inputs) if len(inputs))

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the preconditioners by layer name, for a checkpoint."""
        return self.lpr.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        """Restore the preconditioners from a checkpoint."""
        self.lpr.load_state_dict(state)


class TaskwiseLPR(LPRTransform):
    """LPR as in Algorithm 1 of Hage's thesis (2025): on every layer but the head, and refreshed at each task switch.

    Args:
        omega: The strength ω of the damping.
        rows: The number of examples of each finished task that the preconditioners are computed from.
        released: Follow the author's code, which made the published tables, instead of the text. It also uses examples
            of the task that is starting, and takes a hidden layer's inputs before the previous layer's ReLU.
        on_gradient: Precondition the gradient, instead of the update, whatever the optimizer.
    """

    def __init__(
        self, omega: float = 0.01, rows: int = 500, released: bool = False, *, on_gradient: bool = False
    ) -> None:
        super().__init__(on_gradient)
        self.omega = omega
        self.examples_per_task = rows
        self.released = released

    def attach(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        """Hook LPR into the optimizer, for every layer but the head. Raise if the model does not suit this variant."""
        if self.released and not isinstance(model.backbone, MLP):
            raise UserError("precondition=lpr_released is defined for model=mlp only. Use lpr or lpr_online.")
        lpr_class = _PreActivationLPR if self.released else DenseLPR
        self.lpr = lpr_class(model, optimizer, self.omega, exclude=[model.head], on_gradient=self.on_gradient)
        if not self.lpr.layers:
            raise UserError("precondition=lpr skips the head, and no other layer is trainable. Use lpr_online.")

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """Refresh the preconditioners in the first update of every task but the first."""
        task = batch.position.task
        if task > 1 and batch.position.step == 0:
            task_count = task if self.released else task - 1
            self.refresh(sample_indices_per_task(self.context.order, self.examples_per_task, task_count))


class _PreActivationLPR(DenseLPR):
    """LPR for an MLP as in the thesis's code, which takes each hidden layer's inputs before their activation."""

    def _register_hook(self, layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
        """Have `collect` receive the previous linear layer's output, or for the first layer, the model's input."""
        layers = list(self.layers.values())
        if layer is layers[0]:
            return super()._register_hook(layer, collect)
        previous_layer = layers[layers.index(layer) - 1]
        return previous_layer.register_forward_hook(lambda module, inputs, output: collect(output))


class OnlineLPR(LPRTransform):
    """LPR as in Yoo et al. (2024): on every layer and its bias, and refreshed regularly from the replay memory.

    A layer's damping has the strength ω = ω₀ / (n·m^β), for n examples in the memory and m positions in each, such as
    a convolution's patches.

    Args:
        omega0: The base strength ω₀.
        beta: The exponent β.
        refresh: The number of updates between refreshes.
        on_gradient: Precondition the gradient, instead of the update, whatever the optimizer.
    """

    def __init__(self, omega0: float = 4.0, beta: float = 2.0, refresh: int = 30, *, on_gradient: bool = False) -> None:
        super().__init__(on_gradient)
        self.omega0 = omega0
        self.beta = beta
        self.refresh_interval = refresh

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Hook LPR into the optimizer, for every layer and its bias."""
        self.lpr = DenseLPR(model, optimizer, self.omega0, biases=True, beta=self.beta, on_gradient=self.on_gradient)

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """At regular intervals, refresh the preconditioners from the whole memory."""
        if batch.step % self.refresh_interval == 0:
            self.refresh(self.context.memory.rows(batch.step))
