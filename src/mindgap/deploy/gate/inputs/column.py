"""One column of a user's table, which can be read as text or as numbers."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mindgap.data.labels import normalise_name
from mindgap.support.console import format_list, shorten
from mindgap.support.errors import UserError
from mindgap.support.numbers import read_numbers
from mindgap.support.spreadsheet import Sheet

MAX_QUOTED_CHARACTERS = 40
_FRACTION = r"[-+]?(\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?|\d+([.,]\d*)?[eE]-\d+)"
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


class Texts(NamedTuple):
    """The cells of a column as text. `codes` gives each cell's text, as an index into the `distinct` ones."""

    codes: np.ndarray
    distinct: list[str]

    def cells(self) -> np.ndarray:
        """Return the text of each cell."""
        return np.array(self.distinct, object)[self.codes]


@dataclass(frozen=True)
class Column:
    """A column of a user's table.

    Attributes:
        source: The table's name in messages.
        heading: The column's heading.
        values: The cells. They are text if they come from a CSV file, and can be anything otherwise.
        path: The table's file, if it has one.
        delimiter: The character between the cells of a CSV file, which hints at its decimal mark.
    """

    source: str
    heading: str
    values: pd.Series
    path: Path | None = None
    delimiter: str = ","

    def __str__(self) -> str:
        return f"the column {quote(self.heading)} of {self.source}"

    def take(self, positions: np.ndarray) -> "Column":
        """Return a column with the cells at `positions`, in that order."""
        return replace(self, values=self.values.iloc[positions])

    @cached_property
    def texts(self) -> Texts:
        """The cells as text. A missing value is an empty text, and a list is written as in JSON."""
        values = self.values
        if values.dtype == object and pd.api.types.infer_dtype(values) != "string":
            values = values.map(_cell_to_text)  # Lists cannot be hashed, and 1 would be taken for True.
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return Texts(codes, list(map(_cell_to_text, distinct.tolist())))

    @property
    def is_unique(self) -> bool:
        """Whether no two cells are the same."""
        return len(self.texts.distinct) == len(self.values)

    @cached_property
    def has_fractions(self) -> bool:
        """Whether some cell is a number that is not whole, or a list that starts with one."""
        first_items = pd.Series(self.texts.distinct, dtype=object).str.replace(
            r"^\[\s*([^\s,\]]+).*", r"\1", regex=True
        )
        return bool(first_items.str.fullmatch(_FRACTION).any())

    def numbers(self, ids: pd.Index) -> np.ndarray:
        """Return the cells as finite floats. `ids` names each cell's example in errors."""
        numbers = pd.to_numeric(self.values, errors="coerce") if self.delimiter != ";" else None
        if numbers is None or numbers.isna().any():  # The cells may have decimal commas or thousands separators.
            cells = pd.DataFrame({0: self.texts.cells()}, self.values.index)
            cells[0] = cells[0].str.replace(r"^\[\s*([^\s,]+)\s*\]$", r"\1", regex=True)  # Keras predicts [4.5].
            sheet = Sheet(self.path or Path(self.source), [self.heading], cells, self.delimiter)
            numbers = read_numbers(sheet, cells, (), max_value=math.inf, min_value=-math.inf)[0]
        floats = numbers.to_numpy(float)
        self.require_values(np.isfinite(floats), ids, "finite number")
        return floats

    def require_values(self, has_value: np.ndarray, ids: pd.Index, noun: str) -> None:
        """Raise unless every cell has a value. Leaving such examples out would hide a model's failures."""
        if not has_value.all():
            raise UserError(f"{self.source} has no {noun} for {describe_ids(ids[~has_value])} ({quote(self.heading)}).")


def quote(text: str) -> str:
    """Return the start of a user's text in quotes, so that a message stays short."""
    return f"'{shorten(normalise_name(text), MAX_QUOTED_CHARACTERS)}'"


def quote_all(texts: list[str], limit: int = 8) -> str:
    """Return a list of the first few texts, each in quotes."""
    return format_list([*map(quote, texts[:limit]), *texts[limit:]], limit)


def describe_ids(ids: pd.Index) -> str:
    """Return a phrase for an error message, such as "the id 7" or "2 ids: 198, 199"."""
    names = [shorten(name, MAX_QUOTED_CHARACTERS) for name in ids]
    if len(names) == 1:
        return f"the id {names[0]}"
    return f"{len(names):,} ids: {format_list(names, 5)}"


def _cell_to_text(value: object) -> str:
    """Return any cell as text."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, _COLLECTIONS):
        return json.dumps([item.item() if isinstance(item, np.generic) else item for item in value], default=str)
    return "" if pd.isna(value) else str(value)
