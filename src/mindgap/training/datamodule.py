"""The LightningDataModule that emits the task sequence as one long run of batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from mindgap.data.examples import Examples
from mindgap.data.tasks import TaskSequence
from mindgap.data.timeline import Timeline
from mindgap.methods.context import Batch, Context
from mindgap.methods.memory import Memory, Order, Reservoir
from mindgap.methods.streams import Stream


class TaskDataModule(LightningDataModule):
    """Every batch is a function of the seed, the step and the strategy's stream."""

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
        augment: bool = False,
        seed: int = 0,
        memory: Callable[[Order, int, np.ndarray], Memory] = Reservoir,
    ) -> None:
        super().__init__()
        self.sequence, self.timeline = sequence, Timeline(steps)
        self.train, self.test = Examples(sequence, "train"), Examples(sequence, "test")
        order = Order(seed, self.timeline, self.train.bounds, batch_size, repeats, one_pass)
        stored, classes = memory(order, memory_size, self.train.labels.numpy()), len(sequence.dataset.classes)
        self.context = Context(self.train, order, stored, classes, sequence.class_incremental, replay_size, augment)

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        self.train.to(device)
        self.test.to(device)

    def batch(self, stream: Stream, step: int) -> Batch:
        return self.context.training_batch(*stream(self.context, step), step)

    def train_dataloader(self) -> "_Batches":
        assert self.trainer is not None
        strategy: Any = self.trainer.lightning_module
        return _Batches(lambda step: self.batch(strategy.stream, step), range(strategy.step, self.timeline.total))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch  # it was made there


class _Batches:
    """Sized, because Lightning would otherwise fetch one batch ahead."""

    def __init__(self, make: Callable[[int], Batch], steps: range) -> None:
        self.make, self.steps = make, steps

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.make, self.steps)
