"""Images named in a list, with their labels and, optionally, their tasks and splits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mindgap.data.labels import SPLITS, as_seen, split_in
from mindgap.data.listing.tree import EXTENSIONS, Finder, Item
from mindgap.support.errors import OTHER_DATA, UserError
from mindgap.support.spreadsheet import Sheet, matching, read_json_lines, read_sheet, slug

TABLES = (".csv", ".tsv", ".txt", ".lst", ".jsonl")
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
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_NO_IMAGES = (".txt", ".md", ".json", ".html", ".pdf", ".wav", ".mp3", ".flac")
_SETTING = "Name its columns, as in data.columns={path:id,label:breed}"


class NoList(UserError):
    """The file names no images."""


class NoLabels(UserError):
    """The file names images, but it is unclear which class each has."""


class BrokenSplit(UserError):
    """The file has a split or tasks, and a fault."""


@dataclass(frozen=True)
class Listing:
    path: Path
    items: list[Item]
    notes: list[str]
    headings: list[str]
    label_headings: list[str]  # several, if they are one-hot
    inferred: bool = False  # whether none of them says that it holds the labels

    def lacks_labels_of(self, other: "Listing") -> bool:
        """Whether it is `other` without the labels, as Kaggle's test.csv is."""
        return len(self.headings) == 1 or set(self.headings) <= set(other.headings) - set(other.label_headings)


def read_list(
    path: Path, named: Mapping[str, str], finder: Finder, base: Path, *, labelled: bool = True, resplit: bool = False
) -> Listing:
    """`named` gives the user's heading for any role. Relative paths start at `base`.

    Unless `labelled`, the labels are left empty. With `resplit`, only a column headed as the split gives one."""
    is_image = partial(finder.exists, str(base))
    sheet = _read_table(path, named, is_image)
    roles = _roles(sheet, named, is_image)
    cells = sheet.cells
    columns = {role: cells[roles[role]].tolist() if role in roles else [""] * len(cells) for role in Item._fields}
    others = [place for place in cells if place not in roles.values() and sheet.headings[place]]
    like_splits = {place: sides for place in others if (sides := _as_split(sheet, place))}
    if "split" in roles:
        columns["split"] = _as_split(sheet, roles["split"]) or columns["split"]
    elif like_splits and not resplit:
        if len(like_splits) > 1:
            names = [sheet.headings[place] for place in like_splits]
            raise BrokenSplit(
                f"{path}: {' or '.join(names)} could be the split. Set data.columns={{split:{names[0]}}}."
            )
        (columns["split"],) = like_splits.values()
    headings, inferred = [sheet.headings[roles["label"]]] if "label" in roles else [], labelled and "label" not in roles
    if not labelled:
        columns["label"] = [""] * len(cells)
    elif inferred:
        columns["label"], headings = _infer_labels(sheet, [place for place in others if place not in like_splits])
    try:
        items, notes = _items(sheet, columns, ("path", "label") if labelled else ("path",), finder, base)
    except UserError as error:
        if any(columns["split"] + columns["task"]) and not isinstance(error, NoList):
            raise BrokenSplit(str(error)) from error
        raise
    if inferred:
        told = f"one-hot columns {', '.join(headings[:3])}" if headings[1:] else f"column {headings[0]}"
        notes.insert(0, f"{path}: the labels are in the {told}.")
    return Listing(path, items, notes, sheet.headings, headings, inferred)


def _items(
    sheet: Sheet, columns: dict[str, list[str]], required: tuple[str, ...], finder: Finder, base: Path
) -> tuple[list[Item], list[str]]:
    lines = sheet.cells.index.tolist()
    for role, cells in columns.items():
        if "" in cells and (role in required or any(cells)):
            raise sheet.error(lines[cells.index("")], f"the {role} is empty. Fill it in, or remove the row")
    for text in dict.fromkeys(columns["split"]):
        if text and text.lower() not in SPLITS:
            line = lines[columns["split"].index(text)]
            raise sheet.error(line, f"the split {text!r} is none of train, test and val")
    splits = [SPLITS.get(text.lower(), "") for text in columns["split"]]
    files, notes = _files(sheet, columns["path"], splits, finder, base)
    items = list(map(Item, files, columns["label"], splits, columns["task"]))
    return (_each_once(sheet, items, columns["path"]) if len(set(files)) < len(files) else items), notes


