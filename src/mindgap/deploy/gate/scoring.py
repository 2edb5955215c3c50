"""Running an update's model on its test examples with other weights than its final ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.readouts import embed
from mindgap.models.eval_mode import eval_mode
from mindgap.run.interpolation import Weights
from mindgap.run.load import load_run
from mindgap.store.kept import Kept, Rows
from mindgap.store.migrations import check_format, switch_file
from mindgap.store.tensors import load_tensors


class Features(NamedTuple):
    """The backbone's outputs that a read-out needs in order to predict.

    Attributes:
        test: The features of the test examples, of shape (examples, width).
        memory: The features of the replay memory. Empty unless the read-out uses them, as class means do.
        memory_labels: The class index of each example in `memory`.
    """

    test: Tensor
    memory: Tensor
    memory_labels: Tensor


class Predictor:
    """A finished run's model, into which any weights can be loaded to predict the run's test examples.

    Attributes:
        model: The run's served model.
        network: The model's backbone and head. Each method that takes weights leaves them loaded in it.
        examples: The run's test examples and replay memory.
        weights_before: The weights just before the last task.
        weights_after: The final weights.
        weights_at_worst_drop: The weights at the step where an earlier task had dropped furthest, or None if none
            dropped.
        worst_drop_step: That step, or None.
    """

    def __init__(self, run: Path, examples: Kept, trust: bool) -> None:
        self.model = load_run(run, trust)
        self.network = self.model.network
        self.examples = examples
        snapshots = load_tensors(switch_file(run))
        check_format(snapshots, switch_file(run))
        self.weights_before: Weights = snapshots["before"]
        self.weights_after: Weights = {key: value.clone() for key, value in self.network.state_dict().items()}
        self.weights_at_worst_drop: Weights | None = snapshots.get("lowest")
        self.worst_drop_step: int | None = snapshots.get("lowest_step")

    def compute_features(self, weights: Weights, test_indices: np.ndarray) -> Features:
        """Run the backbone with `weights` on the test examples at `test_indices`, and on the memory if it is needed."""
        backbone = self.network.backbone
        self.network.load_state_dict(weights)
        with eval_mode(self.network):
            test_features, _ = embed(backbone, backbone.width, self._batches(self.examples.test, test_indices))
            if weights is self.weights_after:
                # The final model stores the features of its memory, which need not be the examples that the run kept.
                return Features(test_features, self.model.features, self.model.labels)
            memory = self.examples.memory
            memory_indices = np.arange(len(memory.inputs) if self.model.readout.uses_memory else 0)
            memory_features, memory_labels = embed(backbone, backbone.width, self._batches(memory, memory_indices))
            return Features(test_features, memory_features, memory_labels)

    def predict(self, weights: Weights, features: Features) -> np.ndarray:
        """Return a class index for each test example. The `features` must come from the backbone in `weights`."""
        self.network.load_state_dict(weights)
        with eval_mode(self.network):
            score = self.model.readout.fit(self.network, features.memory, features.memory_labels)
            return score(features.test).argmax(dim=1).numpy()

    def _batches(self, examples: Rows, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the float inputs and the labels of the examples at `indices`, a batch at a time."""
        labels = torch.tensor(examples.index.labels)
        batch_size = self.model.chunk_rows
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            yield self.model.as_floats(torch.from_numpy(examples.inputs[batch])), labels[batch]
