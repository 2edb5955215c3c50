"""Reading tables as people really save them, whatever their encoding, delimiter, title lines and blank rows.

The caller tells `read_sheet` how to recognise the header, and gets a `Sheet` whose cells are all text. It can then
find columns by their headings, and parse numbers with `mindgap.support.numbers`.
"""

import csv
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from mindgap.support.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50  # how many non-blank rows are searched for the start of the table
MAX_BYTES = 2**30
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SENTINEL_ROW = "end"


@dataclass(frozen=True)
class Sheet:
    """A table from a user's file.

    Attributes:
        path: The file.
        headings: Each column's heading. If the file has no header, they are "1", "2" and so on.
        cells: The stripped text of each cell. The index is the line number in the file, and the columns are numbered
            from 0, like `headings`. Columns that were not asked for are absent.
        delimiter: The character between the cells.
    """

    path: Path
    headings: list[str]
    cells: "pd.DataFrame"
    delimiter: str = ","

    def error(self, line: int, problem: str) -> UserError:
        """Return an error that names the file and the line. `problem` has no full stop at its end."""
        return UserError(f"{self.path}, line {line}: {problem}.")

    def require_one_column(self, columns: list[int], role: str, remedy: str = "Rename one of them") -> int:
        """Return the only column in `columns`, or raise if several compete for a `role` such as "label"."""
        if len(columns) > 1:
            names = " and ".join(self.headings[column] for column in columns[:2])
            raise UserError(f"{self.path}: the columns {names} could both be the {role}. {remedy}.")
        return columns[0]


@dataclass(frozen=True)
class DelimitedText:
    """The text of a table whose layout is known, but whose rows are yet to be parsed.

    Attributes:
        path: The file.
        text: The file's whole text.
        delimiter: The character between the cells.
        first_line: The number of the line on which the rows begin.
        headings: Each column's heading.
        has_header: Whether the headings come from the file.
    """

    path: Path
    text: str
    delimiter: str
    first_line: int
    headings: list[str]
    has_header: bool = False

    def read(self, columns: Sequence[int] | None = None, max_rows: int | None = None) -> Sheet:
        """Parse the table, and keep only the given columns of its first `max_rows` rows. None stands for all."""
        line_numbers: list[int] = []
        cells: list[str] = []
        for line_number, row in islice(self._rows(), max_rows):
            line_numbers.append(line_number)
            cells += row if columns is None else [row[column] for column in columns]
        if not line_numbers:
            raise UserError(f"{self.path} has no rows under its header.")
        frame = _build_frame(line_numbers, cells)
        return Sheet(self.path, self.headings, frame.set_axis(columns or frame.columns, axis=1), self.delimiter)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its line number. Short rows are padded, blank ones skipped, and long ones refused."""
        width = len(self.headings)
        for line_number, row in _parse_rows(self.path, self.text, self.delimiter, self.first_line):
            if any(row[width:]):
                cell_count = max(position for position, cell in enumerate(row, start=1) if cell)
                raise UserError(
                    f"{self.path}, line {line_number}: {cell_count} cells are more than the {width} that the table has "
                    f"room for. If a cell contains {self.delimiter!r}, put it in double quotes."
                )
            if len(row) != width:
                row = row[:width] + [""] * (width - len(row))
            repeats_header = self.has_header and row == self.headings  # as in files that were concatenated
            if any(row) and not repeats_header:
                yield line_number, row


def slug(heading: str) -> str:
    """Return a heading in lower case with underscores between its words: "File-Name" becomes "file_name"."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def find_matching_columns(headings: Sequence[str], patterns: Iterable[str], taken: Collection[str] = ()) -> list[int]:
    """Return the columns whose headings match the first of `patterns` that matches any heading.

    Headings are compared in lower case, with underscores between their words.

    Args:
        headings: The table's headings.
        patterns: Regular expressions for a whole heading, from the most reliable to the least.
        taken: Headings, in that same form, that are in use for something else and must not match.
    """
    names = [slug(heading) for heading in headings]
    for pattern in patterns:
        columns = [column for column, name in enumerate(names) if re.fullmatch(pattern, name) and name not in taken]
        if columns:
            return columns
    return []


