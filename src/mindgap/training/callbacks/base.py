"""The base class of the callbacks that observe a run after every update."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer

from mindgap.store.record import Record
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


class StepCallback(Callback):
    """A callback whose `observe(step)` is called after every update, and for step 0 unless the run is resuming.

    Lightning uses a callback's class name as its `state_key`, under which checkpoints store its state. A subclass with
    state therefore has to keep its name, or override `state_key` with the old one.

    Args:
        record: Everything that the run has measured so far, which all callbacks share.

    Attributes:
        timer_name: The entry of `record.seconds` to which the time in `observe` is added.
        strategy: The LightningModule. This and the next two attributes exist from `prepare` on.
        data: The data module.
        timeline: The steps at which each task starts and ends.
    """

    timer_name = "other"

    def __init__(self, record: Record) -> None:
        self.record = record

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Keep the strategy and the data at hand, and call `prepare`."""
        self.strategy: Strategy = pl_module
        self.data: TaskDataModule = trainer.datamodule  # type: ignore[attr-defined]
        self.timeline = self.data.timeline
        self.prepare()

    def on_train_start(self, *_: Any, **__: Any) -> None:
        """Observe step 0, unless the run is resuming from a later one."""
        if self.strategy.step == 0:
            self.on_train_batch_end()

    def on_fit_end(self, *args: Any, **kwargs: Any) -> None:
        """Call the hooks of training's start and end in a run of 0 steps, for which Lightning does not."""
        if self.timeline.total == 0:
            self.on_train_start(*args, **kwargs)
            self.on_train_end(*args, **kwargs)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Call `observe`, and record how long it takes."""
        started = time.perf_counter()
        self.observe(self.strategy.step)
        self.record.seconds[self.timer_name] += time.perf_counter() - started

    def prepare(self) -> None:
        """Do any setup that needs the model and the data. It is called once, when they are on their device."""

    def observe(self, step: int) -> None:
        """Do the callback's work, when `step` updates are finished."""
        raise NotImplementedError
