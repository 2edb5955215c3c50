"""The base of the callbacks that look at a run."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer

from mindgap.store.record import Record
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


class StepCallback(Callback):
    """Gets `observe(step)` after every update, and for step 0 where training starts from the beginning."""

    clock = "other"  # the entry of `Record.seconds` that its time goes to

    def __init__(self, record: Record) -> None:
        self.record = record

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.strategy: Strategy = pl_module
        self.data: TaskDataModule = trainer.datamodule  # type: ignore[attr-defined]
        self.timeline = self.data.timeline
        self.prepare()

    def on_train_start(self, *_: Any, **__: Any) -> None:
        if self.strategy.step == 0:
            self.on_train_batch_end()

    def on_fit_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.timeline.total:  # with no batch, Lightning never starts to train
            self.on_train_start(*args, **kwargs)
            self.on_train_end(*args, **kwargs)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        started = time.perf_counter()
        self.observe(self.strategy.step)
        self.record.seconds[self.clock] += time.perf_counter() - started

    def prepare(self) -> None:
        """Called once, when the model and the data are on their device."""

    def observe(self, step: int) -> None:
        raise NotImplementedError
