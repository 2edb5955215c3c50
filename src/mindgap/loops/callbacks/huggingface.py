"""Measuring and closing the stability gap under Hugging Face's `Trainer` and its subclasses, such as trl's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.loops.callbacks import hf_utils
from mindgap.loops.callbacks.base import TrainerCallbackBase
from mindgap.loops.distributed import wait_for_all
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.optimizer_checks import is_schedule_free
from mindgap.methods.calls import unwrap_optimizer
from mindgap.models.eval_mode import preserve_state
from mindgap.models.shards import gather_full_tensor
from mindgap.store.tensors import load_tensors, save_tensors
from mindgap.support.errors import UserError

try:
    from transformers import TrainerCallback
except ImportError:  # transformers is optional, and `from mindgap import *` imports this module
    TrainerCallback = object


class HuggingFaceAdapter(TrainerAdapter):
    """Prepares data, evaluates and logs as the Trainer does. The callback sets `trainer` at the start of each run."""

    trainer: Any

    @property
    def has_schedule_free_optimizer(self) -> bool:
        """Whether the optimizer keeps the weights to evaluate, and swaps them into the model on `eval()`."""
        return not hf_utils.uses_deepspeed(self.trainer) and is_schedule_free(unwrap_optimizer(self.trainer.optimizer))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Swap in a schedule-free optimizer's averaged weights, and undo that exactly afterwards."""
        if not self.has_schedule_free_optimizer:
            yield
            return
        optimizer: Any = unwrap_optimizer(self.trainer.optimizer)
        objects_to_restore = [optimizer, *optimizer.param_groups]
        with torch.no_grad(), preserve_state(self.trainer.model, objects_to_restore) as undoable_writes:
            with undoable_writes:
                optimizer.eval()
            yield

    def prepare_test_set(self, source: Any) -> Any:
        """Return a test set as batches. A data set of examples gets the trainer's batch size for evaluation."""
        return hf_utils.batch_like_trainer(self.trainer, source, self.trainer.args.per_device_eval_batch_size)

    def prepare_memory(self, source: Any) -> Any:
        """Return a memory as batches. A data set of examples gets the trainer's batch size for training."""
        return hf_utils.batch_like_trainer(self.trainer, source, self.trainer.args.per_device_train_batch_size)

    def log(self, values: dict[str, float]) -> None:
        """Add the values to the trainer's logs, under `mindgap/`."""
        hf_utils.log_separately(self.trainer, {f"mindgap/{name}": value for name, value in values.items()})


