"""Starting from deployed weights or from an earlier run. Head rows are matched to classes by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindgap.models.adopted import Adopted
from mindgap.models.classifier import Classifier
from mindgap.store.formats import check_format
from mindgap.store.tensors import load_tensors
from mindgap.support.console import notice
from mindgap.support.errors import UserError

_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "net")
_CLASSES_KEYS = ("classes", "class_names", "class_to_idx")


def load_initial(network: Classifier, path: Path, names: list[str] | None = None) -> None:
    """`names` are the classes of the stored head's rows. An empty list asks for a new head."""
    saved = load_tensors(path)
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} holds no state_dict.")
    if "live_state_dict" in saved:
        check_format(saved, path)
    state = next((saved[key] for key in _WEIGHTS_KEYS if isinstance(saved.get(key), Mapping)), saved)
    state = {str(key).replace("_orig_mod.", ""): value for key, value in state.items() if isinstance(value, Tensor)}
    head = _load_backbone(network, state, path)
    names = _stored_names(saved) if names is None else names
    if names != [] and "weight" in head:
        _load_head(network, head, names, path)


def _load_backbone(network: Classifier, state: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Returns the stored head. Wrappers such as Lightning's or DataParallel's put a prefix before every key."""
    backbone = network.backbone
    layouts: list[tuple[Any, str, str | None]] = [(backbone, "backbone.", "head")]
    if isinstance(backbone, Adopted):
        layouts.append((backbone.module, "", backbone.head_name))
    prefixes = sorted(
        {"".join(f"{part}." for part in key.split(".")[:depth]) for key in state for depth in range(4)}, key=len
    )
    attempts = []
    for prefix, (module, inner, head_name) in ((prefix, layout) for prefix in prefixes for layout in layouts):
        wanted, head_prefix = module.state_dict(), prefix + (f"{head_name}." if head_name else "")
        missing = [key for key in wanted if prefix + inner + key not in state and "num_batches_tracked" not in key]
        head = {key: state[head_prefix + key] for key in ("weight", "bias") if head_prefix + key in state}
        attempts.append((len(missing), not head, missing, module, prefix + inner, head))
    if not attempts:
        raise UserError(f"{path} holds no tensors.")
    _, _, missing, module, prefix, head = min(attempts, key=lambda attempt: attempt[:2])
    if missing:
        raise UserError(
            f"{path} is not of the chosen model: it lacks {missing[0]}, and starts with {next(iter(state))}."
        )
    weights = {key: state.get(prefix + key, own) for key, own in module.state_dict().items()}
    for key, own in module.state_dict().items():
        if weights[key].shape != own.shape:
            raise UserError(
                f"{path}: {key} is {tuple(weights[key].shape)}, but {tuple(own.shape)} in the chosen model."
            )
    if "weight" in head and head["weight"].shape[1:] != (backbone.width,):
        raise UserError(
            f"{path}: its head is {tuple(head['weight'].shape)}, but the model has {backbone.width} features."
        )
    module.load_state_dict(weights)
    if not head:
        notice(f"{path} has no head, so the head starts untrained.")
    return head


def _stored_names(saved: Mapping[str, Any]) -> list[str] | None:
    names = next((saved[key] for key in _CLASSES_KEYS if isinstance(saved.get(key), list | tuple | Mapping)), None)
    if isinstance(names, Mapping):
        names = sorted(names, key=names.__getitem__)
    return None if names is None else [str(name) for name in names]


@torch.no_grad()
def _load_head(network: Classifier, head: dict[str, Tensor], names: list[str] | None, path: Path) -> None:
    count = len(head["weight"])
    if names is None and not all(name.isdigit() for name in network.classes):
        raise UserError(
            f"{path} does not say which class each of its {count} head rows is. Add init_classes=[a,b,...] or a file "
            "of names; init_classes=sorted if they are the data's classes in ImageFolder's order; or init_classes=[] "
            "for a new head."
        )
    names = names or [str(row) for row in range(count)]
    if len(names) != count or len(set(names)) != count:
        raise UserError(f"{path} has {count} head rows, but {len(set(names))} different class names were given.")
    known = [index for index, name in enumerate(network.classes) if name in names]
    if len(known) < max(count, len(network.classes)):
        notice(
            f"{path} knows {len(known)} of the data's {len(network.classes)} classes, and {count - len(known)} others."
        )
    if not known:
        return
    rows = [names.index(network.classes[index]) for index in known]
    linear = network.head.bias is not None
    if "bias" in head and not linear:
        notice("This loss needs a cosine head, so predictions at step 0 may differ from the loaded model's.")
    for key, parameter in network.head.named_parameters():
        values = head.get(key, torch.zeros(count))[rows].to(parameter)
        if linear and len(known) > 1:  # the mean row never has the top score, so new classes change no prediction yet
            parameter[:] = values.mean(dim=0)
        parameter[known] = values
