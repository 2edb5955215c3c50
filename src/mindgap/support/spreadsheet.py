"""Reading text files, and tables as spreadsheets really save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from charset_normalizer import from_bytes

from mindgap.support.console import notice
from mindgap.support.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
MAX_BYTES = 2**30
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_END = "end"  # a last row of our own, which an open quote would swallow


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or the Western code page of Windows, with one kind of line end and of accent."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a text file.")
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    # Names and numbers are no prose. With a sample of one character, what decodes counts, not what looks likely.
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    if match.encoding == "cp1252":
        notice(f"{path} is read as Windows-1252. If its letters come out wrong, save it in UTF-8.")
    text = re.sub("[\0\x1a\ufeff]", "", str(match))
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def slug(heading: str) -> str:
    """A heading in lower case, with underscores between its words."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


@dataclass(frozen=True)
class Sheet:
    path: Path
    headings: list[str]
    cells: "pd.DataFrame"  # stripped text, by line number and by the place of the heading
    delimiter: str = ","

    def error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {problem}.")

    def only(self, places: list[int], role: str, remedy: str = "Rename one") -> int:
        """The one column that can have this role."""
        if len(places) > 1:
            names = " and ".join(self.headings[place] for place in places[:2])
            raise UserError(f"{self.path}: the columns {names} could both be the {role}. {remedy}.")
        return places[0]


class TextTable:
    """A file whose delimiter and header are still to be found."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path)

    def openings(self, delimiters: str = DELIMITERS) -> Iterator[tuple[str, int, list[str]]]:
        """For each delimiter, the numbers and cells of the first lines that are not blank."""
        lines = list(islice(re.finditer(r"^.*\S.*$", self._text, re.MULTILINE), 4 * HEADER_WITHIN_ROWS))
        numbers = [self._text.count("\n", 0, line.start()) + 1 for line in lines]
        for delimiter in delimiters:
            texts = (line[0][: csv.field_size_limit()] for line in lines)
            rows = (next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)) for text in texts)
            stripped = ((delimiter, n, [cell.strip() for cell in row]) for n, row in zip(numbers, rows, strict=True))
            yield from islice((row for row in stripped if any(row[2])), HEADER_WITHIN_ROWS)

    def sheet(self, delimiter: str, start: int, headings: list[str]) -> Sheet:
        """The rows from line `start` on, without blank ones."""
        import pandas as pd  # slow to import

        body, width = "".join(self._text.split("\n", start - 1)[start - 1 :]), len(headings)
        # Not pandas.read_csv: before version 3, it can overflow its buffer on rows of unequal length.
        lines = csv.reader(io.StringIO(f"{body}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
        try:
            first_lines = iter(lambda: start + lines.line_num, None)  # a quoted cell may span lines
            rows = dict(zip(first_lines, lines, strict=False))
            line, last = rows.popitem()
            if last != [_END]:
                raise csv.Error(f"a quote in line {line} is never closed")
        except csv.Error as error:
            raise UserError(f"{self.path} is no table: {error}. Check its quotes and delimiters.") from error
        longest = max([width, *map(len, rows.values())])
        padded = [row + [""] * (longest - len(row)) for row in rows.values()]
        cells = pd.DataFrame(padded, list(rows), range(longest), dtype=object)
        cells = cells.map(str.strip)
        # Files that were joined repeat their header.
        cells = cells[(cells != "").any(axis=1) & (cells.iloc[:, :width] != headings).any(axis=1)]
        sheet = Sheet(self.path, headings, cells.iloc[:, :width], delimiter)
        if (long := (cells.iloc[:, width:] != "").any(axis=1)).any():
            count = cells.columns[cells.loc[long.idxmax()] != ""][-1] + 1
            raise sheet.error(long.idxmax(), f"{count} cells under {width} headings. Quote cells with {delimiter!r}")
        if cells.empty:
            raise UserError(f"{self.path} has no rows under its header.")
        return sheet

    def pairs(self, start: int) -> Sheet:
        """The rows of a list with no header, each cut in two at its last white space."""
        import pandas as pd

        lines = pd.Series(self._text.split("\n"), dtype=object).str.strip()
        lines.index += 1
        cells = lines[(lines != "") & (lines.index >= start)].str.rsplit(n=1, expand=True)
        return Sheet(self.path, ["1", "2"], cells.reindex(columns=[0, 1]).fillna(""), " ")
