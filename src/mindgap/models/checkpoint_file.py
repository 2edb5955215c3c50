"""Reading what a checkpoint holds, however its training script laid it out: weights, class names and preprocessing.

Finding one particular model among the weights is the job of `weight_search`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from mindgap.data.resize_crop import CROP_MODES, INTERPOLATIONS
from mindgap.models.preparation import Preprocessing, crop_fraction
from mindgap.store.inert_pickle import Inert
from mindgap.store.migrations import upgrade_export, upgrade_model
from mindgap.support.errors import UserError

StateDict = dict[str, Tensor]

# A value of `init_weights` that accepts any set of weights that fits, because the weights are about to be replaced.
ANY_WEIGHTS = "*"

_MAX_NESTING = 3  # how many dicts deep a state_dict may lie below the top of the file
_MAX_SEARCH_DEPTH = 64  # the same for any tensor, which may lie deep inside a pickled module
# The attributes in which a pickled module keeps its tensors and its layers. A state_dict's keys do not name them.
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Where scripts keep their settings, such as Lightning's {"hyper_parameters": {...}} and timm's {"args": ...}.
_SETTINGS_KEYS = ("hyper_parameters", "args", "config", "meta", "pretrained_cfg", "data_config", "preprocessing")
_NAME_TO_INDEX_KEYS = ("class_to_idx", "label2id")
_CLASS_NAME_KEYS = ("classes", "class_names", *_NAME_TO_INDEX_KEYS, "idx_to_class", "id2label", "label_names")
# What torch.compile, activation checkpointing and FSDP insert into keys, at any depth.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Checkpoint:
    """The content of a file with weights, which may come from any training script or from mindgap itself.

    Attributes:
        path: The file, for messages.
        content: Everything in the file. Objects that loading would have to import are `Inert` placeholders.
        state_dicts: Every state_dict in the file, by the dotted keys that lead to it.
            `{"model": a, "ema": {"module": b}}`
            gives `{"model": a, "ema.module": b}`, and a file that is a bare state_dict `a` gives `{"": a}`.
    """

    path: Path
    content: Mapping[Any, Any]
    state_dicts: dict[str, StateDict]

    @classmethod
    def from_content(cls, path: Path, content: Any) -> "Checkpoint":
        """Make a `Checkpoint` from the `content` that was loaded from `path`, and raise if that holds no weights."""
        if not isinstance(content, Mapping):
            raise UserError(f"{path} holds no state_dict.")
        if "exported_by" in content:
            content = upgrade_export(dict(content), path)
        elif "live_state_dict" in content:
            content = upgrade_model(dict(content), path)
        state_dicts = dict(_find_state_dicts(content, location="", depth=_MAX_NESTING))
        if not state_dicts:
            # `torch.save(model)` and `torch.save({"model": model})` store a whole module.
            if any(isinstance(value, Inert) for value in (content, *content.values())):
                raise UserError(f"{path} is refused: loading its objects would run code. Save a state_dict instead.")
            raise UserError(f"{path} holds no tensors.")
        return cls(path, content, state_dicts)

    @property
    def is_from_mindgap(self) -> bool:
        """Whether mindgap wrote the file, as an export or as a run's `model.pt`."""
        return "exported_by" in self.content or "live_state_dict" in self.content

    def find_all_tensors(self) -> StateDict:
        """Return every tensor outside an optimizer's state, by its dotted path, such as "ema.shadow_params.0"."""
        return dict(_find_tensors(self.content, path="", depth=_MAX_SEARCH_DEPTH, visited=set()))

    def model_name(self) -> str | None:
        """Return the model's name from a file like timm's `{"args": {"model": "resnet18"}}`, or None."""
        arguments = self.content.get("args")
        if not isinstance(arguments, Mapping):
            return None
        name = arguments.get("model")
        return name if isinstance(name, str) else None

    def class_names(self) -> list[str] | None:
        """Return the names of the classes in the order of the head's outputs, or None if the file has none.

        They may be at the top, as in `{"classes": ["cat", "dog"]}`, or among the settings, as in
        `{"config": {"id2label": {0: "cat", 1: "dog"}}}`.
        """
        for section in self._metadata_sections():
            for key in _CLASS_NAME_KEYS:
                stored = section.get(key)
                if isinstance(stored, list | tuple | Mapping | np.ndarray) and len(stored) > 0:
                    return self._names_in_output_order(key, stored)
        return None

    def _names_in_output_order(self, key: str, stored: Any) -> list[str]:
        """Turn the list or the dict of class names under `key` into a list, and raise if an output has no name."""
        if isinstance(stored, Mapping):
            if _maps_names_to_indices(key, stored):
                name_by_index = {str(index): name for name, index in stored.items()}
            else:
                name_by_index = {str(index): name for index, name in stored.items()}
            names = [name_by_index.get(str(index)) for index in range(len(stored))]
        else:
            names = list(stored)
        if not all(isinstance(name, str | Real) for name in names):
            raise UserError(
                f"{self.path}: its {key} do not name the head's outputs 0, 1, 2 and so on. "
                "List the classes in the order of the outputs, as in init_classes=[cat,dog]."
            )
        return [str(name) for name in names]

    def preprocessing(self) -> Preprocessing:
        """Return as much of the model's preprocessing as the file states, which may be nothing."""
        if self.is_from_mindgap:
            return self.content.get("preprocessing", {})
        stated = Preprocessing()
        for section in self._metadata_sections():
            stated |= _read_preprocessing(section)
        return stated

    def _metadata_sections(self) -> list[Mapping[Any, Any]]:
        """Return the dicts that may hold metadata: the top of the file, and then its dicts of settings."""
        sections = [self.content]
        for key in _SETTINGS_KEYS:
            if isinstance(self.content.get(key), Mapping):
                sections.append(self.content[key])
        return sections


