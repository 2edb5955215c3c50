"""Measuring and closing the stability gap in a user's own LightningModule."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, StochasticWeightAveraging, ThroughputMonitor, Timer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.states import RunningStage
from torch.utils._pytree import tree_leaves

from mindgap.loops.callbacks.base import TrainerCallbackBase
from mindgap.loops.evaluation.batches import SampledBatch
from mindgap.loops.evaluation.test_sets import raw_batches
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.replay_buffer import MEMORY_CHUNK_SIZE
from mindgap.methods.calls import device_of
from mindgap.methods.protect.protections import trained_batch_norms
from mindgap.metrics.search import UNSEEN_UPDATES
from mindgap.models.eval_mode import preserve_state
from mindgap.models.shards import reshard
from mindgap.support.errors import UserError
from mindgap.training.random_state import preserve_random_state

CHECKPOINT_KEY = "mindgap"


class LightningAdapter(TrainerAdapter):
    """Evaluates as `trainer.validate` would. The callback sets `trainer` at the start of each fit."""

    trainer: Trainer

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the hooks that start a validation, since they may swap in averaged weights, and undo them afterwards.

        The hooks that end a validation cannot do the undoing, because they would expect its results.
        """
        trainer = self.trainer
        module = trainer.lightning_module
        skipped_types = ProgressBar | ThroughputMonitor | Timer | WatcherCallback
        callbacks = [callback for callback in _callbacks(trainer) if not isinstance(callback, skipped_types)]
        param_groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        objects_to_restore = [*callbacks, *trainer.optimizers, *param_groups, trainer.state]
        with torch.no_grad(), preserve_state(module, objects_to_restore) as undoable_writes:
            trainer.state.stage = RunningStage.VALIDATING
            with undoable_writes, preserve_random_state():
                if type(module).on_validation_model_eval is not LightningModule.on_validation_model_eval:
                    module.on_validation_model_eval()
                for hook in ("on_validation_start", "on_validation_epoch_start"):
                    for callback in callbacks:
                        getattr(callback, hook)(trainer, module)
                    getattr(module, hook)()
            yield

    def precision(self) -> AbstractContextManager:
        """Return the trainer's context for a forward pass, such as autocast."""
        return self.trainer.precision_plugin.forward_context()

    def prepare_batch(self, batch: Any) -> Any:
        """Convert a batch to the trainer's precision, and move it to the device through the module's transfer hooks."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch)
        return self.trainer.strategy.batch_to_device(batch)

    def prepare_memory(self, source: Any) -> Any:
        """Return a memory's batches after the transfer hooks, which run as they would in a validation."""
        with self.evaluating():
            batches = raw_batches(source, self.trainer.lightning_module, MEMORY_CHUNK_SIZE)
            return [batch if isinstance(batch, SampledBatch) else self.prepare_batch(batch) for batch in batches]

    def log(self, values: dict[str, float]) -> None:
        """Send the values to the loggers and to `callback_metrics`, and show the drops in the progress bar."""
        trainer = self.trainer
        prefixed = {f"mindgap/{name}": value for name, value in values.items()}
        for logger in trainer.loggers:
            logger.log_metrics(prefixed, step=trainer.global_step)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in prefixed.items()})
        trainer.progress_bar_metrics.update({name: value for name, value in values.items() if name.startswith("drop/")})


