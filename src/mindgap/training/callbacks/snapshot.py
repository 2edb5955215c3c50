"""Keeping the weights and the examples that `mindgap update` and `mindgap check` will need from a run."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mindgap.config.settings import Settings
from mindgap.data.examples import Examples
from mindgap.data.pixels import to_bytes
from mindgap.data.tasks import TaskSequence
from mindgap.methods.memory import memory_size_for_all_classes, sample_balanced_indices
from mindgap.metrics.measures import largest_drop
from mindgap.store.kept import ExampleIndex
from mindgap.store.migrations import FORMAT
from mindgap.store.record import Record
from mindgap.store.tensors import save_tensors
from mindgap.training.callbacks.base import StepCallback

EXAMPLES_PER_CHUNK = 256


class SnapshotCallback(StepCallback):
    """Copies the served weights just before the last task, and again where an earlier task's accuracy drops most.

    The served weights are those that the run predicts with: the moving average if its first read-out uses that, and
    otherwise the live network's.

    Attributes:
        state: What is checkpointed, under these stored keys. "before" holds the weights just before the last task, and
            "levels" each earlier task's accuracy then, as a fraction. "deepest" is the largest drop from those so far,
            "lowest" holds the weights at that drop, and "lowest_step" is its step.
    """

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.state: dict[str, Any] = {}

    def observe(self, step: int) -> None:
        """At an evaluation, copy the weights if the last task starts here, or if the drop is the largest so far."""
        history = self.record.history
        last_task_start = self.timeline.starts[-1]
        was_evaluated = bool(history) and history[-1].step == step
        last_task_has_steps = last_task_start < self.timeline.total
        if not was_evaluated or not last_task_has_steps or step < last_task_start:
            return

        accuracies = self._earlier_task_accuracies(step)
        if step == last_task_start:
            self.state = {"before": self._copy_served_weights(), "levels": accuracies, "deepest": 0.0}
        elif self.state:
            drop = largest_drop(self.state["levels"], accuracies)
            if drop > self.state["deepest"]:
                self.state |= {"lowest": self._copy_served_weights(), "lowest_step": step, "deepest": drop}

    def _earlier_task_accuracies(self, step: int) -> list[float]:
        """Return the served read-out's accuracy, as a fraction, on each task but the last at the latest evaluation."""
        task_count = len(self.timeline.steps)
        max_rows_per_evaluation = task_count * len(self.record.readouts)
        return [
            row.correct / row.total
            for row in self.record.history[-max_rows_per_evaluation:]
            if row.step == step and row.readout == self.record.readouts[0] and row.eval_task < task_count
        ]

    def _copy_served_weights(self) -> dict[str, Tensor]:
        """Return a copy on the CPU of the `state_dict` of the network that the run predicts with."""
        served_readout = self.strategy.readouts[self.record.readouts[0]]
        network: Any = self.strategy.averaged if served_readout.averaged else self.strategy.model
        return {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict_with_merged_mask().items()}

    def write_weights(self, path: Path) -> None:
        """Save the copied weights and the step of the largest drop. Write no file if no weights were copied."""
        content = {key: value for key, value in self.state.items() if key not in ("levels", "deepest")}
        if content:
            save_tensors(path, {"format": FORMAT, **content})

    @property
    def state_key(self) -> str:
        """The name under which stored checkpoints hold this callback's state."""
        return "Keeper"

    def state_dict(self) -> dict[str, Any]:
        """Return the copied weights and the accuracies that they are compared with, for a checkpoint."""
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.state = state_dict


def examples_to_keep(
    sequence: TaskSequence, settings: Settings
) -> dict[str, tuple[ExampleIndex, Iterable[np.ndarray]]]:
    """Choose the examples that a run keeps, so that it can be updated and checked after its data are gone.

    Returns:
        Under "test", all test examples. Under "memory", a sample of the training examples with equal room for each
        class of each task. Each is a pair: a list of the examples' tasks, labels and names, and their inputs in chunks.
    """
    train = Examples(sequence, "train")
    test = Examples(sequence, "test")
    dtype = sequence.dataset.inputs.dtype

    train_labels = train.labels.numpy()
    train_tasks = train.tasks_of(np.arange(len(train_labels)))
    memory_indices = sample_balanced_indices(
        train_tasks, train_labels, memory_size_for_all_classes(train_labels, settings.memory_size), settings.seed
    )
    test_indices = np.arange(test.bounds[-1])
    return {
        "test": (_describe_examples(test, test_indices), _input_chunks(test, test_indices, dtype)),
        "memory": (_describe_examples(train, memory_indices), _input_chunks(train, memory_indices, dtype)),
    }


def _describe_examples(examples: Examples, indices: np.ndarray) -> ExampleIndex:
    """Return the task, the label and the name of each example at these indices."""
    names = examples.names()
    labels = examples.labels.cpu().numpy()
    return ExampleIndex(
        examples.tasks_of(indices).tolist(), labels[indices].tolist(), [names[index] for index in indices]
    )


def _input_chunks(examples: Examples, indices: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the inputs of the examples at these indices in chunks, as bytes if the data's `dtype` is uint8."""
    yield np.empty((0, *examples.shape), dtype)  # This shows the shape and the type even if there are no examples.
    for start in range(0, len(indices), EXAMPLES_PER_CHUNK):
        inputs, _ = examples.fetch(indices[start : start + EXAMPLES_PER_CHUNK])
        inputs = inputs.cpu()
        yield (to_bytes(inputs) if dtype == np.uint8 else inputs).numpy()
