"""Importing weights from elsewhere, so that step 0 answers as that model does."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models import heads
from mindgap.models.adopted import Adopted
from mindgap.models.checkpoint_file import Checkpoint, Match, State, find_weights, not_of_this_model
from mindgap.models.class_weights import StoredHead, load_rows, row_names
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.models.preparation import as_overrides
from mindgap.models.weights import (
    NEVER_PREDICTS,
    has_key,
    load_backbone,
    load_fitting,
    needed_state,
    refuse_unused,
    replacing_head,
    require_finite,
)
from mindgap.support.console import listed, notice
from mindgap.support.errors import UserError

_UNUSED = "they play no part in its predictions"


def import_weights(
    network: Classifier,
    checkpoint: Checkpoint,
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
    names = checkpoint.class_names() if names is None else names
    with replacing_head(network) as fresh_head:
        marks = dict.fromkeys(("allowed", "head.weight"), torch.empty(0))
        head: StoredHead | None
        if exported := find_weights(checkpoint, marks, marks, weights):  # it has the keys of a `Classifier`
            head = load_backbone(network, exported.inside, checkpoint.path)
        else:
            head = _load_module(network, checkpoint, weights, names)
        _announce_preprocessing(network, checkpoint)
        if head is None or names == []:
            fresh_head()
            if names != []:
                notice(f"{checkpoint.path} has no head, so the head starts untrained.")
            return
        names = row_names(network, head, names, checkpoint.path, examples)
        fresh_head()
        load_rows(network, head, names, checkpoint.path, keep_all=False)


def _load_module(
    network: Classifier, checkpoint: Checkpoint, choice: str | None, names: list[str] | None
) -> StoredHead | None:
    """Load the weights of a model from elsewhere, and return its head."""
    backbone = network.backbone
    if not isinstance(backbone, Adopted):
        return _load_body(backbone, backbone.width, checkpoint, choice, [], names)
    layers, idle = (
        tuple(f"{name}.".partition(".")[2] for name in n) for n in (backbone.found.layers, backbone.anatomy.idle)
    )
    with backbone.whole() as module:
        needed = {key: value for key, value in needed_state(module).items() if not key.startswith(idle)}
        of_head = [key for key in needed if key.startswith(layers)]
        match = find_weights(checkpoint, needed, of_head, choice) if of_head else None
        if match is None or names == []:
            width = 0 if backbone.found.stays else backbone.width
            head = _load_body(module, width, checkpoint, choice, [*layers, *idle], names, match)
            return head or _outputs_as_scores(backbone, network.classes, names)
        refuse_unused(checkpoint.path, [key for key in match.inside if not has_key(module, key)])
        _require_chosen(checkpoint, match, choice, match.outside, _UNUSED)
        require_finite(checkpoint.path, match.inside, needed)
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
    needed = {key: value for key, value in needed_state(module).items() if not key.startswith(tuple(skipped))}
    if (match := match or find_weights(checkpoint, needed, (), choice)) is None:
        raise not_of_this_model(checkpoint, needed or needed_state(module))
    require_finite(checkpoint.path, match.inside, needed)
    load_fitting(module, {key: value for key, value in match.inside.items() if not key.startswith(tuple(skipped))})
    spare = {key: value for key, value in match.inside.items() if not has_key(module, key)}
    parts = tuple({f"{key.partition('.')[0]}." for key in needed})
    refuse_unused(
        checkpoint.path, [key for key in spare if key.startswith(parts) and not key.startswith(tuple(skipped))]
    )
    if names == []:
        return None
    left = {key: value for key, value in (match.outside | spare).items() if not NEVER_PREDICTS.search(key)}
    layer = next(iter(left), "").rpartition(".")[0]
    weight, bias = left.get(f"{layer}.weight"), left.get(f"{layer}.bias")
    if weight is None or weight.shape[1:] != (width,) or len(left) != 1 + (bias is not None):
        refuse_unused(checkpoint.path, spare, " If they are only its head, init_classes=[] starts a new one.")
        _require_chosen(checkpoint, match, choice, left, _UNUSED)
        return None
    require_finite(checkpoint.path, left, {})
    if layer != "head" or "exported_by" not in checkpoint.content:
        _require_chosen(checkpoint, match, choice, left, "they are its head, and get the model's features as they are")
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
    load_fitting(module, state)


def _checked_head(network: Classifier, backbone: Adopted, checkpoint: Checkpoint) -> StoredHead:
    """The loaded module's head, once mindgap's network has been seen to answer as the untouched module does."""
    if backbone.found.stays:
        return StoredHead({key: value.clone() for key, value in network.class_rows().items()})
    weight, bias = backbone.taken_head()
    with eval_mode(backbone):
        scores = F.linear(backbone(backbone.probe_rows()), weight, bias)
    with backbone.whole(), eval_mode(backbone):
        same = heads.same_scores(backbone.probe(), scores)
        if not same and not heads.keeps_answers(backbone, backbone.probe, backbone.found.layers[-1], scores.shape):
            raise UserError(
                f"With the weights of {checkpoint.path}, {type(backbone.module).__name__} answers otherwise than its "
                f"head {backbone.head_name} alone does, so mindgap cannot reproduce it. Make that layer the last "
                "step, or start a new head with init_classes=[]."
            )
    return StoredHead({"head.weight": weight.clone(), "head.bias": bias.clone()})


def _announce_preprocessing(network: Classifier, checkpoint: Checkpoint) -> None:
    """Weights do not show how their inputs were prepared."""
    backbone, path = network.backbone, checkpoint.path
    if not isinstance(backbone, Adopted) or len(backbone.shape) != 3 or checkpoint.is_ours:
        return
    if (origin := backbone.origin) is None:
        _require_prepared_as_stated(backbone, checkpoint)
        notice(f"The module of {path} gets images in 0..1, of {backbone.shape[1]}×{backbone.shape[2]} pixels.")
        return
    used = as_overrides(origin.preprocessing)
    if "transform_input" in origin.arguments:
        used.append(f"+model.transform_input={str(origin.arguments['transform_input']).lower()}")
    cropped = origin.preprocessing["crop_mode"] == "center"
    notice(
        f"{path} gets its images with {' '.join(used)}."
        + " They are cropped about the centre; model.crop_mode=squash model.crop=1 keeps them whole." * cropped
    )


def _require_prepared_as_stated(backbone: Adopted, checkpoint: Checkpoint) -> None:
    """A module of the user's own prepares its images itself. What reaches its first weights shows whether it does."""
    stated, rows = checkpoint.preprocessing(), backbone.probe_rows()
    with eval_mode(backbone):
        reached = heads.first_inputs(backbone, backbone.probe)
    if reached is None:
        return
    module = type(backbone.module).__name__
    normalises = any(stated.get("mean", ())) or any(value != 1 for value in stated.get("std", ()))
    if normalises and reached.min() >= 0 and reached.max() <= 1:
        given = " and ".join(f"{key} {stated.get(key)}" for key in ("mean", "std") if key in stated)
        raise UserError(
            f"{checkpoint.path} was trained on images normalised with {given}, but {module} passes them on in 0..1. "
            "Normalise them in its forward, or name the model with model=timm/NAME or model=torchvision/NAME."
        )
    size = stated.get("size", list(rows.shape[2:]))
    if reached.shape == rows.shape and list(rows.shape[2:]) != size:
        raise UserError(
            f"{checkpoint.path} was trained on {size[0]}×{size[1]} images, but {module} passes on "
            f"{rows.shape[2]}×{rows.shape[3]}. Add data.image_size={size[0]} for files, or scale them in its forward."
        )


def _require_chosen(checkpoint: Checkpoint, match: Match, choice: str | None, keys: Iterable[str], case: str) -> None:
    """What weights beside the model's did is in code that the file does not hold, so only the user can say."""
    if choice is None and (beside := [key for key in keys if not NEVER_PREDICTS.search(key)]):
        raise UserError(
            f"{checkpoint.path} has {listed(beside)} beside the model's weights. If {case}, add "
            f"init_weights={match.name or '.'}. Otherwise name the whole deployed module with model._target_."
        )
