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

_BUILDERS = {
    *(f"mindgap.models.networks.{name}" for name in ("default_backbone", "MLP", "ResNet18")),
    *(f"mindgap.models.adopted.{name}" for name in ("from_timm", "from_torchvision")),
    *(f"mindgap.methods.streams.{name}" for name in ("current", "joint", "replay")),
    *(f"mindgap.methods.schedules.{name}" for name in ("Constant", "WarmupCooldown")),
}
_LIBRARIES = ("mindgap", "torch", "torchvision", "timm")


def require_harmless(nodes: Mapping[str, Node], folder: Path, remedy: str) -> None:
    """Raise unless each `_target_` is one of mindgap's builders, or a class of parts that the user already has."""
    for key, value in flatten(nodes).items():
        if "${" in str(value) or (isinstance(value, list) and "_target_" in str(value)):
            raise UserError(f"{folder} would run the code in {key}. {remedy}")
        if key.endswith("_target_") and value not in _BUILDERS:
            _require_module_class(str(value), folder, remedy)
        elif key.endswith("_target_") and value.endswith("from_timm"):
            _require_from_elsewhere("timm", folder, remedy)


def _require_from_elsewhere(target: str, folder: Path, remedy: str) -> list[Path]:
    """The files that resolving `target` would run, of which none came with the folder and is yet to be imported."""
    files = list(module_files(target))
    if inside := [file for file in files if file.is_relative_to(folder.resolve()) and not _is_installed(file)]:
        imported = {
            vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
        }
        if set(inside) - {Path(file).resolve() for file in imported if isinstance(file, str)}:
            raise UserError(
                f"{folder} would import {target.rpartition('.')[0] or target}, which came with it. {remedy}"
            )
    return files


def _is_installed(file: Path) -> bool:
    """A run in a project's root may have the project's own environment below it."""
    return file.is_relative_to(Path(sys.prefix).resolve() / "lib")


def _require_module_class(target: str, folder: Path, remedy: str) -> None:
    module, _, name = target.rpartition(".")
    files = _require_from_elsewhere(target, folder, remedy)
    if not all(part.isidentifier() for part in target.split(".")) or "__main__" in target.split(".")[1:]:
        raise UserError(f"{folder} would call {target}. {remedy}")
    # The last name may itself be a module, which resolving it would import.
    at_hand = module in sys.modules and hasattr(sys.modules[module], name)
    if target.partition(".")[0] not in _LIBRARIES and not at_hand:
        if not files:
            raise UserError(
                f"{folder} needs {target}, which cannot be imported from here. Put its folder on PYTHONPATH."
            )
        # Importing runs a file, so only one that shows such a class in its text is imported.
        if not any(_offers_class(file, name) for file in files):
            raise UserError(f"{folder} would call {target}. {remedy}")
    from torch import nn
    from torch.optim import Optimizer

    from mindgap.methods.memory import Memory
    from mindgap.methods.parts import Part
    from mindgap.methods.readouts import Readout

    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{folder} needs {target}, which cannot be imported from here.") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module | Readout | Part | Memory | Optimizer)):
        raise UserError(f"{folder} would call {target}. {remedy}")


def _offers_class(file: Path, name: str) -> bool:
    nodes = ast.walk(ast.parse(file.read_bytes()))
    return any(
        isinstance(node, ast.ClassDef | ast.alias) and name == (getattr(node, "asname", None) or node.name)
        for node in nodes
    )
