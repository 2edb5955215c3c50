"""Putting stored weights into a network: all that it needs, none left over, and all finite."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from mindgap.models.adopted import Adopted
from mindgap.models.checkpoint_file import State, require_shapes
from mindgap.models.class_weights import StoredHead
from mindgap.models.classifier import Classifier
from mindgap.support.console import listed
from mindgap.support.errors import UserError

# Keys that no prediction depends on: of losses, metrics, auxiliary heads and counters.
NEVER_PREDICTS = re.compile(r"(^|[._])(aux\w*|loss|criterion|metrics?|n_averaged|total_ops|total_params)([._]|$)", re.I)


@contextmanager
def replacing_head(network: Classifier) -> Iterator[Callable[[], None]]:
    """For loading, which may resize the head. The function gives the network one for its own classes again: the one
    that it was built with, if that still fits."""
    fresh = {key: value.detach().clone() for key, value in network.class_rows().items()}

    def fresh_head() -> None:
        network.set_classes(network.classes)
        for key, rows in network.class_rows().items():
            if key in fresh and fresh[key].shape == rows.shape:
                rows.copy_(fresh[key])

    with torch.random.fork_rng([]), torch.no_grad():  # a head that is drawn again leaves dropout's draws as they were
        yield fresh_head


def follow_layout(network: Classifier, state: State) -> None:
    """Cut an adopted model as it was cut for this `state_dict` of a `Classifier`."""
    backbone = network.backbone
    if isinstance(backbone, Adopted) and ("backbone.layout" in state) != (backbone.layout is not None):
        backbone.cut(at_last_linear="backbone.layout" not in state)
        network.set_classes(network.classes)


def load_backbone(network: Classifier, state: State, path: Path) -> StoredHead:
    """From the `state_dict` of a `Classifier`, whose head is returned."""
    backbone = network.backbone
    follow_layout(network, state)
    if isinstance(backbone, Adopted) and backbone.found.stays:
        backbone.set_rows(len(state["allowed"]))
    needed = needed_state(backbone, "backbone.")
    if missing := [key for key in needed if key not in state]:
        raise UserError(f"{path} is not of the chosen model: it lacks {listed(missing)}.")
    require_shapes(path, state, needed)
    refuse_unused(path, [key for key in state if key.startswith("backbone.") and not has_key(network, key)])
    require_finite(path, state, network.state_dict())
    load_fitting(backbone, {key.removeprefix("backbone."): value for key, value in state.items()})
    if (shape := tuple(state["head.weight"].shape))[1:] != (backbone.width,):
        raise UserError(f"{path}: its head is {shape}, but the model has {backbone.width} features.")
    if backbone.own_head():
        rows = {key: state[key] for key in network.class_rows()}
        return StoredHead(rows, state["allowed"], tie_breaks=state.get("head.bias"))
    rows = {key: state[key].float() for key in ("head.weight", "head.bias") if key in state}
    return StoredHead(rows, state["allowed"], cosine="head.bias" not in rows)


def needed_state(module: nn.Module, prefix: str = "") -> State:
    return {key: value for key, value in module.state_dict(prefix=prefix).items() if "num_batches_tracked" not in key}


def load_fitting(module: nn.Module, state: State) -> None:
    """Load the stored tensors that the module has in the same shape."""
    own = module.state_dict()  # it carries the layers' version numbers, on which MNASNet insists
    own.update({key: state[key] for key in own if key in state and state[key].shape == own[key].shape})
    module.load_state_dict(own)


def has_key(module: nn.Module, key: str) -> bool:
    """Also true of a buffer that today's version of the model computes, and an older one stored."""
    parent, _, name = key.rpartition(".")
    try:
        return getattr(module.get_submodule(parent), name, None) is not None
    except AttributeError:
        return False


def refuse_unused(path: Path, keys: Iterable[str], remedy: str = "") -> None:
    if unused := [key for key in keys if not NEVER_PREDICTS.search(key)]:
        raise UserError(f"{path} is not of the chosen model, which has no use for {listed(unused)}.{remedy}")


def require_finite(path: Path, state: State, own: State) -> None:
    """An attention mask may hold infinities, and then the model's own does too."""
    for key, values in state.items():
        if not values.isfinite().all() and (key not in own or own[key].isfinite().all()):
            raise UserError(f"{path}: {key} is not finite, so its training diverged. Use an earlier one.")
