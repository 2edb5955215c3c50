"""The one reader of users' models' outputs: which scores belong to which label.

Where the model has a loss of its own, that loss decides."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mindgap.loops.evaluation.batches import takes_labels
from mindgap.methods.calls import IGNORED, ModelBatch, device_of, eager_eval_mode
from mindgap.support.errors import UserError

Precision = Callable[[], AbstractContextManager]
PREDICT = "A Watcher takes predict=, a function of the model and a batch that returns (outputs, targets)."


class NotClasses(UserError):
    """The targets are not one class for each row or token."""


def scores_of(output: Any) -> Tensor:
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(scores, tuple) and (len(scores) == 1 or (len(scores) == 2 and loss_of(scores) is not None)):
        scores = scores[-1]
    if not isinstance(scores, Tensor):
        raise UserError(f"The model returns a {type(output).__name__}. It has to be a tensor, or have `.logits`.")
    return scores


def loss_of(output: Any) -> Tensor | None:
    first = output[0] if isinstance(output, tuple) else output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", first)
    return loss if isinstance(loss, Tensor) and not loss.ndim else None


def shaped_like(targets: Tensor, outputs: Tensor) -> Tensor:
    """(N, 1) against (N,) would broadcast, and compare every output with every target."""
    return outputs.reshape(targets.shape) if outputs.squeeze().shape == targets.squeeze().shape else outputs


def alike(one: Tensor, other: Tensor, model: nn.Module) -> bool:
    """Whether two outputs differ only by the rounding of the model's weights' type."""
    if one.shape != other.shape:
        return False
    coarse = any(weight.element_size() < 4 for weight in model.parameters())
    one, other = (own.float().nan_to_num(0, 0, 0) for own in (one, other))
    return not one.numel() or bool((one - other).abs().max() <= (0.03 if coarse else 1e-4) * other.abs().max())


@dataclass(frozen=True)
class LabelAlignment:
    shift: int = 0  # 1 if a position's scores are for the next label
    prefix: int = 0  # positions before the first label's, such as a soft prompt's
    needs_labels: bool = False  # the model is called with them, as a decoder is that makes its inputs from them
    regresses: bool = False  # its own loss takes a single output for a number, and not for a logit
    has_loss: bool = False

    def call(self, model: nn.Module, batch: ModelBatch) -> Any:
        return (with_labels(batch) if self.needs_labels else batch).output_of(model)

    def by_row(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """(N, positions, classes) and (N, positions), with the ignored labels. A single logit z becomes (0, z)."""
        labels = labels.to(scores.device)
        if self.regresses:
            raise NotClasses("The model's own loss takes its output for a number, and not for a class.")
        if labels.is_floating_point() and (labels != labels.round()).any():
            raise NotClasses("The labels have fractions, so they are no class numbers.")
        if self.prefix:
            labels = F.pad(labels, (self.prefix, 0), value=IGNORED)
        if scores.ndim <= 2 and labels.numel() == len(scores):
            scores = scores.reshape(len(scores), -1)
        elif scores.shape[:-1] == labels.shape:
            scores, labels = (scores[:, :-1], labels[:, 1:]) if self.shift else (scores, labels)
        elif (len(scores), *scores.shape[2:]) == labels.shape:  # torch's own layout, as in segmentation
            scores = scores.movedim(1, -1)
        else:
            raise NotClasses(
                f"The model's scores have the shape {tuple(scores.shape)} and the labels {tuple(labels.shape)}, "
                "which is not one class number for each row or token."
            )
        if scores.shape[-1] == 1:
            if len(others := labels[(labels != 0) & (labels != 1) & (labels != IGNORED)]):
                raise NotClasses(f"A label is {others[0].item():g}, but a single output tells only class 0 from 1.")
            scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
        return scores.reshape(len(scores), -1, scores.shape[-1]), labels.reshape(len(scores), -1).long()

    def scoring(self, model: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        return self.by_row(scores_of(self.call(model, batch)), batch.labels)


def with_labels(batch: ModelBatch) -> ModelBatch:
    return replace(batch, kwargs={**batch.kwargs, "labels": batch.labels})


def is_language_model(model: nn.Module, scores: Tensor) -> bool:
    """Whether these (N, positions, classes) scores are over a vocabulary."""
    owners: Iterable[Any] = (module for module in model.modules() if hasattr(type(module), "get_output_embeddings"))
    heads = (owner.get_output_embeddings() for owner in owners)
    sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return scores.shape[1] > 1 and scores.shape[2] > 2 and (scores.shape[2] in sizes or next(heads, None) is not None)


def find_pairing(model: nn.Module, batches: Iterable[ModelBatch], precision: Precision = nullcontext) -> LabelAlignment:
    """From the first of the batches that has a label to score."""

    def run(own: ModelBatch) -> Any:
        with eager_eval_mode(model), precision():
            return own.output_of(model)

    batch = next((b for b in batches if b.labels is not None and (b.labels != IGNORED).any()), None)
    if batch is None:
        return LabelAlignment()
    batch = batch.to(device_of(model))
    assert batch.labels is not None
    per_token = batch.labels.ndim == 2 and batch.labels.shape[1] > 1 and not batch.labels.is_floating_point()
    if not takes_labels(model):
        return LabelAlignment(shift=int(per_token and _predicts_its_input(model, batch, run)))
    plain = None
    with suppress(TypeError, ValueError, AttributeError):  # it may need the labels
        plain = scores_of(run(batch))
    if plain is not None and _has_no_such_class(plain, batch.labels):  # its own loss would crash
        return LabelAlignment()
    with _Entropies() as entropies:
        output = run(with_labels(batch))
    loss = loss_of(output)
    scores = plain if plain is not None and loss is output else scores_of(output)  # some return the loss alone
    needs_labels = plain is None or (per_token and not alike(plain, scores, model))
    found = LabelAlignment(needs_labels=needs_labels, has_loss=loss is not None)
    if per_token and scores.ndim == 3:
        if loss is None:
            return replace(found, shift=int(_predicts_its_input(model, batch, run)))
        return _paired_as_its_loss(found, batch, scores, [loss, *entropies.found])
    return replace(found, regresses=loss is not None and scores.numel() == len(batch) and not entropies.binary)


def _has_no_such_class(scores: Tensor, labels: Tensor) -> bool:
    if labels.is_floating_point() or scores.shape == labels.shape or scores.numel() == len(labels):
        return False
    classes = scores.shape[1] if scores.shape[2:] == labels.shape[1:] else scores.shape[-1]
    return bool((((labels < 0) & (labels != IGNORED)) | (labels >= classes)).any())


def _paired_as_its_loss(
    found: LabelAlignment, batch: ModelBatch, scores: Tensor, losses: list[Tensor]
) -> LabelAlignment:
    assert batch.labels is not None
    prefix = 0 if scores.shape[2:] == batch.labels.shape[1:] else max(0, scores.shape[1] - batch.labels.shape[1])
    copies, errors = _labels_are_tokens(batch, shift=0), {}
    for shift in (1, 0) if copies else (0, 1):
        own, labels = (candidate := replace(found, shift=shift, prefix=prefix)).by_row(scores, batch.labels)
        entropy = F.cross_entropy(own.flatten(0, 1).float(), labels.flatten())
        if not (entropy.isfinite() and losses[0].isfinite()) and (labels != IGNORED).any():
            return candidate  # the model has diverged, which its caller reports
        errors[candidate] = min(float((entropy - loss).abs().nan_to_num(1e9) / entropy.clamp(min=1)) for loss in losses)
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= max(1e-4, torch.finfo(losses[-1].dtype).eps):
        raise UserError(
            f"The model's own loss, {float(losses[0]):.4g}, is not the cross-entropy of its logits with these labels "
            f"or with the next ones, so it is not known which token each is for. {PREDICT}"
        )
    shifted_by_user = best.shift and not copies and _labels_are_tokens(batch, shift=1)
    return replace(best, shift=0) if shifted_by_user else best


def _labels_are_tokens(batch: ModelBatch, shift: int) -> bool:
    tokens, labels = _tokens(batch), batch.labels
    if tokens is None or labels is None or tokens.shape != labels.shape:
        return False
    labels = labels[:, : labels.shape[1] - shift]
    return bool(((labels == tokens[:, shift:]) | (labels == IGNORED)).all())


def _tokens(batch: ModelBatch) -> Tensor | None:
    return batch.kwargs.get("input_ids", next(iter(batch.tensors()), None))


def _predicts_its_input(model: nn.Module, batch: ModelBatch, run: Callable[[ModelBatch], Any]) -> bool:
    """Whether the labels are the tokens, and a position sees its own token but no later one."""
    if not _labels_are_tokens(batch, shift=0) or (tokens := _tokens(batch)) is None or batch.labels is None:
        return False
    row, place = (batch.labels != IGNORED).nonzero()[-1].tolist()
    changed = tokens.clone()
    changed[row, place] = int(tokens[row, place] == 0)
    outputs = [scores_of(run(own))[row] for own in (batch, batch.map(lambda own: changed if own is tokens else own))]
    if len(outputs[0]) != tokens.shape[1]:
        return False
    earlier, own_place = ([output[part] for output in outputs] for part in (slice(place), place))
    return alike(earlier[0], earlier[1], model) and not torch.equal(*own_place)


class _Entropies(TorchFunctionMode):
    """What a model's loss pairs, without its weights, its smoothing and the other terms that it adds."""

    def __init__(self) -> None:
        super().__init__()
        self.found, self.binary = list[Tensor](), False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        self.binary |= func in (F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
        if func in (F.cross_entropy, F.nll_loss):
            self.found.append(
                F.cross_entropy(args[0].float(), args[1], ignore_index=kwargs.get("ignore_index", IGNORED))
            )
        return result
