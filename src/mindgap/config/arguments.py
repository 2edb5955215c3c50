"""Letting paths and model names be typed as in any shell, without Hydra's inner quotes."""

import re
from collections.abc import Sequence
from pathlib import Path

from mindgap.config.hydra_app import literal, quoted

PATH_KEYS = ("data.root", "data.path", "init", "init_classes")
TEXT_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "sweep.name", "sweep.baseline", "wandb.project", "wandb.group")
_NAME_LISTS = ("init_classes", "benchmark.order")
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*(?:,|$)""")  # of such a list, in quotes or not
MODEL_LIBRARIES = ("timm", "torchvision")


def as_override(argument: str, multirun: bool) -> str:
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    if name not in PATH_KEYS + TEXT_KEYS + _NAME_LISTS or value in ("", "null") or value[0] == value[-1] in "'\"":
        return argument
    if name in _NAME_LISTS and value.startswith("[") and value.endswith("]"):
        names = ("".join(found).strip() for found in _ITEM.findall(value[1:-1]))
        return f"{key}=[{','.join(map(quoted, filter(None, names)))}]"
    # A comma makes a sweep only where the whole is no path and every piece is one.
    pieces = value.split(",")
    if not (multirun and name in PATH_KEYS and not _exists(value) and all(map(_exists, pieces))):
        pieces = [value]
    return f"{key}=" + ",".join(map(_as_value, pieces))


def _as_value(text: str) -> str:
    """`${x}` is an interpolation, unless a folder or file really has that name."""
    text = str(Path(text).expanduser()) if text.startswith("~/") else text
    end = text.find("/", text.rfind("${"))
    return quoted(literal(text) if "${" in text and _exists(text[:end] if end > 0 else text) else text)


def _exists(text: str) -> bool:
    return bool(text) and Path(text).expanduser().exists()


def expand_model(overrides: Sequence[str]) -> list[str]:
    """`model=timm/NAME` is short for `model=timm model.name=NAME`, and `model._target_=X` implies `model=custom`."""
    expanded = []
    for override in overrides:
        key, _, value = override.partition("=")
        library, _, name = value.partition("/")
        if key == "model" and library in MODEL_LIBRARIES and name:
            expanded += [f"model={library}", f"model.name={quoted(name)}"]
        elif key.lstrip("+") == "model._target_":
            expanded += [] if any(o.startswith("model=") for o in overrides) else ["model=custom"]
            expanded.append(f"model._target_={value}")
        else:
            expanded.append(override)
    return expanded
