"""The plain way to get a network's answers on the test rows. `fast.py` has quicker ones behind the same interface."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.data.examples import Examples
from mindgap.methods.readouts import Readout, Scorer, embed
from mindgap.models.classifier import Classifier
from mindgap.models.observing import observing
from mindgap.support.errors import Diverged


class Scored(NamedTuple):
    """One task's test rows, by one read-out."""

    answers: Tensor
    loss: float | None  # the mean cross-entropy, if every row was computed


class Evaluator:
    """Scores one network by several read-outs, which share a forward pass. `scale` makes logits of cosines."""

    path = "plain"

    def __init__(
        self, network: Classifier, readouts: dict[str, Readout], train: Examples, test: Examples, scale: float = 1.0
    ) -> None:
        self.network, self.readouts, self.train, self.test, self.scale = network, readouts, train, test, scale
        # Probes and preconditioners take their chunks from the same examples, for the same network.
        train.row_values = test.row_values = network.backbone.row_values

    def predict(self, tasks: int, memory_rows: np.ndarray, task_end: bool) -> list[dict[str, Scored]]:
        """For each of the first `tasks` tasks, by read-out."""
        if not any(readout.uses_memory for readout in self.readouts.values()):
            memory_rows = memory_rows[:0]
        with observing(self.network):
            backbone = self.backbone()
            self.memory = embed(backbone, self.network.backbone.width, self.train.chunks(memory_rows))
            scorers = {name: readout.fit(self.network, *self.memory) for name, readout in self.readouts.items()}
            return [self.predict_task(task, backbone, scorers, task_end) for task in range(1, tasks + 1)]

    def backbone(self) -> nn.Module:
        return self.network.backbone

    def predict_task(
        self, task: int, backbone: nn.Module, scorers: dict[str, Scorer], task_end: bool
    ) -> dict[str, Scored]:
        scores = self.scores(self.test.rows(task), backbone, scorers)
        return {name: self.scored(task, values, scorers[name]) for name, values in scores.items()}

    def scored(self, task: int, scores: Tensor, scorer: Scorer) -> Scored:
        labels = self.test.labels[self.test.bounds[task - 1] : self.test.bounds[task]]
        logits = scores.float() * (self.scale if scorer == self.network.scores else 1)
        return Scored(scores.argmax(dim=1), float(F.cross_entropy(logits, labels)))

    def scores(self, rows: np.ndarray, backbone: nn.Module, scorers: dict[str, Scorer]) -> dict[str, Tensor]:
        pieces: dict[str, list[Tensor]] = {name: [] for name in scorers}
        for inputs, _ in self.test.chunks(rows):
            features = backbone(inputs)
            for name, scorer in scorers.items():
                pieces[name].append(scorer(features))
        scores = {name: torch.cat(values) for name, values in pieces.items()}
        if not all(values.amax(dim=1).isfinite().all() for values in scores.values()):
            raise Diverged("the network's output")
        return scores

    def state_dict(self) -> dict[Any, Any]:
        return {}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        pass
