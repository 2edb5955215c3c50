"""Writing files so that a crash or a full disk never leaves half of one."""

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

# What a spreadsheet would run as a formula, after any quotes that were put before it. A plain number is harmless.
_FORMULA = re.compile(r"'*(?!-?\d+(\.\d+)?\Z)[-+=@\t\r]")


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a sibling of `path` to write to, which takes its place once it is whole and on disk.

    Whatever holds a copy of the user's rows is `private`: only they can read it."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        if private:
            partial.unlink(missing_ok=True)
            partial.touch(0o600)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: Path, content: Any, private: bool = False) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    with replacing(path, private) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")  # JSON's own escape, for a path that is not UTF-8


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        # The writer quotes only the line ends that it uses itself, and a reader takes either.
        writer = csv.writer(SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n")), lineterminator="\r\n")
        writer.writerow(header)
        writer.writerows(rows)


def read_csv(path: Path, header: Sequence[str], record: Callable[[list[str]], Record]) -> list[Record]:
    """What `write_csv` wrote. `record` takes a line's cells."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = csv.reader(file)
        try:
            if next(lines, []) != list(header):
                raise ValueError(f"the header is not {','.join(header)}")
            return [record(cells) for cells in lines]
        except ValueError as error:
            raise UserError(f"{path} is damaged at line {lines.line_num}: {error}.") from error


def write_array(path: Path, shape: tuple[int, ...], chunks: Iterable["np.ndarray"]) -> None:
    """A private `.npy` file, piece by piece. The first piece gives its type."""
    from numpy.lib.format import write_array_header_1_0

    with replacing(path, private=True) as partial, partial.open("wb") as file:
        for chunk in chunks:
            if not file.tell():
                write_array_header_1_0(file, {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape})
            file.write(chunk.tobytes())


def as_cell(text: str) -> str:
    """The user's text, in a form that a spreadsheet shows and does not run."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def absolute(path: str | Path) -> Path:
    """A path as the user typed it."""
    return Path(os.path.abspath(os.path.expanduser(path)))
