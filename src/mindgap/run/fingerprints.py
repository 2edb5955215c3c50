"""Fingerprints of the code and files that a run's result depends on."""

import ast
import hashlib
import importlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from types import ModuleType

import psutil

from mindgap.store.identity import Flat, digest, flatten, settings
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

_LIBRARIES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
_PACKAGE = Path(__file__).resolve().parents[1]
_stamps: dict[Path, tuple[int, str]] = {}  # of the user's files, as they were when their code was last current


def files_digest(paths: Iterable[Path]) -> str:
    hashed = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                hashed.update(block)
    return hashed.hexdigest()[:16]


@cache
def own_code() -> str:
    return files_digest(sorted(_PACKAGE.rglob("*.py")))


def user_code(config: Config) -> str | None:
    """Of the modules that the config's `_target_`s name, and the user's own modules that those import.

    Afterwards, importing any of them gives the code that this describes."""
    return _code_of(settings(config))


def plugin(node: Config) -> str | None:
    """Of one part's arguments and code, if that is the user's."""
    return (code := _code_of(flatten(node))) and digest([node, code], 16)


def _code_of(flat: Flat) -> str | None:
    files: set[Path] = set()
    defined = []  # in a notebook, or in the script that is running
    for key, target in flat.items():
        if key.endswith("_target_") and str(target).startswith("__main__."):
            if not hasattr(sys.modules["__main__"], name := target.split(".")[1]):
                raise UserError(f"{key}={target}: the notebook or script that is running defines no {name}.")
            from mindgap.run.definitions import Definitions  # imports joblib

            defined.append(Definitions(getattr(sys.modules["__main__"], name)))
            files.update(
                file for module in defined[-1].modules for file in module_files(module) if not _is_library(file)
            )
        elif key.endswith("_target_") and not str(target).startswith(("mindgap.", "torch.")):
            found = list(module_files(str(target)))
            if not found:
                raise UserError(f"{key}={target}: no such module in the current folder, --config-dir or sys.path.")
            files.update(found)
    ordered: dict[Path, None] = {}  # each after those that it imports

    def visit(file: Path, above: tuple[Path, ...]) -> None:
        if file not in ordered and file not in above:
            for imported in (imported for imported in _imported_files(file) if not _is_library(imported)):
                visit(imported, (*above, file))
            ordered[file] = None

    for file in sorted(files):
        visit(file, ())
    _refresh([file for file in ordered if not _is_library(file)])
    of_files = files_digest(sorted(ordered, key=lambda file: (file.name, file))) if ordered else None
    return digest([of_files, *sorted(own.digest for own in defined)], 16) if defined else of_files


def _refresh(files: list[Path]) -> None:
    """Python runs a file once, so if any was edited since, all are run again: the others may hold its old classes."""
    stamps = {file: (file.stat().st_mtime_ns, files_digest([file])) for file in files}
    edited = [file for file in files if _stamps.get(file, _unedited(stamps[file])) != stamps[file]]
    for file in edited:  # bytecode knows its source only by size and whole seconds
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
    loaded = _loaded_modules(files) if edited else {}
    if not loaded.keys().isdisjoint(edited):
        for file, module in loaded.items():
            try:
                _run_again(module)
            except Exception as error:
                raise UserError(f"{file} cannot be imported again: {type(error).__name__}: {error}") from error
    _stamps.update(stamps)


def _unedited(stamp: tuple[int, str]) -> tuple[int, str] | None:
    """A file that is older than this process is as it was whenever the user imported it."""
    return stamp if stamp[0] / 1e9 < psutil.Process().create_time() else None


def _loaded_modules(files: list[Path]) -> dict[Path, ModuleType]:
    names, found = {file.name for file in files}, {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) and name != "__main__" else None
        if isinstance(file, str) and os.path.basename(file) in names:
            found[Path(file).resolve()] = module
    return {file: found[file] for file in files if file in found}


def _run_again(module: ModuleType) -> None:
    for name in [name for name, value in vars(module).items() if callable(value)]:
        delattr(module, name)  # a reload alone would keep a class that the file no longer has
    importlib.reload(module)


def _is_library(file: Path) -> bool:
    return "site-packages" in file.parts or any(file.is_relative_to(root) for root in (*_LIBRARIES, _PACKAGE))


def module_files(dotted: str, search: list[str] | None = None) -> Iterator[Path]:
    """The source files that importing `dotted` would run, found without running them."""
    for depth, name in enumerate(dotted.split(".")):
        if not name.isidentifier() or name == "__main__":
            return
        # Only the general search knows editable installs; PathFinder alone can look inside a package.
        top_level = depth == 0 and search is None and name not in sys.modules
        spec = find_spec(name) if top_level else PathFinder.find_spec(name, search)
        if spec is None and depth == 0 and search is None:
            spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        if spec.submodule_search_locations is None:
            return
        search = [str(Path(folder) / name) for folder in search] if search else list(spec.submodule_search_locations)


def _imported_files(file: Path) -> Iterator[Path]:
    if _is_library(file):
        return
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from module_files(alias.name)
        elif isinstance(node, ast.ImportFrom):
            search = [str(file.parents[node.level - 1])] if node.level else None
            for alias in node.names:
                yield from module_files(".".join(filter(None, [node.module, alias.name])), search)