def _maps_names_to_indices(key: str, stored: Mapping[Any, Any]) -> bool:
    """Return whether a dict of classes is like `{"dog": 0}`, rather than like `{0: "dog"}` or `{"0": "dog"}`.

    If the names are numbers too, as in `{0: 7}`, only the `key` that the dict is stored under can tell.
    """
    if not all(isinstance(value, Integral) for value in stored.values()):
        return False
    return key in _NAME_TO_INDEX_KEYS or any(isinstance(name, str) for name in stored)


def _read_preprocessing(section: Mapping[Any, Any]) -> Preprocessing:
    """Return the preprocessing that a dict of settings states, in the words of timm's or torchvision's script.

    timm writes `{"img_size": 224, "crop_pct": 0.875}`, and torchvision `{"val_crop_size": 224, "val_resize_size": 256}`
    for the same thing.
    """
    stated: Any = {}
    if "val_resize_size" in section:  # This is torchvision's script, which always uses these and has no arguments.
        stated = {"crop_mode": "center", "mean": list(_IMAGENET_MEAN), "std": list(_IMAGENET_STD)}

    # The size may be 224, [224, 224] or [3, 224, 224].
    shape = _read_numbers(section, "val_crop_size", "crop_size", "input_size", "img_size", "image_size")
    if len(shape) == 1:
        stated["size"] = [int(shape[0]), int(shape[0])]
    elif shape:
        stated["size"] = [int(shape[-2]), int(shape[-1])]

    resize = _read_numbers(section, "val_resize_size", "resize_size")
    crop = _read_numbers(section, "crop_pct", "eval_crop_ratio")
    if shape and resize:
        stated["crop"] = crop_fraction(stated["size"][0], int(resize[0]))
    elif crop:
        stated["crop"] = crop[0]

    for key, known_values in (("crop_mode", CROP_MODES), ("interpolation", INTERPOLATIONS)):
        value = section.get(key)
        if isinstance(value, str) and value.lower() in known_values:
            stated[key] = value.lower()

    return stated | _read_normalisation(section, _read_channel_count(section, shape))


