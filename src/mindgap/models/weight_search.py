"""Finding one model's weights in a checkpoint, which may prefix their keys and may hold several versions of them.

For a model with the key "fc.weight":

| The checkpoint | What is used |
|---|---|
| `{"fc.weight": a}` | `a` |
| `{"state_dict": {"module.fc.weight": a}}` | `a`, without the prefix that a wrapper such as DDP added |
| `{"net.fc.weight": a, "alias.fc.weight": a}` | `a`, since both are the same |
| `{"state_dict": {"fc.weight": a}, "state_dict_ema": {"fc.weight": b}}` | `b`, which is timm's moving average |
| `{"student.fc.weight": a, "teacher.fc.weight": b}` | Neither, until the user chooses with `init_weights` |
| `{"model": {"fc.weight": a}, "shadow_params": [b]}` | The same. `weight_copies` finds such a set. |
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from mindgap.models.checkpoint_file import ANY_WEIGHTS, Checkpoint, StateDict
from mindgap.models.weight_copies import CopyFinder, WeightCopy
from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError

# Where known scripts keep the averaged weights, and where the trained ones. A name alone proves nothing: MMEngine, for
# one, keeps the trained weights under ema_state_dict.
_AVERAGED_AND_LIVE_LOCATIONS = (
    ("state_dict_ema", "state_dict"),  # timm
    ("model_ema", "model"),  # torchvision
    ("state_dict", "current_model_state"),  # Lightning's WeightAveraging
)


@dataclass(frozen=True)
class WeightSet:
    """The tensors in one of a checkpoint's state_dicts whose keys start with one prefix.

    Attributes:
        location: The dotted keys that lead to the state_dict in the file, such as "state_dict".
        prefix: What a wrapper such as Lightning's or DataParallel's put before every key, such as "module.".
        tensors: The tensors whose keys have the prefix, by their keys without it.
        other_tensors: The rest of the state_dict.
        copy: For a set that is no full state_dict, its own tensors. Another set supplies those that it lacks.
    """

    location: str
    prefix: str
    tensors: StateDict
    other_tensors: StateDict
    copy: WeightCopy | None = None

    @property
    def name(self) -> str:
        """The location and the prefix together, such as "state_dict.module". It is "" for a bare state_dict."""
        return self.copy.name if self.copy else f"{self.location}.{self.prefix}".strip(".")

    def path_of(self, key: str) -> str:
        """Return the dotted path in the file of a key of the set's state_dict, which includes any prefix."""
        return f"{self.location}.{key}".lstrip(".")

    @property
    def override(self) -> str:
        """The command-line override that chooses this set."""
        return f"init_weights={self.name or '.'}"


def find_weights(
    checkpoint: Checkpoint, model: nn.Module, needed: StateDict, any_shape_keys: Collection[str], choice: str | None
) -> WeightSet | None:
    """Return the set of weights in the checkpoint that has all the needed keys, or None if no set has.

    Args:
        checkpoint: The file to search.
        model: The module that the weights are for.
        needed: The model's own tensors, whose keys and shapes the stored ones have to match.
        any_shape_keys: The keys whose shapes may differ, such as those of a head for other classes.
        choice: The user's `init_weights` setting, which says which set to use if several fit.

    Raises:
        UserError: If the keys are there but the shapes differ, or if it is unclear which set to use.
    """
    complete = [
        candidate for candidate in _candidate_sets(checkpoint, needed) if needed.keys() <= candidate.tensors.keys()
    ]
    if not complete:
        return None
    fixed_shape = {key: tensor for key, tensor in needed.items() if key not in any_shape_keys}
    fitting = [candidate for candidate in complete if _first_wrong_shape(candidate.tensors, fixed_shape) is None]
    if not fitting:
        require_shapes(checkpoint.path, complete[0].tensors, fixed_shape)  # This raises, and names a key.
    if choice == ANY_WEIGHTS:
        return _without_other_sets(fitting[0], fitting, needed)
    # mindgap's own files say which of their tensors are the model's.
    candidates = fitting if checkpoint.is_from_mindgap else fitting + _copied_sets(checkpoint, model, fitting, needed)
    return _without_other_sets(_choose_set(checkpoint.path, candidates, needed, choice), candidates, needed)