def _read_table(path: Path, named: Mapping[str, str], is_image: Callable[[str], bool]) -> Sheet:
    def is_header(cells: list[str]) -> bool:
        return all(_places(cells, role, named, surest=True) for role in ("path", "label"))

    def names_image(cell: str) -> bool:  # a first row whose file is missing is still no header
        return cell.lower().endswith(EXTENSIONS) or is_image(cell)

    if unknown := set(named) - set(_HEADINGS):
        raise UserError(f"data.columns: {min(unknown)!r} is none of {', '.join(_HEADINGS)}.")
    sheet = read_json_lines(path) if path.suffix.lower() == ".jsonl" else read_sheet(path, is_header, names_image)
    if sheet is None:
        problem = "has no header with the columns path and label, and names no image in or below its folder"
        raise NoList(f"{path} {problem}. {OTHER_DATA}")
    return sheet


def _places(headings: list[str], role: str, named: Mapping[str, str], surest: bool = False) -> list[int]:
    patterns = [re.escape(slug(named[role]))] if role in named else _HEADINGS[role]
    taken = {slug(heading) for other, heading in named.items() if other != role}
    return matching(headings, patterns[:1] if surest else patterns, taken)


def _roles(sheet: Sheet, named: Mapping[str, str], is_image: Callable[[str], bool]) -> dict[str, int]:
    """The column of each role that the list has."""
    places = {role: _places(sheet.headings, role, named) for role in _HEADINGS}
    if missing := [heading for role, heading in named.items() if not places[role]]:
        raise NoLabels(f"data.columns: {sheet.path} has no column {missing[0]!r}, only {_headings(sheet)}.")
    if not _places(sheet.headings, "path", named, surest=True):
        places["path"] = _image_columns(sheet, places["path"], is_image)
    return {role: sheet.only(found, role, _SETTING) for role, found in places.items() if found}


def _as_split(sheet: Sheet, place: int) -> list[str]:
    """Each row's split, if the column holds one under another heading, such as phase or is_valid."""
    heading, cells = slug(sheet.headings[place]), sheet.cells[place].tolist()
    if len(values := {cell.lower() for cell in set(cells)}) < 2:
        return []
    if heading.startswith("is_") and (side := split_in(heading)[0]) and values <= set(_FLAGS):
        return [side if _FLAGS[cell.lower()] else "test" if side == "train" else "train" for cell in cells]
    sides = {SPLITS.get(value) for value in values}
    # With values that are no side, it is refused. But a column of vehicles may have a train in it.
    hinted = re.fullmatch(r"(\w+_)?(phase|usage|stage|mode|purpose|(data)?set|fold)", heading) or values & {
        "eval",
        "holdout",
        "heldout",
    }
    is_split = None not in sides or len(sides) > 2 or (len(sides) > 1 and hinted)
    return cells if is_split or re.search("split|partition", heading) else []


def _headings(sheet: Sheet) -> str:
    return ", ".join(heading for heading in sheet.headings if heading)


def _image_columns(sheet: Sheet, by_heading: list[int], is_image: Callable[[str], bool]) -> list[int]:
    """Those whose first cells mostly name images. An index may do so by chance, so surer signs come first."""
    first = sheet.cells.iloc[:20]
    fitting = [place for place in first if sum(map(is_image, set(first[place]))) > len(first) / 2]
    if not fitting:
        raise NoList(f"{sheet.path}: none of its columns ({_headings(sheet)}) names images. {_SETTING}. {OTHER_DATA}")
    with_extension = [place for place in fitting if all("." in cell for cell in first[place])]
    titled = [place for place in fitting if sheet.headings[place]]
    return with_extension or [place for place in by_heading if place in fitting] or titled or fitting


