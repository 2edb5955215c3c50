"""Checking that a model really knows a task which the user ends without any training."""

import numpy as np
from torch import nn

from mindgap.loops.evaluation.results import TaskResult
from mindgap.metrics.guessing import beats_shuffled_predictions
from mindgap.support.errors import UserError

MIN_EXAMPLES = 50  # With fewer, even a good model may not be clearly better than guessing.

_HOW_TO_WIDEN_A_HEAD = """\
from_pretrained(..., ignore_mismatched_sizes=True) resets the whole head. To add classes, copy the old ones into it:

    old = AutoModelForSequenceClassification.from_pretrained(path).classifier
    with torch.no_grad():
        model.classifier.weight[: old.out_features] = old.weight
        model.classifier.bias[: old.out_features] = old.bias
        model.classifier.weight[old.out_features :] = old.weight.mean(dim=0)
        model.classifier.bias[old.out_features :] = old.bias.mean()

In some models, that layer is called score or classifier.out_proj."""


def require_known_task(model: nn.Module, result: TaskResult, readout: str, task: int) -> None:
    """Raise if a pretrained Hugging Face classifier only guesses on a task that it is said to know.

    It would have nothing to forget, so the whole training run would measure nothing. Any other model may be untrained
    on purpose, and `mindgap check` then calls its run undecided.
    """
    is_pretrained = bool(getattr(getattr(model, "config", None), "name_or_path", ""))
    if not is_pretrained or not result.predicted or result.per_token or len(result.labels) < MIN_EXAMPLES:
        return
    predicted = result.predicted[readout]
    label_counts = np.bincount(result.labels, minlength=result.classes)
    prediction_counts = np.bincount(predicted, minlength=len(label_counts))
    hits = int((predicted == result.labels).sum())
    if np.count_nonzero(label_counts) == 1:  # Shuffling changes nothing, so only the accuracy can tell.
        knows_task = hits > len(predicted) / result.classes
    else:
        knows_task = beats_shuffled_predictions(hits, label_counts, prediction_counts, len(predicted))
    if not knows_task:
        raise UserError(
            f"Task {task} ended without training, so the model should know it already. But it gets {hits:,} of "
            f"{len(predicted):,} test examples right, which is no better than guessing. Check that the labels have the "
            f"model's class numbers, and that its head was loaded.\n{_HOW_TO_WIDEN_A_HEAD}"
        )
