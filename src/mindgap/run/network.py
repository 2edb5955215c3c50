"""Build a run's network from its model config, with the weights that it starts from.

A network carries a dict of `facts` on how it was built. They are stored in `checkpoint.pt` and `model.pt`, so that it
can be built the same way again:

- `built_for`: the `num_classes` that the user's module was constructed with.
- `channels`: the number of input channels, where that differs from the data's.
- `framed`: whether image files were cropped to the model's input size as they were decoded.
- `input_range`: the smallest and the largest input value in the data.
- `layer_parts`: the config of each part that has added layers to the network, by the part's name.
- `preprocessing`: for an update, its parent's image preprocessing.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.config.parts import build_component
from mindgap.config.settings import ComponentConfig, Settings
from mindgap.data.examples import Examples
from mindgap.methods.parts import Part
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.checkpoint_file import ANY_WEIGHTS, Checkpoint
from mindgap.models.classifier import Backbone, Classifier
from mindgap.models.importer import import_weights
from mindgap.models.libraries import block_downloads_if_offline
from mindgap.models.preparation import (
    Preprocessing,
    network_preprocessing,
    preprocessing_from_settings,
    preprocessing_to_overrides,
    preprocessing_to_settings,
)
from mindgap.models.weights import load_backbone, match_stored_head_removal
from mindgap.run.init_from import init_files
from mindgap.run.inputs import crops_while_decoding, model_library, reads_image_files
from mindgap.run.parent_weights import load_parent_weights
from mindgap.run.plan import Plan
from mindgap.run.plugin_layers import add_new_layers, add_parent_layers, require_same_features_as_parent
from mindgap.run.trained import input_range
from mindgap.store.migrations import has_only_data_classes, legacy_build_facts, legacy_model_arguments
from mindgap.store.tensors import load_checkpoint, read_checkpoint
from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.support.spreadsheet import read_text

# How many training examples are used to work out which class each output of an imported head stands for.
_EXAMPLES_FOR_CLASS_ORDER = 128
_BUILT_IN_RESNETS = ("mindgap.models.networks.ResNet18", "mindgap.models.networks.default_backbone")

BuildFacts = dict[str, Any]


def initial_network(plan: Plan, head: str, parts: Mapping[str, Part] = {}) -> Classifier:
    """Return the network that a run starts from, with new weights or with those of `init`.

    For a run that resumes, this only has to get the structure right. The checkpoint's weights are loaded later.

    Args:
        plan: The run's settings and data.
        head: The kind of head that the loss needs, "linear" or "cosine".
        parts: The run's parts by name, which may add layers.
    """
    network = _network_before_new_layers(plan, head, parts)
    add_new_layers(plan, network, parts)
    return network


def _network_before_new_layers(plan: Plan, head: str, parts: Mapping[str, Part]) -> Classifier:
    """Return the network as it is built or loaded, with only those added layers that `init` has."""
    settings = plan.settings
    resumed = read_checkpoint(plan.checkpoint) if plan.checkpoint else {}
    facts: BuildFacts = {"framed": crops_while_decoding(settings), **resumed.get("facts", {})}
    facts.pop("layer_parts", None)  # The parts have yet to add their layers to the new network.
    facts["input_range"] = input_range(plan.sequence.dataset.inputs)

    if has_only_data_classes(facts):  # `init` has no say in the structure of such a network.
        network = _build_seeded(plan, config_for_stored_weights(settings.model, facts), head, facts)
        state = {key.removeprefix("model."): value for key, value in resumed["strategy"].items()}
        match_stored_head_removal(network, state)
        return network

    if files := init_files(settings):
        return _network_from_init(plan, files[0], head, facts, parts, is_resuming=bool(resumed))

    if plan.steps[0] == 0:
        notice("The first task has 0 steps and there is no init, so it is evaluated with an untrained head.")
    if _can_take_grey_as_colour(plan) and reads_image_files(settings) and not resumed:
        facts["channels"] = 3
    return _build_seeded(plan, settings.model, head, facts)


def _network_from_init(
    plan: Plan, path: Path, head: str, facts: BuildFacts, parts: Mapping[str, Part], is_resuming: bool
) -> Classifier:
    """Return a network with the weights in `path`, which is a run's `model.pt`, an export or any other checkpoint."""
    settings = plan.settings
    checkpoint = Checkpoint.from_content(path, load_checkpoint(path))
    saved = checkpoint.content
    class_names = _read_init_classes(settings.init_classes, plan.sequence.dataset.classes)
    if _can_take_grey_as_colour(plan) and checkpoint.is_from_mindgap and saved["shape"][0] == 3:
        facts = facts | {"channels": 3}

    if "live_state_dict" in saved:  # Only a run's model.pt has this key.
        if class_names is None:
            class_names = saved["classes"]
        facts = facts | legacy_build_facts(saved)
        if "lineage" in plan.description:  # An update's examples join its parent's, so both are prepared alike.
            facts |= {"framed": saved["framed"], "preprocessing": saved["preprocessing"]}
        model_config = config_for_stored_weights(settings.model, facts)
        built_for = saved["built_for"] or len(class_names)
        network = _build_seeded(plan, model_config, head, facts, built_for)
        add_parent_layers(plan, network, saved["layer_parts"], parts, path)
        load_parent_weights(settings, network, saved, class_names, checkpoint.path)
        if network.facts.get("layer_parts", {}) != saved["layer_parts"]:
            with torch.random.fork_rng([]):
                parent = _build_seeded(plan, model_config, head, facts, built_for)
                add_parent_layers(plan, parent, saved["layer_parts"], {}, path)
                load_backbone(parent, saved["state_dict"], path)
            require_same_features_as_parent(plan, network, parent, path)
    else:
        if class_names is None:
            class_names = checkpoint.class_names()
        model_config = config_for_stored_weights(settings.model, facts)
        network = _build_seeded(plan, model_config, head, facts, len(class_names or ()))
        # A file can hold several sets of weights. Any will do for a run that resumes, as they are about to be replaced.
        weights = settings.init_weights or (ANY_WEIGHTS if is_resuming else None)
        import_weights(network, checkpoint, class_names, weights=weights, examples=_sample_first_task(plan, network))

    if class_names and plan.steps[0] == 0 and not is_resuming:
        _require_shared_class(path, class_names, plan.sequence.dataset.classes)
    if checkpoint.is_from_mindgap and not is_resuming:
        _require_same_preprocessing(settings, network, checkpoint)
    return network