def require_shapes(path: Path, stored: StateDict, needed: StateDict) -> None:
    """Raise if a tensor that is `stored` in the file `path` has another shape than the one that the model needs."""
    key = _first_wrong_shape(stored, needed)
    if key is None:
        return
    message = (
        f"{path}: {key} has the shape {tuple(stored[key].shape)}, but the chosen model needs "
        f"{tuple(needed[key].shape)}."
    )
    if "pos" in key:  # The shape of a position embedding depends on the size of the images.
        message += " Was it trained at another model.input_size?"
    raise UserError(message)


def wrong_model_error(checkpoint: Checkpoint, needed: StateDict) -> UserError:
    """Return the error for a checkpoint in which no set of weights has all the `needed` keys."""
    candidate_keys = [candidate.tensors.keys() & needed.keys() for candidate in _candidate_sets(checkpoint, needed)]
    present_keys = max(candidate_keys, key=len, default=set())
    missing_keys = [key for key in needed if key not in present_keys]
    largest_state_dict = max(checkpoint.state_dicts.values(), key=len)
    first_key = next(iter(largest_state_dict))
    return UserError(
        f"{checkpoint.path} is not a checkpoint of the chosen model: it lacks {format_list(missing_keys)}. "
        f"Its first key is {first_key}."
    )


def _candidate_sets(checkpoint: Checkpoint, needed: StateDict) -> list[WeightSet]:
    """Return a set of weights for each place where the model's first key occurs in the checkpoint.

    If that key is "conv1.weight", a stored "module.conv1.weight" gives the set with the prefix "module.".
    """
    first_key = next(iter(needed), "")
    candidates = []
    for location, state in checkpoint.state_dicts.items():
        prefixes = [key.removesuffix(first_key) for key in state if f".{key}".endswith(f".{first_key}")]
        for prefix in prefixes:
            candidates.append(WeightSet(location, prefix, *_split_by_prefix(state, prefix)))
    return candidates


def _copied_sets(
    checkpoint: Checkpoint, model: nn.Module, full_sets: list[WeightSet], needed: StateDict
) -> list[WeightSet]:
    """Return a set for each further version of the weights, completed with the tensors of the first full set."""
    base = full_sets[0]
    model_keys = {*needed, *model.state_dict()}
    known_paths = {full.path_of(full.prefix + key) for full in full_sets for key in model_keys}
    # Any other state_dict that holds a full set is an option already, with everything in it.
    for full in full_sets:
        if full.location != base.location:
            known_paths |= {full.path_of(key) for key in checkpoint.state_dicts[full.location]}

    sets = []
    for copy in CopyFinder(checkpoint, base.location, base.prefix, model, known_paths).find():
        state = dict(checkpoint.state_dicts[base.location])
        # Tied weights are one tensor under several keys, and a list has it only once.
        replacements = {_memory_of(state[key]): copy.tensors[path] for path, key in (copy.keys or {}).items()}
        for key, tensor in state.items():
            state[key] = replacements.get(_memory_of(tensor), tensor).to(tensor.dtype)
        tensors, other_tensors = _split_by_prefix(state, base.prefix)
        sets.append(replace(base, tensors=tensors, other_tensors=other_tensors, copy=copy))
    return sets


def _memory_of(tensor: torch.Tensor) -> tuple[int, torch.Size]:
    """Return a value that is the same for two tensors only if they share their numbers in memory."""
    return tensor.data_ptr(), tensor.shape


def _split_by_prefix(state: StateDict, prefix: str) -> tuple[StateDict, StateDict]:
    """Return the tensors whose keys have the prefix, by their keys without it, and then all the others."""
    tensors = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    return tensors, {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}


