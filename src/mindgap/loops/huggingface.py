"""Watching the gap, and closing it, under Hugging Face's `Trainer`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from mindgap.loops.batches import Source, batches_of
from mindgap.loops.follower import Follower
from mindgap.loops.outputs import scores_and_labels
from mindgap.loops.stabilizer import REPLAY_ROWS, Stabilizer
from mindgap.methods.calls import ModelBatch
from mindgap.support.errors import UserError

try:
    from transformers import TrainerCallback
except ImportError:  # it is optional, and `from mindgap import *` comes here
    TrainerCallback = object


class TrainerWatcher(Follower, TrainerCallback):
    """A `Watcher` as a callback of `transformers.Trainer`. Each `train()` is one task.

    Args:
        test_sets: for each task, a data set as the Trainer takes it, or batches as a `Watcher` takes them.
        switches: the updates after which further tasks end. `[0]` says that the model already knows the first task.
        memory: for each task but the last, some of its training rows, in the same forms. With it, a `Stabilizer`
            replays and protects them, and `served` is the module to predict with.
        stabilizer: that one's settings, such as `{"replay_size": 32}`.
        options: go to the `Watcher`.
    """

    def __init__(
        self,
        test_sets: Sequence[Source],
        folder: str | Path,
        *,
        switches: Sequence[int] = (),
        memory: Sequence[Source] | None = None,
        stabilizer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        named = {} if memory is None else {"name": "stabilized"}
        super().__init__(test_sets, folder, switches=switches, **named | options)
        if memory is None and stabilizer is not None:
            raise UserError("stabilizer: has no use without a memory.")
        tasks = len(test_sets)
        if memory is not None and (not isinstance(memory, list | tuple) or len(memory) not in (tasks - 1, tasks)):
            raise UserError(f"memory: give a list of {tasks - 1}, with rows of each task but the last.")
        self._memory, self._settings = memory, stabilizer or {}
        self._stabilizer: Stabilizer | None = None

    @property
    def served(self) -> nn.Module | None:
        """The module to predict with, once training has begun."""
        if self._stabilizer:
            return self._stabilizer.served
        return self.watcher.model if self.watcher else None

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Optimizer, **others: Any
    ) -> None:
        if state.global_step:
            raise UserError("A TrainerWatcher cannot resume from a checkpoint: it would miss the task's first steps.")
        self._as_batches = partial(_as_batches, like=others["train_dataloader"])
        if self.watcher is None:
            size = args.per_device_eval_batch_size
            self._test_sets = [self._as_batches(test_set, size) for test_set in self._test_sets]
        if self._memory is not None:
            if args.deepspeed or args.fsdp:
                raise UserError("A Stabilizer needs whole weights and gradients, which DeepSpeed and FSDP split up.")
            self._attach_stabilizer(model, optimizer)
        self._start(model)
        self._task_started, self._scale = -1, _LossScale()

    def on_step_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Optimizer, **_: Any
    ) -> None:
        """Once an update, before its batches: the replayed rows' gradient is accumulated and clipped with theirs."""
        if self._stabilizer is None or self._memory is None:
            return
        if self._task_started != self._tasks_ended:
            earlier = [
                self._as_batches(rows, args.per_device_train_batch_size) for rows in self._memory[: self._tasks_ended]
            ]
            batches = [batch for rows in earlier for batch in batches_of(rows, model, rows=REPLAY_ROWS)]
            to_switches = [switch - self._updates for switch in self._switches if switch > self._updates]
            self._stabilizer.start_task(batches or None, steps=min([state.max_steps - state.global_step, *to_switches]))
            self._task_started = self._tasks_ended
        self._replay(model, optimizer)
        if args.gradient_accumulation_steps > 1:
            self._scale.observe(model)

    def on_substep_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Optimizer, **_: Any
    ) -> None:
        """Another batch follows in this update. If each weighs as a whole one, so must its replayed rows."""
        if self._scale.sums_means:
            self._replay(model, optimizer)

    def _replay(self, model: nn.Module, optimizer: Optimizer) -> None:
        assert self._stabilizer is not None
        model.train()  # the Trainer does so only later, and may have just evaluated
        if (loss := self._stabilizer.replay_loss()).requires_grad:
            scaler = getattr(optimizer, "scaler", None)  # under fp16, the Trainer unscales all gradients alike
            (scaler.scale(loss) if scaler else loss).backward()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._count_update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()
        if self._stabilizer:
            self._stabilizer.remove()

    def _attach_stabilizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Each `train()` may bring another optimizer. The served weights carry over."""
        if earlier := self._stabilizer:
            earlier.remove()
        self._stabilizer = Stabilizer(model, optimizer, **self._settings)
        if earlier:
            with suppress(UserError):  # other weights are trained now, so the average starts from the live ones
                self._stabilizer.load_state_dict(earlier.state_dict())
        self._options["served"] = self._stabilizer.served
        if self.watcher:
            self.watcher.served = self._stabilizer.served


class _LossScale:
    """Whether an update's loss is the sum of its batches' means, and not the mean over all their rows.

    The Trainer leaves the dividing to any model that takes `num_items_in_batch`, and many, such as BERT, ignore it."""

    sums_means: bool | None = None

    def observe(self, model: nn.Module) -> None:
        """Find out from the next forward pass."""

        @torch.no_grad()
        def compare(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            hook.remove()
            loss, total = output.get("loss") if isinstance(output, Mapping) else None, kwargs.get("num_items_in_batch")
            if loss is not None and total is not None and "labels" in kwargs:
                scores, labels = scores_and_labels(model, ModelBatch(args, kwargs, kwargs["labels"]), output)
                mean = F.cross_entropy(scores.float(), labels)
                self.sums_means = bool((loss - mean).abs() < (loss - mean * len(labels) / total).abs())

        if self.sums_means is None:
            self.sums_means = False
            hook = model.register_forward_hook(compare, with_kwargs=True)


def _as_batches(source: Any, size: int, like: DataLoader) -> Source:
    """A data set of rows is collated as the training rows are."""
    if not _holds_rows(source):
        return source
    # The Trainer drops unused columns from a `datasets` table itself, and from other rows in its collator.
    columns = getattr(like.dataset, "column_names", None)
    if columns is None:
        return DataLoader(source, size, collate_fn=like.collate_fn)
    return DataLoader(source, size, collate_fn=lambda rows: like.collate_fn([_only(columns, row) for row in rows]))


def _only(columns: Sequence[str], row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key in columns}


def _holds_rows(source: Any) -> bool:
    if isinstance(source, DataLoader | Mapping):
        return False
    if isinstance(source, Dataset) or hasattr(source, "column_names"):
        return True
    with suppress(TypeError, IndexError):
        if isinstance(first := source[0], Mapping):
            labels = next((first[key] for key in ("labels", "label", "label_ids") if key in first), 0)
            return np.ndim(first["input_ids"]) == 1 if "input_ids" in first else np.ndim(labels) == 0
    return False
