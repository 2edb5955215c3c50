"""The three kinds of LPR: one preconditioner, with different memories, layers and times to refresh."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.methods.calls import ModelBatch
from mindgap.methods.context import Batch, Context, GradientTransform
from mindgap.methods.lpr.dense import DenseLPR
from mindgap.methods.memory import rows_per_task
from mindgap.models.networks import MLP
from mindgap.support.errors import UserError


class Refreshed(GradientTransform):
    """An LPR hook that is refreshed from training rows, and checkpointed with the run.

    With `on_gradient`, P multiplies the gradient whatever the optimizer."""

    lpr: DenseLPR

    def __init__(self, on_gradient: bool = False) -> None:
        super().__init__()
        self.on_gradient = on_gradient

    def setup(self, context: Context) -> None:
        self.context = context

    def refresh(self, rows: np.ndarray, *further_inputs: Tensor) -> None:
        chunks = chain((inputs for inputs, _ in self.context.train.chunks(rows)), further_inputs)
        self.lpr.fit(ModelBatch((inputs,), {}) for inputs in chunks if len(inputs))

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.lpr.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.lpr.load_state_dict(state)


class TaskwiseLPR(Refreshed):
    """The thesis's Algorithm 1: all layers but the head, refreshed at each switch from rows of the finished tasks.

    `released` follows the author's code instead, which made the published tables: the memory also has rows of the
    task about to start, and a hidden layer's Z is the previous layer's output before its ReLU."""

    def __init__(
        self, omega: float = 0.01, rows: int = 500, released: bool = False, *, on_gradient: bool = False
    ) -> None:
        super().__init__(on_gradient)
        self.omega, self.rows, self.released = omega, rows, released

    def attach(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        if self.released and not isinstance(model.backbone, MLP):
            raise UserError("precondition=lpr_released is defined for model=mlp only. Use lpr or lpr_online.")
        self.lpr = (_PreActivationLPR if self.released else DenseLPR)(
            model, optimizer, self.omega, exclude=[model.head], on_gradient=self.on_gradient
        )
        if not self.lpr.layers:
            raise UserError("precondition=lpr skips the head, and no other layer is trainable. Use lpr_online.")

    def forward(self, model: nn.Module, batch: Batch) -> None:
        task, step, _ = batch.position
        if task > 1 and step == 0:
            self.refresh(rows_per_task(self.context.order, self.rows, task if self.released else task - 1))


class _PreActivationLPR(DenseLPR):
    def _watch(self, layer: nn.Module, collect: Callable[[Tensor], None]) -> torch.utils.hooks.RemovableHandle:
        layers = list(self.layers.values())
        if layer is layers[0]:
            return super()._watch(layer, collect)
        return layers[layers.index(layer) - 1].register_forward_hook(lambda _, __, output: collect(output))


class OnlineLPR(Refreshed):
    """Yoo et al. (2024): every layer with its bias, refreshed from the replay memory every `refresh` updates."""

    def __init__(self, omega0: float = 4.0, beta: float = 2.0, refresh: int = 30, *, on_gradient: bool = False) -> None:
        super().__init__(on_gradient)
        self.omega0, self.beta, self.interval = omega0, beta, refresh

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.lpr = DenseLPR(model, optimizer, self.omega0, biases=True, beta=self.beta, on_gradient=self.on_gradient)

    def forward(self, model: nn.Module, batch: Batch) -> None:
        if batch.step % self.interval == 0:
            self.refresh(self.context.memory.rows(batch.step))
