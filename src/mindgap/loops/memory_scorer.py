"""Running a user's model on the examples of a Stabilizer's memory."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.loops.distributed import broadcast_from_first
from mindgap.loops.evaluation.label_alignment import (
    LabelAlignment,
    NotClassLabels,
    find_label_alignment,
    is_language_model,
)
from mindgap.loops.evaluation.outputs import extract_scores, match_target_shape
from mindgap.loops.evaluation.precision import run_in_32_bits
from mindgap.loops.recipes import CLASSIFIER, CUSTOM_LOSS, LANGUAGE_MODEL
from mindgap.loops.replay_buffer import MEMORY_CHUNK_TOKENS
from mindgap.methods.calls import IGNORED_LABEL, ModelBatch, device_of, eager_eval_mode
from mindgap.models.invariants import equal_up_to_rounding
from mindgap.support.errors import UserError

INSPECTED_EXAMPLES = 2  # examples on which a model is tried, to find out what kind of model it is


class MemoryScorer:
    """Computes a model's scores and losses on batches of the memory.

    Attributes:
        model: The model that is training.
        custom_loss: The user's function of `(outputs, targets)`, or None for the cross-entropy.
        alignment: Which of the model's scores belong to which label.
    """

    def __init__(self, model: nn.Module, custom_loss: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        self.model = model
        self.custom_loss = custom_loss
        self.alignment = LabelAlignment()

    def inspect_model(self, batches: Sequence[ModelBatch]) -> str:
        """Try the model on a few examples to set `alignment`, and return what kind of model it is."""
        chunks = [
            chunk for batch in batches for chunk in batch.split_into_chunks(INSPECTED_EXAMPLES, MEMORY_CHUNK_TOKENS)
        ]
        self.alignment = find_label_alignment(self.model, chunks)
        if self.custom_loss:
            return CUSTOM_LOSS
        with eager_eval_mode(self.model):
            scores, _ = self.scores_and_labels(self.model, chunks[0].to(device_of(self.model)))
        return LANGUAGE_MODEL if is_language_model(self.model, scores) else CLASSIFIER

    def raw_scores(self, module: nn.Module, batch: ModelBatch) -> Tensor:
        """Run `module`, which is the model or a copy of it, and return its scores in their own shape."""
        return extract_scores(self.alignment.call_model(module, batch))

    def scores_and_labels(self, module: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        """Run `module`, and return (N, positions, classes) scores with their (N, positions) labels.

        With a custom loss, each example is one position that holds all its outputs, with a placeholder label of 0.
        """
        if self.custom_loss:
            outputs = self.raw_scores(module, batch).reshape(len(batch), 1, -1)
            return outputs, outputs.new_zeros(len(batch), 1, dtype=torch.long)
        try:
            return self.alignment.scores_and_labels(module, batch)
        except NotClassLabels as error:
            raise UserError(
                f"{error} For other targets, give the Stabilizer a loss, such as loss=F.mse_loss."
            ) from None

    def scores_and_summed_loss(self, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        """Return the (M, outputs) scores of the M examples or tokens that have a label, and the sum of their losses."""
        if self.custom_loss:
            assert batch.labels is not None
            outputs = self.raw_scores(self.model, batch).float()
            mean_loss = self.custom_loss(match_target_shape(outputs, batch.labels), batch.labels).mean()
            return outputs.reshape(len(batch), -1), mean_loss * len(batch)

        scores, labels = self.scores_and_labels(self.model, batch)
        is_scored = labels != IGNORED_LABEL
        scores = scores[is_scored].float()
        if batch.is_generated:
            # A model's own samples teach it nothing that distillation does not, and it would learn them by heart.
            return scores, scores.new_zeros(())
        return scores, F.cross_entropy(scores, labels[is_scored], reduction="sum")

    def gives_same_outputs(self, batch: ModelBatch, other: ModelBatch, order: Tensor) -> bool:
        """Return whether the model's scores on `batch`, taken in `order`, equal those on `other` in process 0."""
        reordered_scores = self._labelled_scores_in_32_bits(batch, order)
        other_scores = self._labelled_scores_in_32_bits(other, slice(None))
        return broadcast_from_first(equal_up_to_rounding(reordered_scores, other_scores, self.model))

    def _labelled_scores_in_32_bits(self, batch: ModelBatch, order: Tensor | slice) -> Tensor:
        """Return the model's eval-mode scores at the labelled positions, with the examples taken in `order`."""
        device = device_of(self.model)
        batch = batch.to(device)
        with eager_eval_mode(self.model):
            scores, labels = run_in_32_bits(lambda: self.scores_and_labels(self.model, batch), device)
        return scores[order][labels[order] != IGNORED_LABEL]
