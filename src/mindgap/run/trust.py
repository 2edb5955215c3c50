"""Whether the classes that a stored run names can be built without running code that came with the folder."""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

from mindgap.config.settings import Node
from mindgap.run.fingerprints import module_files
from mindgap.store.identity import flatten
from mindgap.support.errors import UserError
from mindgap.support.old_names import TODAY

_BUILDERS = {TODAY[f"mindgap.parts.{name}"] for name in ("networks.default_backbone", "adopted.from_timm")}
_BUILDERS |= {
    TODAY[f"mindgap.parts.{name}"] for name in ("adopted.from_torchvision", "networks.MLP", "networks.ResNet18")
}
_LIBRARIES = ("mindgap", "torch", "torchvision", "timm")


def require_harmless(nodes: Mapping[str, Node], folder: Path, remedy: str) -> None:
    """Raise unless each `_target_` is one of mindgap's builders, or a module or read-out that the user already has."""
    for key, value in flatten(nodes).items():
        if "${" in str(value) or (isinstance(value, list) and "_target_" in str(value)):
            raise UserError(f"{folder} would run the code in {key}. {remedy}")
        if key.endswith("_target_") and value not in _BUILDERS:
            _require_module_class(str(value), folder, remedy)


def _require_module_class(target: str, folder: Path, remedy: str) -> None:
    module, _, name = target.rpartition(".")
    if target.partition(".")[0] not in _LIBRARIES and module not in sys.modules:
        files = list(module_files(target))
        if any(file.is_relative_to(folder.resolve()) for file in files):
            raise UserError(f"{folder} would import {module}, which came with it. {remedy}")
        if not files:
            raise UserError(f"{folder} needs {target}, which cannot be imported from here.")
        # Importing runs a file, so only one that shows such a class in its text is imported.
        if not any(_offers_class(file, name) for file in files):
            raise UserError(f"{folder} would call {target}. {remedy}")
    from torch import nn

    from mindgap.methods.readouts import Readout

    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{folder} needs {target}, which cannot be imported from here.") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module | Readout)):
        raise UserError(f"{folder} would call {target}. {remedy}")


def _offers_class(file: Path, name: str) -> bool:
    nodes = ast.walk(ast.parse(file.read_bytes()))
    return any(isinstance(node, ast.ClassDef | ast.alias) and node.name == name for node in nodes)