class TrainerWatcher(TrainerCallbackBase, TrainerCallback):
    """A callback for Hugging Face's `Trainer` that measures the stability gap, and closes it if you give a `memory`.

    It also works with subclasses, such as trl's `SFTTrainer`. Each `train()` is one task, unless `switches` says
    otherwise. To fine-tune a pretrained model, give an old and a new test set with `switches=[0]`. Once every task has
    ended, `folder` holds a run for `mindgap report` and `mindgap check`. Each evaluation is also logged, under
    `mindgap/`.

    With a `memory`, the served weights (a moving average, except for a language model) go into the model after the last
    update, so what the trainer saves at its end is the model that was evaluated. Earlier checkpoints hold the live
    weights. The callback resumes from any of them through the file `mindgap.pt`, which includes the memory's examples.
    DeepSpeed can be watched below stage 3, but does not work with a `memory`.

    Args:
        test_sets: One test set for each task, in a list or in a mapping from the tasks' names. A test set is a data set
            in the form that the trainer takes, which under `SFTTrainer` includes plain texts and chats. Under trl's
            other trainers, give plain texts. It is read in batches of `per_device_eval_batch_size`, so raise that for
            faster evaluations. Ready-made batches work too, as for a `Watcher`.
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
        tokenizer: The language model's tokenizer, which `prompts` and `memory="self"` need. The default is the
            trainer's `processing_class`.

    Attributes:
        watcher: The `Watcher`, or None before training has begun. `watcher.summary` has the final results.

    Raises:
        UserError: If an argument is invalid. Mistakes that depend on the model show when training starts.

    Example:
        ```python
        import torch
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

        import mindgap

        config = BertConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        model = BertForSequenceClassification(config)  # stands in for your pretrained model
        old_train, old_test, new_train, new_test = [
            [{"input_ids": torch.randint(1, 20, (6,)), "labels": index % 2} for index in range(16)] for _ in range(4)
        ]

        # switches=[0] says that the model already knows the old task.
        watch = mindgap.TrainerWatcher([old_test, new_test], "outputs/mine", switches=[0], memory=[old_train])
        arguments = TrainingArguments("outputs/trainer", max_steps=4, use_cpu=True, report_to="none")
        Trainer(model, arguments, train_dataset=new_train, callbacks=[watch]).train()
        print(watch.watcher.summary["metrics"])
        ```
    """

    _adapter_class = HuggingFaceAdapter
    _adapter: HuggingFaceAdapter

    def on_train_begin(
        self,
        args: Any,
        state: Any,
        control: Any,
        *,
        model: Any,
        optimizer: Any,
        processing_class: Any = None,
        train_dataloader: Any = None,
        **_: Any,
    ) -> None:
        """Start watching this run, and resume from the trainer's checkpoint if it does."""
        trainer, checkpoint = hf_utils.find_calling_trainer()
        self._adapter.trainer = trainer
        if self._memory is not None and hf_utils.uses_deepspeed(trainer):
            raise UserError("A Stabilizer needs the optimizer's own weights, which DeepSpeed splits up. Use FSDP2.")
        hf_utils.move_callbacks_to_end(trainer, TrainerWatcher)  # the others may change the weights
        saved_state = self._read_saved_state(checkpoint, model) if checkpoint and state.global_step else None
        if self._tokenizer is None:
            self._tokenizer = processing_class
        self._start_run(model, optimizer, saved_state)
        if self._stabilizer:
            self._loss_scaling = hf_utils.measure_loss_scaling(trainer, train_dataloader)

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        """Compute the replay gradient before an update's batches, so that it is accumulated and clipped with theirs."""
        if not self._stabilizer:
            return
        self._start_protecting(updates_left_in_run=state.max_steps - state.global_step)
        model.train()  # the Trainer does so only later, and may have just evaluated
        loss = self._stabilizer.replay_loss()
        if loss.requires_grad:
            # The replayed examples get as much weight as the trainer gives the new ones.
            loss = loss * self._loss_scaling.weight(hf_utils.batches_in_current_update(self._adapter.trainer))
            scaler = getattr(optimizer, "scaler", None)  # under fp16, the Trainer unscales all gradients alike
            (scaler.scale(loss) if scaler else loss).backward()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Count the update, and stop the trainer if `max_drop` is exceeded."""
        examples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        should_stop = self._count_update(examples, is_last_of_run=state.global_step >= state.max_steps)
        if should_stop:
            control.should_training_stop = True
        self._load_served_weights_if_stopping(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Prepare for the last checkpoint, if another callback has stopped the run."""
        self._load_served_weights_if_stopping(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Prepare for the last checkpoint, if another callback has stopped the run."""
        self._load_served_weights_if_stopping(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Add this callback's state to the checkpoint that the trainer has just written."""
        trainer = self._adapter.trainer
        # Every process has to take part in gathering the state, although only one writes it.
        saved_state = self._checkpoint_state() | {"sums": _weight_checksum(trainer.model)}
        checkpoint = hf_utils.checkpoint_folder(trainer, state.global_step)
        if args.should_save and checkpoint.is_dir():
            save_tensors(self._state_file(checkpoint), saved_state, private=True)
        wait_for_all()  # no process may resume from the file before it is there

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """End the task, and write the results if it was the last."""
        if self._adapter.has_schedule_free_optimizer:
            # The evaluated weights go into the model. The trainer's `predict` does this, but its `save_model` does not.
            self._adapter.trainer.optimizer.eval()
        self._end_run()

    def _load_served_weights_if_stopping(self, control: Any) -> None:
        """Put the served weights into the model if the run is about to stop, since a last checkpoint follows."""
        if self.watcher and control.should_training_stop:
            self._load_served_weights()

    def _read_saved_state(self, checkpoint: str, model: nn.Module) -> dict[str, Any]:
        """Return this callback's state in a checkpoint. Raise if it is missing, or if the model has other weights."""
        path = self._state_file(checkpoint)
        if not path.exists():
            raise UserError(
                f"{checkpoint} lacks {path.name}, so the steps before it would be missed. "
                "Resume from a checkpoint that was saved with this callback."
            )
        saved_state = load_tensors(path)
        if not torch.allclose(saved_state["sums"], _weight_checksum(model), rtol=1e-9):
            raise UserError(
                f"The trainer has not loaded all the weights of {checkpoint}, so it would not continue the same run. "
                "Load the model from there with from_pretrained, and then resume."
            )
        return saved_state

    def _state_file(self, checkpoint: str | Path) -> Path:
        """Return this callback's file in a checkpoint: mindgap.pt, or mindgap-2.pt for a trainer's second one."""
        index = hf_utils.callbacks_of_type(self._adapter.trainer, TrainerWatcher).index(self)
        return Path(checkpoint) / (f"mindgap-{index + 1}.pt" if index else "mindgap.pt")


def _weight_checksum(model: nn.Module) -> Tensor:
    """Return the sum of all trainable weights, in float64."""
    weights = (gather_full_tensor(weight).cpu() for weight in model.parameters() if weight.requires_grad)
    return torch.stack([weight.sum(dtype=torch.float64) for weight in weights]).sum()
