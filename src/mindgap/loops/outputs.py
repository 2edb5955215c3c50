"""The one reader of users' models' outputs: a row of class scores for each label."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.methods.calls import IGNORED, ModelBatch
from mindgap.support.errors import UserError

CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")


def scores_of(output: Any) -> Tensor:
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(scores, tuple) and len(scores) == 1:
        scores = scores[0]
    if not isinstance(scores, Tensor):
        raise UserError(f"The model returns a {type(output).__name__}. It has to be a tensor, or have `.logits`.")
    return scores


def scores_and_labels(model: nn.Module, batch: ModelBatch, output: Any = None) -> tuple[Tensor, Tensor]:
    """(M, classes) scores and (M,) labels, for the M rows or tokens whose label is not −100.

    The model is called, unless its `output` on the batch is given. A single logit z becomes the scores (0, z)."""
    scores, labels = scores_by_row(model, batch, output)
    kept = labels != IGNORED
    return scores[kept], labels[kept]


def scores_by_row(model: nn.Module, batch: ModelBatch, output: Any = None) -> tuple[Tensor, Tensor]:
    """The same as (N, positions, classes) and (N, positions), with the ignored labels still among them."""
    assert batch.labels is not None
    scores = scores_of(batch.output_of(model) if output is None else output)
    labels = batch.labels.to(scores.device)
    if labels.is_floating_point() and (labels != labels.round()).any():
        raise UserError("The labels have fractions. They have to be class numbers.")
    if scores.ndim <= 2 and labels.numel() == len(scores):
        scores = scores.reshape(len(scores), -1)
    elif scores.shape[:-1] == labels.shape:
        if _predicts_next_token(model, batch):
            scores, labels = scores[:, :-1], labels[:, 1:]
    elif (len(scores), *scores.shape[2:]) == labels.shape:  # torch's own layout, as in segmentation
        scores = scores.movedim(1, -1)
    else:
        raise UserError(
            f"The model's scores have the shape {tuple(scores.shape)} and the labels {tuple(labels.shape)}. "
            "Each row or token needs one class number as its label."
        )
    if scores.shape[-1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
    return scores.reshape(len(scores), -1, scores.shape[-1]), labels.reshape(len(scores), -1).long()


def _predicts_next_token(model: nn.Module, batch: ModelBatch) -> bool:
    """A causal language model of transformers is given labels that are not yet shifted, unless the user has done it."""
    if not any(kind.__name__.endswith(CAUSAL_CLASSES) for module in model.modules() for kind in type(module).__mro__):
        return False
    tokens, labels = batch.kwargs.get("input_ids", batch.tensors()[0]), batch.labels
    assert labels is not None
    if tokens.shape != labels.shape:
        return True
    in_place, ahead = (
        (own == other) | (own == IGNORED) for own, other in ((labels, tokens), (labels[:, :-1], tokens[:, 1:]))
    )
    return bool(in_place.all() or not ahead.all())
