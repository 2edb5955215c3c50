"""Opening a table in any format: CSV, JSON Lines, Parquet or a DataFrame.

Its first rows are read at once, to choose the columns. Only the chosen columns are then read in full, because a table
can have a hundred columns of probabilities that are not needed.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mindgap.deploy.gate.inputs.column import Column, quote
from mindgap.deploy.gate.inputs.headings import INDEX_HEADING, is_familiar
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import find_header, json_objects, read_text, slug

PREVIEW_ROWS = 2000
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")

TableSource: TypeAlias = Path | pd.DataFrame


@dataclass(frozen=True, eq=False)
class InputTable:
    """A table of which only the first rows have been read.

    Attributes:
        name: The table's name in messages.
        preview: The first rows of each column.
        read: A function that returns the whole columns at the given positions.
        is_from_mindgap: Whether mindgap made the table by running a model, so that the user's flags do not apply to it.
    """

    name: str
    preview: list[Column]
    read: Callable[[Sequence[int]], list[Column]]
    is_from_mindgap: bool = False

    @property
    def short_name(self) -> str:
        """The table's name without its folder, for pages that others will read."""
        return Path(self.name).name

    @property
    def headings(self) -> list[str]:
        """The heading of each column."""
        return [column.heading for column in self.preview]


def is_table(source: TableSource) -> bool:
    """Return whether the source is a DataFrame, or a path whose suffix is that of a table."""
    if isinstance(source, pd.DataFrame):
        return True
    suffix = source.suffix.lower()
    # Spark and others write a Parquet table as a folder of parts.
    return suffix in PARQUET_SUFFIXES or (suffix in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES) and not source.is_dir())


def open_table(source: TableSource, name: str, named_headings: Collection[str]) -> InputTable:
    """Open a table. The `named_headings` are those that the user gave, which help to find a CSV file's header."""
    if isinstance(source, pd.DataFrame):
        return open_frame(source, name)
    if source.suffix.lower() in PARQUET_SUFFIXES:
        return _open_parquet(source, name)
    if source.suffix.lower() in _JSON_SUFFIXES:
        return _open_json_lines(source, name)
    return _open_delimited(source, name, named_headings)


def open_frame(frame: pd.DataFrame, name: str, is_from_mindgap: bool = False) -> InputTable:
    """Open a DataFrame. Its index counts as a column, unless it only repeats one."""
    if frame.empty:
        raise UserError(f"{name} has no rows.")
    columns = [Column(name, str(heading), values.reset_index(drop=True)) for heading, values in frame.items()]
    for level, level_name in enumerate(frame.index.names):
        heading = INDEX_HEADING if level_name is None else str(level_name)
        if heading not in frame.columns:
            columns.append(Column(name, heading, pd.Series(frame.index.get_level_values(level))))
    if frame.index.nlevels > 1:  # Its levels name an example together.
        heading = ",".join(map(str, frame.index.names))
        columns.append(Column(name, heading, pd.Series([", ".join(map(str, key)) for key in frame.index])))
    preview = [Column(name, column.heading, column.values.head(PREVIEW_ROWS)) for column in columns]
    return InputTable(name, preview, lambda positions: [columns[position] for position in positions], is_from_mindgap)


def _open_parquet(path: Path, name: str) -> InputTable:
    """Open a Parquet file, or a folder of them."""
    import pyarrow
    import pyarrow.dataset

    def to_columns(read: Callable[[], pyarrow.Table]) -> list[Column]:
        try:
            frame = read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{name} cannot be read as Parquet: {str(error).splitlines()[0]}") from error
        if frame.empty:
            raise UserError(f"{name} has no rows.")
        return [Column(name, heading, values, path) for heading, values in frame.items()]

    def dataset() -> pyarrow.dataset.Dataset:
        return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")

    preview = to_columns(lambda: dataset().head(PREVIEW_ROWS))

    def read(positions: Sequence[int]) -> list[Column]:
        return to_columns(lambda: dataset().to_table([preview[position].heading for position in positions]))

    return InputTable(name, preview, read)


def _open_json_lines(path: Path, name: str) -> InputTable:
    """Open a file with one JSON object on each line. The keys of its first lines are the headings."""
    headings = list(dict.fromkeys(key for _, fields in islice(json_objects(path), PREVIEW_ROWS) for key in fields))
    if not headings:
        raise UserError(f"{name} has no rows.")

    def read(positions: Sequence[int], max_rows: int | None = None) -> list[Column]:
        line_numbers = []
        cells: dict[str, list[object]] = {headings[position]: [] for position in positions}
        for line_number, fields in islice(json_objects(path), max_rows):
            line_numbers.append(line_number)
            for heading, values in cells.items():
                values.append(fields.get(heading))
        index = pd.Index(line_numbers)
        return [Column(name, heading, pd.Series(values, index, object), path) for heading, values in cells.items()]

    return InputTable(name, read(range(len(headings)), PREVIEW_ROWS), read)


def _open_delimited(path: Path, name: str, named_headings: Collection[str]) -> InputTable:
    """Open a CSV or TSV file. Its header is the first line with two familiar headings, or else one, or else none."""
    named_slugs = set(map(slug, named_headings))

    def is_header(cells: list[str], familiar_needed: int) -> bool:
        familiar_count = sum(bool(cell) and (is_familiar(cell) or slug(cell) in named_slugs) for cell in cells)
        has_only_words = all(re.search(r"[^\W\d]", cell) for cell in cells if cell)
        return any(cells[1:]) and familiar_count >= familiar_needed and (familiar_count > 0 or has_only_words)

    def is_only_heading(cells: list[str]) -> bool:
        return slug(cells[0]) in named_slugs and not any(cells[1:])

    text = read_text(path)
    table = (
        find_header(path, text, lambda cells: is_header(cells, 2))
        or find_header(path, text, is_only_heading)
        or find_header(path, text, lambda cells: is_header(cells, 1))
        or find_header(path, text, lambda cells: is_header(cells, 0))
    )
    missing_header = f"{name} needs a header that names its columns, such as id,prediction or id,label"
    if table is None:
        raise UserError(f"{missing_header}.")
    if len(table.headings) == 1 and path.suffix.lower() != ".csv":  # One heading does not show the delimiter.
        table = replace(table, delimiter="\t")

    def read(positions: Sequence[int], max_rows: int | None = None) -> list[Column]:
        cells = table.read(positions, max_rows).cells
        # pandas writes its index under an empty heading.
        return [Column(name, table.headings[i] or INDEX_HEADING, cells[i], path, table.delimiter) for i in positions]

    # Spreadsheets add columns that have neither a heading nor any cells.
    first_rows = read(range(len(table.headings)), PREVIEW_ROWS)
    used = [i for i, column in enumerate(first_rows) if table.headings[i] or column.texts.distinct != [""]]
    preview = [first_rows[i] for i in used]
    if not any(is_familiar(heading) or slug(heading) in named_slugs for heading in table.headings if heading):
        for column in preview:
            if column.heading in column.texts.distinct:
                raise UserError(f"{missing_header}. {quote(column.heading)} in its first row is a value.")
    return InputTable(name, preview, lambda positions: read([used[position] for position in positions]))
