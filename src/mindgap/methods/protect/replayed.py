"""The protections inside mindgap's trainer, whose batches already include the replayed examples."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.data.examples import to_device
from mindgap.methods.calls import ModelBatch
from mindgap.methods.context import Batch, Component, Context
from mindgap.methods.losses import Loss, logit_scale
from mindgap.methods.protect.protections import Protections
from mindgap.methods.protect.protector import Protector, ProtectorState
from mindgap.models.classifier import MASKED_SCORE
from mindgap.support.randomness import generator

CHUNK_SIZE = 32  # examples; the pass over the memory then needs less room than a training step
NOT_PROTECTED = -1


class ReplayProtection(Component):
    """Connects a `Protector` to the trainer, to protect the examples that were in the memory when the task began."""

    def __init__(self, protections: Protections) -> None:
        super().__init__()
        self.protections = protections
        # From a protected example's index in the training set to its position in the protector's memory.
        self._memory_positions: dict[int, int] = {}

    def attach(self, context: Context, model: nn.Module, optimizer: Optimizer, loss: Loss) -> None:
        """Hook a protector into the optimizer, and note the classes of which there is no training example."""
        self.context = context
        self._absent_classes = torch.bincount(context.train.labels, minlength=context.classes) == 0
        self.protector = Protector(model, optimizer, self.protections, _score_classifier, logit_scale(loss))

    def start_task(self, step: int, deployed: nn.Module) -> None:
        """Start to protect the outputs of the `deployed` model on what the memory holds after `step` updates."""
        indices = generator(self.context.order.seed, "protected", step).permutation(self.context.memory.rows(step))
        starts = range(0, len(indices), CHUNK_SIZE)
        chunks = (self.context.train.fetch(indices[start : start + CHUNK_SIZE]) for start in starts)
        batches = (ModelBatch((inputs,), {}, labels) for inputs, labels in chunks)
        self.protector.start_task(batches, len(indices), deployed, self._absent_classes)
        self._memory_positions = {index: position for position, index in enumerate(indices.tolist())}

    def mask_absent_classes(self, outputs: Tensor) -> Tensor:
        """Return the outputs for the loss, with the classes masked that the model knows but no training example has.

        The loss could only ever push those classes down.
        """
        absent = self.protector.absent_classes
        return outputs if absent is None else outputs.masked_fill(absent.to(outputs.device), MASKED_SCORE)

    def distillation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the distillation loss of the protected examples in the batch, or 0 if it has none."""
        positions = np.array([self._memory_positions.get(index, NOT_PROTECTED) for index in batch.rows.tolist()])
        is_protected = positions != NOT_PROTECTED
        if not is_protected.any():
            return outputs.new_zeros(())
        protected_outputs = outputs[to_device(np.flatnonzero(is_protected), outputs.device)]
        return self.protector.distillation_loss(protected_outputs, positions[is_protected].tolist())

    def logged(self) -> dict[str, float]:
        """Return the fraction of an update that the step limit keeps and its latest measurement, if it is on."""
        limit = self.protector.limit
        return {"train/update_kept": limit.kept_fraction, "train/move": limit.moved} if limit.max_move else {}

    def get_extra_state(self) -> tuple[list[int], ProtectorState]:
        """Return the protected examples' indices, in order, and the protector's state, for a checkpoint."""
        return list(self._memory_positions), self.protector.state_dict()

    def set_extra_state(self, state: tuple[list[int], ProtectorState]) -> None:
        """Restore the protected examples and the protector from a checkpoint."""
        indices, protector_state = state
        self._memory_positions = {index: position for position, index in enumerate(indices)}
        self.protector.load_state_dict(protector_state)


def _score_classifier(model: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
    """Return (N, 1, classes) scores and (N, 1) labels, as if each example were a sequence of one token."""
    assert batch.labels is not None
    return batch.run_model(model)[:, None], batch.labels[:, None]
