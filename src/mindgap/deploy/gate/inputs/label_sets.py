"""Reading cells that hold several labels, as lists or as text with a separator."""

import ast
import re
from collections.abc import Sequence

from mindgap.data.labels import without_point_zero
from mindgap.deploy.gate.inputs.classes import MISSING_VALUES
from mindgap.deploy.gate.inputs.column import Column, quote
from mindgap.support.errors import UserError

_LIST = re.compile(r"\[.*\]|\(.*,.*\)|\{.*\}|\(\)|set\(\)", re.DOTALL)
# An item is quoted, or else runs up to white space or a comma. NumPy writes ['a' 'b'], without any commas.
_ITEM = re.compile(r"""(?:np\.\w+\()?("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,()]+)\)?""")
_FLAG_VALUES = {"0": False, "1": True, "0.": False, "1.": True, "false": False, "true": True}


def has_lists(column: Column) -> bool:
    """Return whether every cell that is not empty is a list, such as ["a", "b"]."""
    cells = [cell for cell in column.texts.distinct if cell]
    return bool(cells) and all(map(_LIST.fullmatch, cells))


def split_cells(column: Column, separator: str | None) -> list[list[str]]:
    """Return the labels in each distinct cell of a column. Lists of flags, such as [0, 1, 1], give their positions."""
    if not has_lists(column):
        cells = [[] if cell.lower() in MISSING_VALUES else [cell] for cell in column.texts.distinct]
        if separator:
            cells = [
                [word.strip() for text in cell for word in text.split(separator) if word.strip()] for cell in cells
            ]
        return cells
    lists = [list_items(cell) for cell in column.texts.distinct]
    if _are_flags(lists):
        return [[str(position) for position, item in enumerate(items) if _flag(item)] for items in lists]
    if repeating := next((items for items in lists if len(set(items)) < len(items)), None):
        raise UserError(
            f"{column.source}: {quote(', '.join(repeating))} repeats a label, so it is a sequence and not a set. For a "
            "tag on each token, give each token a row. To judge only whole sequences, add --metric exact_match."
        )
    return lists


def list_items(cell: str) -> list[str]:
    """Return the items of a list as Python, JSON or NumPy writes it."""
    inside = cell.removeprefix("set")[1:-1]
    if "," in inside and not re.search(r"""['"(]""", inside):  # as in [golden retriever, cat]
        return [item.strip() for item in inside.split(",") if item.strip()]
    return [ast.literal_eval(item) if _is_quoted(item) else item for item in _ITEM.findall(inside)]


def _is_quoted(item: str) -> bool:
    return len(item) > 1 and item[0] in "'\"" and item[-1] == item[0]


def _are_flags(lists: Sequence[list[str]]) -> bool:
    """Return whether all lists have the same length and hold only zeros and ones."""
    lengths = set(map(len, lists))
    return len(lengths) == 1 and lengths.pop() > 1 and all(_flag(item) is not None for items in lists for item in items)


def _flag(item: str) -> bool | None:
    return _FLAG_VALUES.get(without_point_zero(item.lower()))
