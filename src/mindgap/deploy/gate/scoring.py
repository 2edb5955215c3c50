"""Running an update's model on its test examples with other weights than its final ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.prediction import FittedReadouts, MemoryFeatures, embed_memory
from mindgap.methods.readouts import compute_features
from mindgap.models.devices import best_device, true_fp32
from mindgap.models.eval_mode import eval_mode
from mindgap.run.interpolation import Weights
from mindgap.run.load import load_run
from mindgap.run.trained import SERVED
from mindgap.store.kept import KeptExamples, StoredExamples
from mindgap.store.migrations import check_format, switch_file
from mindgap.store.tensors import load_tensors


class Features(NamedTuple):
    """The backbone's outputs that a read-out needs in order to predict.

    Attributes:
        test: The features of the test examples, of shape (examples, width).
        memory: The features and labels of the replay memory. Empty unless the read-out uses them, as class means do.
    """

    test: Tensor
    memory: MemoryFeatures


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

    def __init__(self, run: Path, examples: KeptExamples, trust: bool) -> None:
        self.model = load_run(run, trust)
        self.network = self.model.network
        self.examples = examples
        snapshots = load_tensors(switch_file(run))
        check_format(snapshots, switch_file(run))
        self.weights_before: Weights = snapshots["before"]
        self.weights_after: Weights = {key: value.clone() for key, value in self.network.state_dict().items()}
        self.weights_at_worst_drop: Weights | None = snapshots.get("lowest")
        self.worst_drop_step: int | None = snapshots.get("lowest_step")
        self._device = best_device()
        self.model.to(self._device)  # The sets of weights above stay on the CPU.

    def compute_features(self, weights: Weights, test_indices: np.ndarray) -> Features:
        """Run the backbone with `weights` on the test examples at `test_indices`, and on the memory if it is needed."""
        backbone = self.network.backbone
        self.network.load_state_dict(weights)
        with eval_mode(self.network), true_fp32():
            test_batches = self._batches(self.examples.test, test_indices)
            test_features, _ = compute_features(backbone, backbone.width, test_batches)
            if weights is self.weights_after:
                # The final model stores the features of its memory, which need not be the examples that the run kept.
                return Features(test_features, MemoryFeatures(self.model.features, self.model.labels))
            memory_batches = self._batches(self.examples.memory, np.arange(len(self.examples.memory.inputs)))
            return Features(test_features, embed_memory(self.network, [self.model.readout], memory_batches))

    def predict(self, weights: Weights, features: Features) -> np.ndarray:
        """Return a class index for each test example. The `features` must come from the backbone in `weights`."""
        self.network.load_state_dict(weights)
        with eval_mode(self.network), true_fp32():
            fitted = FittedReadouts(self.network, {SERVED: self.model.readout}, features.memory)
            return fitted.score_features(features.test)[SERVED].argmax(dim=1).cpu().numpy()

    def _batches(self, examples: StoredExamples, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the float inputs and the labels of the examples at `indices`, a batch at a time."""
        labels = torch.tensor(examples.index.labels)
        batch_size = self.model.examples_per_chunk
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            inputs = torch.from_numpy(examples.inputs[batch]).to(self._device)
            yield self.model.as_floats(inputs), labels[batch].to(self._device)
