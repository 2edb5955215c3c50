"""Starting from deployed weights or from an earlier run, so that step 0 answers as that model does."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models import heads
from mindgap.models.adopted import Adopted
from mindgap.models.checkpoint_file import Checkpoint, State
from mindgap.models.class_rows import StoredHead, load_rows, row_names
from mindgap.models.classifier import Classifier, observing
from mindgap.models.matching import Match, find_weights, not_of_this_model, some
from mindgap.models.networks import ResNet18
from mindgap.models.preparation import Prepare, Preprocessing, as_settings, preprocessing
from mindgap.support.console import notice
from mindgap.support.errors import UserError

# Keys that no prediction depends on: of losses, metrics, auxiliary heads and counters.
_NEVER_PREDICTS = re.compile(
    r"(^|[._])(aux\w*|loss|criterion|metrics?|n_averaged|total_ops|total_params)([._]|$)", re.I
)


def load_initial(
    network: Classifier,
    path: Path | Checkpoint,
    names: list[str] | None = None,
    *,
    weights: str | None = None,
    examples: Iterable[tuple[Tensor, Tensor]] = (),
) -> None:
    """Classes that only the checkpoint knows join the network's, after them.

    Args:
        names: the classes of the stored head's rows. An empty list asks for a new head.
        weights: which set of weights, if the checkpoint has several.
        examples: labelled chunks of the data, which show the order of rows that are known only by number.
    """
    checkpoint = path if isinstance(path, Checkpoint) else Checkpoint.read(path)
    names = checkpoint.class_names() if names is None else names
    with torch.random.fork_rng([]), torch.no_grad():  # a head that is drawn again leaves dropout's draws as they were
        fresh = {key: value.clone() for key, value in network.class_rows().items()}
        head: StoredHead | None
        if match := _as_classifier(network, checkpoint, weights):
            head = _load_classifier(network, checkpoint, match)
        else:
            head = _load_module(network, checkpoint, weights, names)
        _announce_preprocessing(network, checkpoint)
        if head is None or names == []:
            _keep_fresh_head(network, fresh)
            if names != []:
                notice(f"{checkpoint.path} has no head, so the head starts untrained.")
            return
        names = row_names(network, head, names, checkpoint.path, examples)
        _keep_fresh_head(network, fresh)
        load_rows(network, head, names, checkpoint.path, keep_all=checkpoint.is_a_runs)


def follow_layout(network: Classifier, state: State) -> None:
    """Cut an adopted model as it was cut for `state`, which mindgap stored."""
    backbone = network.backbone
    if isinstance(backbone, Adopted) and ("backbone.layout" in state) != (backbone.layout is not None):
        backbone.cut(as_released="backbone.layout" not in state)
        network.set_classes(network.classes)


def _as_classifier(network: Classifier, checkpoint: Checkpoint, choice: str | None) -> Match | None:
    """The weights, if they have the keys of mindgap's own `Classifier`."""
    marks = dict.fromkeys(("allowed", "head.weight"), torch.empty(0))
    return find_weights(checkpoint, marks, marks, choice)


def _load_classifier(network: Classifier, checkpoint: Checkpoint, match: Match) -> StoredHead:
    state, backbone = match.inside, network.backbone
    follow_layout(network, state)
    if isinstance(backbone, Adopted) and backbone.found.stays:
        backbone.set_rows(len(state["allowed"]))
    needed = _needed(backbone, "backbone.")
    if not needed.keys() <= state.keys():
        raise not_of_this_model(checkpoint, needed)
    find_weights(Checkpoint(checkpoint.path, {}, {"": state}), needed, (), None)  # raises if a shape differs
    _refuse_unused(checkpoint, [key for key in state if key.startswith("backbone.") and not _has(network, key)])
    _require_finite(checkpoint, state, network.state_dict())
    _load_fitting(backbone, {key.removeprefix("backbone."): value for key, value in state.items()})
    _require_width(checkpoint, state["head.weight"], backbone.width)
    if backbone.own_head():
        rows = {key: state[key] for key in network.class_rows()}
        return StoredHead(rows, state["allowed"], tie_breaks=state.get("head.bias"))
    rows = {key: state[key].float() for key in ("head.weight", "head.bias") if key in state}
    return StoredHead(rows, state["allowed"], cosine="head.bias" not in rows)