class WatcherCallback(TrainerCallbackBase, Callback):
    """A Lightning callback that measures the stability gap with a `Watcher`, and closes it if you give a `memory`.

    Each `fit` is one task, unless `switches` says otherwise. Once every task has ended, `folder` holds a run for
    `mindgap report` and `mindgap check`. Each evaluation is also logged, under `mindgap/`.

    The module's `forward` has to return its scores. An evaluation uses the trainer's precision and batch transfer
    hooks. It also runs the hooks that start a validation, where `WeightAveraging` swaps its weights in, and undoes
    them afterwards. Several fits need `strategy="ddp"` rather than `"ddp_spawn"`, and a `memory` needs automatic
    optimization without DeepSpeed.

    With a `memory`, the served (averaged) weights go into the model after the last update, so the trainer's last
    checkpoint is the model that was evaluated. Earlier checkpoints hold the live weights. The callback resumes from any
    of them, and stores its state there, including the memory's examples.

    Args:
        test_sets: One test set for each task, in a list or in a mapping from the tasks' names. A test set is one batch
            of any length, a list of batches or a DataLoader. A batch is `(inputs, labels)`, `(*inputs, labels)` or a
            mapping with `labels`.
        folder: Where to write the run. An earlier Watcher's run there is moved to `superseded/`.
        switches: The updates after which a task ends, counted over all of the trainer's runs. `[0]` says that the model
            already knows the first task, and `[0, 0]` the first two.
        memory: For each task but the last, a few hundred of its training examples, in any form that a test set may
            have. Or "self", for text that a language model generates before each task with `sample_memory`. A
            `Stabilizer` then replays and protects them in every update. Without a memory, the callback only watches.
        stabilizer: Keyword arguments for that `Stabilizer`, such as `{"replay_size": 32}`.
        name: The method's name in reports. The default is "stabilized" with a memory, and "custom" without.
        seed: The seed that you trained with. It is only recorded. Reports pool runs that differ only in their seed.
        config: Your settings, such as `{"lr": 0.1}`. They are only recorded, and reports tell runs apart by them.
        every: Evaluate after every so many updates.
        dense: Also evaluate after each of the first `dense` updates that follow a task switch. The default is 10, or
            20 without the search.
        search: Whether to also evaluate wherever an earlier task's accuracy reaches a new low. It is on by default,
            unless you give `dense`.
        search_budget: The most work that the search may add, as a multiple of the work of training, or None for no
            limit.
        served: The module that you predict with, if that is not the one that trains. It cannot go with a `memory`.
        metrics: torchmetrics objects by name. They get `(outputs, targets)`, which then need not be classes. Where a
            metric does not know which direction is better, give `(metric, "higher")` or `(metric, "lower")`.
        predict: A function `predict(model, batch)` that returns `(outputs, targets)`, in place of the model's own call.
        task_names: A name for each task, if `test_sets` is a list.
        class_names: A name for each class, in a list or in a mapping by number such as a model's `id2label`.
        max_drop: Limits on how much an earlier task may worsen after a switch, such as `{"accuracy": 5, "loss": 0.2}`.
            The built-in accuracy is in percent. Exceeding a limit stops the trainer, and the run fails `mindgap check`.
        prompts: Prompts that a language model replies to before its last task and after it, for the reports.
        tokenizer: The language model's tokenizer, which `prompts` and `memory="self"` need.

    Attributes:
        watcher: The `Watcher`, or None before training has begun. `watcher.summary` has the final results.

    Raises:
        UserError: If an argument is invalid. Mistakes that depend on the model show when training starts.

    Example:
        ```python
        import lightning
        import torch
        import torch.nn.functional as F
        from torch.utils.data import DataLoader, TensorDataset

        import mindgap


        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 3)

            def forward(self, inputs):
                return self.layer(inputs)

            def training_step(self, batch):
                return F.cross_entropy(self(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)


        old_train, old_test, new_train, new_test = [(torch.randn(64, 8), torch.randint(3, (64,))) for _ in range(4)]
        # switches=[0] says that the model already knows the old task.
        callback = mindgap.WatcherCallback([old_test, new_test], "outputs/mine", switches=[0], memory=[old_train])
        trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, callbacks=[callback])
        trainer.fit(Classifier(), DataLoader(TensorDataset(*new_train), batch_size=16))
        print(callback.watcher.summary["metrics"])
        ```
    """

    _adapter_class = LightningAdapter
    _adapter: LightningAdapter
    _may_checkpoint_after_run = True  # a user may save one after a fit that was interrupted
    # The state in the checkpoint that was just loaded: None if there is none to resume from, and {} if it lacks ours.
    _loaded_state: dict[str, Any] | None = None
    # The replayed examples' gradient for each weight, while it waits for the update's first backward pass.
    _replay_gradients: dict[torch.Tensor, torch.Tensor | None] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Move this callback after those that may change the weights, and before those that save them."""

        def position(callback: Callback) -> tuple[bool, bool]:
            return isinstance(callback, Checkpoint), isinstance(callback, WatcherCallback)

        trainer.callbacks = sorted(_callbacks(trainer), key=position)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start watching this fit, and resume from the checkpoint if one was loaded."""
        self._require_supported_trainer(trainer, pl_module)
        saved_state = self._take_state_to_resume()
        self._adapter.trainer = trainer
        self._last_global_step = trainer.global_step
        self._start_run(pl_module, next(iter(trainer.optimizers), None), saved_state)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Give the Stabilizer its memory before each task, and replay it before each update.

        Replay has to come before DDP's forward pass, so that DDP averages its gradient together with the batches'.
        """
        if not self._stabilizer:
            return
        if not self._is_protecting:
            total_steps = trainer.estimated_stepping_batches
            if total_steps in (-1, float("inf")):
                raise UserError("memory: the Stabilizer needs the length of the task. Give the Trainer max_steps.")
            with self._adapter.precision():
                self._start_protecting(updates_left_in_run=max(1, int(total_steps) - trainer.global_step))
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._compute_replay_gradients(trainer, pl_module)

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """Replay again if the optimizer asks for a second gradient within one update, as L-BFGS does."""
        if self._stabilizer and self._replay_gradients is None:
            self._compute_replay_gradients(trainer, pl_module)

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        """Let the update's gradients start from the replayed examples', so that all are averaged and clipped as one."""
        for weight, gradient in (self._replay_gradients or {}).items():
            weight.grad = gradient
        self._replay_gradients = None

    def _compute_replay_gradients(self, trainer: Trainer, module: LightningModule) -> None:
        """Compute the gradients of the replay loss, and put them aside, because Lightning has yet to clear its own."""
        assert self._stabilizer is not None
        module.zero_grad()
        with self._adapter.precision():
            loss = self._stabilizer.replay_loss()
        if loss.requires_grad:
            (trainer.scaler.scale(loss) if trainer.scaler else loss).backward()
        reshard(module)
        self._replay_gradients = {weight: weight.grad for weight in module.parameters() if weight.requires_grad}
        module.zero_grad()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        """Count an update unless gradients are still accumulating, and stop the fit if `max_drop` is exceeded."""
        optimizer_steps = trainer.global_step - self._last_global_step
        if optimizer_steps > len(trainer.optimizers):  # possible with manual optimization
            assert self.watcher is not None
            self.watcher.add_note(UNSEEN_UPDATES)
        if optimizer_steps:
            self._last_global_step = trainer.global_step
            ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
            is_last_of_run = ends_last_epoch or trainer.global_step == trainer.max_steps
            should_stop = self._count_update(_examples_in_update(trainer, batch), is_last_of_run)
            if should_stop:
                trainer.should_stop = True
        self._load_served_weights_if_stopping(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Prepare for the last checkpoint, if another callback has stopped the fit."""
        self._load_served_weights_if_stopping(trainer)

    def on_validation_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Prepare for the last checkpoint, if another callback has stopped the fit."""
        self._load_served_weights_if_stopping(trainer)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """End the task, and write the results if it was the last."""
        self._end_run()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Move the Stabilizer's served module to wherever Lightning has just moved the model, which is the CPU."""
        if self._stabilizer:
            self._stabilizer.served.to(device_of(pl_module))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Add this callback's state to the checkpoint."""
        if self.watcher:
            # `EarlyStopping` decides after this callback's other hooks. The checkpoint's `state_dict` shares its
            # tensors with the model, so it still gets the served weights.
            self._load_served_weights_if_stopping(trainer)
            checkpoint.setdefault(CHECKPOINT_KEY, {})[self._index_among_watchers(trainer)] = self._checkpoint_state()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Keep this callback's state from the checkpoint until training starts."""
        self._loaded_state = None
        if checkpoint["global_step"]:
            self._loaded_state = checkpoint.get(CHECKPOINT_KEY, {}).get(self._index_among_watchers(trainer), {})

    def _require_supported_trainer(self, trainer: Trainer, module: LightningModule) -> None:
        """Raise if the trainer's strategy would lose the Watcher between fits, or if it cannot replay a memory."""
        if self._progress.needs_several_runs and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
            raise UserError(
                "This strategy starts new processes for each fit, so the Watcher would forget its earlier tasks. "
                "Use strategy='ddp', or one fit with `switches`."
            )
        can_replay = module.automatic_optimization and not isinstance(trainer.strategy, DeepSpeedStrategy)
        if self._memory is not None and not can_replay:
            raise UserError(
                "memory: needs automatic optimization without DeepSpeed. Use a Stabilizer in training_step."
            )
        has_swa = any(isinstance(callback, StochasticWeightAveraging) for callback in _callbacks(trainer))
        freezes_statistics = (
            self._memory is not None and self._stabilizer_settings.get("frozen_statistics") is not False
        )
        if has_swa and freezes_statistics and trained_batch_norms(module):
            raise UserError(
                "StochasticWeightAveraging clears BatchNorm's statistics, which the Stabilizer keeps frozen. Leave it "
                "out, since the Stabilizer averages the weights too, or give stabilizer={'frozen_statistics': False}."
            )

    def _take_state_to_resume(self) -> dict[str, Any] | None:
        """Return the loaded checkpoint's state if this fit has to resume from it, and forget that state."""
        state = self._loaded_state
        self._loaded_state = None
        if state == {} and not self.watcher:
            raise UserError(
                "This checkpoint was saved without the callback, which would miss the steps before it. "
                "To start watching from its weights, use load_from_checkpoint in place of ckpt_path."
            )
        if state and self._state_before_run_end and self.watcher and not self.watcher.summary:
            saved_updates, _, _ = state["place"]
            if saved_updates == self._progress.updates:
                # The checkpoint is from the end of the previous fit. This fit is the next task, and not more of that.
                return None
        return state

    def _load_served_weights_if_stopping(self, trainer: Trainer) -> None:
        """Put the served weights into the model if the fit is about to stop early, since a last checkpoint follows."""
        if self.watcher and trainer.should_stop and trainer.fit_loop._can_stop_early:
            self._load_served_weights()

    def _index_among_watchers(self, trainer: Trainer) -> int:
        """Return this callback's position among the trainer's WatcherCallbacks, which is its key in a checkpoint."""
        return [callback for callback in _callbacks(trainer) if isinstance(callback, WatcherCallback)].index(self)


def _examples_in_update(trainer: Trainer, batch: Any) -> int | None:
    """Return the examples in one update over all processes, or None if no tensor in the batch shows its size."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if not tensors or not len(tensors[0]):
        return None
    return len(tensors[0]) * trainer.accumulate_grad_batches * trainer.world_size


def _callbacks(trainer: Any) -> list[Callback]:
    """Return `trainer.callbacks`, which Lightning does not declare to type checkers."""
    return trainer.callbacks
