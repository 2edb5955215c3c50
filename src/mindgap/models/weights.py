"""Loading stored weights into a network, and checking that none is missing, none is left over and all are finite."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.checkpoint_file import StateDict
from mindgap.models.class_weights import StoredHead
from mindgap.models.classifier import Classifier
from mindgap.models.weight_search import require_shapes
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

_TRAINING_ONLY_KEY = re.compile(
    r"(^|[._])(aux\w*|loss|criterion|metrics?|n_averaged|total_ops|total_params)([._]|$)", re.IGNORECASE
)


def may_affect_predictions(key: str) -> bool:
    """Return False for the key of a loss, a metric, an auxiliary head or a counter, such as "criterion.weight"."""
    return _TRAINING_ONLY_KEY.search(key) is None


@contextmanager
def replacing_head(network: Classifier) -> Iterator[Callable[[], None]]:
    """Run a block that loads weights, and so may resize or overwrite the network's head.

    The block runs without gradients. torch's random state is restored afterwards, so that initialising another head
    does not change later draws, such as dropout's.

    Yields:
        A function that gives the network an untrained head for its own classes again. That head has the weights that
        the network had on entering the block, if they still fit.
    """
    initial_weights = {key: parameter.detach().clone() for key, parameter in network.per_class_parameters().items()}

    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def reset_head() -> None:
        network.set_classes(network.classes)
        for parameter in trainable:  # That froze a frozen backbone again, with any layer that a plugin has put into it.
            parameter.requires_grad_(True)
        for key, parameter in network.per_class_parameters().items():
            if key in initial_weights and initial_weights[key].shape == parameter.shape:
                parameter.copy_(initial_weights[key])

    with torch.random.fork_rng([]), torch.no_grad():
        yield reset_head


def match_stored_head_removal(network: Classifier, state: StateDict) -> None:
    """Remove the same layers from an adopted model as were removed when a `Classifier` saved `state`.

    The key "backbone.layout" is there if the whole head was removed, and that head is not simply a last Linear layer.
    If the removal has to be redone, the network also gets a new, untrained head.
    """
    backbone = network.backbone
    if not isinstance(backbone, AdoptedBackbone):
        return
    state_is_marked = "backbone.layout" in state
    backbone_is_marked = backbone.layout is not None
    if state_is_marked != backbone_is_marked:
        backbone.remove_head(only_last_linear=not state_is_marked)
        network.set_classes(network.classes)


def load_backbone(network: Classifier, state: StateDict, path: Path) -> StoredHead:
    """Load the backbone and any added layers from the `state_dict` of a `Classifier`, and return its stored head.

    Raises:
        UserError: If weights in the file `path` are missing, left over, of the wrong shape or not finite.
    """
    backbone = network.backbone
    match_stored_head_removal(network, state)
    if isinstance(backbone, AdoptedBackbone) and not backbone.detected_head.is_removable:
        backbone.resize_head(len(state["allowed"]))

    modules = {f"{name}.": module for name, module in network.named_children() if module is not network.head}
    needed: StateDict = {}
    for prefix, module in modules.items():
        needed |= needed_state(module, prefix)
    if missing_keys := [key for key in needed if key not in state]:
        raise UserError(f"{path} is not a checkpoint of the chosen model: it lacks {format_list(missing_keys)}.")
    require_shapes(path, state, needed)
    stored_keys = [key for key in state if key.startswith(("backbone.", "added_layers."))]
    refuse_unused_keys(path, [key for key in stored_keys if not has_key(network, key)])
    require_finite(path, state, network.state_dict())
    for prefix, module in modules.items():
        load_matching_tensors(module, {key.removeprefix(prefix): tensor for key, tensor in state.items()})

    head_shape = tuple(state["head.weight"].shape)
    if head_shape[1:] != (backbone.width,):
        raise UserError(f"{path}: its head has the shape {head_shape}, but the model has {backbone.width} features.")
    if backbone.internal_head_parameters():
        # The backbone scores the classes itself, and the bias after it only breaks ties.
        parameters = {key: state[key] for key in network.per_class_parameters()}
        return StoredHead(parameters, state["allowed"], tie_breaks=state.get("head.bias"))
    parameters = {key: state[key].float() for key in ("head.weight", "head.bias") if key in state}
    return StoredHead(parameters, state["allowed"], is_cosine="head.bias" not in parameters)


def needed_state(module: nn.Module, prefix: str = "") -> StateDict:
    """Return the part of the module's `state_dict` that a checkpoint has to supply: all but BatchNorm's counters."""
    state = module.state_dict(prefix=prefix)
    return {key: tensor for key, tensor in state.items() if "num_batches_tracked" not in key}


def load_matching_tensors(module: nn.Module, stored: StateDict) -> None:
    """Load each stored tensor that the module has under the same key and in the same shape, and ignore the rest."""
    # The module's own state_dict carries the layers' version numbers, on which MNASNet insists.
    state = module.state_dict()
    for key, tensor in list(state.items()):
        if key in stored and stored[key].shape == tensor.shape:
            state[key] = stored[key]
    module.load_state_dict(state)


def has_key(module: nn.Module, key: str) -> bool:
    """Return whether the module has an attribute at this dotted key, even if its `state_dict` leaves that out.

    An older version of a library may have stored a buffer that the installed version computes.
    """
    parent_name, _, attribute = key.rpartition(".")
    try:
        return getattr(module.get_submodule(parent_name), attribute, None) is not None
    except AttributeError:
        return False


def refuse_unused_keys(path: Path, keys: Iterable[str], advice: str = "") -> None:
    """Raise if any of these stored keys, for which the model has no place, may have affected the predictions."""
    if unused_keys := [key for key in keys if may_affect_predictions(key)]:
        message = f"{path} is not a checkpoint of the chosen model, which has no use for {format_list(unused_keys)}."
        raise UserError(f"{message} {advice}" if advice else message)


def require_finite(path: Path, stored: StateDict, model_state: StateDict) -> None:
    """Raise if a stored tensor holds NaN or an infinity, unless the model's own does too, as an attention mask may."""
    for key, tensor in stored.items():
        if tensor.isfinite().all():
            continue
        if key not in model_state or model_state[key].isfinite().all():
            raise UserError(f"{path}: {key} is not finite, so its training diverged. Use an earlier checkpoint.")
