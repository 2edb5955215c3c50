"""Finding out which of a model's scores belong to which label.

A classifier has one label for each example. A causal language model's scores at a position are for the next token,
and a soft prompt adds positions that have no label. Where the model computes its own loss, that loss decides.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mindgap.loops.evaluation.batches import takes_labels
from mindgap.loops.evaluation.class_dimension import fits_classes_first, fits_classes_last, has_classes_first
from mindgap.loops.evaluation.outputs import extract_loss, extract_scores
from mindgap.methods.calls import IGNORED_LABEL, ModelBatch, device_of, eager_eval_mode
from mindgap.models.eval_mode import Weights
from mindgap.models.invariants import equal_up_to_rounding, evaluate_and_require_no_change
from mindgap.support.errors import UserError

# Returns the context for a forward pass, such as autocast.
PrecisionContext = Callable[[], AbstractContextManager]

PREDICT_HINT = "A Watcher takes predict=, a function of the model and a batch that returns (outputs, targets)."
LOSS_TOLERANCE = 1e-4  # the relative error within which a cross-entropy counts as the model's own loss


class NotClassLabels(UserError):
    """The targets are not one class number for each example or token."""


@dataclass(frozen=True)
class LabelAlignment:
    """How to call a model, and how to line its scores up with the labels.

    The fields' names are stored in a Stabilizer's state.

    Attributes:
        shift: 1 if the scores at a position are for the next label, and 0 otherwise.
        prefix: The number of positions before that of the first label, such as a soft prompt's.
        needs_labels: Whether the model has to be called with the labels, as a decoder that makes its inputs from them.
        regresses: Whether the model's own loss treats a single output as a number to predict, rather than a logit.
        has_loss: Whether the model returns a loss when it is given the labels.
        classes_first: For a label on each pixel or token, whether the classes are in dimension 1 of the scores rather
            than in the last. None if that is unknown. It decides for a batch whose shapes fit either way.
    """

    shift: int = 0
    prefix: int = 0
    needs_labels: bool = False
    regresses: bool = False
    has_loss: bool = False
    classes_first: bool | None = None

    def call_model(self, model: nn.Module, batch: ModelBatch) -> Any:
        """Return the model's raw output on the batch, passing the labels too if it needs them."""
        return (with_labels_as_input(batch) if self.needs_labels else batch).run_model(model)

    def scores_and_labels(self, model: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        """Run the model, and return (N, positions, classes) scores with their (N, positions) labels."""
        assert batch.labels is not None
        return self.align(extract_scores(self.call_model(model, batch)), batch.labels)

    def align(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Reshape scores to (N, positions, classes) and labels to (N, positions), so that their positions match.

        A classifier has one position. Ignored labels stay in. A single logit z becomes the two scores (0, z).

        Raises:
            NotClassLabels: If the labels are not one class number for each example or token.
        """
        labels = labels.to(scores.device)
        if self.regresses:
            raise NotClassLabels("The model's own loss treats its output as a number to predict, not as a class score.")
        if labels.is_floating_point() and (labels != labels.round()).any():
            raise NotClassLabels("The labels have fractions, so they are not class numbers.")
        if self.prefix:
            labels = F.pad(labels, (self.prefix, 0), value=IGNORED_LABEL)

        if scores.ndim <= 2 and labels.numel() == len(scores):  # one label for each example
            scores = scores.reshape(len(scores), -1)
        elif self._has_classes_first(scores, labels):  # as in segmentation
            scores = scores.movedim(1, -1)
        elif scores.shape[:-1] == labels.shape:  # one label for each token
            if self.shift:
                scores = scores[:, :-1]
                labels = labels[:, 1:]
        else:
            raise NotClassLabels(
                f"The model's scores have the shape {tuple(scores.shape)} and the labels {tuple(labels.shape)}, "
                "which is not one class number for each example or token."
            )

        if scores.shape[-1] == 1:
            non_binary = labels[(labels != 0) & (labels != 1) & (labels != IGNORED_LABEL)]
            if len(non_binary):
                raise NotClassLabels(
                    f"A label is {non_binary[0].item():g}, but a single output can only tell class 0 from class 1."
                )
            scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
        return scores.reshape(len(scores), -1, scores.shape[-1]), labels.reshape(len(scores), -1).long()

    def _has_classes_first(self, scores: Tensor, labels: Tensor) -> bool:
        """Return whether the classes are in dimension 1 of these scores. Raise if that cannot be told for an image."""
        fits_first = fits_classes_first(scores, labels)
        if not (fits_first and fits_classes_last(scores, labels)):
            return fits_first
        if self.classes_first is None and scores.ndim > 3:
            raise UserError(
                f"The model's scores have the shape {tuple(scores.shape)}, so the classes could be in the second "
                f"dimension or in the last. {PREDICT_HINT} Return the shapes (N, pixels, classes) and (N, pixels)."
            )
        return bool(self.classes_first)


def with_labels_as_input(batch: ModelBatch) -> ModelBatch:
    """Return a batch that also passes its labels to the model, as `labels=`."""
    return replace(batch, kwargs={**batch.kwargs, "labels": batch.labels})


def has_scored_label(batch: ModelBatch) -> bool:
    """Return whether the batch has any label other than the ignored one, −100."""
    return batch.labels is not None and bool((batch.labels != IGNORED_LABEL).any())


def is_language_model(model: nn.Module, scores: Tensor) -> bool:
    """Return whether the model's (N, positions, classes) scores are over a vocabulary."""
    _, positions, classes = scores.shape
    if positions <= 1 or classes <= 2:
        return False
    vocabulary_sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    if classes in vocabulary_sizes:
        return True
    hf_model: Any = next((module for module in model.modules() if hasattr(type(module), "get_output_embeddings")), None)
    return hf_model is not None and hf_model.get_output_embeddings() is not None


def find_label_alignment(
    model: nn.Module, batches: Iterable[ModelBatch], precision: PrecisionContext = nullcontext
) -> LabelAlignment:
    """Work out the model's alignment by running it on the first batch that has a label to score."""

    def run(inputs: ModelBatch, weights: Weights | None = None) -> Any:
        with eager_eval_mode(model, weights=weights), precision():
            return inputs.run_model(model)

    batch = next(filter(has_scored_label, batches), None)
    if batch is None:
        return LabelAlignment()
    batch = batch.to(device_of(model))
    assert batch.labels is not None
    first_inputs, first_output = _first_evaluation(model, batch, run)
    classes_first = None
    first_scores = None
    with suppress(UserError):  # Given the labels, a model may return only its loss.
        first_scores = extract_scores(first_output)
    if first_scores is not None:
        classes_first = has_classes_first(
            model, first_scores, batch.labels, lambda weights: extract_scores(run(first_inputs, weights))
        )

    per_token = batch.labels.ndim == 2 and batch.labels.shape[1] > 1 and not batch.labels.is_floating_point()
    if not takes_labels(model):
        shift = int(per_token and _predicts_next_token(model, batch, run))
        return LabelAlignment(shift=shift, classes_first=classes_first)

    scores_without_labels = first_scores if first_inputs is batch else None
    if scores_without_labels is not None and _has_label_out_of_range(scores_without_labels, batch.labels):
        return LabelAlignment()  # the model's own loss would crash, and the caller gives a clearer error

    with _LossRecorder() as recorder:
        output = run(with_labels_as_input(batch))
    loss = extract_loss(output)
    returns_only_loss = loss is output
    scores = (
        scores_without_labels if scores_without_labels is not None and returns_only_loss else extract_scores(output)
    )
    needs_labels = scores_without_labels is None or (
        per_token and not equal_up_to_rounding(scores_without_labels, scores, model)
    )
    alignment = LabelAlignment(needs_labels=needs_labels, has_loss=loss is not None, classes_first=classes_first)

    if per_token and scores.ndim == 3:
        if loss is None:
            return replace(alignment, shift=int(_predicts_next_token(model, batch, run)))
        return _match_model_loss(alignment, batch, scores, [loss, *recorder.cross_entropies])
    has_single_output = scores.numel() == len(batch)
    return replace(alignment, regresses=loss is not None and has_single_output and not recorder.saw_binary_loss)


def _first_evaluation(model: nn.Module, batch: ModelBatch, run: Callable[[ModelBatch], Any]) -> tuple[ModelBatch, Any]:
    """Run the model, with the labels only if it needs them, and raise if evaluating changes it.

    Returns:
        The batch as the model got it, and the model's output.
    """
    try:
        return batch, evaluate_and_require_no_change(model, lambda: run(batch))
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(error, UserError) or not takes_labels(model):
            raise
    with_labels = with_labels_as_input(batch)
    return with_labels, evaluate_and_require_no_change(model, lambda: run(with_labels))


def _has_label_out_of_range(scores: Tensor, labels: Tensor) -> bool:
    """Return whether any label is a class number that the scores have no entry for."""
    if labels.is_floating_point() or scores.shape == labels.shape or scores.numel() == len(labels):
        return False
    class_count = scores.shape[1] if scores.shape[2:] == labels.shape[1:] else scores.shape[-1]
    is_negative = (labels < 0) & (labels != IGNORED_LABEL)
    return bool((is_negative | (labels >= class_count)).any())


def _match_model_loss(
    alignment: LabelAlignment, batch: ModelBatch, scores: Tensor, losses: list[Tensor]
) -> LabelAlignment:
    """Return `alignment` with the shift and prefix under which the cross-entropy equals one of the model's `losses`.

    `losses` holds the loss that the model returned, and then each cross-entropy that it computed on the way.
    """
    assert batch.labels is not None
    has_classes_in_dim_1 = scores.shape[2:] == batch.labels.shape[1:]
    prefix = 0 if has_classes_in_dim_1 else max(0, scores.shape[1] - batch.labels.shape[1])
    labels_copy_tokens = _labels_equal_tokens(batch, shift=0)
    shifts = (1, 0) if labels_copy_tokens else (0, 1)  # the likelier one goes first, and wins a tie

    errors = {}
    for shift in shifts:
        candidate = replace(alignment, shift=shift, prefix=prefix)
        aligned_scores, labels = candidate.align(scores, batch.labels)
        entropy = F.cross_entropy(aligned_scores.flatten(0, 1).float(), labels.flatten())
        if not (entropy.isfinite() and losses[0].isfinite()) and (labels != IGNORED_LABEL).any():
            return candidate  # the model has diverged, which the caller reports
        errors[candidate] = min(float((entropy - loss).abs().nan_to_num(1e9) / entropy.clamp(min=1)) for loss in losses)

    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= max(LOSS_TOLERANCE, torch.finfo(losses[-1].dtype).eps):
        raise UserError(
            f"The model's own loss, {float(losses[0]):.4g}, is not the cross-entropy of its logits with these labels "
            f"or with the next ones, so mindgap cannot tell which token each logit is for. {PREDICT_HINT}"
        )
    shifted_by_user = best.shift and not labels_copy_tokens and _labels_equal_tokens(batch, shift=1)
    return replace(best, shift=0) if shifted_by_user else best


def _labels_equal_tokens(batch: ModelBatch, shift: int) -> bool:
    """Return whether each scored label equals the input token `shift` positions later."""
    tokens = _input_tokens(batch)
    if tokens is None or batch.labels is None or tokens.shape != batch.labels.shape:
        return False
    labels = batch.labels[:, : batch.labels.shape[1] - shift]
    return bool(((labels == tokens[:, shift:]) | (labels == IGNORED_LABEL)).all())


def _input_tokens(batch: ModelBatch) -> Tensor | None:
    """Return the batch's `input_ids`, or else its first input tensor."""
    return batch.kwargs.get("input_ids", next(iter(batch.tensors()), None))


def _predicts_next_token(model: nn.Module, batch: ModelBatch, run: Callable[[ModelBatch], Any]) -> bool:
    """Return whether the labels are the input tokens and the model is causal, so that the labels have to be shifted.

    It changes one token. A causal model's scores then change at that position, and at no earlier one.
    """
    tokens = _input_tokens(batch)
    if not _labels_equal_tokens(batch, shift=0) or tokens is None or batch.labels is None:
        return False
    example, position = (batch.labels != IGNORED_LABEL).nonzero()[-1].tolist()
    changed_tokens = tokens.clone()
    changed_tokens[example, position] = 1 if tokens[example, position] == 0 else 0
    changed_batch = batch.map(lambda value: changed_tokens if value is tokens else value)

    scores = extract_scores(run(batch))[example]
    changed_scores = extract_scores(run(changed_batch))[example]
    if len(scores) != tokens.shape[1]:
        return False
    ignores_later_tokens = equal_up_to_rounding(scores[:position], changed_scores[:position], model)
    return ignores_later_tokens and not torch.equal(scores[position], changed_scores[position])


class _LossRecorder(TorchFunctionMode):
    """Records the classification losses that a model computes while this mode is active.

    Attributes:
        cross_entropies: The plain cross-entropy of the arguments of each call to `cross_entropy` or `nll_loss`. Unlike
            the model's final loss, it has no class weights, label smoothing or extra terms.
        saw_binary_loss: Whether the model computed a binary cross-entropy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropies: list[Tensor] = []
        self.saw_binary_loss = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (F.binary_cross_entropy_with_logits, F.binary_cross_entropy):
            self.saw_binary_loss = True
        if func in (F.cross_entropy, F.nll_loss):
            ignore_index = kwargs.get("ignore_index", IGNORED_LABEL)
            self.cross_entropies.append(F.cross_entropy(args[0].float(), args[1], ignore_index=ignore_index))
        return result
