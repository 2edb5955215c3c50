"""Computing a network's predictions on the test examples. `folded_evaluator` has a quicker way for the ResNet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.data.examples import Examples
from mindgap.methods.prediction import FittedReadouts, embed_memory
from mindgap.methods.readouts import Readout, prediction_margins
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.models.invariants import evaluate_and_require_no_change
from mindgap.support.errors import Diverged
from mindgap.training.random_state import preserve_random_state

SAMPLE_SIZE = 16  # test examples on which a run checks its evaluation and its saved model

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
        eval_path: The name of this way of evaluating, which a run's summary records as `eval_path`.
        uses_memory: Whether any read-out is fitted to the memory, as the nearest class mean is.
        memory_features_and_labels: The features and the labels of the memory at the latest evaluation. They are empty
            if it is not used.
    """

    eval_path = "plain"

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
        train.model_input_values = network.backbone.model_input_values
        test.model_input_values = network.backbone.model_input_values

    def evaluate_tasks(self, task_count: int, memory_indices: np.ndarray) -> list[dict[str, TaskResult]]:
        """Return the results on each of the first `task_count` tasks, by the name of the read-out.

        `memory_indices` are the indices of the training examples that the memory holds at present.
        """
        with eval_mode(self.network):
            backbone = self.inference_backbone()
            fitted = self._fit_readouts(backbone, memory_indices)
            return [self._evaluate_task(task, backbone, fitted) for task in range(1, task_count + 1)]

    @contextmanager
    def sampling(self, memory_indices: np.ndarray) -> Iterator[MarginFunction]:
        """Keep the network in eval mode, and yield a function that scores small samples of the test examples.

        The function maps the indices of test examples to their margins, by the name of the read-out.
        """
        with eval_mode(self.network):
            backbone = self.network.backbone  # For so few examples, making a quicker copy does not pay.
            fitted = self._fit_readouts(backbone, memory_indices)

            def compute_margins(test_indices: np.ndarray) -> dict[str, Tensor]:
                labels = self.test.labels_of(test_indices)
                scores_by_readout = self._compute_scores(test_indices, backbone, fitted)
                return {name: prediction_margins(scores, labels) for name, scores in scores_by_readout.items()}

            yield compute_margins

    def sample_inputs(self, task_count: int) -> Tensor:
        """Return the inputs of a few test examples that are spread evenly over the first `task_count` tasks."""
        example_count = self.test.bounds[task_count]
        indices = np.linspace(0, example_count - 1, min(SAMPLE_SIZE, example_count)).astype(int)
        inputs, _ = next(self.test.chunks(indices))
        return inputs

    def score_as_in_latest_evaluation(self, inputs: Tensor) -> dict[str, Tensor]:
        """Return each read-out's scores for a batch, with the memory of the latest evaluation. Call it in eval mode."""
        fitted = FittedReadouts(self.network, self.readouts, self.memory_features_and_labels)
        return fitted.predict([inputs], self.inference_backbone())

    def require_harmless_evaluation(self, task_count: int) -> None:
        """Raise if running the network on a few test examples in eval mode changes its weights or its outputs."""
        inputs = self.sample_inputs(task_count)

        def run_network() -> Tensor:
            with preserve_random_state():
                return self.network(inputs)

        evaluate_and_require_no_change(self.network, run_network)

    def inference_backbone(self) -> nn.Module:
        """Return the module that computes the features in a full evaluation. A subclass may return a quicker copy."""
        return self.network.backbone

    def _fit_readouts(self, backbone: nn.Module, memory_indices: np.ndarray) -> FittedReadouts:
        """Fit the read-outs to the memory's present features."""
        memory = embed_memory(self.network, self.readouts.values(), self.train.chunks(memory_indices), backbone)
        self.memory_features_and_labels = memory
        return FittedReadouts(self.network, self.readouts, memory)

    def _evaluate_task(self, task: int, backbone: nn.Module, fitted: FittedReadouts) -> dict[str, TaskResult]:
        """Return each read-out's result on all test examples of one task. Tasks count from 1."""
        labels = self.test.labels[self.test.bounds[task - 1] : self.test.bounds[task]]
        results = {}
        for name, scores in self._compute_scores(self.test.rows(task), backbone, fitted).items():
            loss = float(F.cross_entropy(fitted.as_logits(name, scores, self.logit_scale), labels))
            results[name] = TaskResult(scores.argmax(dim=1), loss, prediction_margins(scores, labels))
        return results

    def _compute_scores(
        self, test_indices: np.ndarray, backbone: nn.Module, fitted: FittedReadouts
    ) -> dict[str, Tensor]:
        """Return each read-out's (N, classes) scores for these test examples, and raise if the network has diverged."""
        scores_by_readout = fitted.predict((inputs for inputs, _ in self.test.chunks(test_indices)), backbone)
        # Only the highest score has to be finite, since a read-out may rule a class out with -inf.
        if not all(scores.amax(dim=1).isfinite().all() for scores in scores_by_readout.values()):
            raise Diverged("the network's output")
        for name, readout in self.readouts.items():
            if readout.task_aware:
                scores_by_readout[name] = self._restrict_to_own_task(scores_by_readout[name], test_indices)
        return scores_by_readout

    def _restrict_to_own_task(self, scores: Tensor, test_indices: np.ndarray) -> Tensor:
        """Return the scores with -inf for every class that is not in the test example's own task."""
        task_indices = torch.from_numpy(self.test.tasks_of(test_indices) - 1).to(scores.device)
        # If the read-out rules out all classes of the task, as class means can, one of them still has to win.
        finite_scores = scores.clamp(min=torch.finfo(scores.dtype).min)
        return finite_scores.masked_fill(~self._classes_by_task[task_indices], -torch.inf)

    @cached_property
    def _classes_by_task(self) -> Tensor:
        """For each task and class, whether the task has training or test examples of that class."""
        class_count = len(self.network.classes)
        return self.train.classes_by_task(class_count) | self.test.classes_by_task(class_count)
