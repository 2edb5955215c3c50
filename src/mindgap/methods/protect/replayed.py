"""The protections as a part of a strategy, whose batches already hold the replayed rows."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.methods.calls import ModelBatch
from mindgap.methods.context import Batch, Component, Context
from mindgap.methods.losses import Loss, logit_scale
from mindgap.methods.protect.protections import Protections
from mindgap.methods.protect.protector import Protector, ProtectorState
from mindgap.models.classifier import MASKED
from mindgap.support.randomness import generator

CHUNK_ROWS = 32  # reading the memory then takes less room than a training step


class ReplayProtection(Component):
    """Protects the rows that the memory held when the task began."""

    def __init__(self, protections: Protections) -> None:
        super().__init__()
        self.protections = protections
        self._places: dict[int, int] = {}  # from a training row to its number in the protector's memory

    def attach(self, context: Context, model: nn.Module, optimizer: Optimizer, loss: Loss) -> None:
        self.context = context
        self._absent = torch.bincount(context.train.labels, minlength=context.classes) == 0
        self.protector = Protector(model, optimizer, self.protections, _one_label_a_row, logit_scale(loss))

    def start_task(self, step: int, deployed: nn.Module) -> None:
        rows = generator(self.context.order.seed, "protected", step).permutation(self.context.memory.rows(step))
        chunks = (self.context.train.fetch(rows[at : at + CHUNK_ROWS]) for at in range(0, len(rows), CHUNK_ROWS))
        self.protector.start_task(
            (ModelBatch((inputs,), {}, labels) for inputs, labels in chunks), len(rows), deployed, self._absent
        )
        self._places = {row: place for place, row in enumerate(rows.tolist())}

    def shielded(self, outputs: Tensor) -> Tensor:
        """The outputs for the loss. A class that the model knows and no row has would only ever be pushed down."""
        absent = self.protector.absent_classes
        return outputs if absent is None else outputs.masked_fill(absent.to(outputs.device), MASKED)

    def distillation(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The loss of those of the batch's rows that are protected."""
        places = np.array([self._places.get(row, -1) for row in batch.rows.tolist()])
        if (places < 0).all():
            return outputs.new_zeros(())
        protected = torch.from_numpy(np.flatnonzero(places >= 0)).to(outputs.device)
        return self.protector.distillation(outputs[protected], places[places >= 0].tolist())

    def logged(self) -> dict[str, float]:
        limit = self.protector.limit
        return {"train/update_kept": limit.kept, "train/move": limit.moved} if limit.max_move else {}

    def get_extra_state(self) -> tuple[list[int], ProtectorState]:
        return list(self._places), self.protector.state_dict()

    def set_extra_state(self, state: tuple[list[int], ProtectorState]) -> None:
        self._places = {row: place for place, row in enumerate(state[0])}
        self.protector.load_state_dict(state[1])


def _one_label_a_row(model: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
    assert batch.labels is not None
    return batch.output_of(model)[:, None], batch.labels[:, None]
