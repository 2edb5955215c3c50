"""Scoring the networks of one look on a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from mindgap.loops.evaluation.label_alignment import (
    PREDICT,
    LabelAlignment,
    NotClasses,
    Precision,
    is_language_model,
    loss_of,
    scores_of,
    shaped_like,
    with_labels,
)
from mindgap.loops.evaluation.results import BatchResult
from mindgap.loops.evaluation.test_sets import row_keys
from mindgap.loops.evaluation.user_metrics import Tally
from mindgap.methods.calls import IGNORED, ModelBatch, device_of, eager_eval_mode
from mindgap.methods.readouts import margins_of
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import KL, LOSS
from mindgap.models.eval_mode import Weights
from mindgap.support.errors import UserError

Predict = Callable[[nn.Module, Any], Sequence[Any]]
SOFTMAX_ROWS = 256  # at a time, since each takes several copies of its scores


class Network(NamedTuple):
    """A module, and the weights that it is lent."""

    module: nn.Module
    weights: Weights


@dataclass
class ForwardAdapter:
    """How a model is called on the batches of one test set."""

    pairing: LabelAlignment
    predict: Predict | None
    precision: Precision
    gives_probabilities: bool | None = None

    def outputs_and_targets(self, model: nn.Module, batch: ModelBatch) -> Sequence[Any]:
        with self.precision():
            if not self.predict:
                return scores_of(self.pairing.call(model, batch)), batch.labels
            if not isinstance(returned := self.predict(model, batch.args[0]), tuple | list):
                raise UserError(f"predict returns a {type(returned).__name__}. It has to return (outputs, targets).")
            return returned

    def classes(self, network: Network, batch: ModelBatch) -> tuple[Tensor, Tensor, Sequence[Any]]:
        """(N, positions, classes) logits, (N, positions) labels, and the outputs and targets that gave them."""
        with eager_eval_mode(network.module, weights=network.weights):
            given = self.outputs_and_targets(network.module, batch)
        if len(given) != 2 or not all(isinstance(own, Tensor) for own in given) or not given[0].is_floating_point():
            raise NotClasses("These are no scores with their labels.")
        outputs = given[0].reshape(1) if not given[0].ndim else given[0]  # `squeeze` on a single row
        scores, labels = self.pairing.by_row(outputs, given[1])
        single = outputs.numel() == given[1].numel()
        if self.gives_probabilities is None:
            self.gives_probabilities = self._is_bounded(network, batch, outputs) if single else _sums_to_one(scores)
        if self.gives_probabilities:
            scores = scores.float()
            scores = (
                (torch.stack([1 - scores[..., 1], scores[..., 1]], -1) if single else scores).clamp(min=1e-30).log()
            )
        return scores, labels, given

    def _is_bounded(self, network: Network, batch: ModelBatch, outputs: Tensor) -> bool:
        """Values cannot tell a probability from a small logit. But only a logit leaves 0..1 with other weights."""
        trials, weights = [outputs], dict(network.module.named_parameters())
        for sign in (1, -1):
            pushed = {name: sign * (8 * weights[name].detach() + 1) for name in list(weights)[-2:]}
            with eager_eval_mode(network.module, weights={**network.weights, **pushed}):
                trials.append(self.outputs_and_targets(network.module, batch)[0].reshape(outputs.shape))
        if any(((own < 0) | (own > 1)).any() for own in trials):
            return False
        if weights and torch.equal(trials[1], trials[2]):
            raise UserError(f"The model's single output may be a logit or a probability. Return its logit. {PREDICT}")
        return True


def _sums_to_one(scores: Tensor) -> bool:
    return bool(scores.numel() and scores.min() >= 0 and ((scores.float().sum(dim=-1) - 1).abs() < 1e-2).all())


class BatchScorer:
    """Of one test set. If the targets are `classes`, a language model's KL is taken from the `reference`."""

    def __init__(
        self,
        caller: ForwardAdapter,
        networks: Mapping[str, Network],
        reference: Network | None,
        metrics: Mapping[str, tuple[Metric, bool]],
        classes: bool,
        trial: bool,
    ) -> None:
        self.caller, self.networks, self.classes, self.trial = caller, networks, classes, trial
        self.live = networks[LIVE].module
        device = device_of(self.live)
        self.tallies = {name: Tally(metrics, device) for name in networks}
        self.reference = reference and Network(
            reference.module, {n: w.to(device) for n, w in reference.weights.items()}
        )

    def score(self, batch: ModelBatch, counts: bool, identify: bool) -> BatchResult:
        piece, labels = BatchResult(len(batch)), batch.labels
        before = self.caller.classes(self.reference, batch)[0] if self.reference else None
        for name, network in self.networks.items():
            if self.classes:
                labels, for_metrics = self._add_classes(piece, name, network, batch, before)
            else:
                for_metrics = self._add_values(piece, name, network, batch)
            if counts and for_metrics:
                self.tallies[name].update(*for_metrics, tokens=piece.per_token and not self.caller.predict)
        if identify:
            batch = replace(batch, labels=labels if batch.labels is None else batch.labels)
            piece.keys, piece.ramp = row_keys(batch), _ramp(batch)
        return piece

    def _add_values(self, piece: BatchResult, name: str, network: Network, batch: ModelBatch) -> Sequence[Any]:
        with eager_eval_mode(network.module, weights=network.weights):
            given = self.caller.outputs_and_targets(network.module, batch)
            if self.caller.pairing.has_loss:
                with self.caller.precision():
                    loss = loss_of(with_labels(batch).output_of(network.module))
                piece.sums[name, LOSS] = len(batch) * float(loss if loss is not None else torch.nan)
        if len(given) == 2 and all(isinstance(own, Tensor) for own in given):
            piece.finite &= not given[0].isnan().any()
            return shaped_like(given[1], given[0]), given[1]
        return given

    def _add_classes(
        self, piece: BatchResult, name: str, network: Network, batch: ModelBatch, before: Tensor | None
    ) -> tuple[Tensor, Sequence[Any]]:
        scores, labels, given = self.caller.classes(network, batch)
        kept, piece.classes = labels != IGNORED, scores.shape[2]
        piece.per_token, piece.language = given[1].numel() > len(given[1]), is_language_model(self.live, scores)
        piece.scored, piece.labels = kept.sum(dim=1).cpu().numpy(), labels[kept].cpu().numpy()
        fits = self._check_labels(piece)
        piece.predicted[name] = scores.argmax(dim=2)[kept].cpu().numpy()
        piece.finite &= bool(scores.amax(dim=2)[kept].isfinite().all())
        if not fits:
            return given[1], ()
        if scores.shape[1] == 1 and not piece.language:
            piece.margins[name] = margins_of(scores[kept], labels[kept]).cpu().numpy()
        for rows, places in zip(*(own.split(SOFTMAX_ROWS) for own in kept.nonzero(as_tuple=True)), strict=True):
            now = scores[rows, places].float().log_softmax(dim=1)
            piece.sums[name, LOSS] += float(F.nll_loss(now, labels[rows, places], reduction="sum"))
            if before is not None:
                then = before[rows, places].float().log_softmax(dim=1)
                piece.sums[name, KL] += float((then.exp() * (then - now)).where(then > -torch.inf, 0).sum())
        if not self.tallies[name] or not kept.any():
            return given[1], ()
        if self.caller.predict:
            return given[1], given
        if given[0].numel() == given[1].numel():  # binary metrics take the one output
            return given[1], (given[0].reshape(kept.shape)[kept], labels[kept])
        return given[1], (scores[kept], labels[kept])

    def _check_labels(self, piece: BatchResult) -> bool:
        """Whether the model has a class for each."""
        if (lowest := piece.labels.min(initial=0)) < 0:
            raise UserError(f"A label is {lowest}. Classes count from 0, and {IGNORED} marks what is not to be scored.")
        if (highest := piece.labels.max(initial=0)) >= piece.classes and not self.trial:
            raise UserError(
                f"A label is {highest}, but the model's last class is {piece.classes - 1}. Classes count from 0."
            )
        piece.fits = highest < piece.classes
        return piece.fits


def _ramp(batch: ModelBatch) -> float | None:
    """A weighted sum of a lone input tensor. With the count of each label, it is the fingerprint of such rows."""
    if len(tensors := batch.tensors()) != 1:
        return None
    sums = tensors[0].detach().cpu().double().sum(dim=0).flatten()[:4096]
    return float(sums @ torch.arange(1.0, len(sums) + 1).double())