def _require_shared_class(path: Path, model_classes: list[str], data_classes: list[str]) -> None:
    """Raise if a model that is adopted without training has none of the data's classes, and so would only guess."""
    if not set(model_classes) & set(data_classes):
        raise UserError(
            f"{path} has the classes {format_list(model_classes)}, but the data have {format_list(data_classes)}. "
            "Give the data's name for each of its outputs with init_classes=[a,b,...], or start a new head with "
            "init_classes=[]."
        )


def _can_take_grey_as_colour(plan: Plan) -> bool:
    """Return whether the data are grey images and the model is a built-in ResNet that could have three channels.

    With three channels, it can learn from colour images in a later update.
    """
    model = plan.settings.model
    inputs = plan.sequence.dataset.inputs
    are_grey_images = inputs.ndim == 4 and inputs.shape[1] == 1
    normalises_one_channel = len(model.get("mean") or ()) == 1
    return model["_target_"] in _BUILT_IN_RESNETS and are_grey_images and not normalises_one_channel


def _build_seeded(
    plan: Plan, model_config: ComponentConfig, head: str, facts: BuildFacts, built_for: int | None = None
) -> Classifier:
    """Return a new network for the plan's data, whose initial weights depend only on the run's seed."""
    settings = plan.settings
    dataset = plan.sequence.dataset
    channels = facts.get("channels") or dataset.inputs.shape[1]
    torch.manual_seed(settings.seed)  # The backbone is drawn first, so it is the same under either kind of head.
    network = build_network(
        model_config,
        (channels, *dataset.inputs.shape[2:]),
        dataset.classes,
        head,
        freeze=settings.freeze,
        built_for=built_for,
        inputs_are_cropped=facts["framed"],
        class_weight_length=settings.class_weight_length,
    )
    network.facts = facts | network.facts
    return network


