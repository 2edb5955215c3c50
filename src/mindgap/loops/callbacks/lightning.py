"""Watching the gap, and closing it, in someone else's LightningModule."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, ThroughputMonitor, Timer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.states import RunningStage
from torch.utils._pytree import tree_leaves

from mindgap.loops.callbacks.base import TrainerCallbackBase
from mindgap.loops.evaluation.batches import Sampled
from mindgap.loops.evaluation.test_sets import given_batches
from mindgap.loops.stabilizer import REPLAY_ROWS
from mindgap.models.eval_mode import preserve_state
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone

KEY = "mindgap"  # in a checkpoint
_STARTS = "on_validation_start", "on_validation_epoch_start"


class WatcherCallback(TrainerCallbackBase, Callback):
    """A `Watcher` for a module whose `forward` gives its outputs. It scores what `trainer.validate` would."""

    _saved: dict[str, Any] | None = None
    _keeps_state_of_stop = True  # a checkpoint may be saved after a fit that was interrupted

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """After the callbacks that may change the weights, and before those that save them."""
        order = sorted(
            _callbacks(trainer), key=lambda own: (isinstance(own, Checkpoint), isinstance(own, WatcherCallback))
        )
        trainer.callbacks = order  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        several_fits = len(self._given) > len(self._switches) + 1
        if several_fits and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
            raise UserError(
                "This strategy starts new processes for each fit, so the Watcher would forget its earlier tasks. "
                "Use strategy='ddp', or one fit with `switches`."
            )
        if self._memory is not None and (
            not pl_module.automatic_optimization or isinstance(trainer.strategy, DeepSpeedStrategy)
        ):
            raise UserError(
                "memory: needs automatic optimization without DeepSpeed. Use a Stabilizer in training_step."
            )
        saved, self._saved = self._saved, None
        if saved == {} and not self.watcher:
            raise UserError(
                "This checkpoint was saved without the callback, which would miss the steps before it. "
                "To start watching from its weights, use load_from_checkpoint in place of ckpt_path."
            )
        # A fit from the checkpoint of the one before it is the next task, and no second go at that.
        goes_on = saved and self._before_stop and saved["place"][0] == self._updates and not self.watcher.summary  # type: ignore[union-attr]
        self._trainer, self._global_step = trainer, trainer.global_step
        self._start(pl_module, next(iter(trainer.optimizers), None), None if goes_on else saved)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._stabilizer and not self._protects:
            if (last := trainer.estimated_stepping_batches) in (-1, float("inf")):
                raise UserError("memory: the Stabilizer needs the length of the task. Give the Trainer max_steps.")
            with self.precision():
                self._protect(max(1, int(last) - trainer.global_step))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Once an update: the replayed rows' gradient is clipped with that of its batches."""
        if self._stabilizer and not trainer.fit_loop._should_accumulate():
            with self.precision():
                loss = self._stabilizer.replay_loss()
            if loss.requires_grad:
                (trainer.scaler.scale(loss) if trainer.scaler else loss).backward()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if trainer.global_step != self._global_step:  # else gradients are still accumulating
            self._global_step = trainer.global_step
            ends_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
            is_last = ends_epochs or trainer.global_step == trainer.max_steps
            if self._count_update(self._examples_in_update(batch), is_last):
                trainer.should_stop = True
        self.on_train_epoch_end(trainer)

    def _examples_in_update(self, batch: Any) -> int | None:
        """None if the batch has no tensor that shows its size."""
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        if not tensors or not len(tensors[0]):
            return None
        return len(tensors[0]) * self._trainer.accumulate_grad_batches * self._trainer.world_size

    def on_train_epoch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Wherever another callback may have stopped the fit, and a last checkpoint follows."""
        if self.watcher and trainer.should_stop and trainer.fit_loop._can_stop_early:
            self._load_served()

    on_validation_end = on_train_epoch_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.watcher:
            checkpoint.setdefault(KEY, {})[self._place_in(trainer)] = self._state()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(KEY, {}).get(self._place_in(trainer), {}) if checkpoint["global_step"] else None

    def _place_in(self, trainer: Trainer) -> int:
        return [own for own in _callbacks(trainer) if isinstance(own, WatcherCallback)].index(self)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The hooks that begin a validation may swap in averaged weights. Whatever they do is undone, in place of the
        hooks that end one, which would expect its results."""
        trainer, module = self._trainer, self._trainer.lightning_module
        timers = ProgressBar | ThroughputMonitor | Timer | WatcherCallback
        callbacks = [own for own in _callbacks(trainer) if not isinstance(own, timers)]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        with (
            torch.no_grad(),
            preserve_state(module, [*callbacks, *trainer.optimizers, *groups, trainer.state]) as writes,
        ):
            trainer.state.stage = RunningStage.VALIDATING
            with writes, leaving_randomness_alone():
                if type(module).on_validation_model_eval is not LightningModule.on_validation_model_eval:
                    module.on_validation_model_eval()
                for hook in _STARTS:
                    for callback in callbacks:
                        getattr(callback, hook)(trainer, module)
                    getattr(module, hook)()
            yield

    def precision(self) -> AbstractContextManager:
        return self._trainer.precision_plugin.forward_context()

    def prepare(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        return self._trainer.strategy.batch_to_device(self._trainer.lightning_module._on_before_batch_transfer(batch))

    def show(self, figures: dict[str, float]) -> None:
        named = {f"mindgap/{name}": value for name, value in figures.items()}
        for logger in self._trainer.loggers:
            logger.log_metrics(named, step=self._trainer.global_step)
        self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in named.items()})
        self._trainer.progress_bar_metrics.update({n: value for n, value in figures.items() if n.startswith("drop/")})

    def _as_batches(self, source: Any, for_training: bool) -> Any:
        """Test sets are prepared at each look."""
        if not for_training:
            return source
        with self.evaluating():
            given = given_batches(source, self._trainer.lightning_module, REPLAY_ROWS)
            return [batch if isinstance(batch, Sampled) else self.prepare(batch) for batch in given]


def _callbacks(trainer: Any) -> list[Callback]:
    return trainer.callbacks
