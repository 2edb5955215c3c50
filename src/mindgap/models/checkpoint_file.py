"""What a checkpoint from elsewhere holds, however its script laid it out, and where one model's weights are in it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindgap.data.resize_crop import CROP_MODES, INTERPOLATIONS
from mindgap.models.preparation import Preprocessing, crop_for
from mindgap.store.inert_pickle import Inert
from mindgap.store.migrations import upgrade_export, upgrade_model
from mindgap.support.console import listed, notice
from mindgap.support.errors import UserError

State = dict[str, Tensor]

_SETTINGS_KEYS = ("hyper_parameters", "args", "config", "meta", "pretrained_cfg", "data_config", "preprocessing")
_ROW_BY_NAME = ("class_to_idx", "label2id")
_NAMES_KEYS = ("classes", "class_names", *_ROW_BY_NAME, "idx_to_class", "id2label", "label_names")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # these occur at any depth


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: Mapping[Any, Any]
    sets: dict[str, State]  # by the keys that lead to each; "" if the file is a bare state_dict

    @classmethod
    def of(cls, path: Path, content: Any) -> "Checkpoint":
        if not isinstance(content, Mapping):
            raise UserError(f"{path} holds no state_dict.")
        if "exported_by" in content:
            content = upgrade_export(dict(content), path)
        elif "live_state_dict" in content:
            content = upgrade_model(dict(content), path)
        sets = dict(_sets(content, "", depth=3))
        if not sets and any(isinstance(value, Inert) for value in (content, *content.values())):
            raise UserError(f"{path} is refused: loading its objects would run code. Save a state_dict instead.")
        if not sets:
            raise UserError(f"{path} holds no tensors.")
        return cls(path, content, sets)

    @property
    def is_ours(self) -> bool:
        """Whether it is a run's `model.pt` or an export."""
        return "exported_by" in self.content or "live_state_dict" in self.content

    def model_name(self) -> str | None:
        """As timm's script was given it."""
        arguments = self.content.get("args")
        return name if isinstance(arguments, Mapping) and isinstance(name := arguments.get("model"), str) else None

    def class_names(self) -> list[str] | None:
        """In the order of the head's rows."""
        for place in self._places():
            for key in _NAMES_KEYS:
                if isinstance(place.get(key), list | tuple | Mapping | np.ndarray) and len(place[key]):
                    return self._in_row_order(key, place[key])
        return None

    def _in_row_order(self, key: str, stored: Any) -> list[str]:
        names = list(stored)
        if isinstance(stored, Mapping):
            # {"dog": 0}, {0: "dog"} and {"0": "dog"} explain themselves. For {0: 7}, only the key can tell.
            to_rows = all(isinstance(value, Integral) for value in stored.values())
            to_rows &= key in _ROW_BY_NAME or any(isinstance(name, str) for name in stored)
            by_row = {str(row): name for row, name in (map(reversed, stored.items()) if to_rows else stored.items())}
            names = [by_row.get(str(row)) for row in range(len(stored))]
        if not all(isinstance(name, str | Real) for name in names):
            raise UserError(f"{self.path}: its {key} do not name the rows 0, 1, ... Name them with init_classes=[a,b].")
        return [str(name) for name in names]

    def preprocessing(self) -> Preprocessing:
        """As far as the file says: in mindgap's words, or in the arguments of timm's or torchvision's script."""
        if self.is_ours:
            return self.content.get("preprocessing", {})
        stated = Preprocessing()
        for place in self._places():
            stated |= _stated_in(place)
        return stated

    def _places(self) -> list[Mapping[Any, Any]]:
        return [self.content, *(v for key in _SETTINGS_KEYS if isinstance(v := self.content.get(key), Mapping))]


