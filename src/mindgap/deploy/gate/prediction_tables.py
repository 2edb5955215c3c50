"""Reading tables of `id,prediction` and `id,label`, in whatever form a framework or a spreadsheet saved them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from mindgap.data.labels import classes_file, loose_name_key, normalise_name, read_confirmed_classes, without_point_zero
from mindgap.support.console import format_list
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, find_matching_columns, read_json_lines, read_sheet

Role = Literal["prediction", "label"]  # what the class names in a table are

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

# Regular expressions for column headings. Each tuple goes from the most certain match to the least certain.
_ID_HEADINGS = ("id", r"(row|sample|example|item|image)_?id|uu?id|key|row|idx|index|path|file(_?name)?|image")
_PREDICTED_CLASS = r"(pred|predicted|prediction)_?(label|class|category)"
_CLASS_HEADINGS = {
    "prediction": (
        r"predictions?|preds?|predicted|y_?(pred|hat)|answer",
        _PREDICTED_CLASS,
        r"label|class|category|target|output|y",
    ),
    "label": (
        "label",
        r"labels|y_?true|(ground_?)?truth|true_?(label|class)|gold|actual|target",
        r"class|category|y",
    ),
}
# For each role, the headings that clearly belong to the other role. They show that the user swapped two files.
_SWAPPED_HEADINGS = {
    "prediction": (r"y_?true|(ground_?)?truth|true_?(label|class)|gold|actual",),
    "label": (r"predictions?|preds?|predicted|y_?(pred|hat)", _PREDICTED_CLASS),
}
_MISSING_VALUES = {"", "nan", "null", "#n/a", "<na>"}


@dataclass(frozen=True)
class ClassColumn:
    """A class name for each example: either the labels or one model's predictions.

    Attributes:
        source: The file or folder that they came from.
        ids: The unique id of each example.
        names: The class name of each example.
        tasks: The task name of each example, if these are labels that come with tasks.
    """

    source: Path
    ids: pd.Index
    names: np.ndarray
    tasks: np.ndarray | None = None

    def align_with(self, labels: "ClassColumn") -> np.ndarray:
        """Return these class names in the order of the ids in `labels`.

        Raises:
            UserError: If either has an id that the other lacks.
        """
        positions = self.ids.get_indexer(labels.ids)  # -1 for an id that is missing here
        if positions.min() < 0:
            normalized_ids = _normalize_ids(self.ids)
            normalized_label_ids = _normalize_ids(labels.ids)
            if normalized_ids.is_unique and normalized_label_ids.is_unique:
                positions = normalized_ids.get_indexer(normalized_label_ids)
        is_missing = positions < 0
        if is_missing.any():
            raise UserError(f"{self.source} lacks {_describe_ids(labels.ids[is_missing])}, which {labels.source} has.")
        if len(self.ids) > len(labels.ids):
            extra_ids = self.ids.delete(positions)
            raise UserError(f"{labels.source} lacks {_describe_ids(extra_ids)}, which {self.source} has.")
        return self.names[positions]


def is_table(path: Path) -> bool:
    """Return whether the path names a table, judging by its suffix."""
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def read_class_column(path: Path, role: Role) -> ClassColumn:
    """Read the ids and the class names from a table of predictions or labels, and the tasks if labels have them.

    Raises:
        UserError: If a column is missing, an id is empty or repeated, or a class name is missing or ambiguous.
    """
    sheet = _read_table(path, role)
    id_column, class_column = _find_columns(sheet, role)
    class_heading = sheet.headings[class_column]
    if find_matching_columns([class_heading], _SWAPPED_HEADINGS[role]):
        raise UserError(f"{path} has the column {class_heading}, where {role}s are needed. The order is OLD NEW DATA.")

    has_empty_id = sheet.cells[id_column] == ""
    if has_empty_id.any():
        raise sheet.error(has_empty_id.idxmax(), "the id is empty")
    ids = pd.Index(sheet.cells[id_column], dtype=object)
    if not ids.is_unique:
        raise UserError(f"{path} repeats {_describe_ids(ids[ids.duplicated()].unique())}.")

    names = sheet.cells[class_column]
    distinct_names = names.unique()
    missing_values = [name for name in distinct_names if name.lower() in _MISSING_VALUES]
    if missing_values:
        raise UserError(f"{path} has no {role} for {_describe_ids(ids[names.isin(missing_values)])}.")
    _require_unambiguous_names(path, distinct_names)

    task_columns = find_matching_columns(sheet.headings, ["task"]) if role == "label" else []
    tasks = sheet.cells[task_columns[0]].to_numpy() if task_columns else None
    return ClassColumn(path, ids, names.to_numpy(), tasks)


def encode_classes(
    columns: Sequence[np.ndarray], model_classes: Sequence[str] = ()
) -> tuple[list[np.ndarray], list[str]]:
    """Convert several arrays of class names to indices into one shared list of classes.

    Classes are numbered and spelled as they first occur, so the labels should be the first column. "Cat" in one column
    is the same class as "cat" in another, unless some column has both spellings.

    Args:
        columns: The arrays of class names.
        model_classes: Further classes to include, even if they occur in no column.

    Returns:
        An array of indices for each column, and the list of class names.
    """
    factorized = [pd.factorize(column) for column in (*columns, np.array(model_classes, object))]
    spelling_matters = any(_has_similar_names(distinct_names) for _, distinct_names in factorized)

    classes: list[str] = []
    index_of_key: dict[str, int] = {}
    encoded = []
    for codes, distinct_names in factorized:
        class_indices = []
        for name in distinct_names:
            key = _exact_spelling(name) if spelling_matters else loose_name_key(normalise_name(name))
            if key not in index_of_key:
                index_of_key[key] = len(classes)
                classes.append(normalise_name(name))
            class_indices.append(index_of_key[key])
        encoded.append(np.array(class_indices, int)[codes])
    return encoded[: len(columns)], classes


def _read_table(path: Path, role: Role) -> Sheet:
    """Read a CSV, TSV or JSON-lines file, and raise unless it has a header that fits the `role`."""
    sheet: Sheet | None
    if path.suffix.lower() == ".jsonl":
        sheet = read_json_lines(path)
    else:
        sheet = read_sheet(path, lambda headings: _is_header(headings, role))
    if sheet is None or not _is_header(sheet.headings, role):
        raise UserError(f"{path} needs a header with the columns id and {role}.")
    return sheet


def _is_header(headings: list[str], role: Role) -> bool:
    """Return whether a line of a table identifies both the column of ids and the column of class names."""
    named = [heading for heading in headings if heading]
    # A heading without letters or digits, such as "#", matches the empty pattern.
    has_id = bool(find_matching_columns(named, (*_ID_HEADINGS, "")))
    has_class = bool(find_matching_columns(named, _CLASS_HEADINGS[role]))
    if len(named) == 2:  # Recognizing one of two columns identifies the other.
        return has_id or has_class
    has_pandas_index = len(headings) > 1 and not headings[0]  # pandas writes its index under an empty heading
    return has_class and (has_id or has_pandas_index)


def _find_columns(sheet: Sheet, role: Role) -> tuple[int, int]:
    """Return the positions of the column of ids and the column of class names, and raise if either is ambiguous."""
    named_columns = [column for column, heading in enumerate(sheet.headings) if heading]
    id_columns = find_matching_columns(sheet.headings, _ID_HEADINGS)
    class_columns = find_matching_columns(sheet.headings, _CLASS_HEADINGS[role])
    if not class_columns:
        class_columns = [column for column in named_columns if column not in id_columns]
    if not id_columns and len(named_columns) == 2:
        id_columns = [column for column in named_columns if column not in class_columns]
    elif not id_columns:
        id_columns = [0]  # the index that pandas wrote
    return sheet.require_one_column(id_columns, "id", "Call it id"), sheet.require_one_column(
        class_columns, role, f"Call it {role}"
    )


def _require_unambiguous_names(path: Path, names: Sequence[str]) -> None:
    """Raise if two class names differ only in case or punctuation, unless the user's list of classes allows it."""
    first_spellings: dict[str, str] = {}
    for name in dict.fromkeys(map(_exact_spelling, names)):
        first_spelling = first_spellings.setdefault(loose_name_key(name), name)
        if first_spelling != name and name not in read_confirmed_classes(path):
            raise UserError(
                f"{path}: {first_spelling!r} and {name!r} may be one class or two. If they are one, spell them the "
                f"same. If they are two, put each on a line of {classes_file(path)}."
            )


def _has_similar_names(names: Sequence[str]) -> bool:
    """Return whether two of the class names differ only in case or punctuation."""
    spellings = set(map(_exact_spelling, names))
    return len(set(map(loose_name_key, spellings))) < len(spellings)


def _exact_spelling(name: str) -> str:
    """Return a class name with its case and punctuation, but without invisible characters or a number's ".0"."""
    return without_point_zero(normalise_name(name))


def _normalize_ids(ids: pd.Index) -> pd.Index:
    """Undo what tools do to ids: spreadsheets drop leading zeros, pandas adds ".0", and Windows uses backslashes."""
    return ids.str.replace(r"^0*(\d+?)([.,]0+)?$", r"\1", regex=True).str.replace("\\", "/")


def _describe_ids(ids: pd.Index) -> str:
    """Return a phrase for an error message, such as "the id 7" or "2 ids: 198, 199"."""
    if len(ids) == 1:
        return f"the id {ids[0]}"
    return f"{len(ids):,} ids: {format_list(list(ids), 10)}"