def _load_module(
    network: Classifier, checkpoint: Checkpoint, choice: str | None, names: list[str] | None
) -> StoredHead | None:
    """Load the weights of a model from elsewhere, and return its head."""
    backbone = network.backbone
    if not isinstance(backbone, Adopted):
        return _load_body(backbone, backbone.width, checkpoint, choice, [], names)
    layers, idle = (
        tuple(f"{name}.".partition(".")[2] for name in n) for n in (backbone.found.layers, backbone.survey.idle)
    )
    with backbone.whole() as module:
        needed = {key: value for key, value in _needed(module).items() if not key.startswith(idle)}
        of_head = [key for key in needed if key.startswith(layers)]
        match = find_weights(checkpoint, needed, of_head, choice) if of_head else None
        if match is None or names == []:
            width = 0 if backbone.found.stays else backbone.width
            head = _load_body(module, width, checkpoint, choice, [*layers, *idle], names, match)
            return head or _outputs_as_scores(backbone, network.classes, names)
        _refuse_unused(checkpoint, [key for key in match.inside if not _has(module, key)])
        _announce_unused(checkpoint, match.outside)
        _require_finite(checkpoint, match.inside, needed)
        _load_resized(checkpoint, module, match.inside, of_head)
    return _checked_head(network, backbone, checkpoint)


def _load_body(
    module: nn.Module,
    width: int,
    checkpoint: Checkpoint,
    choice: str | None,
    skipped: list[str],
    names: list[str] | None,
    match: Match | None = None,
) -> StoredHead | None:
    """Load all but the `skipped` layers. If one Linear layer is left over and fits, as fine-tuning adds it, that is
    the head."""
    needed = {key: value for key, value in _needed(module).items() if not key.startswith(tuple(skipped))}
    if (match := match or find_weights(checkpoint, needed, (), choice)) is None:
        raise not_of_this_model(checkpoint, needed or _needed(module))
    _require_finite(checkpoint, match.inside, needed)
    _load_fitting(module, {key: value for key, value in match.inside.items() if not key.startswith(tuple(skipped))})
    spare = {key: value for key, value in match.inside.items() if not _has(module, key)}
    parts = tuple({f"{key.partition('.')[0]}." for key in needed})
    _refuse_unused(checkpoint, [key for key in spare if key.startswith(parts) and not key.startswith(tuple(skipped))])
    if names == []:
        return None
    left = {key: value for key, value in (match.outside | spare).items() if not _NEVER_PREDICTS.search(key)}
    layer = next(iter(left), "").rpartition(".")[0]
    weight, bias = left.get(f"{layer}.weight"), left.get(f"{layer}.bias")
    if weight is None or weight.shape[1:] != (width,) or len(left) != 1 + (bias is not None):
        _refuse_unused(checkpoint, spare, " If they are only its head, init_classes=[] starts a new one.")
        _announce_unused(checkpoint, left)
        return None
    _require_finite(checkpoint, left, {})
    if layer != "head" or "exported_by" not in checkpoint.content:
        notice(f"Assuming that {layer} in {checkpoint.path} is the head, and gets the model's features as they are.")
    bias = torch.zeros(len(weight)) if bias is None else bias
    return StoredHead({"head.weight": weight.float(), "head.bias": bias.float()})


def _outputs_as_scores(backbone: Adopted, classes: list[str], names: list[str] | None) -> StoredHead | None:
    """A module with no head that can be taken out is still a classifier if it has an output for each class."""
    if backbone.found.layers or backbone.width != len(classes if names is None else names):
        return None
    return StoredHead({"head.weight": torch.eye(backbone.width), "head.bias": torch.zeros(backbone.width)})


def _load_resized(checkpoint: Checkpoint, module: nn.Module, state: State, of_head: list[str]) -> None:
    """Load a module whose head may have another number of rows than the stored one."""
    own = module.state_dict(keep_vars=True)
    for key in of_head:
        if state[key].shape[1:] != own[key].shape[1:]:
            found, wanted = tuple(state[key].shape), tuple(own[key].shape)
            raise UserError(f"{checkpoint.path}: its head {key} is {found}, but {wanted} in the chosen model.")
        own[key].data = own[key].new_empty(state[key].shape)
    _load_fitting(module, state)


def _checked_head(network: Classifier, backbone: Adopted, checkpoint: Checkpoint) -> StoredHead:
    """The loaded module's head, once mindgap's network has been seen to answer as the untouched module does."""
    if backbone.found.stays:
        return StoredHead({key: value.clone() for key, value in network.class_rows().items()})
    weight, bias = backbone.taken_head()
    with observing(backbone):
        scores = F.linear(backbone(backbone.probe_rows()), weight, bias)
    with backbone.whole(), observing(backbone):
        same = heads.same_scores(backbone.probe(), scores)
        if not same and not heads.keeps_answers(backbone, backbone.probe, backbone.found.layers[-1], scores.shape):
            raise UserError(
                f"With the weights of {checkpoint.path}, {type(backbone.module).__name__} answers otherwise than its "
                f"head {backbone.head_name} alone does, so mindgap cannot reproduce it. Make that layer the last "
                "step, or start a new head with init_classes=[]."
            )
    return StoredHead({"head.weight": weight.clone(), "head.bias": bias.clone()})


