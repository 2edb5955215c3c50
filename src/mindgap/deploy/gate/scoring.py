"""A run's model on its test rows, under other weights."""

from collections.abc import Iterator
from pathlib import Path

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


class Scorer:
    def __init__(self, run: Path, kept: Kept, trust: bool) -> None:
        self.model, self.kept = load_run(run, trust), kept
        self.network = self.model.network
        self.switch = load_tensors(switch_file(run))
        check_format(self.switch, switch_file(run))
        self.before: Weights = self.switch["before"]
        self.after: Weights = {key: value.clone() for key, value in self.network.state_dict().items()}

    def features(self, weights: Weights, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Those of these test rows. Then the memory's, and its labels, if the read-out needs them."""
        backbone, memory = self.network.backbone, self.kept.memory
        self.network.load_state_dict(weights)
        remembered = np.arange(len(memory.inputs) if self.model.readout.uses_memory else 0)
        with eval_mode(self.network):
            tested, _ = embed(backbone, backbone.width, self._chunks(self.kept.test, rows))
            if weights is self.after:  # the run's own memory need not be the rows that it kept
                return tested, self.model.features, self.model.labels
            return tested, *embed(backbone, backbone.width, self._chunks(memory, remembered))

    def answers(self, weights: Weights, features: tuple[Tensor, Tensor, Tensor]) -> np.ndarray:
        """The `features` have to be those of the backbone in `weights`."""
        self.network.load_state_dict(weights)
        with eval_mode(self.network):
            return self.model.readout.fit(self.network, *features[1:])(features[0]).argmax(dim=1).numpy()

    def _chunks(self, side: Rows, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        labels, size = torch.tensor(side.index.labels), self.model.chunk_rows
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            yield self.model.as_floats(torch.from_numpy(side.inputs[chosen])), labels[chosen]
