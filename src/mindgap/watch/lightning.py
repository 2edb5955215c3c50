"""Watching the gap in someone else's LightningModule."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from mindgap.watch.watcher import TestSet, Watcher


class WatcherCallback(Callback):
    """A `Watcher` for a module whose `forward` gives scores. Each `fit` is one task; or, with `switches`, one `fit`
    holds them all, and those are the last steps of each task but the last. `options` go to the `Watcher`."""

    def __init__(
        self, test_sets: Sequence[TestSet], folder: str | Path, *, switches: Sequence[int] = (), **options: Any
    ) -> None:
        self._arguments, self._options, self._switches = (test_sets, folder), options, set(switches)
        self._updates = 0
        self.watcher: Watcher | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        if self.watcher is None:
            self.watcher = Watcher(pl_module, *self._arguments, **self._options)
            if 0 in self._switches:
                self.watcher.end_task()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.watcher and trainer.global_step != self._global_step:  # else gradients are still accumulating
            self._global_step, self._updates = trainer.global_step, self._updates + 1
            self.watcher.step()
            if self._updates in self._switches:
                self.watcher.end_task()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.watcher and self._updates not in self._switches:
            self.watcher.end_task()
