"""What a plugin is given, which is a `Context` once and a `Batch` at every update, and two base classes of plugins."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.data.examples import Examples, to_device
from mindgap.data.timeline import Position
from mindgap.methods.example_indices import ReplayLedger
from mindgap.methods.memory import Memory, Order
from mindgap.support.randomness import generator

DRAWS_PER_IMAGE = 3  # augmentation takes three random numbers: the shift down, the shift across, and the flip


class Batch(NamedTuple):
    """The N training examples of one update, as the hooks of a plugin receive them.

    The *incoming* examples, which the stream delivers as new data, come first. The examples that are *replayed* from
    the memory follow them. The tensors are on the training device.

    Attributes:
        inputs: The inputs, as floats of shape (N, ...), after any augmentation.
        labels: The class indices, of shape (N,).
        replayed: A boolean mask of shape (N,), which is true for the examples from the memory.
        rows: The examples' indices in `Context.train`, as a NumPy array of shape (N,).
        position: Where the update lies in its task. It has `task` (from 1), `step` (the updates of this task that are
            finished), `length` (the task's number of updates) and `progress` (`step / length`).
        step: The number of updates that were finished before this one, over all tasks.
        tasks: The task that each example belongs to, counted from 1, of shape (N,).
        incoming_count: The number of incoming examples.

    Example:
        ```python
        import mindgap


        class ShowBatch(mindgap.Part):
            def gradients(self, batch: mindgap.Batch) -> None:
                if batch.position.step == 0:
                    new, old = len(batch.incoming.labels), int(batch.replayed.sum())
                    print(f"Task {batch.position.task} starts with {new} new and {old} replayed examples.")


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        mindgap.train([*settings, "+parts.show._target_=__main__.ShowBatch"])
        ```
    """

    inputs: Tensor
    """The inputs, as floats of shape (N, ...), after any augmentation."""
    labels: Tensor
    """The class indices, of shape (N,)."""
    replayed: Tensor
    """A boolean mask of shape (N,), which is true for the examples from the memory. They come last."""
    rows: np.ndarray
    """The examples' indices in `Context.train`, as a NumPy array of shape (N,)."""
    position: Position
    """Where the update lies in its task: `task` (from 1), `step` (from 0), `length`, and `progress` (from 0 to 1)."""
    step: int
    """The number of updates that were finished before this one, over all tasks."""
    tasks: Tensor
    """The task that each example belongs to, counted from 1, of shape (N,)."""
    incoming_count: int
    """The number of incoming examples. Counting them in `replayed` would make the CPU wait for a GPU."""

    @property
    def incoming(self) -> "Batch":
        """The batch without the examples that are replayed from the memory.

        The incoming examples come first, so their outputs are `outputs[: len(batch.incoming.labels)]`.
        """
        count = self.incoming_count
        return self._replace(
            inputs=self.inputs[:count],
            labels=self.labels[:count],
            replayed=self.replayed[:count],
            rows=self.rows[:count],
            tasks=self.tasks[:count],
        )


@dataclass(frozen=True)
class Context:
    """The training data, the replay memory and the settings of a run, as plugins see them.

    A `Part` or a `Probe` has it as `self.context`. A `Loss` or a `GradientTransform` receives it in `setup`. An example
    is identified by its index in `train`, and an array of such indices is called `rows`.

    Attributes:
        train: The training examples of all tasks, in task order. `train.rows(task)` gives the indices of a task's
            examples, `train.fetch(rows)` their inputs and labels, and `train.tasks_of(rows)` their tasks.
            `train.labels` holds every label.
        order: The order in which the examples arrive. `order.seed` is the run's seed. `order.timeline.steps` lists
            each task's number of updates, and `order.timeline.ends` the step at which each task ends.
        memory: The replay memory. `memory.rows(step)` gives the indices of the examples in it after `step` updates.
        classes: The number of classes over all tasks, which is the number of the model's outputs.
        class_incremental: Whether later tasks add new classes.
        replay_size: The setting `replay_size`, which is how many examples to replay in one update.
        augment: Whether training images are cropped and flipped at random.

    Example:
        ```python
        import mindgap


        class ShowMemory(mindgap.Part):
            def end_task(self, task):
                context = self.context
                rows = context.memory.rows(context.order.timeline.ends[task - 1])
                _, labels = context.train.fetch(rows)
                print(f"After task {task}, the memory has {len(labels.unique())} of {context.classes} classes.")


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        mindgap.train([*settings, "+parts.show._target_=__main__.ShowMemory"])
        ```
    """

    train: Examples
    """The training examples of all tasks. It has `rows(task)`, `fetch(rows)`, `tasks_of(rows)` and `labels`."""
    order: Order
    """The order in which examples arrive. It has the run's `seed`, and `timeline.steps` and `.ends` for each task."""
    memory: Memory
    """The replay memory. `memory.rows(step)` gives the indices of the examples in it after `step` updates."""
    classes: int
    """The number of classes over all tasks, which is the number of the model's outputs."""
    class_incremental: bool
    """Whether later tasks add new classes."""
    replay_size: int
    """How many examples to replay in one update."""
    augment: bool = False
    """Whether training images are cropped and flipped at random."""

    @cached_property
    def ledger(self) -> ReplayLedger:
        """The trainer's count of replayed examples, by which it enforces `memory_size`. A plugin need not use it."""
        return ReplayLedger(self.order, self.memory)

    def batch(self, incoming: np.ndarray, replayed: np.ndarray, step: int, rng: np.random.Generator | None) -> Batch:
        """Build a batch from the indices of its examples. In a `Part`, `self.replay` is usually simpler.

        Args:
            incoming: The indices of the new examples. They come first, so their augmentation does not depend on
                what is replayed.
            replayed: The indices of the examples to mark as replayed.
            step: The number of finished updates.
            rng: The source of random numbers for augmentation. With None, nothing is augmented.

        Returns:
            The batch, on the training device.

        Raises:
            UserError: If this task has replayed more different examples of earlier tasks than the memory holds.
        """
        self.ledger.record(np.asarray(replayed), step)
        rows = np.concatenate([incoming, replayed])
        augmentation_draws = rng.random((len(rows), DRAWS_PER_IMAGE)) if rng and self.augment else None
        inputs, labels = self.train.fetch(rows, augmentation_draws)
        is_replayed = torch.arange(len(rows), device=labels.device) >= len(incoming)
        tasks = to_device(self.train.tasks_of(rows), labels.device)
        timeline = self.order.timeline
        position = timeline.before(min(step, timeline.total - 1))  # no update follows the run's last one
        return Batch(inputs, labels, is_replayed, rows, position, step, tasks, len(incoming))

    def training_batch(self, incoming: np.ndarray, replayed: np.ndarray, step: int) -> Batch:
        """Build a batch as the trainer does, with augmentation that depends only on the seed and the step.

        Args:
            incoming: The indices of the new examples.
            replayed: The indices of the examples to replay.
            step: The number of finished updates.

        Returns:
            The batch, on the training device.
        """
        rng = generator(self.order.seed, "augment", step) if self.augment else None
        return self.batch(incoming, replayed, step, rng)

    def earlier(self, step: int) -> np.ndarray:
        """Return the examples in the memory that belong to earlier tasks than the current one.

        Args:
            step: The number of finished updates, such as `batch.step`. The current task is that of the next update.

        Returns:
            The examples' indices in `train`. During the first task there are none.
        """
        stored = self.memory.rows(step)
        current_task = self.order.timeline.before(step).task
        first_of_current_task = self.train.bounds[current_task - 1]
        return stored[stored < first_of_current_task]


class Component(nn.Module):
    """The base class of a strategy's loss, gradient transform and protections. It is checkpointed with the run."""

    def setup(self, context: Context) -> None:
        """Prepare for the run. This is called once before training, and before any checkpoint is loaded.

        Args:
            context: The run's training data, memory and settings.
        """

    def logged(self) -> dict[str, float]:
        """Report values from the latest update. This is called at each full evaluation.

        Returns:
            Numbers by name, for `scalars.csv` and the logger.
        """
        return {}


class GradientTransform(Component):
    """A plugin that changes the gradients just before the optimizer's step, after every `Part` has had its turn.

    Subclass it and override `forward`. This base class leaves the gradients alone. A run has one transform, which the
    setting `precondition` chooses, so yours takes the place of LPR. To combine it with LPR, use `Part.gradients`.

    The gradients are never scaled, even with `precision=16-mixed`. A subclass's attributes are checkpointed as those of
    a `Part` are. If it defines `get_extra_state`, that state is saved instead, with its parameters and buffers.

    Example:
        ```python
        import torch

        import mindgap


        class ClipGradients(mindgap.GradientTransform):
            def forward(self, model, batch):
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        mindgap.train([*settings, "precondition._target_=__main__.ClipGradients"])
        ```
    """

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Connect to the model and its optimizer. This is called once, after `setup`.

        Args:
            model: The network that is trained.
            optimizer: Its optimizer.
        """

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """Change the parameters' `.grad` in place. This is called at every update.

        Args:
            model: The network that is trained. Its parameters hold the batch's gradients.
            batch: The examples of this update.
        """