def _stated_in(place: Mapping[Any, Any]) -> Preprocessing:
    def numbers(*keys: str) -> list[float]:
        for value in map(place.get, keys):
            value = value.flatten().tolist() if isinstance(value, Tensor | np.ndarray) else value
            values: Any = value if isinstance(value, list | tuple) else [value]
            if values and all(isinstance(number, Real) and not isinstance(number, bool) for number in values):
                return [float(number) for number in values]
        return []

    stated: Any = {}
    if "val_resize_size" in place:  # torchvision's script has no arguments for these
        stated = {"crop_mode": "center", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    sides = numbers("val_crop_size", "crop_size", "input_size", "img_size", "image_size")
    if sides:
        stated["size"] = [int(side) for side in (sides * 2)[-2:]]
    if sides and (resize := numbers("val_resize_size", "resize_size")):
        stated["crop"] = crop_for(stated["size"][0], int(resize[0]))
    elif crop := numbers("crop_pct", "eval_crop_ratio"):
        stated["crop"] = crop[0]
    for key, known in (("crop_mode", CROP_MODES), ("interpolation", INTERPOLATIONS)):
        if isinstance(value := place.get(key), str) and value.lower() in known:
            stated[key] = value.lower()
    channels = int((numbers("in_chans") or (sides if len(sides) == 3 else [3]))[0])
    white = 255 if max(numbers("mean"), default=0) > 1 else 1
    for key in ("mean", "std"):
        if not isinstance(place.get(key), Real) and (values := numbers(key)):  # a lone number may be any statistic
            stated[key] = [value / white for value in values] * (channels if len(values) == 1 else 1)
    return stated


def _sets(content: Mapping[Any, Any], name: str, depth: int) -> Iterator[tuple[str, State]]:
    if isinstance(content, Inert) and "_modules" in content:  # a whole module, which only its class can put together
        return
    if state := {_unwrapped(str(key)): value.detach() for key, value in content.items() if isinstance(value, Tensor)}:
        yield name, state
    for key, value in content.items():
        if depth and isinstance(value, Mapping) and "param_groups" not in value:
            yield from _sets(value, f"{name}.{key}".lstrip("."), depth - 1)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


# Where these scripts keep the averaged weights and the live ones. A name alone proves nothing: MMEngine, for one,
# keeps the live weights under ema_state_dict.
_AVERAGED_AND_LIVE = (
    ("state_dict_ema", "state_dict"),  # timm
    ("model_ema", "model"),  # torchvision
    ("state_dict", "current_model_state"),  # Lightning's WeightAveraging
)
ANY_WEIGHTS = "*"  # a choice for when they are about to be replaced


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
    fixed = {key: value for key, value in needed.items() if key not in free}
    fitting = [match for match in complete if not _misfits(match.inside, fixed)]
    if complete and not fitting:
        require_shapes(checkpoint.path, complete[0].inside, fixed)
    return _choose(checkpoint, fitting, needed, choice) if fitting else None


def require_shapes(path: Path, state: State, needed: State) -> None:
    for key in _misfits(state, needed):
        hint = " Was it trained at another model.input_size?" if "pos" in key else ""
        found, wanted = tuple(state[key].shape), tuple(needed[key].shape)
        raise UserError(f"{path}: {key} is {found}, but {wanted} in the chosen model.{hint}")


def not_of_this_model(checkpoint: Checkpoint, needed: State) -> UserError:
    nearest = max(_candidates(checkpoint, needed), key=lambda m: len(needed.keys() & m.inside.keys()), default=None)
    missing = [key for key in needed if nearest is None or key not in nearest.inside]
    largest = max(checkpoint.sets.values(), key=len)
    first = next(iter(largest))
    return UserError(
        f"{checkpoint.path} is not of the chosen model: it lacks {listed(missing)}, and starts with {first}."
    )


def _candidates(checkpoint: Checkpoint, needed: State) -> list[Match]:
    anchor, matches = next(iter(needed), ""), []
    for holder, state in checkpoint.sets.items():
        for prefix in (key.removesuffix(anchor) for key in state if f".{key}".endswith(f".{anchor}")):
            inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            matches.append(Match(holder, prefix, inside, {k: v for k, v in state.items() if not k.startswith(prefix)}))
    return matches


def _misfits(state: State, needed: State) -> list[str]:
    return [key for key, own in needed.items() if state[key].shape != own.shape]


def _choose(checkpoint: Checkpoint, matches: list[Match], needed: State, choice: str | None) -> Match:
    path, options = checkpoint.path, " or ".join(f"init_weights={match.name or '.'}" for match in matches)
    if choice == ANY_WEIGHTS:
        return matches[0]
    if choice is not None:
        choice = choice.strip(".")
        named = [m for m in matches if m.name == choice] or [m for m in matches if f".{choice}." in f".{m.name}."]
        if len(named) != 1:
            raise UserError(f"init_weights={choice} does not name one set of weights in {path}. Use {options}.")
        return named[0]
    if all(torch.equal(matches[0].inside[key], other.inside[key]) for other in matches[1:] for key in needed):
        copies = tuple(match.prefix for match in matches[1:] if match.prefix)
        return replace(matches[0], outside={k: v for k, v in matches[0].outside.items() if not k.startswith(copies)})
    by_holder = {match.holder: match for match in matches}
    for averaged, live in _AVERAGED_AND_LIVE:
        if len(matches) == 2 and by_holder.keys() == {averaged, live}:
            notice(f"Using the averaged (EMA) weights in {by_holder[averaged].name} of {path}. Choose with {options}.")
            return by_holder[averaged]
    raise UserError(f"{path} holds several sets of weights for this model. Choose the deployed one with {options}.")
