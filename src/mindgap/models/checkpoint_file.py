"""What a checkpoint holds, however its script laid it out: sets of weights, class names and preprocessing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mindgap.models.preparation import Preprocessing
from mindgap.store.formats import check_format
from mindgap.store.inert_pickle import Inert
from mindgap.store.tensors import load_checkpoint
from mindgap.support.errors import UserError

State = dict[str, Tensor]

_SETTINGS_KEYS = ("hyper_parameters", "args", "config", "meta")
_ROW_BY_NAME = ("class_to_idx", "label2id")
_NAMES_KEYS = ("classes", "class_names", *_ROW_BY_NAME, "idx_to_class", "id2label", "label_names")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # these occur at any depth


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: Mapping[Any, Any]
    sets: dict[str, State]  # by the keys that lead to each; "" if the file is a bare state_dict

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = load_checkpoint(path)
        if not isinstance(content, Mapping):
            raise UserError(f"{path} holds no state_dict.")
        if "live_state_dict" in content or "exported_by" in content:
            check_format(content, path)
        sets = {name: state for name, state in _sets(content, "", depth=3) if name != "live_state_dict"}
        if not sets and any(isinstance(value, Inert) for value in (content, *content.values())):
            raise UserError(f"{path} is refused: loading its objects would run code. Save a state_dict instead.")
        if not sets:
            raise UserError(f"{path} holds no tensors.")
        return cls(path, content, sets)

    @property
    def is_a_runs(self) -> bool:
        return "live_state_dict" in self.content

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
        if isinstance(own := self.content.get("preprocessing"), dict):
            return own  # type: ignore[return-value]
        stated: Any = {}
        for place in self._places():
            for key in ("mean", "std"):
                if isinstance(values := place.get(key), list | tuple) and all(isinstance(v, Real) for v in values):
                    stated[key] = [float(value) for value in values]
            for key in ("input_size", "img_size", "val_crop_size"):
                side = value[-1] if isinstance(value := place.get(key), list | tuple) and value else value
                if isinstance(side, Integral):
                    stated["size"] = [int(side)] * 2
        return stated

    def _places(self) -> list[Mapping[Any, Any]]:
        return [self.content, *(v for key in _SETTINGS_KEYS if isinstance(v := self.content.get(key), Mapping))]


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
