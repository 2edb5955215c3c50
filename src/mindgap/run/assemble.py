"""From a plan to the Lightning objects of a run."""

from dataclasses import replace

import torch

from mindgap.config.parts import make, strategy_arguments
from mindgap.run.network import initial_network
from mindgap.run.plan import Plan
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
    torch.manual_seed(settings.seed)
    arguments = strategy_arguments(settings)
    network = initial_network(plan, arguments["loss"].head)
    data.context = replace(data.context, classes=len(network.classes))  # a loaded model may know more than the data
    # A strategy file of the user's own need not name a class.
    module = make({"_target_": f"{Strategy.__module__}.Strategy", **settings.strategy}, _partial_=True)
    return module(network, **arguments), data
