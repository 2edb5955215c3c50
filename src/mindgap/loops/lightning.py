"""Watching the gap in someone else's LightningModule."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from mindgap.loops.follower import Follower
from mindgap.support.errors import UserError


class WatcherCallback(Follower, Callback):
    """A `Watcher` for a module whose `forward` gives scores. Each `fit` is one task; or, with `switches`, one `fit`
    holds them all, and those are the last steps of each task but the last. `options` go to the `Watcher`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        several_fits = len(self._test_sets) > len(self._switches) + 1
        if several_fits and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
            raise UserError(
                "This strategy starts new processes for each fit, so the Watcher would forget its earlier tasks. "
                "Use strategy='ddp', or one fit with `switches`."
            )
        self._global_step = trainer.global_step
        self._start(pl_module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._global_step:  # else gradients are still accumulating
            self._global_step = trainer.global_step
            self._count_update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()
