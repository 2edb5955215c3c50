"""Scoring all the networks of an evaluation on one batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.loops.evaluation.forward_adapter import ClassScores, ForwardAdapter, is_tensor_pair
from mindgap.loops.evaluation.label_alignment import is_language_model, with_labels_as_input
from mindgap.loops.evaluation.networks import Network
from mindgap.loops.evaluation.outputs import extract_loss, match_target_shape
from mindgap.loops.evaluation.results import BatchResult
from mindgap.loops.evaluation.test_sets import example_keys
from mindgap.loops.evaluation.user_metrics import DirectedMetric, MetricAccumulator
from mindgap.methods.calls import IGNORED_LABEL, ModelBatch, device_of, eager_eval_mode
from mindgap.methods.readouts import prediction_margins
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import KL, LOSS
from mindgap.support.errors import UserError

SOFTMAX_CHUNK_SIZE = 256  # examples or tokens at a time, since the softmax makes several copies of their scores
CHECKSUM_FEATURES = 4096


class BatchScorer:
    """Scores networks on the batches of one test set, and accumulates the user's metrics.

    Args:
        forward: Calls a network on a batch.
        networks: The networks by read-out name, such as the served and the live one.
        has_classes: Whether the targets are class labels. If not, there are no predictions, only losses and metrics.
        metrics: The user's metrics by name.
        reference: The network from which to measure the KL divergence, if any.
        allow_new_classes: Whether a label may be a class that the model does not have yet.
    """

    def __init__(
        self,
        forward: ForwardAdapter,
        networks: Mapping[str, Network],
        *,
        has_classes: bool,
        metrics: Mapping[str, DirectedMetric],
        reference: Network | None = None,
        allow_new_classes: bool = False,
    ) -> None:
        self.networks = networks
        self.has_classes = has_classes
        self.live_model = networks[LIVE].module
        self._forward = forward
        self._has_metrics = bool(metrics)
        self._allow_new_classes = allow_new_classes
        device = device_of(self.live_model)
        self.accumulators = {readout: MetricAccumulator(metrics, device) for readout in networks}
        self._reference = None
        if reference:
            weights = {name: weight.to(device) for name, weight in reference.weights.items()}
            self._reference = Network(reference.module, weights)

    def score(self, batch: ModelBatch, *, update_metrics: bool, identify_examples: bool) -> BatchResult:
        """Run every network on the batch, and return the result. `identify_examples` adds the examples' hashes."""
        result = BatchResult(len(batch))
        targets = batch.labels
        reference_logits = self._forward.class_scores(self._reference, batch).logits if self._reference else None
        for readout in self.networks:
            if self.has_classes:
                targets, metric_arguments = self._score_classes(result, readout, batch, reference_logits)
            else:
                metric_arguments = self._score_other_targets(result, readout, batch)
            if update_metrics and metric_arguments:
                flat_tokens = result.per_token and not self._forward.predict
                self.accumulators[readout].update(*metric_arguments, flat_tokens=flat_tokens)
        if identify_examples:
            if batch.labels is None:  # only the user's `predict` knows which part of the batch is the labels
                batch = replace(batch, labels=targets)
            result.keys = example_keys(batch)
            result.input_checksum = _input_checksum(batch)
        return result

    def _score_other_targets(self, result: BatchResult, readout: str, batch: ModelBatch) -> Sequence[Any]:
        """Add one network's own loss to `result`, if it has one, and return the arguments for the user's metrics."""
        network = self.networks[readout]
        with eager_eval_mode(network.module, weights=network.weights):
            returned = self._forward.outputs_and_targets(network.module, batch)
            if self._forward.alignment.has_loss:
                with self._forward.precision():
                    loss = extract_loss(with_labels_as_input(batch).run_model(network.module))
                result.sums[readout, LOSS] = len(batch) * float(loss if loss is not None else torch.nan)
        if not is_tensor_pair(returned):
            return returned
        outputs, targets = returned
        result.is_finite &= not outputs.isnan().any()
        return match_target_shape(outputs, targets), targets

    def _score_classes(
        self, result: BatchResult, readout: str, batch: ModelBatch, reference_logits: Tensor | None
    ) -> tuple[Tensor, Sequence[Any]]:
        """Add one network's predictions, margins, loss and KL to `result`.

        Returns:
            The batch's targets, and the arguments for the user's metrics, which are empty if there is nothing to add.
        """
        scores = self._forward.class_scores(self.networks[readout], batch)
        logits, labels, _, targets = scores
        is_scored = labels != IGNORED_LABEL
        result.class_count = logits.shape[2]
        result.per_token = targets.numel() > len(targets)
        result.is_language = is_language_model(self.live_model, logits)
        result.labels_per_example = is_scored.sum(dim=1).cpu().numpy()
        result.labels = labels[is_scored].cpu().numpy()
        result.has_all_classes = self._check_label_range(result.labels, result.class_count)
        result.predicted[readout] = logits.argmax(dim=2)[is_scored].cpu().numpy()
        result.is_finite &= bool(logits.amax(dim=2)[is_scored].isfinite().all())
        if not result.has_all_classes:
            return targets, ()

        if logits.shape[1] == 1 and not result.is_language:
            result.margins[readout] = prediction_margins(logits[is_scored], labels[is_scored]).cpu().numpy()
        _add_loss_and_kl(result, readout, scores, is_scored, reference_logits)
        return targets, self._metric_arguments(scores, is_scored)

    def _metric_arguments(self, scores: ClassScores, is_scored: Tensor) -> Sequence[Any]:
        """Return the `(outputs, targets)` that the user's metrics get, or nothing if there is nothing to update."""
        if not self._has_metrics or not is_scored.any():
            return ()
        if self._forward.predict:
            return scores.raw_outputs, scores.raw_targets
        if scores.raw_outputs.numel() == scores.raw_targets.numel():  # binary metrics take the single output
            return scores.raw_outputs.reshape(is_scored.shape)[is_scored], scores.labels[is_scored]
        return scores.logits[is_scored], scores.labels[is_scored]

    def _check_label_range(self, labels: np.ndarray, class_count: int) -> bool:
        """Return whether the model has a class for every label. Raise for a label that is not allowed."""
        lowest = labels.min(initial=0)
        if lowest < 0:
            raise UserError(
                f"A label is {lowest}. Classes count from 0, and {IGNORED_LABEL} marks what is not to be scored."
            )
        highest = labels.max(initial=0)
        if highest >= class_count and not self._allow_new_classes:
            raise UserError(
                f"A label is {highest}, but the model's last class is {class_count - 1}. Classes count from 0."
            )
        return highest < class_count


