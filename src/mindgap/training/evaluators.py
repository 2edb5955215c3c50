"""The plain way to get a network's predictions on test examples. `fast.py` has a quicker one with this interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.data.examples import Examples
from mindgap.methods.readouts import Readout, Scorer, embed, margins_of
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import Diverged


class Scored(NamedTuple):
    """One task's test rows, by one read-out."""

    answers: Tensor
    loss: float  # the mean cross-entropy
    margins: Tensor


class Evaluator:
    """Scores one network by several read-outs, which share a forward pass. `scale` makes logits of cosines."""

    path = "plain"

    def __init__(
        self, network: Classifier, readouts: dict[str, Readout], train: Examples, test: Examples, scale: float = 1.0
    ) -> None:
        self.network, self.readouts, self.train, self.test, self.scale = network, readouts, train, test, scale
        self.uses_memory = any(readout.uses_memory for readout in readouts.values())
        # Probes and preconditioners take their chunks from the same examples, for the same network.
        train.row_values = test.row_values = network.backbone.row_values

    def predict(self, tasks: int, memory_rows: np.ndarray) -> list[dict[str, Scored]]:
        """For each of the first `tasks` tasks, by read-out."""
        with eval_mode(self.network):
            backbone = self.backbone()
            scorers = self._fit_readouts(backbone, memory_rows)
            return [self._predict_task(task, backbone, scorers) for task in range(1, tasks + 1)]

    @contextmanager
    def sampling(self, memory_rows: np.ndarray) -> Iterator[Callable[[np.ndarray], dict[str, Tensor]]]:
        """Yield a function from the numbers of some test examples to their margins, by read-out."""
        with eval_mode(self.network):
            backbone = self.network.backbone  # for so few examples, making a quicker copy does not pay
            scorers = self._fit_readouts(backbone, memory_rows)

            def margins(examples: np.ndarray) -> dict[str, Tensor]:
                labels = self.test.labels_of(examples)
                by_readout = self._scores(examples, backbone, scorers)
                return {name: margins_of(scores, labels) for name, scores in by_readout.items()}

            yield margins

    def backbone(self) -> nn.Module:
        return self.network.backbone

    def _fit_readouts(self, backbone: nn.Module, memory_rows: np.ndarray) -> dict[str, Scorer]:
        chunks = self.train.chunks(memory_rows if self.uses_memory else memory_rows[:0])
        self.memory = embed(backbone, self.network.backbone.width, chunks)
        return {name: readout.fit(self.network, *self.memory) for name, readout in self.readouts.items()}

    def _predict_task(self, task: int, backbone: nn.Module, scorers: dict[str, Scorer]) -> dict[str, Scored]:
        labels = self.test.labels[self.test.bounds[task - 1] : self.test.bounds[task]]
        scored = {}
        for name, scores in self._scores(self.test.rows(task), backbone, scorers).items():
            logits = scores.float() * (self.scale if scorers[name] == self.network.scores else 1)
            loss = float(F.cross_entropy(logits, labels))
            scored[name] = Scored(scores.argmax(dim=1), loss, margins_of(scores, labels))
        return scored

    def _scores(self, rows: np.ndarray, backbone: nn.Module, scorers: dict[str, Scorer]) -> dict[str, Tensor]:
        pieces: dict[str, list[Tensor]] = {name: [] for name in scorers}
        for inputs, _ in self.test.chunks(rows):
            features = backbone(inputs)
            for name, scorer in scorers.items():
                pieces[name].append(scorer(features))
        scores = {name: torch.cat(values) for name, values in pieces.items()}
        if not all(values.amax(dim=1).isfinite().all() for values in scores.values()):
            raise Diverged("the network's output")
        return scores
