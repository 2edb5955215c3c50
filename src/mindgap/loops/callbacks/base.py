"""What the callbacks for Lightning and Hugging Face share: driving a Watcher and a Stabilizer from a trainer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.loops.arguments import describe_watched_run, parse_test_sets
from mindgap.loops.callbacks.memory import (
    check_memory,
    check_stabilizer_settings,
    is_self_generated,
    read_task_memories,
)
from mindgap.loops.callbacks.progress import TaskProgress
from mindgap.loops.distributed import first_process_statistics, gather_from_all
from mindgap.loops.evaluation.batches import BatchSource, read_batches, unwrap_model
from mindgap.loops.evaluation.forward_adapter import Predict
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.evaluation.user_metrics import Metrics
from mindgap.loops.language import sample_memory
from mindgap.loops.stabilizer import Stabilizer, attached_stabilizer, load_matching_weights
from mindgap.loops.watcher import Watcher
from mindgap.methods.calls import ModelBatch
from mindgap.models.eval_mode import Weights
from mindgap.models.invariants import sample_weights_by_name
from mindgap.support.errors import UserError

MAX_STALE_SHARE = 0.1  # the user is told if more than this share of the final average dates from before the task


class _CallbackWatcher(Watcher):
    """A Watcher that evaluates through a trainer's adapter, and that passes on its callback's messages."""

    def __init__(self, adapter: TrainerAdapter, *args: Any, **kwargs: Any) -> None:
        self._adapter = adapter
        self._live_weights: Weights = {}
        super().__init__(*args, **kwargs)

    def remember_live_weights(self, weights: Weights) -> None:
        """Evaluate these as the live network from now on, because the model has just been given the served weights."""
        self._live_weights = weights
        self._served_samples = sample_weights_by_name(dict(self.model.named_parameters())) if weights else {}

    def _replaced_live_weights(self) -> Weights:
        """Return the remembered weights, unless the trainer has since loaded others, such as its best checkpoint."""
        if self._live_weights:
            is_unchanged = sample_weights_by_name(dict(self.model.named_parameters())) == self._served_samples
            if not all(gather_from_all(is_unchanged)):
                self._live_weights = {}
        return self._live_weights

    add_note = Watcher._add_note
    warn = Watcher._warn


class TrainerCallbackBase:
    """The part of `WatcherCallback` and `TrainerWatcher` that does not depend on the trainer.

    Those two classes document the arguments. Their hooks call these methods in each *run* of the trainer, which is one
    `fit` or `train()`:

    1. `_start_run`, once.
    2. `_start_protecting` before each update, and `_count_update` after it.
    3. `_end_run`, once.
    """

    _adapter_class: type[TrainerAdapter] = TrainerAdapter
    _may_checkpoint_after_run = False  # whether the trainer can still save a checkpoint once a run has ended

    def __init__(
        self,
        test_sets: Sequence[BatchSource] | Mapping[str, BatchSource],
        folder: str | Path,
        *,
        switches: Sequence[int] | None = None,
        memory: Sequence[BatchSource] | str | None = None,
        stabilizer: Mapping[str, Any] | None = None,
        name: str | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        every: int = 50,
        dense: int | None = None,
        search: bool | None = None,
        search_budget: float | None = 1,
        served: nn.Module | None = None,
        metrics: Metrics | None = None,
        predict: Predict | None = None,
        task_names: Sequence[str] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        max_drop: Mapping[str, float] | None = None,
        prompts: Sequence[str] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._user_test_sets, task_names = parse_test_sets(test_sets, task_names)
        if name is None:
            name = "custom" if memory is None else "stabilized"
        # The Watcher is built only when training starts, so this call is here to raise for bad arguments early.
        describe_watched_run(name, seed, config, every, dense, search, search_budget)
        self._progress = TaskProgress(switches, task_count=len(self._user_test_sets))
        if memory is None and stabilizer is not None:
            raise UserError("stabilizer: has no use without a memory. Give memory= too.")
        if memory is not None and served is not None:
            raise UserError("served: cannot be given with a memory, because the Stabilizer's module is served then.")
        check_memory(memory, self._progress.task_count)
        self._stabilizer_settings = dict(stabilizer or {})
        check_stabilizer_settings(self._stabilizer_settings)

        self._folder = folder
        self._memory = memory
        self._served_module = served
        self._tokenizer = tokenizer
        self._watcher_arguments: dict[str, Any] = {
            "name": name,
            "seed": seed,
            "config": config,
            "every": every,
            "dense": dense,
            "search": search,
            "search_budget": search_budget,
            "metrics": metrics,
            "predict": predict,
            "task_names": task_names or None,
            "class_names": class_names,
            "max_drop": max_drop,
            "prompts": prompts,
        }
        self.watcher: _CallbackWatcher | None = None
        self._adapter = self._adapter_class()
        self._prepared_test_sets: list[Any] = []  # the Watcher holds this list, and each run refills it
        self._optimizer: Optimizer | None = None
        self._stabilizer: Stabilizer | None = None
        self._is_protecting = False  # whether the Stabilizer has been told of the current task
        self._state_before_run_end: dict[str, Any] | None = None
        self._live_weights: dict[str, Tensor] | None = None  # set once the served weights have taken their place

    @property
    def served(self) -> nn.Module | None:
        """The module to predict with, or None before training has begun."""
        if self.watcher is None:
            return None
        return self.watcher.model if self.watcher.served is None else self.watcher.served

    def _start_run(self, model: nn.Module, optimizer: Optimizer | None, saved_state: Mapping[str, Any] | None) -> None:
        """Prepare for one call of the trainer's `fit` or `train`: set up the Watcher, and a Stabilizer if asked.

        `saved_state` is this callback's state from the checkpoint that training resumes from, or None.
        """
        self._optimizer = optimizer
        self._is_protecting = False
        self._state_before_run_end = None
        self._live_weights = None
        self._prepared_test_sets[:] = [
            self._adapter.prepare_test_set(self._user_test_sets[index]) for index in range(self._progress.task_count)
        ]
        if self._memory is not None:
            assert optimizer is not None
            if self._stabilizer:
                self._stabilizer.remove()
            self._stabilizer = Stabilizer(model, optimizer, **self._stabilizer_settings)
            self._served_module = self._stabilizer.served

        is_first_run = self.watcher is None
        if self.watcher is None:
            self.watcher = _CallbackWatcher(
                self._adapter,
                model,
                self._prepared_test_sets,
                self._folder,
                served=self._served_module,
                tokenizer=self._tokenizer,
                **self._watcher_arguments,
            )
        else:  # a later run may train a copy of the model, such as one loaded from a checkpoint
            self.watcher.model = model
            self.watcher.served = self._served_module
            self.watcher.remember_live_weights({})

        if saved_state:
            self._load_checkpoint_state(saved_state)
        elif is_first_run:
            for _ in range(self._progress.known_task_count):
                self._end_task()
            self._warn_if_switches_are_missing()

    def _warn_if_switches_are_missing(self) -> None:
        """Warn if the user asked to guard earlier tasks, although this first run has no earlier task to guard."""
        assert self.watcher is not None
        guards_earlier_tasks = self._memory is not None or self._watcher_arguments["max_drop"]
        task_count = self._progress.task_count
        if guards_earlier_tasks and not self._progress.switches and task_count > 1:
            self.watcher.warn(
                f"This run is task 1 of {task_count}, so no earlier test set is watched or replayed yet. "
                "If the model already knows task 1, give switches=[0]."
            )

    def _start_protecting(self, updates_left_in_run: int) -> None:
        """Start the Stabilizer's task with the memory of all earlier tasks, unless that has been done for this task."""
        if self._stabilizer and not self._is_protecting:
            steps = self._progress.updates_left_in_task(updates_left_in_run)
            self._stabilizer.start_task(self._memory_batches() or None, steps=steps)
            self._is_protecting = True

    def _memory_batches(self) -> list[ModelBatch]:
        """Return the batches to replay in the current task: newly generated text, or the ended tasks' memories."""
        assert self.watcher is not None
        assert self._memory is not None
        model = unwrap_model(self.watcher.model)
        if is_self_generated(self._memory):
            seed = self._stabilizer_settings.get("seed", 0) + self._progress.updates
            return list(read_batches(sample_memory(model, self._tokenizer, seed=seed), model))
        return read_task_memories(self._memory[: self._progress.tasks_ended], model, self._adapter)

    def _count_update(self, examples: int | None, is_last_of_run: bool) -> bool:
        """Count an update that trained on so many `examples`, and return whether `max_drop` stops the run."""
        assert self.watcher is not None
        self._progress.updates += 1
        self.watcher.step(examples)
        if self._progress.is_at_switch() and not self.watcher.stopped:
            self._end_task()
        if is_last_of_run or self.watcher.stopped:  # the trainer's last checkpoint comes next
            self._load_served_weights()
        return self.watcher.stopped is not None

    def _end_run(self) -> None:
        """Leave the served weights in the model, end the task unless it was interrupted, and detach the Stabilizer."""
        assert self.watcher is not None
        self._load_served_weights()
        if self.watcher.stopped or self._progress.stopping_ends_task():
            if self._may_checkpoint_after_run:  # resuming from that checkpoint has to continue this task
                self._state_before_run_end = self._checkpoint_state()
            self._note_if_average_is_stale()
            self._end_task()
        if self._stabilizer:
            self._stabilizer.remove()
        if self.watcher.summary is None:
            self.watcher.warn(
                f"{self._progress.tasks_ended} of {self._progress.task_count} tasks have ended, so there is no result "
                "yet. Train again for the next task, or list in `switches` the last update of each task but the last, "
                "with a 0 for each task that the model already knew."
            )

    def _note_if_average_is_stale(self) -> None:
        """Add a note if training stopped so early that the served average has not caught up with the task."""
        assert self.watcher is not None
        serves_average = bool(self._live_weights)
        if not (self._stabilizer and self._stabilizer.decay and serves_average) or self.watcher.stopped:
            return
        stale_share = self._stabilizer.decay ** self.watcher.steps[-1]
        if stale_share > MAX_STALE_SHARE:
            self.watcher.add_note(
                f"Training stopped much earlier than planned, so the served average is still {stale_share:.0%} the "
                "model before this task. Plan fewer steps, or give stabilizer={'average': False}."
            )

    def _load_served_weights(self) -> None:
        """Put the served weights into the model, so that the trainer saves the weights that were evaluated.

        This also works for a user's own Stabilizer whose module was given as `served`. With the callback's own, the
        live weights are kept, so that a run that resumes from the checkpoint gets them back.
        """
        stabilizer = attached_stabilizer(self._optimizer) if self._optimizer else None
        if stabilizer and stabilizer.served is self._served_module:
            if self._live_weights is None and stabilizer is self._stabilizer:
                assert self.watcher is not None
                self._live_weights = stabilizer.live_weights()
                live_statistics = first_process_statistics(unwrap_model(self.watcher.model))
                live_statistics = {name: tensor.clone() for name, tensor in live_statistics.items()}
                stabilizer.load_served()
                self.watcher.remember_live_weights(self._live_weights | live_statistics)
            else:
                stabilizer.load_served()

    def _end_task(self) -> None:
        assert self.watcher is not None
        self.watcher.end_task()
        self._progress.tasks_ended += 1
        self._is_protecting = False

    def _checkpoint_state(self) -> dict[str, Any]:
        """Return what to store in one of the trainer's checkpoints. The keys are part of the stored format."""
        assert self.watcher is not None
        if self._state_before_run_end:
            return self._state_before_run_end
        return {
            "place": (self._progress.updates, self._progress.tasks_ended, self._is_protecting),
            "watcher": self.watcher.state_dict(),
            "stabilizer": self._stabilizer.state_dict() if self._stabilizer else None,
            "live": self._live_weights,
        }

    def _load_checkpoint_state(self, state: Mapping[str, Any]) -> None:
        """Resume from what `_checkpoint_state` returned, after the trainer has loaded the model."""
        assert self.watcher is not None
        if bool(state["stabilizer"]) != bool(self._stabilizer):
            raise UserError("This checkpoint was saved with another `memory`. Give the callback the same one.")
        self.watcher.load_state_dict(state["watcher"])
        if self._stabilizer:
            load_matching_weights(unwrap_model(self.watcher.model), state["live"] or {})
            self._stabilizer.load_state_dict(state["stabilizer"])
        self._progress.updates, self._progress.tasks_ended, self._is_protecting = state["place"]