def _add_loss_and_kl(
    result: BatchResult, readout: str, scores: ClassScores, is_scored: Tensor, reference_logits: Tensor | None
) -> None:
    """Add the cross-entropy of the scored positions to `result.sums`, and KL(reference ‖ network) if there is one."""
    all_examples, all_positions = is_scored.nonzero(as_tuple=True)
    chunks = zip(all_examples.split(SOFTMAX_CHUNK_SIZE), all_positions.split(SOFTMAX_CHUNK_SIZE), strict=True)
    for examples, positions in chunks:
        log_probs = scores.logits[examples, positions].float().log_softmax(dim=1)
        result.sums[readout, LOSS] += float(F.nll_loss(log_probs, scores.labels[examples, positions], reduction="sum"))
        if reference_logits is not None:
            reference_log_probs = reference_logits[examples, positions].float().log_softmax(dim=1)
            terms = reference_log_probs.exp() * (reference_log_probs - log_probs)
            # A token that the reference rules out contributes 0, where the formula would give NaN.
            result.sums[readout, KL] += float(terms.where(reference_log_probs > -torch.inf, 0).sum())


def _input_checksum(batch: ModelBatch) -> float | None:
    """Return a sum of the inputs that weights each feature by its position, or None unless they are a single tensor.

    Added up over a test set, it does not depend on the order of the examples, so it goes into the set's fingerprint.
    """
    tensors = batch.tensors()
    if len(tensors) != 1:
        return None
    feature_sums = tensors[0].detach().cpu().double().sum(dim=0).flatten()[:CHECKSUM_FEATURES]
    return float(feature_sums @ torch.arange(1.0, len(feature_sums) + 1).double())
