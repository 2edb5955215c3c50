"""Finding one model's weights among a checkpoint's keys."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import torch

from mindgap.models.checkpoint_file import Checkpoint, State
from mindgap.support.console import notice
from mindgap.support.errors import UserError

_USUAL_SETS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Match:
    """Wrappers such as Lightning's or DataParallel's put a `prefix` before every key."""

    holder: str
    prefix: str
    inside: State  # without the prefix
    outside: State  # the holder's other tensors

    @property
    def name(self) -> str:
        return f"{self.holder}.{self.prefix}".strip(".")


def find_weights(checkpoint: Checkpoint, needed: State, free: Collection[str], choice: str | None) -> Match | None:
    """Where all the `needed` keys are, if anywhere. Those in `free` may have any shape."""
    complete = [match for match in _candidates(checkpoint, needed) if needed.keys() <= match.inside.keys()]
    fitting = [match for match in complete if not _misfits(match, needed, free)]
    if complete and not fitting:
        key = _misfits(complete[0], needed, free)[0]
        hint = " Was it trained at another model.input_size?" if "pos" in key else ""
        found, wanted = tuple(complete[0].inside[key].shape), tuple(needed[key].shape)
        raise UserError(f"{checkpoint.path}: {key} is {found}, but {wanted} in the chosen model.{hint}")
    return _choose(checkpoint, fitting, needed, choice) if fitting else None


def not_of_this_model(checkpoint: Checkpoint, needed: State) -> UserError:
    nearest = max(_candidates(checkpoint, needed), key=lambda m: len(needed.keys() & m.inside.keys()), default=None)
    missing = [key for key in needed if nearest is None or key not in nearest.inside]
    largest = max(checkpoint.sets.values(), key=len)
    first = next(iter(largest))
    return UserError(
        f"{checkpoint.path} is not of the chosen model: it lacks {some(missing)}, and starts with {first}."
    )


def some(keys: Collection[str]) -> str:
    return ", ".join(list(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _candidates(checkpoint: Checkpoint, needed: State) -> list[Match]:
    anchor, matches = next(iter(needed), ""), []
    for holder, state in checkpoint.sets.items():
        for prefix in (key.removesuffix(anchor) for key in state if f".{key}".endswith(f".{anchor}")):
            inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            matches.append(Match(holder, prefix, inside, {k: v for k, v in state.items() if not k.startswith(prefix)}))
    return matches


def _misfits(match: Match, needed: State, free: Collection[str]) -> list[str]:
    return [key for key, own in needed.items() if key not in free and match.inside[key].shape != own.shape]


def _choose(checkpoint: Checkpoint, matches: list[Match], needed: State, choice: str | None) -> Match:
    path, options = checkpoint.path, " or ".join(f"init_weights={match.name or '.'}" for match in matches)
    if choice is not None:
        choice = choice.strip(".")
        named = [m for m in matches if m.name == choice] or [m for m in matches if f".{choice}." in f".{m.name}."]
        if len(named) != 1:
            raise UserError(f"init_weights={choice} does not name one set of weights in {path}. Use {options}.")
        return named[0]
    if all(torch.equal(matches[0].inside[key], other.inside[key]) for other in matches[1:] for key in needed):
        return matches[0]
    averaged = [match for match in matches if _AVERAGED.search(match.name)]
    preferred = averaged or [match for match in matches if match.holder in _USUAL_SETS]
    if len(preferred) != 1:
        raise UserError(f"{path} holds several sets of weights for this model. Choose with {options}.")
    which = "the averaged (EMA) weights" if averaged else "the weights"
    notice(f"{path} holds several sets of weights. Using {which} in {preferred[0].name}. Choose with {options}.")
    return preferred[0]