def build_network(
    model_config: ComponentConfig,
    shape: Sequence[int],
    classes: list[str],
    head: str,
    freeze: bool = False,
    built_for: int | None = None,
    inputs_are_cropped: bool = False,
    class_weight_length: float | None = None,
) -> Classifier:
    """Instantiate a model config, and return the module as the backbone of a classifier with a new head.

    Args:
        model_config: The `_target_` to call and its arguments. It also gets `shape` and `num_classes`, if it has such
            parameters and the config does not set them.
        shape: The shape of one example.
        classes: The class names of the new head.
        head: "linear" or "cosine".
        freeze: Whether only the head is trained.
        built_for: The `num_classes` to pass, where stored weights need another number than `len(classes)`.
        inputs_are_cropped: Whether a timm or torchvision model gets images that have their final size and crop.
        class_weight_length: The initial length of each class's weight vector in a cosine head.
    """
    built_for = built_for or len(classes)
    available_arguments: dict[str, Any] = {"shape": shape, "num_classes": built_for}
    if model_library(model_config):
        available_arguments["framed"] = inputs_are_cropped
    with block_downloads_if_offline():
        parameters = inspect.signature(build_component(model_config, _partial_=True).func).parameters
        arguments = {
            name: value
            for name, value in available_arguments.items()
            if name in parameters and name not in model_config
        }
        module = build_component(model_config, **arguments)
    if not isinstance(module, nn.Module):
        raise UserError(
            f"model._target_={model_config['_target_']} gives a {type(module).__name__}, not a torch module."
        )
    backbone = module if isinstance(module, Backbone) else AdoptedBackbone(module, shape, classes=built_for)
    network = Classifier(backbone, classes, head, freeze, class_weight_length)
    network.facts["built_for"] = built_for
    return network


def config_for_stored_weights(model_config: ComponentConfig, facts: Mapping[str, Any]) -> ComponentConfig:
    """Return the config that builds a model into which stored weights will be loaded.

    A timm or torchvision model then downloads no weights, and gets the preprocessing in `facts` wherever the config
    sets none. Any other model's config is returned unchanged.
    """
    library = model_library(model_config)
    if not library:
        return model_config
    stored_preprocessing = preprocessing_to_settings(facts.get("preprocessing", {}))
    set_values = {key: value for key, value in model_config.items() if value is not None}
    config = model_config | stored_preprocessing | set_values | {"pretrained": False}
    return config | legacy_model_arguments(library, facts)


def _require_same_preprocessing(settings: Settings, network: Classifier, checkpoint: Checkpoint) -> None:
    """Raise if the network prepares images differently from the run or export in `checkpoint`, unless the user asks."""
    current = network_preprocessing(network)
    set_by_user = preprocessing_from_settings(settings.model)
    relevant_keys = Preprocessing.__annotations__ if model_library(settings.model) else ("mean", "std")
    differing: Any = {
        key: value
        for key, value in checkpoint.preprocessing().items()
        if key in relevant_keys and key not in set_by_user and current.get(key) != value
    }
    if differing:
        raise UserError(
            f"{checkpoint.path} was trained with {' '.join(preprocessing_to_overrides(differing))}, "
            "but this run's model would prepare its images differently. Give it the same model and these settings."
        )


def _read_init_classes(init_classes: list | str | None, data_classes: list[str]) -> list[str] | None:
    """Return the class names of the `init` head in output order, or None if the user did not give them.

    `init_classes` is a list of names, the path of a file with one name on each line, or "sorted" for the data's own.
    """
    if init_classes is None:
        return None
    if init_classes == "sorted":
        return sorted(data_classes)
    if not isinstance(init_classes, str):
        return [str(name) for name in init_classes]
    names = [line.strip() for line in read_text(Path(init_classes)).splitlines() if line.strip()]
    if not names:
        raise UserError(
            f"init_classes: {init_classes} is empty. Put a class name on each line, or use [] for a new head."
        )
    return names


def _sample_first_task(plan: Plan, network: Classifier) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (inputs, labels) batches of a fixed random sample of the first task's training examples."""
    examples = Examples(plan.sequence, "train")
    # This sizes the batches to fit the network's activations.
    examples.model_input_values = network.backbone.model_input_values
    shuffled_indices = generator(0, "evidence").permutation(examples.rows(1))
    yield from examples.chunks(np.sort(shuffled_indices[:_EXAMPLES_FOR_CLASS_ORDER]))
