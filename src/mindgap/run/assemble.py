"""Build a run's LightningModule and data module from its plan."""

import copy
import random
from dataclasses import replace

import numpy as np
import torch

from mindgap.config.parts import build_component, strategy_arguments
from mindgap.methods.chosen_memory import ChosenMemory
from mindgap.run.network import initial_network
from mindgap.run.plan import Plan
from mindgap.support.errors import UserError
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


def assemble(plan: Plan) -> tuple[Strategy, TaskDataModule]:
    """Return the strategy (a LightningModule that holds the initial network) and the data module for `Trainer.fit`.

    This seeds the global random generators of Python, NumPy and torch.
    """
    settings = plan.settings
    make_memory = build_component(settings.memory, _partial_=True)
    is_chosen_memory = isinstance(make_memory.func, type) and issubclass(make_memory.func, ChosenMemory)
    data = TaskDataModule(
        plan.sequence,
        plan.steps,
        batch_size=settings.batch_size,
        replay_size=settings.replay_size,
        memory_size=settings.memory_size,
        repeats=settings.repeats,
        one_pass=settings.steps == "one_pass",
        fade=settings.benchmark.fade or 0,
        augment=settings.augment,
        seed=settings.seed,
        memory=build_component(settings.memory) if is_chosen_memory else make_memory,
    )

    # mindgap does not use Python's or NumPy's global generator, but plugins may.
    random.seed(settings.seed)
    np.random.seed(settings.seed % 2**32)
    torch.manual_seed(settings.seed)

    arguments = strategy_arguments(settings)
    network = initial_network(plan, arguments["loss"].head, arguments["parts"])
    # A loaded model may know more classes than the data have.
    data.context = replace(data.context, classes=len(network.classes))
    # A strategy file that the user wrote need not name a class.
    make_strategy = build_component(
        {"_target_": f"{Strategy.__module__}.Strategy", **settings.strategy}, _partial_=True
    )
    strategy = make_strategy(network, **arguments)

    _require_trainable_batches(strategy, data)
    return strategy, data


def _require_trainable_batches(strategy: Strategy, data: TaskDataModule) -> None:
    """Raise if some batch has a single example and the model's BatchNorm cannot train on that.

    The replay memory only grows, so a task's smallest batch is its first, or the short one that ends a single pass.
    """
    timeline = data.timeline
    for task, start, steps in zip(data.sequence.tasks, timeline.starts, timeline.steps, strict=True):
        if steps == 0:
            continue
        # The stream gives the indices of a step's new examples and of its replayed ones.
        first_batch = np.concatenate(strategy.stream(data.context, start))
        last_batch = np.concatenate(strategy.stream(data.context, start + steps - 1))
        smallest_batch = min(first_batch, last_batch, key=len)
        if len(smallest_batch) != 1:
            continue
        try:
            with torch.random.fork_rng([]):
                trial_model = copy.deepcopy(strategy.model).train()
                inputs, _ = data.train.fetch(smallest_batch)
                trial_model(inputs)
        except ValueError as error:
            cause = "has one training example" if len(task.train) == 1 else "has batches of one example"
            raise UserError(
                f"Task '{task.name}' {cause}, and the model's BatchNorm cannot train on that. "
                "Give it more examples, a larger batch_size or examples to replay, or use freeze=true."
            ) from error
