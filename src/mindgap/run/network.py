"""From a model's settings to a network, with the weights that it starts from."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.config.parts import make
from mindgap.config.settings import Node
from mindgap.data.examples import Examples
from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.adopted import Adopted, from_timm
from mindgap.models.checkpoint_file import Checkpoint
from mindgap.models.checkpoints import follow_layout, load_initial
from mindgap.models.classifier import Backbone, Classifier
from mindgap.models.downloads import obeying_offline
from mindgap.run.earlier import init_description, init_files
from mindgap.run.plan import Plan
from mindgap.run.trained import input_range, linear_form
from mindgap.store.tensors import read_checkpoint
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.support.spreadsheet import read_text

ROWS_AS_EVIDENCE = 128  # of the order of a head's rows
_HEAD, _MEANS = (f"{kind.__module__}.{kind.__name__}" for kind in (Readout, NearestClassMean))


def initial_network(plan: Plan, head: str) -> Classifier:
    settings, dataset, model = plan.settings, plan.sequence.dataset, plan.settings.model
    if plan.checkpoint and (saved := read_checkpoint(plan.checkpoint))["format"] == 1:
        return _as_the_first_release_built_it(plan, head, saved.get("strategy", {}))
    checkpoint, names, built_for = None, None, None
    if files := init_files(settings):
        checkpoint = Checkpoint.read(files[0])
        names = _init_classes(settings.init_classes, dataset.classes)
        names = checkpoint.class_names() if names is None else names
        built_for = checkpoint.content.get("built_for") or len(names or ())
        if model["_target_"].startswith(Adopted.__module__):  # the checkpoint replaces every pretrained weight
            model = model | {"pretrained": False}
    torch.manual_seed(settings.seed)  # the backbone is drawn first, so it is the same under either head
    network = build_network(model, dataset.inputs.shape[1:], dataset.classes, head, settings.freeze, built_for)
    network.facts["input_range"] = input_range(dataset.inputs)
    if checkpoint is not None:
        load_initial(network, checkpoint, names, weights=settings.init_weights, examples=_evidence(plan, network))
        if names != []:
            _go_on_from_what_was_served(plan, network, checkpoint)
    elif plan.steps[0] == 0:
        notice("The first task has 0 steps and there is no init, so it is scored with an untrained head.")
    return network


def build_network(
    node: Node, shape: Sequence[int], classes: list[str], head: str, freeze: bool = False, built_for: int | None = None
) -> Classifier:
    """A user's module that takes `num_classes` gets `built_for`, if its stored weights are for another number."""
    built_for = built_for or len(classes)
    offered = {"shape": shape, "num_classes": built_for}
    with obeying_offline():
        module = make(node, **{key: offered[key] for key in _parameters(node) & offered.keys() - node.keys()})
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gives a {type(module).__name__}, not a torch module.")
    backbone = module if isinstance(module, Backbone) else Adopted(module, shape, classes=built_for)
    network = Classifier(backbone, classes, head, freeze)
    network.facts["built_for"] = built_for
    return network


def stored_model(node: Node, format_number: int) -> Node:
    """The settings that build a model for stored weights: with none of its own, and as it was built then."""
    node = node | ({"pretrained": False} if "pretrained" in node else {})
    is_timms = node["_target_"].endswith(from_timm.__name__)
    return node | {"img_size": None} if format_number == 1 and is_timms else node  # it was never built for another size


def _as_the_first_release_built_it(plan: Plan, head: str, state: dict[str, Tensor]) -> Classifier:
    """For a run that it left half-way. The checkpoint brings the weights."""
    dataset, model = plan.sequence.dataset, stored_model(plan.settings.model, 1)
    network = build_network(model, dataset.inputs.shape[1:], dataset.classes, head, plan.settings.freeze)
    network.facts |= {"input_range": input_range(dataset.inputs), "built_by": 1}
    follow_layout(network, {key.removeprefix("model."): value for key, value in state.items()})
    return network


def _parameters(node: Node) -> set[str]:
    return set(inspect.signature(make(node, _partial_=True).func).parameters)


def _init_classes(given: list | str | None, classes: list[str]) -> list[str] | None:
    if given == "sorted":
        return sorted(classes)
    if not isinstance(given, str):
        return None if given is None else [str(name) for name in given]
    if names := [line.strip() for line in read_text(Path(given)).splitlines() if line.strip()]:
        return names
    raise UserError(f"init_classes: {given} is empty. Put a class name on each line, or use [] for a new head.")


def _evidence(plan: Plan, network: Classifier) -> Iterator[tuple[Tensor, Tensor]]:
    """Some of the first task's training rows."""
    train = Examples(plan.sequence, "train")
    train.row_values = network.backbone.row_values
    yield from train.chunks(np.sort(generator(0, "evidence").permutation(train.rows(1))[:ROWS_AS_EVIDENCE]))


@torch.no_grad()
def _go_on_from_what_was_served(plan: Plan, network: Classifier, checkpoint: Checkpoint) -> None:
    """A run that answered by class means hands them on as the head, if the new run answers by its head."""
    earlier = init_description(plan.settings.init)
    if not earlier or not checkpoint.is_a_runs:
        return
    readouts = earlier["config"]["readouts"]
    then, now = readouts[earlier["config"]["choices"]["readouts"][0]], next(iter(plan.settings.readouts.values()))
    if then["_target_"] == now["_target_"] == _HEAD:
        return
    features, labels = checkpoint.content["memory"]
    fits = network.head_kind == "linear" and not network.backbone.own_head() and len(labels)
    if not fits or (then["_target_"], now["_target_"]) != (_MEANS, _HEAD):
        notice(f"Step 0 has the weights of {plan.settings.init}, but this run's read-out and memory.")
        return
    index = torch.tensor(
        [network.classes.index(n) if n in network.classes else -1 for n in checkpoint.content["classes"]]
    )
    kept = index[labels] >= 0
    means = NearestClassMean(normalize=bool(then.get("normalize")))
    weight, bias, known = linear_form(network, means, features[kept], index[labels][kept])
    # Neither a shift of all rows nor a common factor changes an answer. These keep the scores fit for training on.
    weight, bias = (torch.where(known, (part - part[known].mean(dim=0)).t(), 0).t() for part in (weight, bias))
    factor = (network.head.weight - network.head.weight.mean(dim=0)).norm() / weight.norm().clamp(min=1e-12)
    network.head.weight.copy_(weight * factor)
    network.head.bias.copy_(bias * factor)
    network.untaught = None if known.all() else ~known
    notice(f"{plan.settings.init} answered by the nearest class mean, so the head starts as those means.")