def _without_other_sets(chosen: WeightSet, candidates: list[WeightSet], needed: StateDict) -> WeightSet:
    """Remove the other sets' tensors from the chosen set, where they would be mistaken for further layers."""
    copied_paths = {path for other in candidates if other.copy for path in other.copy.tensors}
    other_prefixes = tuple(
        other.prefix
        for other in candidates
        if other.location == chosen.location and not chosen.prefix.startswith(other.prefix)
    )

    def is_kept(key: str) -> bool:
        return not key.startswith(other_prefixes) and chosen.path_of(key) not in copied_paths

    tensors = {key: tensor for key, tensor in chosen.tensors.items() if key in needed or is_kept(chosen.prefix + key)}
    other_tensors = {key: tensor for key, tensor in chosen.other_tensors.items() if is_kept(key)}
    return replace(chosen, tensors=tensors, other_tensors=other_tensors)


def _first_wrong_shape(stored: StateDict, needed: StateDict) -> str | None:
    """Return the first needed key whose stored tensor has another shape, or None."""
    for key, tensor in needed.items():
        if stored[key].shape != tensor.shape:
            return key
    return None


def _choose_set(path: Path, candidates: list[WeightSet], needed: StateDict, choice: str | None) -> WeightSet:
    """Choose among one or more sets of weights that all fit the model, and raise if only the user can.

    The user's `choice` comes first. Without one, any set will do if they are all the same, and otherwise the averaged
    weights are taken if the layout is that of a known script.
    """
    first, *rest = candidates
    if choice is not None:
        return _require_matched(path, _set_named(path, candidates, choice.strip(".")))
    if all(_has_same_weights(first, other, needed) for other in rest):
        return first

    by_location = {candidate.location: candidate for candidate in candidates}
    for averaged_location, live_location in _AVERAGED_AND_LIVE_LOCATIONS:
        if len(candidates) == 2 and by_location.keys() == {averaged_location, live_location}:
            averaged = by_location[averaged_location]
            notice(
                f"Using the averaged (EMA) weights in {averaged.name} of {path}. "
                f"To choose for yourself, add {_list_overrides(candidates)}."
            )
            return averaged
    raise UserError(
        f"{path} holds several sets of weights for this model. "
        f"Choose the deployed one with {_list_overrides(candidates)}."
    )


def _has_same_weights(first: WeightSet, other: WeightSet, needed: StateDict) -> bool:
    """Return whether it makes no difference which of two sets is loaded."""
    if other.copy is None:
        return all(torch.equal(first.tensors[key], other.tensors[key]) for key in needed)
    if other.copy.keys is None:
        return False
    # A copy may differ only in a head that is stored beside the needed weights.
    pairs = [(first.tensors, other.tensors), (first.other_tensors, other.other_tensors)]
    return all(
        ours[key] is theirs[key] or torch.equal(ours[key], theirs[key]) for ours, theirs in pairs for key in ours
    )


def _require_matched(path: Path, chosen: WeightSet) -> WeightSet:
    """Return the chosen set, or raise if it is a list of tensors that cannot be matched to the model's."""
    if chosen.copy and chosen.copy.keys is None:
        raise UserError(
            f"{path}: the tensors in {chosen.name} have no names, and fit the model's layers in several ways. Copy "
            "them into the model with your own training code, and save its state_dict."
        )
    return chosen


def _set_named(path: Path, candidates: list[WeightSet], name: str) -> WeightSet:
    """Return the one set with this name. A piece of a name will do, such as "teacher" for "state_dict.teacher"."""
    named = [candidate for candidate in candidates if candidate.name == name]
    if not named:
        named = [candidate for candidate in candidates if f".{name}." in f".{candidate.name}."]
    if len(named) != 1:
        raise UserError(
            f"init_weights={name} does not name one set of weights in {path}. Use {_list_overrides(candidates)}."
        )
    return named[0]


def _list_overrides(candidates: list[WeightSet]) -> str:
    """Return the user's options as text, such as "init_weights=model or init_weights=model_ema"."""
    return " or ".join(candidate.override for candidate in candidates)
