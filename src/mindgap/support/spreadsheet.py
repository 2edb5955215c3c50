"""The one reader of tables as people really save them: it finds the delimiter and the header, and gives cells of text.

A caller says how to know its header, finds its columns with `matching`, and their numbers with `numbers.py`."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from mindgap.support.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
MAX_BYTES = 2**30
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_END = "end"  # a last row of our own, which an open quote would swallow


@dataclass(frozen=True)
class Sheet:
    path: Path
    headings: list[str]  # 1, 2, and so on, where the file has no header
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


def slug(heading: str) -> str:
    """A heading in lower case, with underscores between its words."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def matching(headings: Sequence[str], patterns: Iterable[str], taken: Collection[str] = ()) -> list[int]:
    """The columns that can have a role, given `patterns` for the slug of its heading from the surest to the least sure.
    The first pattern that fits any decides. Slugs that are `taken` fit none."""
    names = [slug(heading) for heading in headings]
    for pattern in patterns:
        if places := [place for place, name in enumerate(names) if re.fullmatch(pattern, name) and name not in taken]:
            return places
    return []


def read_text(path: Path) -> str:
    """A file's text, with one kind of line end and of accent."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a text file.")
    # Names and numbers are no prose. With a sample of one character, what decodes counts, not what looks likely.
    match = from_bytes(
        path.read_bytes(), steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError(f"{path} is a workbook or not in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    text = re.sub("[\0\x1a\ufeff]", "", str(match))
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_sheet(
    path: Path, is_header: Callable[[list[str]], bool], is_key: Callable[[str], bool] | None = None
) -> Sheet | None:
    """The table under the first line that `is_header`, without blank rows. Failing that, the table that starts at the
    first line with a cell that `is_key`, such as a file's name. None if the file has neither."""
    text = read_text(path)
    for line in _first_lines(text, DELIMITERS):
        if is_header(line.cells):
            return _delimited(path, text, line.delimiter, line.number + 1, line.cells, headed=True)
    return _from_first_key(path, text, is_key) if is_key else None


def read_json_lines(path: Path) -> Sheet:
    """A table of one JSON object a line, with their keys as its headings."""
    import pandas as pd  # slow to import

    rows = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                rows[number] = {key: str(value).strip() for key, value in json.loads(line).items() if value is not None}
        except (ValueError, AttributeError) as error:
            raise UserError(f"{path}, line {number}: this is no JSON object. Put one on each line.") from error
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna("")
    return Sheet(path, list(cells), cells.set_axis(range(cells.shape[1]), axis=1))


class _Line(NamedTuple):
    delimiter: str
    number: int
    cells: list[str]

    def numbered_headings(self) -> list[str]:
        return [str(place + 1) for place in range(len(self.cells))]

    def can_head(self, row: "_Line") -> bool:
        """A title has one cell, and a header is as wide as its rows."""
        return self.delimiter == row.delimiter and len(self.cells) == len(row.cells) and sum(map(bool, self.cells)) > 1


def _first_lines(text: str, delimiters: str) -> Iterator[_Line]:
    """Those that are not blank, as each delimiter in turn would cut them."""
    found = islice(re.finditer(r"^.*\S.*$", text, re.MULTILINE), 4 * HEADER_WITHIN_ROWS)
    texts = {text.count("\n", 0, line.start()) + 1: line[0][: csv.field_size_limit()] for line in found}
    for delimiter in delimiters:
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in texts.values())
        lines = (_Line(delimiter, n, [cell.strip() for cell in row]) for n, row in zip(texts, rows, strict=True))
        yield from islice((line for line in lines if any(line.cells)), HEADER_WITHIN_ROWS)


def _from_first_key(path: Path, text: str, is_key: Callable[[str], bool]) -> Sheet | None:
    """Tries delimiters, then a key alone or with one word after it, then spaces as the delimiter."""
    above = None
    for line in _first_lines(text, DELIMITERS):
        if len(line.cells) > 1 and any(map(is_key, line.cells)):
            header = above.cells if above and above.can_head(line) else None
            return _delimited(path, text, line.delimiter, line.number, header or line.numbered_headings(), bool(header))
        above = line
    for line in _first_lines(text, "\t"):
        if is_key(whole := "\t".join(line.cells).strip()):
            return _delimited(path, text, "\t", line.number, ["1"])
        if len(words := whole.rsplit(maxsplit=1)) == 2 and is_key(words[0]):
            return _pairs(path, text, line.number)
    for line in _first_lines(text, " "):
        if is_key(line.cells[0]):
            return _delimited(path, text, " ", line.number, line.numbered_headings())
    return None


def _delimited(path: Path, text: str, delimiter: str, start: int, headings: list[str], headed: bool = False) -> Sheet:
    width, numbers, cells = len(headings), list[int](), list[str]()
    for number, row in _rows(path, text, delimiter, start):
        beyond = row[width:]
        row = row[:width] + [""] * (width - len(row))
        if headed and row == headings:  # files that were joined repeat their header
            continue
        if any(beyond):
            count = width + max(place for place, cell in enumerate(beyond, start=1) if cell)
            problem = f"{count} cells under {width} headings. Quote cells with {delimiter!r}"
            raise UserError(f"{path}, line {number}: {problem}.")
        if any(row):
            numbers.append(number)
            cells += row
    if not numbers:
        raise UserError(f"{path} has no rows under its header.")
    return Sheet(path, headings, _frame(numbers, cells), delimiter)


def _rows(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """From line `start` on, each row's first line and its stripped cells. A quoted cell may span lines."""
    body = "".join(text.split("\n", start - 1)[start - 1 :])
    # Not pandas.read_csv: before version 3, it can overflow its buffer on rows of unequal length.
    reader = csv.reader(io.StringIO(f"{body}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
    number, last = start, start + body.count("\n") + 1
    try:
        for row in reader:
            if (following := start + reader.line_num) <= last:
                yield number, list(map(str.strip, row))
            elif row != [_END]:
                raise csv.Error(f"a quote in line {number} is never closed")
            number = following
    except csv.Error as error:
        raise UserError(f"{path} is no table: {error}. Check its quotes and delimiters.") from error


def _pairs(path: Path, text: str, start: int) -> Sheet:
    """Each line from `start` on, cut in two at its last white space."""
    lines = {n: line.strip() for n, line in enumerate(text.split("\n"), start=1) if n >= start and line.strip()}
    cells = [cell for line in lines.values() for cell in [*line.rsplit(maxsplit=1), ""][:2]]
    return Sheet(path, ["1", "2"], _frame(list(lines), cells), " ")


def _frame(numbers: list[int], cells: list[str]) -> "pd.DataFrame":
    """From one flat list, since a list for each of a million rows keeps the garbage collector busy."""
    import pandas as pd

    return pd.DataFrame(np.array(cells, dtype=object).reshape(len(numbers), -1), np.array(numbers), dtype=object)
