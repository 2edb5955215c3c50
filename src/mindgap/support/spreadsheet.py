"""Reading CSV and TSV files as spreadsheets really save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mindgap.support.errors import UserError

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
MAX_BYTES = 2**30
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: list[str]
    rows: dict[int, dict[str, str]]  # by line number, then column

    def error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {problem}.")


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, and failing those the Western code page of Windows."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a text file.")
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    encodings = [name for mark, name in _MARKS.items() if content.startswith(mark)][:1] or ["utf-8-sig", "cp1252"]
    if encodings[0] == "utf-8-sig" and b"\0" in content[:200]:  # UTF-16 without its mark
        encodings = ["utf-16-le" if content.index(b"\0") % 2 else "utf-16-be"]
    for encoding in encodings:
        try:
            return unicodedata.normalize("NFC", content.decode(encoding).lstrip("\ufeff").rstrip("\x1a"))
        except UnicodeDecodeError:
            continue
    raise UserError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")


def read_sheet(path: Path, name_column: Callable[[str], str | None], required: set[str]) -> Sheet:
    """The rows under the first line that has the `required` columns.

    `name_column` gets each heading in lower case with underscores, and names its column, or skips it with None."""
    text = read_text(path)
    for delimiter in DELIMITERS:
        lines = _lines(path, text, delimiter, strict=False)
        for _, (header_line, header) in zip(range(HEADER_WITHIN_ROWS), lines, strict=False):
            names = [name_column(re.sub(r"[\W_]+", "_", cell.lower()).strip("_")) for cell in header]
            if required <= set(names):
                return _sheet(path, text, delimiter, header_line, header, names)
    raise UserError(f"{path} has no header with the columns {' and '.join(sorted(required))}.")


def _sheet(path: Path, text: str, delimiter: str, start: int, header: list[str], names: list[str | None]) -> Sheet:
    sheet = Sheet(path, [name for name in names if name], {})
    for name in sheet.columns:
        if len(same := [cell for cell, other in zip(header, names, strict=True) if other == name]) > 1:
            raise sheet.error(start, f"the columns {' and '.join(same)} could both be the {name}. Rename one")
    for line, cells in _lines(path, text, delimiter, strict=True):
        if line <= start or cells == header:  # files that were joined repeat their header
            continue
        if any(cells[len(header) :]):
            raise sheet.error(line, f"{len(cells)} cells under {len(header)} headings. Quote cells with {delimiter!r}")
        cells += [""] * (len(header) - len(cells))
        sheet.rows[line] = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if not sheet.rows:
        raise UserError(f"{path} has no rows under its header.")
    return sheet


def _lines(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The lines that are not blank. The wrong delimiter breaks quoting, so only a `strict` reading reports that."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
