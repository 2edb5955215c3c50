"""Importing weights from elsewhere, so that before any training the network predicts as that model does.

For a chosen model with the layers `body` and `fc`, a checkpoint may hold:

| The stored layers | What they are | What happens |
|---|---|---|
| `backbone`, `head`, `allowed` | An export of mindgap's | The backbone and the head are loaded. |
| `body`, `fc` | The whole model | Both are loaded. `fc` may have any number of classes. |
| `body` | A feature extractor | The head starts untrained. |
| `body`, `classifier` | A head that fine-tuning added | It is the head, once `init_weights` confirms that. |
| `net.body`, `net.fc`, `scale` | A wrapper with more weights | `scale` is left out, once `init_weights` confirms it. |
| `body`, `fc`, `criterion` | The weights of a loss | `criterion` is ignored, since no prediction depends on it. |
| `body`, `body.extra`, `fc` | A deeper model of the same family | It is refused. |

`choice` in this module is the user's `init_weights` setting, or None.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import nn

from mindgap.models import heads
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.checkpoint_file import Checkpoint, StateDict
from mindgap.models.class_weights import LabelledBatches, StoredHead, load_class_weights, name_stored_outputs
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.models.preparation_checks import announce_preprocessing
from mindgap.models.weight_search import WeightSet, find_weights, wrong_model_error
from mindgap.models.weights import (
    has_key,
    load_backbone,
    load_matching_tensors,
    may_affect_predictions,
    needed_state,
    refuse_unused_keys,
    replacing_head,
    require_finite,
)
from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError

# What a user may confirm about weights that a checkpoint holds beside the model's.
_EXTRAS_ARE_UNUSED = "they play no part in its predictions"
_EXTRAS_ARE_THE_HEAD = "they are its head, and get the model's features as they are"


def import_weights(
    network: Classifier,
    checkpoint: Checkpoint,
    names: list[str] | None = None,
    *,
    weights: str | None = None,
    examples: LabelledBatches = (),
) -> None:
    """Load a checkpoint into the network, and match the stored head's outputs to the network's classes by name.

    Classes that only the checkpoint knows are added after the network's own.

    Args:
        network: The network to load into, which has the data's classes.
        checkpoint: The file to load.
        names: The class of each of the stored head's outputs. None takes the names from the file, and an empty list
            asks for a new head.
        weights: Which set of weights to use if the checkpoint has several (the setting `init_weights`).
        examples: Batches of training data. They show the order of classes that are known only by number.

    Raises:
        UserError: If the checkpoint does not fit the network, or if it is unclear how to read it.
    """
    if names is None:
        names = checkpoint.class_names()
    wants_new_head = names == []
    with replacing_head(network) as reset_head:
        head: StoredHead | None
        exported = _find_exported_weights(network, checkpoint, weights)
        if exported is not None:
            head = load_backbone(network, exported.tensors, checkpoint.path)
        elif isinstance(network.backbone, AdoptedBackbone):
            head = _load_adopted_model(network, network.backbone, checkpoint, weights, names)
        else:
            head = _load_builtin_model(network, checkpoint, weights, wants_new_head)
        announce_preprocessing(network, checkpoint)

        if wants_new_head:
            reset_head()
        elif head is None:
            reset_head()
            notice(f"{checkpoint.path} has no head, so the head starts untrained.")
        else:
            names = name_stored_outputs(network, head, names, checkpoint.path, examples)
            reset_head()
            load_class_weights(network, head, names, checkpoint.path, even_if_disjoint=False)


def _find_exported_weights(network: Classifier, checkpoint: Checkpoint, choice: str | None) -> WeightSet | None:
    """Return the weights of one of mindgap's own `Classifier`s, which two of their keys give away, or None."""
    telltale_keys = ("allowed", "head.weight")
    needed = dict.fromkeys(telltale_keys, torch.empty(0))
    return find_weights(checkpoint, network, needed, any_shape_keys=telltale_keys, choice=choice)


def _load_builtin_model(
    network: Classifier, checkpoint: Checkpoint, choice: str | None, wants_new_head: bool
) -> StoredHead | None:
    """Load a backbone that has no head of its own, such as the built-in MLP, and return any head stored beside it."""
    backbone = network.backbone
    weight_set = _find_body(backbone, checkpoint, choice, skipped_prefixes=())
    _load_body(backbone, checkpoint, weight_set, skipped_prefixes=())
    if wants_new_head:
        return None
    return _read_added_head(backbone, backbone.width, checkpoint, weight_set, choice)