def read_text(path: Path) -> str:
    """Return a file's text in whichever encoding it has, with Unix line ends and composed accents (NFC)."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a text file.")
    # The detector prefers encodings whose result looks like prose, which names and numbers do not. A sample of one
    # character turns that off, so that all that matters is whether the file decodes.
    decoded = from_bytes(
        path.read_bytes(), steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. It may be a workbook from a spreadsheet program. "
            "Save it as CSV in UTF-8."
        )
    text = str(decoded)
    for character in "\0\x1a\ufeff":  # NUL, the end-of-file mark of DOS, and byte order marks
        text = text.replace(character, "")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_sheet(
    path: Path, is_header: Callable[[list[str]], bool], is_key: Callable[[str], bool] | None = None
) -> Sheet | None:
    """Read a delimited text file as a table, without its title lines and blank rows.

    Args:
        path: The file.
        is_header: Tells whether a line's cells are the header. The table is what follows the first such line.
        is_key: Tells whether a cell identifies a row of data, as an image's file name does. If no line is a header,
            the table starts at the first line with such a cell.

    Returns:
        The table, or None if the file has neither a header nor a key.
    """
    text = read_text(path)
    if table := find_header(path, text, is_header):
        return table.read()
    return _read_from_first_key(path, text, is_key) if is_key else None


def find_header(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> DelimitedText | None:
    """Return the table under the first line of a file's `text` whose cells are a header, or None if there is none."""
    for line in _split_first_lines(text, DELIMITERS):
        if is_header(line.cells):
            return DelimitedText(path, text, line.delimiter, line.number + 1, line.cells, has_header=True)
    return None


def json_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with the number of its line."""
    for line_number, line in enumerate(_lines(read_text(path)), start=1):
        if not line.strip():
            continue
        try:
            yield line_number, dict(json.loads(line).items())
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"{path}, line {line_number}: this is not a JSON object. Put one complete object on each line."
            ) from error


def read_json_lines(path: Path) -> Sheet:
    """Read a file with one JSON object on each line as a table, whose headings are the objects' keys."""
    import pandas as pd  # slow to import

    rows_by_line = {
        line_number: {key: str(value).strip() for key, value in fields.items() if value is not None}
        for line_number, fields in json_objects(path)
    }
    cells = pd.DataFrame(list(rows_by_line.values()), list(rows_by_line), dtype=object).fillna("")
    return Sheet(path, list(cells), cells.set_axis(range(cells.shape[1]), axis=1))


def _lines(text: str) -> Iterator[str]:
    """Yield each line of a text, with a line feed at its end. A list or a StringIO would copy the whole text."""
    for match in re.finditer(r"[^\n]*\n|[^\n]+", text):
        line = match[0]
        yield line if line.endswith("\n") else f"{line}\n"


class _Line(NamedTuple):
    """One line of a file, split at a candidate delimiter."""

    delimiter: str
    number: int
    cells: list[str]

    def numbered_headings(self) -> list[str]:
        """Return "1", "2" and so on, as the headings of a table that starts with this line and has no header."""
        return [str(column + 1) for column in range(len(self.cells))]

    def can_be_header_of(self, row: "_Line") -> bool:
        """Return whether this line is as wide as `row` and, unlike a title, has more than one filled cell."""
        filled_cells = sum(map(bool, self.cells))
        return self.delimiter == row.delimiter and len(self.cells) == len(row.cells) and filled_cells > 1


