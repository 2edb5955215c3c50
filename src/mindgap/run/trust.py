"""Refuse to build a stored run's config if that would run code which the user has not agreed to run.

A run folder may come from someone else, and Hydra calls whatever a `_target_` in its config names.
"""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

from mindgap.config.settings import ComponentConfig
from mindgap.run.source_files import module_files
from mindgap.store.identity import flatten
from mindgap.support.errors import UserError

# mindgap's own targets that are safe to call with any arguments.
_SAFE_TARGETS = {
    "mindgap.models.networks.default_backbone",
    "mindgap.models.networks.MLP",
    "mindgap.models.networks.ResNet18",
    "mindgap.models.adopted.from_timm",
    "mindgap.models.adopted.from_torchvision",
    "mindgap.methods.streams.current",
    "mindgap.methods.streams.joint",
    "mindgap.methods.streams.pooled",
    "mindgap.methods.streams.replay",
    "mindgap.methods.schedules.Constant",
    "mindgap.methods.schedules.WarmupCooldown",
}
# Packages whose modules may be imported in order to see what a target is.
_SAFE_TO_IMPORT = ("mindgap", "torch", "torchvision", "timm")


def require_safe_targets(nodes: Mapping[str, ComponentConfig], folder: Path, remedy: str) -> None:
    """Raise unless every `_target_` in `nodes` is one of mindgap's safe ones, or a component class that the user has.

    Args:
        nodes: Sections of a stored run's config, by name.
        folder: The run's folder. Code that came with it is not trusted.
        remedy: A sentence that tells the user how to allow the code, for the end of the error.
    """
    for key, value in flatten(nodes).items():
        # An interpolation can call a resolver, and `flatten` does not look inside lists.
        has_interpolation = "${" in str(value)
        has_target_in_list = isinstance(value, list) and "_target_" in str(value)
        if has_interpolation or has_target_in_list:
            raise UserError(f"{folder} would run the code in {key}. {remedy}")
        if not key.endswith("_target_"):
            continue
        if value not in _SAFE_TARGETS:
            _require_safe_to_import(str(value), folder, remedy)
            _require_component_class(str(value), folder, remedy)
        elif value.endswith("from_timm"):  # It imports timm, and a file in the folder could pose as that.
            _require_no_import_from_folder("timm", folder, remedy)


def _require_no_import_from_folder(target: str, folder: Path, remedy: str) -> None:
    """Raise if importing `target` would run a file inside the run's folder that the user has not imported already."""
    # A run in a project's root folder may have the project's own virtual environment below it.
    installed_packages = Path(sys.prefix).resolve() / "lib"
    files_in_folder = {
        file
        for file in module_files(target)
        if file.is_relative_to(folder.resolve()) and not file.is_relative_to(installed_packages)
    }
    if files_in_folder and not files_in_folder <= _imported_files():
        module = target.rpartition(".")[0] or target
        raise UserError(f"{folder} would import {module}, which came with that folder. {remedy}")


def _imported_files() -> set[Path]:
    """Return the files of all the modules that this process has imported."""
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    return {Path(file).resolve() for file in files if isinstance(file, str)}


def _require_safe_to_import(target: str, folder: Path, remedy: str) -> None:
    """Raise if merely looking up `target` could run unknown code. This check imports nothing itself."""
    _require_no_import_from_folder(target, folder, remedy)
    package, *inner_names = target.split(".")
    is_plain_path = all(name.isidentifier() for name in (package, *inner_names))
    if not is_plain_path or "__main__" in inner_names:  # Importing a package's __main__ starts its program.
        raise UserError(f"{folder} would call {target}. {remedy}")

    # In `a.b`, `b` may be a submodule that is not imported yet. So it is not enough that `a` has been imported.
    module, _, name = target.rpartition(".")
    is_already_imported = module in sys.modules and hasattr(sys.modules[module], name)
    if package in _SAFE_TO_IMPORT or is_already_imported:
        return
    files = list(module_files(target))
    if not files:
        raise UserError(f"{folder} needs {target}, which cannot be imported from here. Put its folder on PYTHONPATH.")
    # Importing runs a file, so it is allowed only if the source defines a class of that name, or imports the name.
    if not any(_defines_or_imports_class(file, name) for file in files):
        raise UserError(f"{folder} would call {target}. {remedy}")


def _defines_or_imports_class(file: Path, name: str) -> bool:
    """Return whether the file's source has a class statement or an import that binds `name`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return True
        if isinstance(node, ast.alias) and (node.asname or node.name) == name:
            return True
    return False


def _require_component_class(target: str, folder: Path, remedy: str) -> None:
    """Import `target`, and raise unless it is a class of module, read-out, plugin, replay memory or optimizer."""
    from torch import nn
    from torch.optim import Optimizer

    from mindgap.methods.memory import Memory
    from mindgap.methods.parts import Part
    from mindgap.methods.readouts import Readout

    try:
        resolved = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{folder} needs {target}, which cannot be imported from here.") from error
    if not (isinstance(resolved, type) and issubclass(resolved, nn.Module | Readout | Part | Memory | Optimizer)):
        raise UserError(f"{folder} would call {target}. {remedy}")
