"""Computing a network's predictions on the test examples. `folded_evaluator` has a quicker way for the ResNet."""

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

# Maps the indices of some test examples to their margins, by the name of the read-out.
MarginFunction = Callable[[np.ndarray], dict[str, Tensor]]


class TaskResult(NamedTuple):
    """How one read-out does on the N test examples of one task.

    Attributes:
        predictions: The index of each example's predicted class, of shape (N,).
        loss: The mean cross-entropy.
        margins: Each example's score for its label minus its best other score, of shape (N,). A margin is positive
            exactly where the prediction is right.
    """

    predictions: Tensor
    loss: float
    margins: Tensor


class Evaluator:
    """Evaluates one network with several read-outs, which share one forward pass of the backbone.

    A read-out turns features into class scores, for example with the network's head or by the nearest class mean.

    Args:
        network: The live or the averaged network.
        readouts: The read-outs to evaluate, by name.
        train: The training examples, of which the replay memory holds some.
        test: The examples to evaluate on.
        logit_scale: The factor that turns the head's scores into logits for the loss. It is 1 unless they are cosines.

    Attributes:
        path: The name of this way of evaluating, which a run's summary records as `eval_path`.
        uses_memory: Whether any read-out is fitted to the memory, as the nearest class mean is.
        memory: The features and the labels of the memory at the latest evaluation. They are empty if it is not used.
    """

    path = "plain"

    def __init__(
        self,
        network: Classifier,
        readouts: dict[str, Readout],
        train: Examples,
        test: Examples,
        logit_scale: float = 1.0,
    ) -> None:
        self.network = network
        self.readouts = readouts
        self.train = train
        self.test = test
        self.logit_scale = logit_scale
        self.uses_memory = any(readout.uses_memory for readout in readouts.values())
        # This sets the size of the chunks, for probes and preconditioners too, which use the same examples and network.
        train.row_values = network.backbone.row_values
        test.row_values = network.backbone.row_values

    def evaluate_tasks(self, task_count: int, memory_indices: np.ndarray) -> list[dict[str, TaskResult]]:
        """Return the results on each of the first `task_count` tasks, by the name of the read-out.

        `memory_indices` are the indices of the training examples that the memory holds at present.
        """
        with eval_mode(self.network):
            backbone = self.inference_backbone()
            scorers = self._fit_readouts(backbone, memory_indices)
            return [self._evaluate_task(task, backbone, scorers) for task in range(1, task_count + 1)]

    @contextmanager
    def sampling(self, memory_indices: np.ndarray) -> Iterator[MarginFunction]:
        """Keep the network in eval mode, and yield a function that scores small samples of the test examples.

        The function maps the indices of test examples to their margins, by the name of the read-out.
        """
        with eval_mode(self.network):
            backbone = self.network.backbone  # For so few examples, making a quicker copy does not pay.
            scorers = self._fit_readouts(backbone, memory_indices)

            def compute_margins(test_indices: np.ndarray) -> dict[str, Tensor]:
                labels = self.test.labels_of(test_indices)
                scores_by_readout = self._compute_scores(test_indices, backbone, scorers)
                return {name: margins_of(scores, labels) for name, scores in scores_by_readout.items()}

            yield compute_margins

    def inference_backbone(self) -> nn.Module:
        """Return the module that computes the features in a full evaluation. A subclass may return a quicker copy."""
        return self.network.backbone

    def _fit_readouts(self, backbone: nn.Module, memory_indices: np.ndarray) -> dict[str, Scorer]:
        """Return each read-out's function from features to scores, fitted to the memory's present features."""
        if not self.uses_memory:
            memory_indices = memory_indices[:0]
        self.memory = embed(backbone, self.network.backbone.width, self.train.chunks(memory_indices))
        features, labels = self.memory
        return {name: readout.fit(self.network, features, labels) for name, readout in self.readouts.items()}

    def _evaluate_task(self, task: int, backbone: nn.Module, scorers: dict[str, Scorer]) -> dict[str, TaskResult]:
        """Return each read-out's result on all test examples of one task. Tasks count from 1."""
        labels = self.test.labels[self.test.bounds[task - 1] : self.test.bounds[task]]
        results = {}
        for name, scores in self._compute_scores(self.test.rows(task), backbone, scorers).items():
            uses_head = scorers[name] == self.network.scores
            logits = scores.float() * (self.logit_scale if uses_head else 1)
            loss = float(F.cross_entropy(logits, labels))
            results[name] = TaskResult(scores.argmax(dim=1), loss, margins_of(scores, labels))
        return results

    def _compute_scores(
        self, test_indices: np.ndarray, backbone: nn.Module, scorers: dict[str, Scorer]
    ) -> dict[str, Tensor]:
        """Return each read-out's (N, classes) scores for these test examples, and raise if the network has diverged."""
        chunks_by_readout: dict[str, list[Tensor]] = {name: [] for name in scorers}
        for inputs, _ in self.test.chunks(test_indices):
            features = backbone(inputs)
            for name, scorer in scorers.items():
                chunks_by_readout[name].append(scorer(features))
        scores_by_readout = {name: torch.cat(chunks) for name, chunks in chunks_by_readout.items()}
        # Only the highest score has to be finite, since a read-out may rule a class out with -inf.
        if not all(scores.amax(dim=1).isfinite().all() for scores in scores_by_readout.values()):
            raise Diverged("the network's output")
        return scores_by_readout
