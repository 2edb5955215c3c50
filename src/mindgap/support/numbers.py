"""The numbers of a table, read with one decimal mark for the whole file."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from mindgap.support.spreadsheet import Sheet

if TYPE_CHECKING:
    import pandas as pd

MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "–", "—")
_MARKS = {".": "a decimal point", ",": "a decimal comma"}


def read_numbers(sheet: Sheet, cells: "pd.DataFrame", whole: Collection[int], ceiling: float) -> "pd.DataFrame":
    """Some columns of `sheet` as floats, with NaN where they are missing. The mark is the one under which the `whole`
    columns are whole numbers, and the others lie between 0 and `ceiling`."""
    import pandas as pd

    texts = cells.astype(object).melt(ignore_index=False, var_name="place", value_name="text").reset_index(names="line")
    given, counts = ~texts.text.str.lower().isin(MISSING), texts.place.isin(list(whole))
    readings, faults = {}, {}
    for mark in _MARKS:
        values = readings[mark] = _parse(texts.text, mark).where(given)
        faults[mark] = given & ~((values >= 0) & (values % 1 == 0).where(counts, values <= ceiling))
    # Among equals, the mark that goes with the delimiter.
    best, other = sorted(_MARKS, key=lambda mark: (faults[mark].sum(), (mark == ",") != (sheet.delimiter == ";")))
    if faults[best].any():
        at = texts.line[faults[best]].idxmin()
        line, place, text = texts.loc[at]
        if not faults[other][at]:
            problem = f"does not fit the other numbers, which have {_MARKS[best]}. Write them all one way"
        elif pd.isna(readings[best][at]):
            problem = "is not a number"
        else:
            problem = "is not a whole number" if place in whole else f"is not between 0 and {ceiling:.0f}"
        raise sheet.error(line, f"the {sheet.headings[place]} {text!r} {problem}")
    if not faults[other].any() and (differ := given & (readings[best] != readings[other])).any():
        best = _settle(sheet, texts, given, differ)
    return pd.DataFrame(readings[best].to_numpy().reshape(cells.shape[::-1]).T, cells.index, cells.columns)


def _parse(texts: "pd.Series", mark: str) -> "pd.Series":
    """NaN for what is no number under this decimal mark. pandas alone would take a separator anywhere."""
    import pandas as pd

    between = "[{}'’ \xa0\u202f\u2009]".format("," if mark == "." else ".")
    grouped = texts.str.fullmatch(rf"\+?[1-9]\d{{0,2}}(?:{between}\d{{3}})+(?:{re.escape(mark)}\d*)?")
    plain = texts.mask(grouped, texts[grouped].str.replace(between, "", regex=True))
    swapped = plain.str.translate(str.maketrans(",.", ".,")) if mark == "," else plain
    return pd.to_numeric(swapped, errors="coerce").astype(float)


def _settle(sheet: Sheet, texts: "pd.DataFrame", given: "pd.Series", differ: "pd.Series") -> str:
    """The mark where numbers such as 1.000 fit both."""
    line, place, text = texts[differ].iloc[0]
    used = "." if "." in text else ","
    if (given & ~differ & (texts.place == place)).any():  # beside a plain 500, it is no fixed count of decimals
        return "," if used == "." else "."
    raise sheet.error(line, f"{text!r} may have decimals or thousands. Write whole numbers without either")
