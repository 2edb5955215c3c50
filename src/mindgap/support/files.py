"""Writing files so that a crash or a full disk never leaves half of one, and reading CSV files back."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from mindgap.support.errors import UserError

if TYPE_CHECKING:
    import numpy as np

Record = TypeVar("Record")

# The start of a cell that a spreadsheet would run as a formula, after any apostrophes that already escape it.
# A plain negative number is harmless.
_FORMULA = re.compile(r"'*(?!-?\d+(\.\d+)?\Z)[-+=@\t\r]")
_OWNER_ONLY = 0o600


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and move that file to `path` once it is complete and on disk.

    If the `with` block raises, `path` is left as it was.

    Args:
        path: The file to create or replace.
        private: Whether only the owner may read the file. Set it for any file that holds the user's examples.
    """
    temporary = path.with_name(f".partial-{path.name}")
    try:
        if private:
            temporary.unlink(missing_ok=True)
            temporary.touch(_OWNER_ONLY)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        if temporary.exists():
            temporary.unlink()


def write_json(path: Path, content: Any, private: bool = False) -> None:
    """Write a JSON file atomically. NaN and infinity are refused. Only its owner can read a `private` file."""
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    with atomic_write(path, private) as temporary:
        # For a file name that is not UTF-8, "backslashreplace" writes the same escapes that JSON uses.
        temporary.write_text(text, "utf-8", "backslashreplace")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file atomically, in UTF-8 and with Unix line ends."""
    with atomic_write(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        # A reader ends a line at CR or LF, but csv.writer quotes only the characters of its own line terminator.
        # So it is told to use CRLF, which is changed to LF on the way to the file.
        def write_with_unix_line_end(line: str) -> int:
            return file.write(f"{line[:-2]}\n")

        writer = csv.writer(SimpleNamespace(write=write_with_unix_line_end), lineterminator="\r\n")
        writer.writerow(header)
        writer.writerows(rows)


def read_csv(path: Path, header: Sequence[str], parse_row: Callable[[list[str]], Record]) -> list[Record]:
    """Read a CSV file that mindgap wrote, and return `parse_row(cells)` for each of its rows.

    Raises:
        UserError: If the file does not start with `header`, or `parse_row` raises a ValueError.
    """
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file)
        try:
            if next(reader, []) != list(header):
                raise ValueError(f"the header is not {','.join(header)}")
            return [parse_row(cells) for cells in reader]
        except ValueError as error:
            raise UserError(f"{path} is damaged at line {reader.line_num}: {error}.") from error


def write_array(path: Path, shape: tuple[int, ...], chunks: Iterable["np.ndarray"]) -> None:
    """Write a `.npy` file of `shape` one chunk at a time, atomically and readable only by its owner.

    The first chunk gives the dtype, so there must be at least one, even if it is empty.
    """
    from numpy.lib.format import write_array_header_1_0

    with atomic_write(path, private=True) as temporary, temporary.open("wb") as file:
        for chunk in chunks:
            if file.tell() == 0:
                write_array_header_1_0(file, {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape})
            file.write(chunk.tobytes())


def escape_formula(text: str) -> str:
    """Escape the user's text for a CSV cell, so that a spreadsheet does not run it: =SUM(A1) becomes '=SUM(A1)."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that was added to keep a spreadsheet from running a cell as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def absolute_path(path: str | Path) -> Path:
    """Return the absolute form of a path that the user typed. This expands ~, but does not follow symbolic links."""
    return Path(os.path.abspath(os.path.expanduser(path)))