def _read_channel_count(section: Mapping[Any, Any], shape: list[float]) -> int:
    """Return the number of colour channels, from `{"in_chans": 1}` or a `shape` like [1, 28, 28], or else 3."""
    if in_chans := _read_numbers(section, "in_chans"):
        return int(in_chans[0])
    return int(shape[0]) if len(shape) == 3 else 3


def _read_normalisation(section: Mapping[Any, Any], channels: int) -> dict[str, list[float]]:
    """Return the "mean" and the "std" that a dict of settings states, for each channel of images in 0..1.

    `{"mean": [0.5]}` stands for all channels. `{"mean": [123.7, 116.3, 103.5]}` is for images in 0..255, and is scaled
    down together with its "std". A bare number, as in `{"mean": 0.93}`, could be any statistic, and is ignored.
    """
    white = 255 if max(_read_numbers(section, "mean"), default=0) > 1 else 1
    normalisation = {}
    for key in ("mean", "std"):
        if isinstance(section.get(key), Real):
            continue
        values = [value / white for value in _read_numbers(section, key)]
        if len(values) == 1:
            normalisation[key] = values * channels
        elif values:
            normalisation[key] = values
    return normalisation


def _read_numbers(section: Mapping[Any, Any], *keys: str) -> list[float]:
    """Return the numbers under the first of `keys` that holds a number or a list or array of numbers, or else []."""
    for key in keys:
        value = section.get(key)
        values: Any
        if isinstance(value, Tensor | np.ndarray):
            values = value.flatten().tolist()
        elif isinstance(value, list | tuple):
            values = value
        else:
            values = [value]
        if values and all(isinstance(number, Real) and not isinstance(number, bool) for number in values):
            return [float(number) for number in values]
    return []


def _find_state_dicts(content: Mapping[Any, Any], location: str, depth: int) -> Iterator[tuple[str, StateDict]]:
    """Yield (dotted location, tensors) for `content` and each dict up to `depth` levels inside it that has tensors."""
    is_pickled_module = isinstance(content, Inert) and "_modules" in content
    if is_pickled_module:  # Only its class could put it together.
        return
    tensors = {_strip_wrappers(str(key)): value.detach() for key, value in content.items() if isinstance(value, Tensor)}
    if tensors:
        yield location, tensors
    if depth == 0:
        return
    for key, value in content.items():
        if isinstance(value, Mapping) and not _is_optimizer_state(value):
            yield from _find_state_dicts(value, f"{location}.{key}".lstrip("."), depth - 1)


def _find_tensors(content: Any, path: str, depth: int, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield (dotted path, tensor) for each tensor or array of floats in nested dicts, lists and objects.

    `visited` collects the `id` of each container, because pickled objects may refer to each other in a circle.
    """
    if isinstance(content, Tensor):
        yield _strip_wrappers(path), content.detach()
    elif isinstance(content, np.ndarray) and content.dtype in (np.float16, np.float32, np.float64):
        yield _strip_wrappers(path), from_numpy(content.copy())
    elif isinstance(content, Mapping | list | tuple) and depth > 0 and id(content) not in visited:
        visited.add(id(content))
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            if not _is_optimizer_state(value):
                inner_path = path if key in _MODULE_REGISTRIES else f"{path}.{key}".lstrip(".")
                yield from _find_tensors(value, inner_path, depth - 1, visited)


def _is_optimizer_state(value: object) -> bool:
    """Return whether a value is one of torch's optimizers or its `state_dict`, which both have "param_groups"."""
    return isinstance(value, Mapping) and "param_groups" in value


def _strip_wrappers(key: str) -> str:
    """Remove the names of wrapper modules from a key, so that "net._orig_mod.fc.weight" becomes "net.fc.weight"."""
    return ".".join(name for name in key.split(".") if name not in _WRAPPER_NAMES)
