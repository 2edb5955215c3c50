"""The LightningDataModule that presents a whole sequence of tasks as one long epoch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from mindgap.data.examples import Examples
from mindgap.data.tasks import TaskSequence
from mindgap.data.timeline import Timeline
from mindgap.methods.chosen_memory import ChosenMemory
from mindgap.methods.context import Batch, Context
from mindgap.methods.memory import Memory, Order, Reservoir
from mindgap.methods.streams import Stream


class TaskDataModule(LightningDataModule):
    """Supplies the training batches of all tasks in turn.

    Every batch is a function of the seed, the step and the strategy's stream. So the data have no state to checkpoint,
    and a run can resume at any step.

    Args:
        sequence: The tasks and their data.
        steps: The number of updates for each task.
        batch_size: The number of incoming examples in a batch.
        replay_size: The number of examples that a replaying stream adds from the memory.
        memory_size: The number of examples that the memory can hold.
        repeats: How many updates in succession use the same incoming examples.
        one_pass: Whether each task's examples arrive only once.
        fade: The number of steps over which each task fades in.
        augment: Whether to crop and flip the training images at random.
        seed: The seed of the examples' order, of the memory and of the augmentation.
        memory: Makes the replay memory from the examples' order, `memory_size` and the training labels. It may
            also be a `ChosenMemory`, which needs only the size.

    Attributes:
        train: The training examples of all tasks.
        test: The test examples of all tasks.
        timeline: The steps at which each task starts and ends.
        context: What the strategy's components are told about the data.
    """

    def __init__(
        self,
        sequence: TaskSequence,
        steps: Sequence[int],
        *,
        batch_size: int,
        replay_size: int = 0,
        memory_size: int = 0,
        repeats: int = 1,
        one_pass: bool = False,
        fade: int = 0,
        augment: bool = False,
        seed: int = 0,
        memory: Callable[[Order, int, np.ndarray], Memory] | ChosenMemory = Reservoir,
    ) -> None:
        super().__init__()
        self.sequence = sequence
        self.timeline = Timeline(steps)
        self.train = Examples(sequence, "train")
        self.test = Examples(sequence, "test")
        order = Order(seed, self.timeline, self.train.bounds, batch_size, repeats, one_pass, fade)
        replay_memory: Memory
        if isinstance(memory, ChosenMemory):
            memory.size = memory_size
            replay_memory = memory
        else:
            replay_memory = memory(order, memory_size, self.train.labels.numpy())
        class_count = len(sequence.dataset.classes)
        self.context = Context(
            self.train, order, replay_memory, class_count, sequence.class_incremental, replay_size, augment
        )

    def setup(self, stage: str) -> None:
        """Move the examples to the trainer's device, as far as they fit there."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        self.train.to(device)
        self.test.to(device)

    def batch(self, stream: Stream, step: int) -> Batch:
        """Return the batch that the stream chooses for the update that follows `step` finished ones."""
        incoming, replayed = stream(self.context, step)
        return self.context.training_batch(incoming, replayed, step)

    def train_dataloader(self) -> "_LazyBatches":
        """Return the batches of all the updates that the strategy has yet to make."""
        assert self.trainer is not None
        strategy: Any = self.trainer.lightning_module
        remaining_steps = range(strategy.step, self.timeline.total)
        return _LazyBatches(lambda step: self.batch(strategy.stream, step), remaining_steps)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Return the batch as it is, since it was made on the device."""
        return batch


class _LazyBatches:
    """An iterable that makes each step's batch when it is asked for.

    It has a length, because Lightning would otherwise fetch one batch ahead.
    """

    def __init__(self, make_batch: Callable[[int], Batch], steps: range) -> None:
        self.make_batch = make_batch
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.make_batch, self.steps)
