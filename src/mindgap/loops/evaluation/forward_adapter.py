"""Calling a user's model on a test batch, and turning whatever it returns into logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindgap.loops.evaluation.label_alignment import PREDICT_HINT, LabelAlignment, NotClassLabels, PrecisionContext
from mindgap.loops.evaluation.networks import Network
from mindgap.loops.evaluation.outputs import extract_scores
from mindgap.methods.calls import ModelBatch, eager_eval_mode
from mindgap.support.errors import UserError

# A user's function of the model and a batch, which returns (outputs, targets).
Predict = Callable[[nn.Module, Any], Sequence[Any]]

MIN_PROBABILITY = 1e-30  # keeps the logarithm finite
PROBABILITY_SUM_TOLERANCE = 1e-2


class ClassScores(NamedTuple):
    """A network's logits on one batch, with the outputs and targets that they were made from."""

    logits: Tensor  # (N, positions, classes)
    labels: Tensor  # (N, positions), including the ignored ones
    raw_outputs: Tensor
    raw_targets: Tensor


@dataclass
class ForwardAdapter:
    """Calls a model on the batches of one test set.

    Attributes:
        alignment: Which of the model's scores belong to which label.
        predict: The user's function that replaces the model's own call, if there is one.
        precision: Returns the context for a forward pass.
        gives_probabilities: Whether the outputs are probabilities rather than logits. None until the first batch.
    """

    alignment: LabelAlignment
    predict: Predict | None
    precision: PrecisionContext
    gives_probabilities: bool | None = None

    def outputs_and_targets(self, model: nn.Module, batch: ModelBatch) -> Sequence[Any]:
        """Return the model's outputs with the batch's labels, or whatever sequence the user's `predict` returns."""
        with self.precision():
            if not self.predict:
                return extract_scores(self.alignment.call_model(model, batch)), batch.labels
            returned = self.predict(model, batch.args[0])
        if not isinstance(returned, tuple | list):
            raise UserError(f"predict returns a {type(returned).__name__}. It has to return (outputs, targets).")
        return returned

    def class_scores(self, network: Network, batch: ModelBatch) -> ClassScores:
        """Run the network in eval mode, and return its logits lined up with the labels.

        Raises:
            NotClassLabels: If the outputs and targets are not class scores and class numbers.
        """
        with eager_eval_mode(network.module, weights=network.weights):
            returned = self.outputs_and_targets(network.module, batch)
        if not is_tensor_pair(returned) or not returned[0].is_floating_point():
            raise NotClassLabels("The outputs and targets are not class scores and their labels.")
        raw_outputs, raw_targets = returned
        outputs = raw_outputs if raw_outputs.ndim else raw_outputs.reshape(1)  # a model squeezed a batch of one
        scores, labels = self.alignment.align(outputs, raw_targets)

        has_single_output = outputs.numel() == raw_targets.numel()
        if self.gives_probabilities is None:
            if has_single_output:
                self.gives_probabilities = self._single_output_is_probability(network, batch, outputs)
            else:
                self.gives_probabilities = _sums_to_one(scores)
        if self.gives_probabilities:
            probabilities = scores.float()
            if has_single_output:  # `align` has turned each p into (0, p)
                probabilities = torch.stack([1 - probabilities[..., 1], probabilities[..., 1]], -1)
            scores = probabilities.clamp(min=MIN_PROBABILITY).log()
        return ClassScores(scores, labels, raw_outputs, raw_targets)

    def _single_output_is_probability(self, network: Network, batch: ModelBatch, outputs: Tensor) -> bool:
        """Return whether a binary classifier's one output is a probability rather than a logit.

        The values alone cannot tell a probability from a small logit. So the model runs twice more, with its last two
        parameters pushed far in either direction. Only a logit then leaves the range from 0 to 1.
        """
        parameters = dict(network.module.named_parameters())
        pushed_outputs = []
        for sign in (1, -1):
            pushed = {name: sign * (8 * parameters[name].detach() + 1) for name in list(parameters)[-2:]}
            with eager_eval_mode(network.module, weights={**network.weights, **pushed}):
                pushed_outputs.append(self.outputs_and_targets(network.module, batch)[0].reshape(outputs.shape))
        if any(((values < 0) | (values > 1)).any() for values in (outputs, *pushed_outputs)):
            return False
        if parameters and torch.equal(*pushed_outputs):  # pushing had no effect, so it showed nothing
            raise UserError(
                f"The model's single output may be a logit or a probability. Return its logit. {PREDICT_HINT}"
            )
        return True


def is_tensor_pair(values: Sequence[Any]) -> bool:
    """Return whether `values` consists of exactly two tensors."""
    return len(values) == 2 and all(isinstance(value, Tensor) for value in values)


def _sums_to_one(scores: Tensor) -> bool:
    """Return whether the scores are non-negative and sum to 1 over the classes, as probabilities do."""
    if not (scores.numel() and scores.min() >= 0):
        return False
    return bool(((scores.float().sum(dim=-1) - 1).abs() < PROBABILITY_SUM_TOLERANCE).all())
