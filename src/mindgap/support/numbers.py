"""Parsing the numbers of a user's table, which may be written as 1,234.5 or as 1.234,5."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from mindgap.support.spreadsheet import Sheet

if TYPE_CHECKING:
    import pandas as pd

# Cells that stand for a missing value, in lower case.
MISSING_VALUE_TEXTS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "–", "—")
_DECIMAL_MARKS = {".": "a decimal point", ",": "a decimal comma"}


class _Parsed(NamedTuple):
    """The result of parsing all cells with one decimal mark. Both series have an entry for each cell."""

    mark: str
    values: "pd.Series"  # NaN where the cell is missing or is not a number
    is_invalid: "pd.Series"


def read_numbers(
    sheet: Sheet, cells: "pd.DataFrame", integer_columns: Collection[int], max_value: float, min_value: float = 0
) -> "pd.DataFrame":
    """Parse some columns of a table as floats, with NaN for missing values.

    One decimal mark is chosen for the whole file: the one with which every cell is valid.

    Args:
        sheet: The table, for its delimiter and for error messages.
        cells: The columns of `sheet.cells` to parse.
        integer_columns: The columns that must hold non-negative whole numbers, such as steps.
        max_value: The largest value allowed in the other columns.
        min_value: The smallest value allowed.

    Raises:
        UserError: If neither mark makes every cell valid, or if both do and it is unclear which is meant.
    """
    import pandas as pd

    # One row for each cell, with its line, its column and its text.
    flat = cells.astype(object).melt(ignore_index=False, var_name="column", value_name="text").reset_index(names="line")
    # A log repeats most of its texts, so each different one is parsed only once.
    codes, distinct_texts = pd.factorize(flat.text, use_na_sentinel=False)
    is_present = ~flat.text.str.lower().isin(MISSING_VALUE_TEXTS)
    must_be_whole = flat.column.isin(list(integer_columns))

    # Semicolons usually go with decimal commas. The usual mark comes first, so that it wins a tie.
    marks = (",", ".") if sheet.delimiter == ";" else (".", ",")
    attempts = []
    for mark in marks:
        distinct_values = _parse_with_mark(pd.Series(distinct_texts, dtype=object), mark)
        values = distinct_values.take(codes).reset_index(drop=True).where(is_present)
        is_valid_integer = must_be_whole & (values % 1 == 0)
        is_valid_float = ~must_be_whole & (values <= max_value)
        is_valid = (values >= min_value) & (is_valid_integer | is_valid_float)
        attempts.append(_Parsed(mark, values, is_present & ~is_valid))
    best, second = sorted(attempts, key=lambda attempt: attempt.is_invalid.sum())

    if best.is_invalid.any():
        first_invalid = flat.line[best.is_invalid].idxmin()
        line, column, text = flat.loc[first_invalid]
        if not second.is_invalid[first_invalid]:
            problem = f"does not fit the other numbers, which have {_DECIMAL_MARKS[best.mark]}. Write them all one way"
        elif pd.isna(best.values[first_invalid]):
            problem = "is not a number"
        elif column in integer_columns:
            problem = "is not a whole number"
        else:
            problem = f"is not between {min_value:.0f} and {max_value:.0f}"
        raise sheet.error(line, f"the {sheet.headings[column]} {text!r} {problem}")

    if not second.is_invalid.any():
        is_ambiguous = is_present & (best.values != second.values)
        if is_ambiguous.any() and _choose_mark_for_ambiguous_cells(sheet, flat, is_present, is_ambiguous) != best.mark:
            best = second
    # This undoes `melt`, which stacked the cells column by column.
    return pd.DataFrame(best.values.to_numpy().reshape(cells.shape[::-1]).T, cells.index, cells.columns)


def _parse_with_mark(texts: "pd.Series", decimal_mark: str) -> "pd.Series":
    """Parse texts as floats, with NaN for any that is not a number under this decimal mark.

    A thousands separator is accepted only between groups of three digits. pandas alone would accept it anywhere.
    """
    import pandas as pd

    other_mark = "," if decimal_mark == "." else "."
    separator = f"[{other_mark}'’ \xa0\u202f\u2009]"
    has_thousands = texts.str.fullmatch(rf"\+?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:{re.escape(decimal_mark)}\d*)?")
    texts = texts.mask(has_thousands, texts[has_thousands].str.replace(separator, "", regex=True))
    if decimal_mark == ",":
        texts = texts.str.translate(str.maketrans(",.", ".,"))
    return pd.to_numeric(texts, errors="coerce").astype(float)


def _choose_mark_for_ambiguous_cells(
    sheet: Sheet, flat: "pd.DataFrame", is_present: "pd.Series", is_ambiguous: "pd.Series"
) -> str:
    """Return the decimal mark of a table with cells such as 1.000, which may mean one or a thousand.

    If the same column also has a plain number such as 500, it is not printed with three fixed decimals, so the mark
    in 1.000 separates thousands. Otherwise this raises a UserError. `flat` has the line, column and text of each cell.
    """
    line, column, text = flat[is_ambiguous].iloc[0]
    has_plain_number = (is_present & ~is_ambiguous & (flat.column == column)).any()
    if not has_plain_number:
        raise sheet.error(
            line,
            f"it is unclear whether {text!r} has decimals or thousands. Write whole numbers with digits only",
        )
    return "," if "." in text else "."
