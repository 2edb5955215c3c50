"""Deciding which column of a list has the images' paths, which their labels, and which their splits and tasks.

Those four are the *roles* of columns. The user's `data.columns` decides first, then the usual headings, and then what
the cells contain. Columns are numbered from 0.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mindgap.data.labels import SPLITS, parse_name
from mindgap.data.listing.errors import BrokenSplit, NotAnImageList, UnclearLabels
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA
from mindgap.support.spreadsheet import Sheet, find_matching_columns, slug

# For each role, patterns for its heading, from the most reliable to the least.
HEADINGS_BY_ROLE = {
    "path": (
        "path|file|file_?name|file_?path|image|image_path|img_path",
        "(image|img|file|photo|picture)_?(id|name|file|file_?name|path)?|fname",
        "id|name|id_code",
    ),
    "label": (
        "label|class|class_name|category|target",
        "labels|(class|label|category)_?(name|label)",
        "(class|label|category)_?(id|idx|index)",
    ),
    "task": ("task|domain",),
    "split": ("split|set|subset",),
}
# Words in the heading of a column that describes an image, but is not its class.
_NON_LABEL_WORDS = (
    r"width|height|[wh]|[xy](min|max|\d)|size|k?fold|date|time|timestamp|index|id|caption|text|url|score|confidence|"
    r"prediction|predicted|pred|weight|source|author|photographer|licen[sc]e|notes?|comments?|batch|shard|patient"
)
# Headings and values that suggest a split, even though mindgap does not accept them as one.
_SPLIT_LIKE_HEADING = r"(\w+_)?(phase|usage|stage|mode|purpose|(data)?set|fold)"
_SPLIT_LIKE_VALUES = {"eval", "holdout", "heldout"}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_ROWS_SAMPLED = 20  # to see whether a column names images
_NAME_THE_COLUMNS = "Say which column is which, as in data.columns={path:id,label:breed}"


class InferredLabels(NamedTuple):
    """Labels that were found in a list without a heading such as "label"."""

    labels: list[str]  # for each row
    headings: list[str]  # of the column that they are in, or of all the one-hot columns


def match_headings(
    headings: list[str], role: str, user_headings: Mapping[str, str], most_reliable_only: bool = False
) -> list[int]:
    """Return the columns whose headings suit a role.

    Args:
        headings: The list's headings.
        role: "path", "label", "task" or "split".
        user_headings: The headings that the user has given to roles. They replace the usual ones.
        most_reliable_only: Whether to accept only a clear heading such as "path", and not a vague one such as "id".
    """
    patterns = [re.escape(slug(user_headings[role]))] if role in user_headings else HEADINGS_BY_ROLE[role]
    taken = {slug(heading) for other_role, heading in user_headings.items() if other_role != role}
    return find_matching_columns(headings, patterns[:1] if most_reliable_only else patterns, taken)


def assign_roles(sheet: Sheet, user_headings: Mapping[str, str], is_image: Callable[[str], bool]) -> dict[str, int]:
    """Return the column of each role that the headings reveal. The "path" is always in the result.

    `user_headings` is `data.columns`, and `is_image` tells whether a cell refers to an existing image.
    """
    candidates = {role: match_headings(sheet.headings, role, user_headings) for role in HEADINGS_BY_ROLE}
    for role, heading in user_headings.items():
        if not candidates[role]:
            raise UnclearLabels(
                f"data.columns: {sheet.path} has no column {heading!r}. Its columns are: {_list_headings(sheet)}."
            )
    if not match_headings(sheet.headings, "path", user_headings, most_reliable_only=True):
        candidates["path"] = _find_image_columns(sheet, candidates["path"], is_image)
    return {
        role: sheet.require_one_column(columns, role, _NAME_THE_COLUMNS)
        for role, columns in candidates.items()
        if columns
    }


def _find_image_columns(sheet: Sheet, with_likely_heading: list[int], is_image: Callable[[str], bool]) -> list[int]:
    """Return the best candidates for the path among the columns whose first cells mostly refer to images.

    A column of row numbers does so by chance if the images are 1.jpg, 2.jpg and so on. So columns with suffixes are
    preferred, then those in `with_likely_heading` (such as "id"), and then those with any heading.
    """
    sample = sheet.cells.iloc[:_ROWS_SAMPLED]
    columns = [column for column in sample if sum(map(is_image, set(sample[column]))) > len(sample) / 2]
    if not columns:
        raise NotAnImageList(
            f"{sheet.path}: none of its columns ({_list_headings(sheet)}) names image files that exist. "
            f"{_NAME_THE_COLUMNS}. {ADVICE_FOR_TEXT_DATA}"
        )
    with_suffixes = [column for column in columns if all("." in cell for cell in sample[column])]
    likely = [column for column in with_likely_heading if column in columns]
    with_heading = [column for column in columns if sheet.headings[column]]
    return with_suffixes or likely or with_heading or columns


def read_column_as_split(sheet: Sheet, column: int) -> list[str]:
    """Return each row's split if a column seems to hold one, whatever its heading. Otherwise return [].

    The result may contain names that are not valid splits, so that the caller refuses the list instead of silently
    ignoring the user's split.
    """
    heading = slug(sheet.headings[column])
    cells = sheet.cells[column].tolist()
    values = {cell.lower() for cell in set(cells)}
    if len(values) < 2:
        return []

    # A flag: is_train or is_valid, with 1 and 0 or with true and false.
    flagged_split = parse_name(heading).split if heading.startswith("is_") else ""
    if flagged_split and values <= set(_BOOLEANS):
        unflagged_split = "test" if flagged_split == "train" else "train"
        return [flagged_split if _BOOLEANS[cell.lower()] else unflagged_split for cell in cells]

    # Names of splits. A column of "train", "bus" and "car" is not one, so a single such name needs further evidence,
    # as in "train" and "holdout", or the heading "phase".
    named_splits = {SPLITS[value] for value in values if value in SPLITS}
    has_evidence = re.fullmatch(_SPLIT_LIKE_HEADING, heading) or values & _SPLIT_LIKE_VALUES
    holds_splits = values <= set(SPLITS) or len(named_splits) > 1 or (named_splits and has_evidence)
    return cells if holds_splits or re.search("split|partition", heading) else []


def require_single_split_column(sheet: Sheet, columns: list[int]) -> int:
    """Return the only one of the `columns` that look like a split, or raise `BrokenSplit` if there are several."""
    if len(columns) > 1:
        headings = [sheet.headings[column] for column in columns]
        raise BrokenSplit(
            f"{sheet.path}: the column {' or '.join(headings)} could be the split. Say which, as in "
            f"data.columns={{split:{headings[0]}}}."
        )
    return columns[0]


def infer_labels(sheet: Sheet, spare_columns: list[int]) -> InferredLabels:
    """Find the labels among the columns without a role, or raise `UnclearLabels` unless exactly one choice fits.

    They may be one-hot, as in `file,cat,dog`, or in the only column that could hold classes, as in `id,breed,width`.
    """
    cells = sheet.cells
    varying_columns = [column for column in spare_columns if cells[column].nunique() > 1]
    binary_columns = [column for column in varying_columns if cells[column].str.fullmatch(r"[01]([.,]0+)?").all()]
    # The columns of a file without a header are called 1, 2 and so on, which would be no names for classes.
    if len(binary_columns) > 1 and not sheet.headings[binary_columns[0]].isdigit():
        return _read_one_hot_labels(sheet, binary_columns)

    candidates = [column for column in spare_columns if _could_hold_labels(sheet, column)]
    # A column with a single value is not taken for the label. But it still makes another choice doubtful: in
    # `id,breed,sex`, the data may be all of one breed.
    if len(candidates) != 1 or candidates[0] not in varying_columns:
        raise UnclearLabels(
            f"{sheet.path} names images, but it is unclear which of its columns ({_list_headings(sheet)}) is the "
            f"label. {_NAME_THE_COLUMNS}."
        )
    return InferredLabels(cells[candidates[0]].tolist(), [sheet.headings[candidates[0]]])


def _read_one_hot_labels(sheet: Sheet, class_columns: list[int]) -> InferredLabels:
    """Label each row with the heading of the class column in which it has a 1. Raise unless it has exactly one."""
    is_one = sheet.cells[class_columns].map(lambda cell: cell[0] == "1")
    ones_per_row = is_one.sum(axis=1)
    is_invalid = ones_per_row != 1
    if is_invalid.any():
        line = is_invalid.idxmax()
        problem = f"{ones_per_row.loc[line]} of the class columns are 1, but an image needs exactly one label"
        raise UnclearLabels(f"{sheet.error(line, problem)} {_NAME_THE_COLUMNS}.")
    labels = [sheet.headings[column] for column in is_one.idxmax(axis=1)]
    return InferredLabels(labels, [sheet.headings[column] for column in class_columns])


def _could_hold_labels(sheet: Sheet, column: int) -> bool:
    """Return whether nothing in a column's heading or cells rules it out as the labels."""
    cells = sheet.cells[column]
    heading_words = slug(sheet.headings[column]).split("_")
    if any(re.fullmatch(_NON_LABEL_WORDS, word) for word in heading_words):  # "image_width"
        return False
    if cells.nunique() == len(cells) or (cells == "").all():  # ids, or nothing
        return False
    if cells.str.fullmatch(r"[-+\d.,e]*").all():
        # In "1.jpg 3 10 62" without a header, a number may be a bounding box's coordinate as well as a class.
        is_wide_without_header = len(sheet.headings) > 2 and sheet.headings[-1].isdigit()
        has_fractions = cells.str.contains(r"[.,]\d*[1-9]").any()
        if is_wide_without_header or has_fractions:
            return False
    return not cells.str.startswith(("[", "{")).any()  # lists and JSON objects


def _list_headings(sheet: Sheet) -> str:
    """Return a table's headings as text for a message."""
    return ", ".join(heading for heading in sheet.headings if heading)
