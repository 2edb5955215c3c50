"""From a plan to the Lightning objects of a run."""

import copy
import random
from dataclasses import replace

import numpy as np
import torch

from mindgap.config.parts import make, strategy_arguments
from mindgap.run.network import initial_network
from mindgap.run.plan import Plan
from mindgap.support.errors import UserError
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


def assemble(plan: Plan) -> tuple[Strategy, TaskDataModule]:
    settings = plan.settings
    data = TaskDataModule(
        plan.sequence,
        plan.steps,
        batch_size=settings.batch_size,
        replay_size=settings.replay_size,
        memory_size=settings.memory_size,
        repeats=settings.repeats,
        one_pass=settings.steps == "one_pass",
        augment=settings.augment,
        seed=settings.seed,
        memory=make(settings.memory, _partial_=True),
    )
    random.seed(settings.seed)  # for plugins
    np.random.seed(settings.seed % 2**32)
    torch.manual_seed(settings.seed)
    arguments = strategy_arguments(settings)
    network = initial_network(plan, arguments["loss"].head)
    data.context = replace(data.context, classes=len(network.classes))  # a loaded model may know more than the data
    # A strategy file of the user's own need not name a class.
    module = make({"_target_": f"{Strategy.__module__}.Strategy", **settings.strategy}, _partial_=True)
    strategy = module(network, **arguments)
    _require_trainable_batches(strategy, data)
    return strategy, data


def _require_trainable_batches(strategy: Strategy, data: TaskDataModule) -> None:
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
