"""Watching the gap, and closing it, under Hugging Face's `Trainer` and those built on it, such as trl's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.loops.callbacks.base import TrainerCallbackBase
from mindgap.loops.callbacks.hf_utils import as_batches, weight_of_new_rows
from mindgap.loops.distributed import from_all
from mindgap.methods.calls import innermost
from mindgap.models.eval_mode import preserve_state
from mindgap.models.shards import gathered
from mindgap.store.tensors import load_tensors, save_tensors
from mindgap.support.errors import UserError

try:
    from transformers import TrainerCallback
except ImportError:  # it is optional, and `from mindgap import *` comes here
    TrainerCallback = object


class TrainerWatcher(TrainerCallbackBase, TrainerCallback):
    """A `Watcher` as a callback of `transformers.Trainer`. Each `train()` is one task.

    Test sets and memories may also be data sets as the trainer takes them."""

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **others: Any) -> None:
        self._trainer, checkpoint = _calling_trainer()
        if self._memory is not None and self._trainer.is_deepspeed_enabled:
            raise UserError("A Stabilizer needs the optimizer's own weights, which DeepSpeed splits up. Use FSDP2.")
        handler = self._trainer.callback_handler  # the others may change the weights, so they go first
        handler.callbacks = sorted(handler.callbacks, key=lambda own: isinstance(own, TrainerWatcher))
        saved = None
        if checkpoint and state.global_step:
            if not (path := self._file_in(checkpoint)).exists():
                raise UserError(
                    f"{checkpoint} lacks {path.name}, so the steps before it would be missed. Resume from another."
                )
            saved = load_tensors(path)
            if not torch.allclose(saved["sums"], _sums(model), rtol=1e-9):
                raise UserError(
                    f"The trainer has not loaded all the weights of {checkpoint}, so this is another run. "
                    "Load the model from there with from_pretrained, and then resume."
                )
        self._options.setdefault("tokenizer", others.get("processing_class"))
        self._start(model, optimizer, saved)
        if self._stabilizer:
            self._weight = weight_of_new_rows(self._trainer, others["train_dataloader"])

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        """Once an update, before its batches: the replayed rows' gradient is accumulated and clipped with theirs."""
        if self._stabilizer:
            self._protect(state.max_steps - state.global_step)
            model.train()  # the Trainer does so only later, and may have just evaluated
            if (loss := self._stabilizer.replay_loss()).requires_grad:
                loss = loss * self._weight(self._trainer.current_gradient_accumulation_steps)
                scaler = getattr(optimizer, "scaler", None)  # under fp16, the Trainer unscales all gradients alike
                (scaler.scale(loss) if scaler else loss).backward()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        examples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if self._count_update(examples, is_last=state.global_step >= state.max_steps):
            control.should_training_stop = True
        self.on_evaluate(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Wherever another callback may have stopped the run, and a last checkpoint follows."""
        if self.watcher and control.should_training_stop:
            self._load_served()

    on_epoch_end = on_evaluate

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = self._state() | {"sums": _sums(self._trainer.model)}
        folder = Path(self._trainer._get_output_dir(self._trainer._trial))
        if args.should_save and (checkpoint := folder / f"checkpoint-{state.global_step}").is_dir():
            save_tensors(self._file_in(checkpoint), saved, private=True)
        from_all(None)  # no process may resume from it before it is there

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._is_schedule_free:  # as `predict` would, and `save_model` would not
            self._trainer.optimizer.eval()
        self._stop()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if not self._is_schedule_free:
            yield
            return
        optimizer: Any = innermost(self._trainer.optimizer)
        with torch.no_grad(), preserve_state(self._trainer.model, [optimizer, *optimizer.param_groups]) as writes:
            with writes:
                optimizer.eval()
            yield

    def show(self, figures: dict[str, float]) -> None:
        from transformers import Trainer

        trainer = self._trainer
        due = trainer.control.should_log  # logging clears it, and the Trainer's own line would be lost
        # A subclass's `log` would add its running means to this line, and take them from its own.
        Trainer.log(trainer, {f"mindgap/{name}": value for name, value in figures.items()})
        trainer.control.should_log = due

    @property
    def _is_schedule_free(self) -> bool:
        return not self._trainer.is_deepspeed_enabled and callable(
            getattr(innermost(self._trainer.optimizer), "eval", None)
        )

    def _file_in(self, checkpoint: str | Path) -> Path:
        place = [own for own in self._trainer.callback_handler.callbacks if isinstance(own, TrainerWatcher)].index(self)
        return Path(checkpoint) / (f"mindgap-{place + 1}.pt" if place else "mindgap.pt")

    def _as_batches(self, source: Any, for_training: bool) -> Any:
        args = self._trainer.args
        return as_batches(
            self._trainer, source, args.per_device_train_batch_size if for_training else args.per_device_eval_batch_size
        )


def _sums(model: nn.Module) -> Tensor:
    trained = (gathered(weight).cpu() for weight in model.parameters() if weight.requires_grad)
    return torch.stack([weight.sum(dtype=torch.float64) for weight in trained]).sum()


def _calling_trainer() -> tuple[Any, str | None]:
    """The trainer, and the checkpoint that it resumes from. It passes neither to its callbacks."""
    from transformers import Trainer

    for frame, _ in walk_stack(sys._getframe()):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
    raise UserError("A TrainerWatcher is a callback of transformers' Trainer. In another loop, use a Watcher.")
