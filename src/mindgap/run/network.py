"""From a model's settings to a network, with the weights that it starts from."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.config.parts import make
from mindgap.config.settings import Node, Settings
from mindgap.data.examples import Examples
from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.adopted import Adopted
from mindgap.models.checkpoint_file import ANY_WEIGHTS, Checkpoint
from mindgap.models.class_weights import load_rows, row_names
from mindgap.models.classifier import Backbone, Classifier
from mindgap.models.importer import import_weights
from mindgap.models.libraries import obeying_offline
from mindgap.models.preparation import Preprocessing, as_overrides, as_settings, from_settings, preprocessing
from mindgap.models.weights import follow_layout, load_backbone, replacing_head
from mindgap.run.init_from import init_description, init_files
from mindgap.run.inputs import frames_files, library_of, reads_image_files
from mindgap.run.plan import Plan
from mindgap.run.trained import input_range, linear_form
from mindgap.store.tensors import load_checkpoint, read_checkpoint
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.support.spreadsheet import read_text

ROWS_AS_EVIDENCE = 128  # of the order of a head's rows
_RESNETS = ("mindgap.models.networks.ResNet18", "mindgap.models.networks.default_backbone")
_HEAD, _MEANS = (f"{kind.__module__}.{kind.__name__}" for kind in (Readout, NearestClassMean))


def initial_network(plan: Plan, head: str) -> Classifier:
    settings, dataset = plan.settings, plan.sequence.dataset
    resumed = read_checkpoint(plan.checkpoint) if plan.checkpoint else {}
    facts = {"framed": frames_files(settings)} | resumed.get("facts", {}) | {"input_range": input_range(dataset.inputs)}
    # A ResNet takes grey rows in colour's place, so that it can learn from colour later on.
    may_widen = settings.model["_target_"] in _RESNETS and dataset.inputs.ndim == 4 and dataset.inputs.shape[1] == 1
    may_widen &= len(settings.model.get("mean") or ()) != 1

    def build(model: Node, built_for: int | None = None) -> Classifier:
        torch.manual_seed(settings.seed)  # the backbone is drawn first, so it is the same under either head
        shape = (facts.get("channels", dataset.inputs.shape[1]), *dataset.inputs.shape[2:])
        network = build_network(
            model,
            shape,
            dataset.classes,
            head,
            settings.freeze,
            built_for,
            facts["framed"],
            settings.class_weight_length,
        )
        network.facts = facts | network.facts
        return network

    if facts.get("data_classes_only"):  # so `init` has no say in its shape, and the checkpoint brings the weights
        network = build(stored_model(settings.model, facts))
        follow_layout(network, {key.removeprefix("model."): value for key, value in resumed["strategy"].items()})
        return network
    if not (files := init_files(settings)):
        if plan.steps[0] == 0:
            notice("The first task has 0 steps and there is no init, so it is scored with an untrained head.")
        if may_widen and reads_image_files(settings) and not resumed:
            facts["channels"] = 3
        return build(settings.model)
    checkpoint = Checkpoint.of(files[0], load_checkpoint(files[0]))
    saved, names = checkpoint.content, _init_classes(settings.init_classes, dataset.classes)
    if may_widen and checkpoint.is_ours and saved["shape"][0] == 3:
        facts["channels"] = 3
    if "live_state_dict" in saved:
        names = saved["classes"] if names is None else names
        facts |= {"native_size": True} if saved.get("native_size") else {}
        if "lineage" in plan.description:  # an update's rows join those of the run before it
            facts |= {"framed": saved.get("framed", False), "preprocessing": saved.get("preprocessing", {})}
        network = build(stored_model(settings.model, facts), saved.get("built_for") or len(names))
        _take_over(plan, network, saved, names, checkpoint.path)
    else:
        names = checkpoint.class_names() if names is None else names
        network = build(stored_model(settings.model, facts), len(names or ()))
        weights = settings.init_weights or (ANY_WEIGHTS if resumed else None)
        import_weights(network, checkpoint, names, weights=weights, examples=_evidence(plan, network))
    if checkpoint.is_ours and not resumed:
        _require_same_preprocessing(settings, network, checkpoint)
    return network


def build_network(
    node: Node,
    shape: Sequence[int],
    classes: list[str],
    head: str,
    freeze: bool = False,
    built_for: int | None = None,
    framed: bool = False,
    class_weight_length: float | None = None,
) -> Classifier:
    """A user's module that takes `num_classes` gets `built_for`, if its stored weights are for another number."""
    built_for = built_for or len(classes)
    offered = {"shape": shape, "num_classes": built_for} | ({"framed": framed} if library_of(node) else {})
    with obeying_offline():
        module = make(node, **{key: offered[key] for key in _parameters(node) & offered.keys() - node.keys()})
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={node['_target_']} gives a {type(module).__name__}, not a torch module.")
    backbone = module if isinstance(module, Backbone) else Adopted(module, shape, classes=built_for)
    network = Classifier(backbone, classes, head, freeze, class_weight_length)
    network.facts["built_for"] = built_for
    return network


def stored_model(node: Node, facts: Mapping[str, Any]) -> Node:
    """The settings that build a model for stored weights: a library's without its own, and fed as it was."""
    if not (library := library_of(node)):
        return node
    given = {key: value for key, value in node.items() if value is not None}
    native = facts.get("native_size") and library == "timm"
    recorded = as_settings(facts.get("preprocessing", {}))
    return node | recorded | given | {"pretrained": False} | ({"img_size": None} if native else {})


def _require_same_preprocessing(settings: Settings, network: Classifier, checkpoint: Checkpoint) -> None:
    """As the run or the export had, but for what the user has set."""
    now, given = preprocessing(network), from_settings(settings.model)
    keys = Preprocessing.__annotations__ if library_of(settings.model) else ("mean", "std")
    lost: Any = {
        k: v for k, v in checkpoint.preprocessing().items() if k in keys and k not in given and now.get(k) != v
    }
    if lost:
        raise UserError(
            f"{checkpoint.path} was trained with {' '.join(as_overrides(lost))}, and this run's model is not fed so. "
            "Give it the same model and these settings."
        )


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


def _take_over(plan: Plan, network: Classifier, saved: Mapping[str, Any], names: list[str], path: Path) -> None:
    """From a run's `model.pt`."""
    with replacing_head(network) as fresh_head:
        head = load_backbone(network, saved["state_dict"], path)
        fresh_head()
        if names:
            load_rows(network, head, row_names(network, head, names, path, ()), path, keep_all=True)
            _go_on_from_what_was_served(plan, network, saved)


def _go_on_from_what_was_served(plan: Plan, network: Classifier, saved: Mapping[str, Any]) -> None:
    """A run that answered by class means hands them on as the head, if the new run answers by its head."""
    earlier = init_description(plan.settings.init)
    if not earlier:
        return
    readouts = earlier["config"]["readouts"]
    then, now = readouts[earlier["config"]["choices"]["readouts"][0]], next(iter(plan.settings.readouts.values()))
    if then["_target_"] == now["_target_"] == _HEAD:
        return
    features, labels = saved["memory"]
    fits = network.head_kind == "linear" and not network.backbone.own_head() and len(labels)
    if not fits or (then["_target_"], now["_target_"]) != (_MEANS, _HEAD):
        notice(f"Step 0 has the weights of {plan.settings.init}, but this run's read-out and memory.")
        return
    index = torch.tensor([network.classes.index(n) if n in network.classes else -1 for n in saved["classes"]])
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
