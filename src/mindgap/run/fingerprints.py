"""Fingerprints of the code and files that a run's result depends on."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mindgap.store.identity import settings
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

_LIBRARIES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
_PACKAGE = Path(__file__).resolve().parents[1]


def files_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()[:16]


@cache
def own_code() -> str:
    return files_digest(sorted(_PACKAGE.rglob("*.py")))


def user_code(config: Config) -> str | None:
    """The modules that the config's `_target_`s name, and the user's own modules that those import."""
    files: set[Path] = set()
    for key, target in settings(config).items():
        if key.endswith("_target_") and not str(target).startswith(("mindgap.", "torch.")):
            found = list(module_files(str(target)))
            if not found:
                raise UserError(f"{key}={target}: no such module in the current folder, --config-dir or sys.path.")
            files.update(found)
    waiting = list(files)
    while waiting:
        for file in _imported_files(waiting.pop()):
            if file not in files and not _is_library(file):
                files.add(file)
                waiting.append(file)
    return files_digest(sorted(files, key=lambda file: (file.name, file))) if files else None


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
