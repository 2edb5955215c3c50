"""Finding one model's weights in a checkpoint, which may prefix their keys and may hold several versions of them.

For a model with the key "fc.weight":

| The checkpoint | What is used |
|---|---|
| `{"fc.weight": a}` | `a` |
| `{"state_dict": {"module.fc.weight": a}}` | `a`, without the prefix that a wrapper such as DDP added |
| `{"net.fc.weight": a, "alias.fc.weight": a}` | `a`, since both are the same |
| `{"state_dict": {"fc.weight": a}, "state_dict_ema": {"fc.weight": b}}` | `b`, which is timm's moving average |
| `{"student.fc.weight": a, "teacher.fc.weight": b}` | Neither, until the user chooses with `init_weights` |
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mindgap.models.checkpoint_file import ANY_WEIGHTS, Checkpoint, StateDict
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
    """

    location: str
    prefix: str
    tensors: StateDict
    other_tensors: StateDict

    @property
    def name(self) -> str:
        """The location and the prefix together, such as "state_dict.module". It is "" for a bare state_dict."""
        return f"{self.location}.{self.prefix}".strip(".")

    @property
    def override(self) -> str:
        """The command-line override that chooses this set."""
        return f"init_weights={self.name or '.'}"


def find_weights(
    checkpoint: Checkpoint, needed: StateDict, any_shape_keys: Collection[str], choice: str | None
) -> WeightSet | None:
    """Return the set of weights in the checkpoint that has all the needed keys, or None if no set has.

    Args:
        checkpoint: The file to search.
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
    return _choose_set(checkpoint.path, fitting, needed, choice)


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
            tensors = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
            other_tensors = {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}
            candidates.append(WeightSet(location, prefix, tensors, other_tensors))
    return candidates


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
    if choice == ANY_WEIGHTS:
        return first
    if choice is not None:
        return _set_named(path, candidates, choice.strip("."))

    if all(torch.equal(first.tensors[key], other.tensors[key]) for other in rest for key in needed):
        # The copies must not be mistaken for further weights beside the model's.
        copy_prefixes = tuple(other.prefix for other in rest if other.prefix)
        remaining = {key: tensor for key, tensor in first.other_tensors.items() if not key.startswith(copy_prefixes)}
        return replace(first, other_tensors=remaining)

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