def _split_first_lines(text: str, delimiters: str) -> Iterator[_Line]:
    """Yield the first non-blank lines split at the first delimiter, then the same lines split at the next one."""
    # Take spare lines, because those that hold only delimiters turn out to be blank too.
    matches = islice(re.finditer(r"^.*\S.*$", text, re.MULTILINE), 4 * HEADER_WITHIN_ROWS)
    lines_by_number = {}
    for match in matches:
        line_number = text.count("\n", 0, match.start()) + 1
        lines_by_number[line_number] = match[0][: csv.field_size_limit()]

    for delimiter in delimiters:
        yielded = 0
        for line_number, line in lines_by_number.items():
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield _Line(delimiter, line_number, cells)
                yielded += 1
            if yielded == HEADER_WITHIN_ROWS:
                break


def _read_from_first_key(path: Path, text: str, is_key: Callable[[str], bool]) -> Sheet | None:
    """Read a table without a known header, from the first line with a cell that `is_key`. None if there is none."""
    # Delimited cells, as in "1.jpg;cat". The line above may be a header with unfamiliar headings.
    previous = None
    for line in _split_first_lines(text, DELIMITERS):
        if len(line.cells) > 1 and any(map(is_key, line.cells)):
            if previous and previous.can_be_header_of(line):
                return DelimitedText(path, text, line.delimiter, line.number, previous.cells, has_header=True).read()
            return DelimitedText(path, text, line.delimiter, line.number, line.numbered_headings()).read()
        previous = line

    # A key that may contain spaces, either alone or followed by one word, as in "my cat/1.jpg 0".
    for line in _split_first_lines(text, "\t"):
        whole_line = "\t".join(line.cells).strip()
        if is_key(whole_line):
            return DelimitedText(path, text, "\t", line.number, ["1"]).read()
        words = whole_line.rsplit(maxsplit=1)
        if len(words) == 2 and is_key(words[0]):
            return _read_pairs(path, text, line.number)

    # Cells separated by spaces, as in "1.jpg 0 2 1".
    for line in _split_first_lines(text, " "):
        if is_key(line.cells[0]):
            return DelimitedText(path, text, " ", line.number, line.numbered_headings()).read()
    return None


def _parse_rows(path: Path, text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, stripped cells) for each row from `first_line` on. A quoted cell may span several lines."""
    last_line = text.count("\n") + (0 if text.endswith("\n") else 1)
    lines = islice(_lines(text), first_line - 1, None)
    # pandas.read_csv is not used, because before version 3 it can overflow its buffer on rows of unequal length.
    # The sentinel row reveals a quote that is never closed, which would swallow it.
    reader = csv.reader(chain(lines, [_SENTINEL_ROW]), delimiter=delimiter, skipinitialspace=True)
    row_start = first_line
    try:
        for row in reader:
            row_end = first_line + reader.line_num - 1
            if row_end <= last_line:
                yield row_start, list(map(str.strip, row))
            elif row != [_SENTINEL_ROW]:
                raise csv.Error(f"a quote in line {row_start} is never closed")
            row_start = row_end + 1
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table: {error}. Check its quotes and delimiters.") from error


def _read_pairs(path: Path, text: str, first_line: int) -> Sheet:
    """Read a table of two columns, by cutting each line from `first_line` on at its last white space."""
    line_numbers = []
    cells = []
    for line_number, line in enumerate(text.split("\n"), start=1):
        if line_number < first_line or not line.strip():
            continue
        pair = line.strip().rsplit(maxsplit=1)
        line_numbers.append(line_number)
        cells += pair if len(pair) == 2 else [pair[0], ""]
    return Sheet(path, ["1", "2"], _build_frame(line_numbers, cells), " ")


def _build_frame(line_numbers: list[int], cells: list[str]) -> "pd.DataFrame":
    """Return a frame indexed by line number, given all cells row by row in one flat list.

    The list is flat because a list for each of a million rows would keep the garbage collector busy.
    """
    import pandas as pd

    table = np.array(cells, dtype=object).reshape(len(line_numbers), -1)
    return pd.DataFrame(table, np.array(line_numbers), dtype=object)
