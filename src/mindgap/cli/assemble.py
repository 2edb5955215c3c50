"""From a plan to the Lightning objects of a run."""

from collections.abc import Callable
from pathlib import Path

import torch

from mindgap.cli.build import build_network, make
from mindgap.cli.plan import Plan, init_files
from mindgap.core.spreadsheet import read_text
from mindgap.parts.initial import load_initial
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.probes import Probe
from mindgap.training.strategy import Strategy


def assemble(plan: Plan) -> tuple[Strategy, TaskDataModule, list[Callable[..., Probe]]]:
    config = plan.config
    batching = {key: config[key] for key in ("batch_size", "replay_size", "memory_size", "repeats", "augment", "seed")}
    data = TaskDataModule(plan.sequence, plan.steps, **batching)
    torch.manual_seed(config["seed"])
    parts = {slot: make(config[slot]) for slot in ("stream", "loss", "precondition", "schedule", "optimizer")}
    parts["readouts"] = {name: make(node) for name, node in config["readouts"].items()}
    network = build_network(config, data.train.shape, plan.sequence.dataset.classes, parts["loss"].head)
    if files := init_files(config):
        load_initial(network, files[0], _init_classes(config["init_classes"], network.classes))
    keys = "lr", "reset_optimizer", "mask_unseen", "average_decay", "compile"
    options = {key: config[key] for key in keys if key in config}
    # A strategy file of the user's own need not name a class.
    module = make({"_target_": f"{Strategy.__module__}.Strategy", **config.get("strategy", {})}, _partial_=True)
    return module(network, **parts, **options), data, [make(node) for node in config["probes"].values()]


def _init_classes(given: list | str | None, classes: list[str]) -> list[str] | None:
    if given == "sorted":
        return sorted(classes)
    if isinstance(given, str):
        return [line.strip() for line in read_text(Path(given)).splitlines() if line.strip()]
    return None if given is None else [str(name) for name in given]
