"""Tables of `id,prediction` and `id,label`, as any framework or spreadsheet saves them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from mindgap.data.labels import as_seen, bare, classes_file, stated_classes, without_point_zero
from mindgap.support.console import listed
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, matching, read_json_lines, read_sheet

TABLES = (".csv", ".tsv", ".txt", ".jsonl")
# For each role, its headings from the surest to the least sure. pandas writes its index under an empty one.
_HEADINGS = {
    "id": ("id", r"(row|sample|example|item|image)_?id|uu?id|key|row|idx|index|path|file(_?name)?|image", ""),
    "prediction": (
        r"predictions?|preds?|predicted|y_?(pred|hat)|answer",
        r"(pred|predicted|prediction)_?(label|class|category)",
        r"label|class|category|target|output|y",
    ),
    "label": ("label", r"labels|y_?true|(ground_?)?truth|true_?(label|class)|gold|actual|target", r"class|category|y"),
}
_OF_THE_OTHER_ROLE = {
    "prediction": (r"y_?true|(ground_?)?truth|true_?(label|class)|gold|actual",),
    "label": (r"predictions?|preds?|predicted|y_?(pred|hat)", _HEADINGS["prediction"][1]),
}
_NO_VALUE = {"", "nan", "null", "#n/a", "<na>"}


@dataclass(frozen=True)
class Column:
    """A value for each id."""

    source: Path
    ids: pd.Index
    values: np.ndarray
    tasks: np.ndarray | None = None

    def in_order_of(self, labels: "Column") -> np.ndarray:
        if (places := self.ids.get_indexer(labels.ids)).min() < 0:
            own, wanted = (_loosely(column.ids) for column in (self, labels))
            if own.is_unique and wanted.is_unique:
                places = own.get_indexer(wanted)
        if (missing := places < 0).any():
            raise UserError(f"{self.source} lacks {_ids(labels.ids[missing])}, which {labels.source} has.")
        if len(self.ids) > len(labels.ids):
            raise UserError(f"{labels.source} lacks {_ids(self.ids.delete(places))}, which {self.source} has.")
        return self.values[places]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES and not path.is_dir()


def read_column(path: Path, role: str) -> Column:
    """`role` is prediction or label."""
    sheet = (
        read_json_lines(path) if path.suffix.lower() == ".jsonl" else read_sheet(path, lambda h: _is_header(h, role))
    )
    if sheet is None or not _is_header(sheet.headings, role):
        raise UserError(f"{path} needs a header with the columns id and {role}.")
    key, value = _places(sheet, role)
    if matching([sheet.headings[value]], _OF_THE_OTHER_ROLE[role]):
        raise UserError(f"{path} has {sheet.headings[value]}, where a {role} is needed. The order is OLD NEW DATA.")
    ids, values = pd.Index(sheet.cells[key], dtype=object), sheet.cells[value]
    if (empty := sheet.cells[key] == "").any():
        raise sheet.error(empty.idxmax(), "the id is empty")
    if not ids.is_unique:
        raise UserError(f"{path} repeats {_ids(ids[ids.duplicated()].unique())}.")
    if blanks := [text for text in values.unique() if text.lower() in _NO_VALUE]:
        raise UserError(f"{path} has no {role} for {_ids(ids[values.isin(blanks)])}.")
    alike: dict[str, str] = {}
    for name in dict.fromkeys(map(_spelling, values.unique())):
        if (other := alike.setdefault(bare(name), name)) != name and name not in stated_classes(path):
            raise UserError(
                f"{path}: {other!r} and {name!r} may be one class or two. Spell them alike, or put both on lines of "
                f"{classes_file(path)}."
            )
    tasks = [sheet.cells[place].to_numpy() for place in matching(sheet.headings, ["task"]) if role == "label"]
    return Column(path, ids, values.to_numpy(), tasks[0] if tasks else None)


def _is_header(headings: list[str], role: str) -> bool:
    """Of two columns, one that is known tells the other."""
    known = [bool(matching(list(filter(None, headings)), _HEADINGS[own])) for own in ("id", role)]
    has_index = len(headings) > 1 and not headings[0]
    return all(known) or (any(known) and sum(map(bool, headings)) == 2) or (known[1] and has_index)


def _places(sheet: Sheet, role: str) -> tuple[int, int]:
    named = [place for place, heading in enumerate(sheet.headings) if heading]
    keys, values = (matching(sheet.headings, patterns) for patterns in (_HEADINGS["id"][:-1], _HEADINGS[role]))
    values = values or [place for place in named if place not in keys]
    keys = keys or ([place for place in named if place not in values] if len(named) == 2 else [0])
    return sheet.only(keys, "id", "Call it id"), sheet.only(values, role, f"Call it {role}")


def _loosely(ids: pd.Index) -> pd.Index:
    """A spreadsheet drops leading zeros, pandas adds .0, and Windows has its own slash."""
    return ids.str.replace(r"^0*(\d+?)([.,]0+)?$", r"\1", regex=True).str.replace("\\", "/")


def _ids(ids: pd.Index) -> str:
    return f"the id {ids[0]}" if len(ids) == 1 else f"{len(ids):,} ids: {listed(list(ids), 10)}"


def encode(columns: Sequence[np.ndarray], known: Sequence[str] = ()) -> tuple[list[np.ndarray], list[str]]:
    """Each name's place among the classes, and those. The first column has the labels, whose spelling counts."""
    factors = [pd.factorize(column) for column in (*columns, np.array(known, object))]
    spelled = [set(map(_spelling, names)) for _, names in factors]
    # Cat in one file is cat in another, unless one of them has both.
    key = _spelling if any(len(set(map(bare, names))) < len(names) for names in spelled) else lambda n: bare(as_seen(n))
    classes: dict[str, tuple[int, str]] = {}
    coded = []
    for codes, names in factors:
        places = [classes.setdefault(key(name), (len(classes), as_seen(name)))[0] for name in names]
        coded.append(np.array(places, int)[codes])
    return coded[:-1], [name for _, name in classes.values()]


def _spelling(name: str) -> str:
    return without_point_zero(as_seen(name))
