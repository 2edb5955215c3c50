"""Finding the table in a list of images, and which of its columns hold the path, label, task and split."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from mindgap.data.decoding import EXTENSIONS
from mindgap.data.readers.labels import SPLITS
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, TextTable, read_text, slug

# For each role, its headings from the surest to the least sure.
_HEADINGS = {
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
# Words of headings that tell about an image, but not its class.
_NO_CLASS = (
    r"width|height|[wh]|[xy](min|max|\d)|size|k?fold|date|time|timestamp|index|id|caption|text|url|score|confidence|"
    r"prediction|predicted|pred|weight|source|author|photographer|licen[sc]e|notes?|comments?|batch|shard|patient"
)
SETTING = "Name its columns, as in data.columns={path:id,label:breed}"


class NoList(UserError):
    """The file names no images."""


class NoLabels(UserError):
    """The file names images, but it is unclear which class each has."""


def open_list(path: Path, named: Mapping[str, str], is_image: Callable[[str], bool]) -> Sheet:
    """Where there is no header, the columns are called 1, 2, and so on."""
    if unknown := set(named) - set(_HEADINGS):
        raise UserError(f"data.columns: {min(unknown)!r} is none of {', '.join(_HEADINGS)}.")
    if path.suffix.lower() == ".jsonl":
        return _json_lines(path)
    table = TextTable(path)
    rows = list(table.openings())
    for delimiter, line, cells in rows:
        if _places(cells, "path", named, 1) and _places(cells, "label", named, 1):
            return table.sheet(delimiter, line + 1, cells)

    def names_image(cell: str) -> bool:  # a first row whose file is missing is still no header
        return cell.lower().endswith(EXTENSIONS) or is_image(cell)

    # Else the table starts at the first image, under the row above if that is as wide.
    for above, (delimiter, line, cells) in zip([None, *rows], rows, strict=False):
        if len(cells) > 1 and any(map(names_image, cells)):
            if above and above[0] == delimiter and len(above[2]) == len(cells) and sum(map(bool, above[2])) > 1:
                return table.sheet(delimiter, line, above[2])
            return table.sheet(delimiter, line, [str(place + 1) for place in range(len(cells))])
    for _, line, cells in table.openings("\t"):
        if len(words := "\t".join(cells).strip().rsplit(maxsplit=1)) == 2 and names_image(words[0]):
            return table.pairs(line)
    for _, line, cells in table.openings(" "):
        if names_image(cells[0]):
            return table.sheet(" ", line, [str(place + 1) for place in range(len(cells))])
    raise NoList(f"{path} has no header with the columns path and label, and names no image in or below its folder.")


def _json_lines(path: Path) -> Sheet:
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


def _places(headings: list[str], role: str, named: Mapping[str, str], tiers: int | None = None) -> list[int]:
    patterns = [re.escape(slug(named[role]))] if role in named else _HEADINGS[role][:tiers]
    taken = {slug(heading) for other, heading in named.items() if other != role}
    for pattern in patterns:
        if places := [
            p for p, name in enumerate(map(slug, headings)) if re.fullmatch(pattern, name) and name not in taken
        ]:
            return places
    return []


def find_roles(
    sheet: Sheet, named: Mapping[str, str], is_image: Callable[[str], bool]
) -> tuple[dict[str, int], list[str]]:
    """The place of each role's column, and what was guessed. One-hot columns become a label column of `sheet`."""
    places = {role: _places(sheet.headings, role, named) for role in _HEADINGS}
    headings = ", ".join(heading for heading in sheet.headings if heading)
    for role in (role for role in named if not places[role]):
        raise NoLabels(f"data.columns: {sheet.path} has no column {named[role]!r}, only {headings}.")
    if not _places(sheet.headings, "path", named, 1):
        sample = {place: set(sheet.cells[place].iloc[:20]) for place in sheet.cells}
        fitting = [
            place for place, cells in sample.items() if sum(map(is_image, cells)) > 0.5 * min(20, len(sheet.cells))
        ]
        with_extension = [place for place in fitting if all("." in cell for cell in sample[place])]
        titled = [place for place in fitting if sheet.headings[place]]
        if not (found := with_extension or [p for p in places["path"] if p in fitting] or titled or fitting):
            raise NoList(f"{sheet.path}: none of its columns ({headings}) names images. {SETTING}.")
        places["path"] = found
    roles = {role: sheet.only(found, role, SETTING) for role, found in places.items() if found}
    others = [p for p in sheet.cells if p not in roles.values() and sheet.headings[p] and sheet.cells[p].nunique() > 1]
    notes = []
    for place in list(others):
        if sheet.cells[place].iloc[0].lower() in SPLITS and {
            name.lower() for name in sheet.cells[place].unique()
        } <= set(SPLITS):
            others.remove(place)
            if "split" not in roles:
                heading = sheet.headings[place]
                notes.append(
                    f"{sheet.path}: the column {heading} is not used. data.columns={{split:{heading}}} uses it."
                )
    if "label" not in roles:
        roles["label"], told = _guess_label(sheet, others, headings)
        notes.append(f"{sheet.path}: the labels are taken from {told}. If that is wrong, set data.columns.")
    return roles, notes


def _guess_label(sheet: Sheet, others: list[int], headings: str) -> tuple[int, str]:
    cells = sheet.cells
    numbers = [place for place in others if cells[place].str.fullmatch(r"[-+\d.,e]*").all()]
    flags = [place for place in numbers if cells[place].str.fullmatch(r"[01]([.,]0+)?").all()]
    if len(flags) > 1 and not sheet.headings[flags[0]].isdigit():
        ones = cells[flags].map(lambda cell: cell[0] == "1")
        if (wrong := ones.sum(axis=1) != 1).any():
            problem = f"{ones.loc[wrong.idxmax()].sum()} of the class columns are 1, and a row needs exactly one label"
            raise NoLabels(f"{sheet.error(wrong.idxmax(), problem)} {SETTING}.")
        cells[len(sheet.headings)] = ones.idxmax(axis=1).map(sheet.headings.__getitem__)
        return len(sheet.headings), f"the one-hot columns {', '.join(sheet.headings[place] for place in flags[:3])}"
    if len(sheet.headings) > 2 and sheet.headings[-1].isdigit():  # unnamed numbers may be boxes as well as classes
        others = [place for place in others if place not in numbers]
    fitting = [
        place
        for place in others
        if not any(re.fullmatch(_NO_CLASS, word) for word in slug(sheet.headings[place]).split("_"))
        and cells[place].nunique() < len(cells)
        and not (place in numbers and cells[place].str.contains(r"[.,]\d*[1-9]").any())
        and not cells[place].str.startswith(("[", "{")).any()
    ]
    if len(fitting) != 1:
        raise NoLabels(f"{sheet.path} names images, but which of its columns ({headings}) is the label? {SETTING}.")
    return fitting[0], f"the column {sheet.headings[fitting[0]]}"