def _keep_fresh_head(network: Classifier, fresh: State) -> None:
    """Give the network a head for its own classes again: the one that it was built with, if that still fits."""
    network.set_classes(network.classes)
    for key, rows in network.class_rows().items():
        if key in fresh and fresh[key].shape == rows.shape:
            rows.copy_(fresh[key])


def _announce_preprocessing(network: Classifier, checkpoint: Checkpoint) -> None:
    """Weights do not show how their inputs were prepared."""
    backbone, path = network.backbone, checkpoint.path
    if isinstance(backbone, ResNet18) and checkpoint.is_a_runs:
        then, now = _standardised_by(checkpoint.preprocessing()), _standardised_by(preprocessing(network))
        if then != now:
            notice(f"{path} was trained with {then}, but this run has {now}. Give it the same model settings.")
    if not isinstance(backbone, Adopted) or not isinstance(backbone.prepare, Prepare) or backbone.origin is None:
        if isinstance(backbone, Adopted) and len(backbone.shape) == 3 and not checkpoint.is_a_runs:
            notice(f"Assuming that {path} takes images in 0..1. If it needs them normalised, do that in your module.")
        return
    origin, used, stated = backbone.origin, as_settings(backbone.prepare.settings), checkpoint.preprocessing()
    if others := [setting for setting in as_settings(stated) if setting not in used]:
        notice(f"{path} was trained with other preprocessing than this run's. To match it, add {' '.join(others)}.")
    if "preprocessing" not in checkpoint.content:
        if "transform_input" in origin.arguments:
            used.append(f"+model.transform_input={str(origin.arguments['transform_input']).lower()}")
        crops = backbone.prepare.crop == 1 and origin.preprocessing["crop"] < 1
        notice(
            f"Assuming that {path} was deployed with {' '.join(used)}. Set these if it was not."
            + f" {origin.library}'s own transform has model.crop={origin.preprocessing['crop']}." * crops
        )


def _standardised_by(own: Preprocessing) -> str:
    return f"model.mean={own['mean']} and model.std={own['std']}" if "mean" in own else "no model.mean or model.std"


def _needed(module: nn.Module, prefix: str = "") -> State:
    return {key: value for key, value in module.state_dict(prefix=prefix).items() if "num_batches_tracked" not in key}


def _load_fitting(module: nn.Module, state: State) -> None:
    """Load the stored tensors that the module has in the same shape."""
    own = module.state_dict()  # it carries the layers' version numbers, on which MNASNet insists
    own.update({key: state[key] for key in own if key in state and state[key].shape == own[key].shape})
    module.load_state_dict(own)


def _has(module: nn.Module, key: str) -> bool:
    """Also true of a buffer that today's version of the model computes, and an older one stored."""
    parent, _, name = key.rpartition(".")
    try:
        return getattr(module.get_submodule(parent), name, None) is not None
    except AttributeError:
        return False


def _refuse_unused(checkpoint: Checkpoint, keys: Iterable[str], remedy: str = "") -> None:
    if unused := [key for key in keys if not _NEVER_PREDICTS.search(key)]:
        raise UserError(f"{checkpoint.path} is not of the chosen model, which has no use for {some(unused)}.{remedy}")


def _announce_unused(checkpoint: Checkpoint, keys: Iterable[str]) -> None:
    if unused := [key for key in keys if not _NEVER_PREDICTS.search(key)]:
        notice(f"Assuming that {some(unused)} in {checkpoint.path} play no part in its predictions.")


def _require_finite(checkpoint: Checkpoint, state: State, own: State) -> None:
    """An attention mask may hold infinities, and then the model's own does too."""
    for key, values in state.items():
        if not values.isfinite().all() and (key not in own or own[key].isfinite().all()):
            raise UserError(f"{checkpoint.path}: {key} is not finite, so its training diverged. Use an earlier one.")


def _require_width(checkpoint: Checkpoint, weight: Tensor, width: int) -> None:
    if weight.shape[1:] != (width,):
        raise UserError(f"{checkpoint.path}: its head is {tuple(weight.shape)}, but the model has {width} features.")
