"""The predictions of an old and a new model on the same test examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mindgap.store.predictions import Prediction

# The class index of a prediction that was not recorded. A Watcher need not evaluate its last task beforehand.
NOT_RECORDED = -1


@dataclass(frozen=True)
class PairedPredictions:
    """The labels of some test examples, with the predictions of the old and the new model.

    Attributes:
        example_names: The name of each example, such as its file path.
        tasks: The number of each example's task, counting from 1.
        labels: Each example's true class, as an index into `classes`.
        before: The old model's prediction for each example, as an index into `classes`, or `NOT_RECORDED`.
        after: The new model's prediction for each example, as an index into `classes`.
        classes: The name of every class that is a label, or that either model can predict.
    """

    example_names: Sequence[str]
    tasks: np.ndarray
    labels: np.ndarray
    before: np.ndarray
    after: np.ndarray
    classes: list[str]

    @classmethod
    def from_records(cls, records: Sequence[Prediction], model_classes: Sequence[str]) -> "PairedPredictions":
        """Convert the lines of `predictions.csv`, which hold class names, to arrays of class indices.

        The `model_classes` keep their indices, and any other class is numbered after them.
        """
        tasks, example_names, labels, before, after = zip(*records, strict=True)
        distinct_names = dict.fromkeys((*model_classes, *labels, *before, *after))
        classes = [name for name in distinct_names if name]
        index_of = {name: index for index, name in enumerate(classes)}
        index_of[""] = NOT_RECORDED

        def to_indices(names: Sequence[str]) -> np.ndarray:
            return np.array([index_of[name] for name in names])

        return cls(example_names, np.array(tasks), to_indices(labels), to_indices(before), to_indices(after), classes)

    def to_records(self) -> list[Prediction]:
        """Return the lines of `predictions.csv`, with class names in place of indices."""
        names = np.array([*self.classes, ""], object)  # NOT_RECORDED is -1, so it selects the empty name
        columns = self.tasks.tolist(), self.example_names, names[self.labels], names[self.before], names[self.after]
        return list(map(Prediction, *columns))

    def flipped(self, indices: np.ndarray) -> np.ndarray:
        """Return those of the example `indices` that the old model got right and the new model gets wrong."""
        labels = self.labels[indices]
        was_right = self.before[indices] == labels
        is_wrong = self.after[indices] != labels
        return indices[was_right & is_wrong]
