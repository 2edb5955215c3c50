"""Rewrites command-line arguments, so that paths and model names can be typed without Hydra's inner quotes."""

import re
from collections.abc import Sequence
from pathlib import Path

from mindgap.config.hydra_app import escape_interpolations, quote

PATH_KEYS = ("data.root", "data.path", "init", "init_classes")
TEXT_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "sweep.name", "sweep.baseline", "wandb.project", "wandb.group")
MODEL_LIBRARIES = ("timm", "torchvision")
_NAME_LIST_KEYS = ("init_classes", "benchmark.order")
# One item of a comma-separated list: in single quotes, in double quotes, or bare.
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*(?:,|$)""")


def quote_free_text(argument: str, multirun: bool) -> str:
    """Put the value of a `key=value` argument in quotes if it is a path, a name or a list of names.

    Hydra's grammar would otherwise refuse or misread characters such as commas, brackets and equals signs. Arguments
    with other keys, and values that are quoted already, are returned unchanged.
    """
    written_key, _, value = argument.partition("=")
    key = written_key.lstrip("+")
    if key not in PATH_KEYS + TEXT_KEYS + _NAME_LIST_KEYS or value in ("", "null") or _is_quoted(value):
        return argument
    if key in _NAME_LIST_KEYS and value.startswith("[") and value.endswith("]"):
        return f"{written_key}={_quote_list_items(value)}"

    is_sweep = multirun and key in PATH_KEYS and _is_several_paths(value)
    values = value.split(",") if is_sweep else [value]
    return f"{written_key}={','.join(map(_quote_path, values))}"


def _is_quoted(value: str) -> bool:
    return value[0] in "'\"" and value[-1] == value[0]


def _quote_list_items(text: str) -> str:
    """Turn a list such as `[red fox, cat]` into `['red fox','cat']`."""
    names = ["".join(groups).strip() for groups in _LIST_ITEM.findall(text[1:-1])]
    return f"[{','.join(quote(name) for name in names if name)}]"


def _is_several_paths(value: str) -> bool:
    """Return whether the commas in `value` separate existing paths, and are not part of one path's name."""
    return not _path_exists(value) and all(_path_exists(piece) for piece in value.split(","))


def _quote_path(text: str) -> str:
    """Quote a path or a name for Hydra, and expand a leading `~/`.

    `${x}` stays an interpolation, unless a folder or file really has that name.
    """
    if text.startswith("~/"):
        text = str(Path(text).expanduser())
    if "${" in text:
        # What follows the name with `${` need not exist yet, as with a new run's folder.
        next_slash = text.find("/", text.rfind("${"))
        path_up_to_name = text[:next_slash] if next_slash > 0 else text
        if _path_exists(path_up_to_name):
            text = escape_interpolations(text)
    return quote(text)


def _path_exists(text: str) -> bool:
    return bool(text) and Path(text).expanduser().exists()


def expand_model(overrides: Sequence[str]) -> list[str]:
    """Return the overrides with the two shorthands for a model written out.

    `model=timm/NAME` stands for `model=timm model.name=NAME`, and likewise for torchvision. `model._target_=X` implies
    `model=custom`, unless another override chooses a model.
    """
    chooses_model = any(override.startswith("model=") for override in overrides)
    expanded = []
    for override in overrides:
        key, _, value = override.partition("=")
        library, _, name = value.partition("/")
        if key == "model" and library in MODEL_LIBRARIES and name:
            expanded += [f"model={library}", f"model.name={quote(name)}"]
        elif key.lstrip("+") == "model._target_":
            if not chooses_model:
                expanded.append("model=custom")
            expanded.append(f"model._target_={value}")
        else:
            expanded.append(override)
    return expanded