def _load_adopted_model(
    network: Classifier, backbone: AdoptedBackbone, checkpoint: Checkpoint, choice: str | None, names: list[str] | None
) -> StoredHead | None:
    """Load the weights of a library's model or a user's module, and return the stored head, or None without one.

    The whole module is loaded if the checkpoint has its head and that is wanted. Otherwise only its body is, which is
    all the layers but the heads.
    """
    wants_new_head = names == []
    head_prefixes = _key_prefixes(backbone.detected_head.layers)
    unused_head_prefixes = _key_prefixes(backbone.analysis.unused_heads)

    with backbone.original_head_restored() as module:
        needed = _without_prefixes(needed_state(module), unused_head_prefixes)
        head_keys = [key for key in needed if key.startswith(head_prefixes)]
        weight_set = find_weights(checkpoint, module, needed, head_keys, choice) if head_keys else None

        if weight_set is None or wants_new_head:
            skipped_prefixes = head_prefixes + unused_head_prefixes
            weight_set = weight_set or _find_body(module, checkpoint, choice, skipped_prefixes)
            _load_body(module, checkpoint, weight_set, skipped_prefixes)
            added_head = None
            if not wants_new_head:
                # No Linear layer can take the place of a head that is not removable, so none may fit.
                width = backbone.width if backbone.detected_head.is_removable else 0
                added_head = _read_added_head(module, width, checkpoint, weight_set, choice)
            return added_head or _identity_head(backbone, network.classes, names)

        refuse_unused_keys(checkpoint.path, _tensors_without_place(module, weight_set))
        _require_confirmation(checkpoint, weight_set, choice, weight_set.other_tensors, _EXTRAS_ARE_UNUSED)
        require_finite(checkpoint.path, weight_set.tensors, needed)
        _resize_head_to_stored(checkpoint, module, weight_set.tensors, head_keys)
        load_matching_tensors(module, weight_set.tensors)
    return _read_loaded_head(network, backbone, checkpoint)


def _key_prefixes(layer_names: Iterable[str]) -> tuple[str, ...]:
    """Turn the names of layers in an adopted backbone into prefixes of keys in its module's `state_dict`.

    "module.fc" becomes "fc.". If the whole module is the layer, "module" becomes "", which every key starts with.
    """
    return tuple(f"{name}.".partition(".")[2] for name in layer_names)


def _without_prefixes(state: StateDict, prefixes: tuple[str, ...]) -> StateDict:
    """Return the tensors whose keys start with none of the prefixes."""
    return {key: tensor for key, tensor in state.items() if not key.startswith(prefixes)}


def _tensors_without_place(module: nn.Module, weight_set: WeightSet) -> StateDict:
    """Return the tensors in the set for which the module has no attribute."""
    return {key: tensor for key, tensor in weight_set.tensors.items() if not has_key(module, key)}


def _find_body(
    module: nn.Module, checkpoint: Checkpoint, choice: str | None, skipped_prefixes: tuple[str, ...]
) -> WeightSet:
    """Find the module's weights in the checkpoint, apart from those of the skipped layers, such as its head.

    The checkpoint needs a tensor of the right shape for each other key of the module's `state_dict`, except for
    BatchNorm's counters. Otherwise this raises. `choice` is the setting `init_weights`, for a file with several sets.
    """
    needed = _without_prefixes(needed_state(module), skipped_prefixes)
    weight_set = find_weights(checkpoint, module, needed, any_shape_keys=(), choice=choice)
    if weight_set is None:
        # `needed` is empty if the module is nothing but a head.
        raise wrong_model_error(checkpoint, needed or needed_state(module))
    return weight_set


def _load_body(
    module: nn.Module, checkpoint: Checkpoint, weight_set: WeightSet, skipped_prefixes: tuple[str, ...]
) -> None:
    """Load all of the module's weights but the skipped ones, and raise if the stored model has more in those layers.

    For example, the stored key "layer2.2.conv1.weight" belongs to a deeper ResNet if the module's `layer2` has only
    two blocks.
    """
    needed = _without_prefixes(needed_state(module), skipped_prefixes)
    require_finite(checkpoint.path, weight_set.tensors, needed)
    load_matching_tensors(module, _without_prefixes(weight_set.tensors, skipped_prefixes))

    top_level_prefixes = tuple({f"{key.partition('.')[0]}." for key in needed})
    surplus = _without_prefixes(_tensors_without_place(module, weight_set), skipped_prefixes)
    refuse_unused_keys(checkpoint.path, [key for key in surplus if key.startswith(top_level_prefixes)])


