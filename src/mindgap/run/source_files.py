"""Find the source files of a module, and those that it imports, without running any of them."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from mindgap.support.errors import UserError

MINDGAP_FOLDER = Path(__file__).resolve().parents[1]
_LIBRARY_FOLDERS = (
    *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")),
    MINDGAP_FOLDER,
)


def is_library_file(file: Path) -> bool:
    """Return whether the file belongs to Python, an installed package or mindgap, rather than to the user."""
    return "site-packages" in file.parts or any(file.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def module_files(dotted_name: str, search_folders: list[str] | None = None) -> Iterator[Path]:
    """Yield the source files that importing `dotted_name` would run: each package's `__init__.py`, then the module.

    Args:
        dotted_name: The name of a module, which may go on to name something in it, as in `package.module.Class`.
        search_folders: Where to look for the first name, for a relative import. None searches like `import` does.
    """
    for name in dotted_name.split("."):
        if not name.isidentifier() or name == "__main__":
            return
        spec = _find_top_level_spec(name) if search_folders is None else PathFinder.find_spec(name, search_folders)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        if spec.submodule_search_locations is None:  # It is not a package, so any further name is an attribute.
            return
        if search_folders:
            search_folders = [str(Path(folder) / name) for folder in search_folders]
        else:
            search_folders = list(spec.submodule_search_locations)


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    """Return where a top-level module is, or None if it cannot be found."""
    if name not in sys.modules:
        return find_spec(name)  # Unlike PathFinder, this knows editable installs.
    return PathFinder.find_spec(name) or getattr(sys.modules[name], "__spec__", None)


def with_imported_files(files: Iterable[Path]) -> list[Path]:
    """Return `files` and all of the user's files that they import, directly or not, each after those that it imports.

    Imports from libraries are not followed.
    """
    ordered: list[Path] = []
    visited: set[Path] = set()

    def visit(file: Path) -> None:
        if file in visited:
            return
        visited.add(file)
        for imported in _directly_imported_files(file):
            if not is_library_file(imported):
                visit(imported)
        ordered.append(file)

    for file in sorted(files):
        visit(file)
    return ordered


def _directly_imported_files(file: Path) -> Iterator[Path]:
    """Yield the source files that the import statements in one of the user's files name. A library's yields none."""
    if is_library_file(file):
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
            # `level` is the number of leading dots of a relative import.
            search_folders = [str(file.parents[node.level - 1])] if node.level else None
            for alias in node.names:
                dotted_name = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from module_files(dotted_name, search_folders)
