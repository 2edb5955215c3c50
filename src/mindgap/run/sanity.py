"""Faults that only the model and the batches together can show, found before any training."""

import copy

import numpy as np
import torch

from mindgap.support.errors import UserError
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


def require_trainable_batches(strategy: Strategy, data: TaskDataModule) -> None:
    """BatchNorm cannot train on a single value. A memory only grows, so a task's smallest batch is its first, or the
    short one that ends a single pass."""
    timeline = data.timeline
    for task, start, steps in zip(data.sequence.tasks, timeline.starts, timeline.steps, strict=True):
        ends = (np.concatenate(strategy.stream(data.context, step)) for step in (start, start + steps - 1))
        if steps and len(rows := min(ends, key=len)) == 1:
            try:
                with torch.random.fork_rng([]):
                    copy.deepcopy(strategy.model).train()(data.train.fetch(rows)[0])
            except ValueError as error:
                cause = "has one training row" if len(task.train) == 1 else "has batches of one row"
                raise UserError(
                    f"Task '{task.name}' {cause}, and the model's BatchNorm cannot train on that. "
                    "Give it more rows, a larger batch_size or rows to replay, or use freeze=true."
                ) from error
