"""The results of evaluating networks on one batch, and on one whole test set.

Only predictions and sums are kept, so no more than one batch's scores are ever in memory. A *read-out* is the name of
an evaluated network: the live one that trains, or the served one that the user predicts with. A *measure* is any value
beside accuracy, such as the loss.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from mindgap.metrics.measures import ACCURACY, LOSS, PERPLEXITY
from mindgap.store.identity import digest
from mindgap.store.predictions import Prediction

DIGEST_LENGTH = 16
MAX_EXPONENT = 700  # `math.exp` overflows a little above this
_EMPTY = np.empty(0, dtype=np.int64)


@dataclass
class BatchResult:
    """The results on one batch. Where the targets are not classes, it has no labels and no predictions.

    Attributes:
        size: The number of examples.
        labels: The labels of the examples or tokens that are scored.
        predicted: By read-out, the predicted class for each of `labels`.
        margins: By read-out, the true class's score minus the best other. Only where each example has one label.
        sums: By `(read-out, measure)`, the sum of that measure over the batch.
        labels_per_example: How many of `labels` belong to each example.
        keys: A hash of each example, if the examples were to be identified.
        input_checksum: A weighted sum of the inputs, if they are one tensor and the examples were to be identified.
        class_count: The number of classes that the model has scores for.
        per_token: Whether an example has several labels.
        is_language: Whether the scores are over a vocabulary.
        is_finite: False if the model has diverged.
        has_all_classes: Whether the model has a class for every label.
    """

    size: int
    labels: np.ndarray = field(default_factory=lambda: _EMPTY)
    predicted: dict[str, np.ndarray] = field(default_factory=dict)
    margins: dict[str, np.ndarray] = field(default_factory=dict)
    sums: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    labels_per_example: np.ndarray = field(default_factory=lambda: _EMPTY)
    keys: np.ndarray = field(default_factory=lambda: _EMPTY)
    input_checksum: float | None = None
    class_count: int = 0
    per_token: bool = False
    is_language: bool = False
    is_finite: bool = True
    has_all_classes: bool = True


@dataclass
class TaskResult:
    """The results on one task's test set. The fields' names are stored in a Watcher's state.

    Attributes:
        labels: The label of each scored example, or of each scored token.
        predicted: By read-out, the predicted class for each of `labels`. Empty if the targets are not classes.
        measures: By read-out and then by name, the value of each measure.
        keys: For each of `labels`, the hash of its example. Empty unless the examples were to be identified.
        row_numbers: For each of `keys`, the index of its example in the test set.
        classes: The number of classes that the model has scores for.
        per_token: Whether an example has several labels.
        language: Whether the scores are over a vocabulary.
        finite: False if the model has diverged.
        fingerprint: Identifies the data, whatever the order of the examples.
        examples: The number of examples that were read.
        margins: The true class's score minus the best other, with the shape (read-outs, examples) and in the order of
            reading. None unless each example has one label.
    """

    labels: np.ndarray
    predicted: dict[str, np.ndarray]
    measures: dict[str, dict[str, float]]
    keys: np.ndarray
    row_numbers: np.ndarray
    classes: int
    per_token: bool
    language: bool
    finite: bool
    fingerprint: str
    examples: int = 0
    margins: np.ndarray | None = None

    @classmethod
    def from_batches(cls, batches: Sequence[BatchResult], readouts: Sequence[str]) -> "TaskResult":
        """Combine the results of all of a test set's batches."""
        labels = np.concatenate([batch.labels for batch in batches])
        labels_per_example = np.concatenate([batch.labels_per_example for batch in batches])
        keys = np.concatenate([batch.keys for batch in batches])
        example_count = sum(batch.size for batch in batches)
        example_of_label = np.repeat(np.arange(len(labels_per_example)), labels_per_example) if len(keys) else _EMPTY
        predicted = {
            readout: np.concatenate([batch.predicted[readout] for batch in batches]) for readout in batches[0].predicted
        }
        margins = None
        if all(batch.margins for batch in batches):
            margins = np.stack([np.concatenate([batch.margins[readout] for batch in batches]) for readout in readouts])
        return cls(
            labels=labels,
            predicted=predicted,
            measures=_mean_measures(batches, readouts, count=len(labels) or example_count),
            keys=keys[example_of_label].view(np.int64),
            row_numbers=example_of_label,
            classes=max(batch.class_count for batch in batches),
            per_token=any(batch.per_token for batch in batches),
            language=any(batch.is_language for batch in batches),
            finite=all(batch.is_finite for batch in batches),
            fingerprint=_fingerprint(batches, labels, keys[example_of_label] if len(labels) else keys),
            examples=example_count,
            margins=margins,
        )

    def duplicate_readout(self, source: str, new_name: str) -> None:
        """Add the read-out `new_name` in first place, with the same predictions and measures as `source`."""
        self.measures = {new_name: dict(self.measures[source]), **self.measures}
        if self.predicted:
            self.predicted = {new_name: self.predicted[source], **self.predicted}

    def accuracy_and_measures(self, readout: str) -> dict[str, float]:
        """Return a read-out's values by name: the accuracy in percent, if there are classes, and then the measures."""
        if not self.predicted:
            return dict(self.measures[readout])
        accuracy = 100 * float(np.mean(self.predicted[readout] == self.labels))
        return {ACCURACY: accuracy} | self.measures[readout]

    def reorder_like(self, earlier: "TaskResult") -> bool:
        """Put the examples in the order of an `earlier` result. If they differ, change nothing and return False."""
        by_key = np.argsort(self.keys, kind="stable")
        earlier_by_key = np.argsort(earlier.keys, kind="stable")
        if not np.array_equal(self.keys[by_key], earlier.keys[earlier_by_key]):
            return False
        order = by_key[np.argsort(earlier_by_key)]
        self.labels = earlier.labels
        self.keys = earlier.keys
        self.row_numbers = earlier.row_numbers
        self.predicted = {readout: predicted[order] for readout, predicted in self.predicted.items()}
        return True

    def prediction_rows(
        self, task: int, readout: str, predicted_before: np.ndarray | None, class_names: Sequence[str]
    ) -> list[Prediction]:
        """Return this task's rows of predictions.csv. Without `predicted_before`, that column is left empty."""
        ids = map(str, self.row_numbers)
        labels = [class_names[label] for label in self.labels]
        after = [class_names[label] for label in self.predicted[readout]]
        before = [""] * len(labels) if predicted_before is None else [class_names[label] for label in predicted_before]
        return [Prediction(task, *row) for row in zip(ids, labels, before, after, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Return the fields but for the margins, with tensors in place of arrays so that `torch.load` accepts them."""
        return tree_map_only(np.ndarray, torch.from_numpy, vars(self) | {"margins": None})

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "TaskResult":
        """Rebuild a result from what `state_dict` returned."""
        return cls(**tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().numpy(), state))


def _mean_measures(batches: Sequence[BatchResult], readouts: Sequence[str], count: int) -> dict[str, dict[str, float]]:
    """Return the batches' sums divided by `count`, by read-out and name. A language model also gets its perplexity."""
    is_language = any(batch.is_language for batch in batches)
    measures: dict[str, dict[str, float]] = {readout: {} for readout in readouts}
    for readout, name in dict.fromkeys(key for batch in batches for key in batch.sums):
        mean = sum(batch.sums[readout, name] for batch in batches) / count
        measures[readout][name] = mean
        if name == LOSS and is_language:
            measures[readout][PERPLEXITY] = math.exp(min(mean, MAX_EXPONENT))
    return measures


def _fingerprint(batches: Sequence[BatchResult], labels: np.ndarray, keys: np.ndarray) -> str:
    """Return a string that identifies a test set, whatever the order of its examples.

    For a classifier with one input tensor, it is the count of each label and a checksum of the inputs. Otherwise it is
    a digest of the examples' `keys`. Neither form may change, since reports pool only runs with equal fingerprints.
    """
    checksums = [batch.input_checksum for batch in batches]
    per_token = any(batch.per_token for batch in batches)
    if len(labels) and not per_token and None not in checksums:
        return f"{np.bincount(labels).tolist()} {sum(filter(None, checksums)):.6g}"
    return digest(np.unique(keys).tolist(), DIGEST_LENGTH)