def _infer_labels(sheet: Sheet, unused: list[int]) -> tuple[list[str], list[str]]:
    """The labels, if only one reading of the columns without a role gives any, and the headings of those columns."""
    cells = sheet.cells
    others = [place for place in unused if cells[place].nunique() > 1]
    numbers = [place for place in unused if cells[place].str.fullmatch(r"[-+\d.,e]*").all()]
    flags = [place for place in others if cells[place].str.fullmatch(r"[01]([.,]0+)?").all()]
    if len(flags) > 1 and not sheet.headings[flags[0]].isdigit():
        ones = cells[flags].map(lambda cell: cell[0] == "1")
        if (wrong := ones.sum(axis=1) != 1).any():
            problem = f"{ones.loc[wrong.idxmax()].sum()} of the class columns are 1, and a row needs exactly one label"
            raise NoLabels(f"{sheet.error(wrong.idxmax(), problem)} {_SETTING}.")
        labels = [sheet.headings[place] for place in ones.idxmax(axis=1)]
        return labels, [sheet.headings[place] for place in flags]
    if len(sheet.headings) > 2 and sheet.headings[-1].isdigit():  # unnamed numbers may be boxes as well as classes
        unused = [place for place in unused if place not in numbers]
    fitting = [
        place
        for place in unused
        if not any(re.fullmatch(_NO_CLASS, word) for word in slug(sheet.headings[place]).split("_"))
        and cells[place].nunique() < len(cells)
        and (cells[place] != "").any()
        and not (place in numbers and cells[place].str.contains(r"[.,]\d*[1-9]").any())
        and not cells[place].str.startswith(("[", "{")).any()
    ]
    if len(fitting) != 1 or fitting[0] not in others:  # a column of one value may be a batch's only class
        question = f"which of its columns ({_headings(sheet)}) is the label?"
        raise NoLabels(f"{sheet.path} names images, but {question} {_SETTING}.")
    return cells[fitting[0]].tolist(), [sheet.headings[fitting[0]]]


def _files(
    sheet: Sheet, texts: list[str], splits: list[str], finder: Finder, base: Path
) -> tuple[list[str], list[str]]:
    """The file that each text names, and notes on where they were found."""
    files, notes = [""] * len(texts), list[str]()
    for split in dict.fromkeys(splits):  # each may have its own folder
        rows = [row for row, its in enumerate(splits) if its == split]
        hint = split or split_in(sheet.path.stem)[0]
        found, guess = finder.locate(str(base), [texts[row] for row in rows], hint, sheet.path)
        if guess and guess not in notes:
            notes.append(guess)
        for row, file in zip(rows, found, strict=True):
            files[row] = file or ""
    if all(
        file.lower().endswith(_NO_IMAGES) if file else not text.lower().endswith(EXTENSIONS)
        for file, text in zip(files, texts, strict=True)
    ):
        raise NoList(
            f"{sheet.path} names no image in or below its folder: it starts with {texts[0][:60]!r}. {OTHER_DATA}"
        )
    if "" in files:
        row = files.index("")
        raise sheet.error(sheet.cells.index[row], f"there is no file {texts[row]}, looking from {base}")
    return files, notes


def _each_once(sheet: Sheet, items: list[Item], texts: list[str]) -> list[Item]:
    once: dict[tuple[str, str], Item] = {}
    for line, item, text in zip(sheet.cells.index, items, texts, strict=True):
        other = once.setdefault((item.path, item.task), item)
        if (as_seen(other.label), other.split) != (as_seen(item.label), item.split):
            raise sheet.error(line, f"{text} was already listed with another label or split")
    return list(once.values())