def _read_added_head(
    module: nn.Module, width: int, checkpoint: Checkpoint, weight_set: WeightSet, choice: str | None
) -> StoredHead | None:
    """Return the Linear layer that is stored beside the module's weights, as fine-tuning adds one, or None.

    The tensors that are left over count as a head if they are exactly one layer with `width` inputs, such as
    "classifier.weight" and "classifier.bias". Whatever is left over, the user has to confirm how to treat it.
    """
    surplus = _tensors_without_place(module, weight_set)
    left_over = {
        key: tensor for key, tensor in (weight_set.other_tensors | surplus).items() if may_affect_predictions(key)
    }
    layer_name = next(iter(left_over), "").rpartition(".")[0]
    weight = left_over.get(f"{layer_name}.weight")
    bias = left_over.get(f"{layer_name}.bias")
    is_one_layer = left_over.keys() <= {f"{layer_name}.weight", f"{layer_name}.bias"}

    if weight is None or weight.shape[1:] != (width,) or not is_one_layer:
        advice = "If they are only its head, add init_classes=[] to start a new one."
        refuse_unused_keys(checkpoint.path, surplus, advice)
        _require_confirmation(checkpoint, weight_set, choice, left_over, _EXTRAS_ARE_UNUSED)
        return None

    require_finite(checkpoint.path, left_over, model_state={})
    is_exported_head = layer_name == "head" and "exported_by" in checkpoint.content
    if not is_exported_head:
        _require_confirmation(checkpoint, weight_set, choice, left_over, _EXTRAS_ARE_THE_HEAD)
    if bias is None:
        bias = torch.zeros(len(weight))
    return StoredHead({"head.weight": weight.float(), "head.bias": bias.float()})


def _identity_head(backbone: AdoptedBackbone, data_classes: list[str], names: list[str] | None) -> StoredHead | None:
    """Return a head that passes the module's outputs on, if the module has no head but one output for each class.

    An example is a module that ends in `nn.Conv2d(64, classes, 3)` and `nn.Flatten()`. For any other, return None.
    """
    class_count = len(data_classes if names is None else names)
    if backbone.detected_head.layers or backbone.width != class_count:
        return None
    return StoredHead({"head.weight": torch.eye(class_count), "head.bias": torch.zeros(class_count)})


def _resize_head_to_stored(checkpoint: Checkpoint, module: nn.Module, stored: StateDict, head_keys: list[str]) -> None:
    """Give the module's head uninitialised tensors for as many classes as the stored head has.

    Only the number of classes may differ: a stored (3, 512) weight fits a (1000, 512) head, but a (3, 256) one raises.
    """
    module_state = module.state_dict(keep_vars=True)
    for key in head_keys:
        stored_shape = tuple(stored[key].shape)
        module_shape = tuple(module_state[key].shape)
        if stored_shape[1:] != module_shape[1:]:
            raise UserError(
                f"{checkpoint.path}: its head {key} has the shape {stored_shape}, but in the chosen model it has the "
                f"shape {module_shape}. Only the number of classes may differ."
            )
        module_state[key].data = module_state[key].new_empty(stored_shape)


def _read_loaded_head(network: Classifier, backbone: AdoptedBackbone, checkpoint: Checkpoint) -> StoredHead:
    """Return a copy of the head of a module that has been loaded whole, and raise if mindgap would predict otherwise.

    mindgap drops whatever the module does after a removable head. That is harmless for a softmax, a sigmoid or a
    temperature, but a step such as BatchNorm changes which class has the highest score.
    """
    if not backbone.detected_head.is_removable:
        return StoredHead({key: parameter.clone() for key, parameter in network.per_class_parameters().items()})

    weight, bias = backbone.removed_head_weights()
    with eval_mode(backbone):
        scores = F.linear(backbone(backbone.probe_inputs()), weight, bias)
    last_layer = backbone.detected_head.layers[-1]
    with backbone.original_head_restored(), eval_mode(backbone):
        run_module = backbone.probe_outputs
        scores_agree = heads.matches_logits(run_module(), scores)
        if not scores_agree and not heads.preserves_predictions(backbone, run_module, last_layer, scores.shape):
            raise UserError(
                f"With the weights of {checkpoint.path}, {type(backbone.module).__name__} predicts other classes than "
                f"its head {backbone.head_name} alone does, so mindgap cannot reproduce it. Make that layer the "
                "model's last step, or start a new head with init_classes=[]."
            )
    return StoredHead({"head.weight": weight.clone(), "head.bias": bias.clone()})


def _require_confirmation(
    checkpoint: Checkpoint, weight_set: WeightSet, choice: str | None, extra_keys: Iterable[str], assumption: str
) -> None:
    """Raise if the checkpoint has weights beside the model's, unless the user has set `init_weights`.

    What those weights did is in code that the file does not hold, so only the user can confirm the `assumption` that
    mindgap would make about them.
    """
    if choice is not None:
        return
    if relevant_keys := [key for key in extra_keys if may_affect_predictions(key)]:
        raise UserError(
            f"{checkpoint.path} has {format_list(relevant_keys)} beside the model's weights. If {assumption}, add "
            f"{weight_set.override}. Otherwise name the whole deployed module with model._target_."
        )
