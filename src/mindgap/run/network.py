"""From a model's settings to a network, with the weights that it starts from."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from mindgap.config.parts import make
from mindgap.config.settings import Node
from mindgap.models.adopted import Adopted
from mindgap.models.checkpoints import load_initial
from mindgap.models.classifier import Backbone, Classifier
from mindgap.run.earlier import init_files
from mindgap.run.plan import Plan
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text


def initial_network(plan: Plan, head: str) -> Classifier:
    settings, dataset = plan.settings, plan.sequence.dataset
    torch.manual_seed(settings.seed)  # the backbone is drawn first, so it is the same under either head
    network = build_network(settings.model, dataset.inputs.shape[1:], dataset.classes, head, settings.freeze)
    if files := init_files(settings):
        load_initial(network, files[0], _init_classes(settings.init_classes, network.classes))
    return network


def build_network(node: Node, shape: Sequence[int], classes: list[str], head: str, freeze: bool = False) -> Classifier:
    offered = {"shape": shape, "num_classes": len(classes)}
    module = make(node, **{key: offered[key] for key in _parameters(node) & offered.keys() - node.keys()})
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gives a {type(module).__name__}, not a torch module.")
    backbone = module if isinstance(module, Backbone) else Adopted(module, shape)
    return Classifier(backbone, classes, head, freeze)


def _parameters(node: Node) -> set[str]:
    return set(inspect.signature(make(node, _partial_=True).func).parameters)


def _init_classes(given: list | str | None, classes: list[str]) -> list[str] | None:
    if given == "sorted":
        return sorted(classes)
    if isinstance(given, str):
        return [line.strip() for line in read_text(Path(given)).splitlines() if line.strip()]
    return None if given is None else [str(name) for name in given]
