"""Hash the code and the files that a run's result depends on, and reload the user's modules after an edit."""

import hashlib
import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import psutil

from mindgap.run.source_files import MINDGAP_FOLDER, is_library_file, module_files, with_imported_files
from mindgap.store.identity import FlatConfig, deciding_settings, digest, flatten
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

FINGERPRINT_LENGTH = 16  # hex digits
_READ_BYTES = 2**20


class _FileVersion(NamedTuple):
    """The modification time and the content hash of a source file."""

    modified_ns: int
    content_hash: str


# The user's files as they were when this process last made sure that its imported code matches them.
_known_versions: dict[Path, _FileVersion] = {}


def hash_files(paths: Iterable[Path]) -> str:
    """Return one hash of the contents of all the files, in the given order."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(_READ_BYTES):
                hasher.update(chunk)
    return hasher.hexdigest()[:FINGERPRINT_LENGTH]


@cache
def hash_mindgap_code() -> str:
    """Return the hash of mindgap's own source files."""
    return hash_files(sorted(MINDGAP_FOLDER.rglob("*.py")))


def hash_user_code(config: Config) -> str | None:
    """Return the hash of the user's code that a run trains with, or None if it uses only mindgap and torch.

    That code is the modules that the config's `_target_`s name, and the user's modules that those import. Any that were
    edited since they were imported are reloaded, so that the run uses the code that the hash describes.
    """
    return _hash_targets(deciding_settings(config))


def hash_plugin(node: Config) -> str | None:
    """Return the hash of one component's arguments and code, or None if the component is built in."""
    code_hash = _hash_targets(flatten(node))
    return digest([node, code_hash], FINGERPRINT_LENGTH) if code_hash else None


def _hash_targets(flat_config: FlatConfig) -> str | None:
    """Return the hash of the code behind all `_target_`s outside mindgap and torch, or None if there are none.

    Modules that were edited since they were imported are reloaded.
    """
    target_files: set[Path] = set()
    definition_hashes = []
    for key, value in flat_config.items():
        if not key.endswith("_target_"):
            continue
        target = str(value)
        if target.startswith("__main__."):
            definition_hash, files = _hash_main_definition(key, target)
            definition_hashes.append(definition_hash)
            target_files.update(files)
        elif not target.startswith(("mindgap.", "torch.")):
            files = list(module_files(target))
            if not files:
                raise UserError(
                    f"{key}={target}: there is no such module in the current folder, --config-dir or sys.path."
                )
            target_files.update(files)

    all_files = with_imported_files(target_files)
    _reload_if_edited([file for file in all_files if not is_library_file(file)])
    # Sorting by name first keeps the hash the same when the user's folders move.
    files_hash = hash_files(sorted(all_files, key=lambda file: (file.name, file))) if all_files else None
    if not definition_hashes:
        return files_hash
    return digest([files_hash, *sorted(definition_hashes)], FINGERPRINT_LENGTH)


def _hash_main_definition(key: str, target: str) -> tuple[str, list[Path]]:
    """Return the hash of a `_target_` in the notebook or running script, and the user's files that it refers to."""
    from mindgap.run.definitions import DefinitionFingerprint  # This imports joblib.

    main_module = sys.modules["__main__"]
    name = target.split(".")[1]
    if not hasattr(main_module, name):
        raise UserError(f"{key}={target}: the notebook or script that is running defines no {name}.")
    fingerprint = DefinitionFingerprint(getattr(main_module, name))
    files = [file for module in fingerprint.modules for file in module_files(module) if not is_library_file(file)]
    return fingerprint.digest, files


def _reload_if_edited(files: list[Path]) -> None:
    """If any of these files was edited after it was imported, reload all that are imported, in the given order.

    The unedited ones are reloaded too, because they may hold the old classes of an edited one.
    """
    versions = {file: _FileVersion(file.stat().st_mtime_ns, hash_files([file])) for file in files}
    edited_files = [file for file in files if _may_be_edited(file, versions[file])]
    for file in edited_files:
        # Cached bytecode knows its source only by its size and by a time in whole seconds, so it can miss an edit.
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()

    imported_modules = _find_imported_modules(files) if edited_files else {}
    if any(file in imported_modules for file in edited_files):
        for file, module in imported_modules.items():
            try:
                _reload_module(module)
            except Exception as error:
                raise UserError(f"{file} cannot be imported again: {type(error).__name__}: {error}") from error
    _known_versions.update(versions)


def _may_be_edited(file: Path, version: _FileVersion) -> bool:
    """Return whether the file's current `version` may differ from the code that this process imported from it."""
    if file in _known_versions:
        return _known_versions[file] != version
    # The user may have imported it at any time, so it is known to be unedited only if it is older than this process.
    return version.modified_ns / 1e9 >= psutil.Process().create_time()


def _find_imported_modules(files: list[Path]) -> dict[Path, ModuleType]:
    """Return the module of each of these files that has been imported, in the order of `files`."""
    file_names = {file.name for file in files}
    module_by_file = {}
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not isinstance(module, ModuleType):
            continue
        module_file = vars(module).get("__file__")
        # Comparing the names first avoids resolving thousands of paths.
        if isinstance(module_file, str) and os.path.basename(module_file) in file_names:
            module_by_file[Path(module_file).resolve()] = module
    return {file: module_by_file[file] for file in files if file in module_by_file}


def _reload_module(module: ModuleType) -> None:
    """Run a module's file again. Unlike `importlib.reload`, this forgets classes and functions that were deleted."""
    callable_names = [name for name, value in vars(module).items() if callable(value)]
    for name in callable_names:
        delattr(module, name)
    importlib.reload(module)
