"""The user's split, and tasks, where they lie beside the labels. They are used if they have one reading, or refused."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from mindgap.data.labels import SPLITS, as_seen, split_in
from mindgap.data.listing.folders import FolderNames
from mindgap.data.listing.lists import TABLES, BrokenSplit, Listing, NoList, read_list
from mindgap.data.listing.tree import Finder, Folder, Item
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_sheet, read_text

OTHER_FORMATS = (".json", ".mat", ".parquet", ".xlsx", ".xls", ".npy", ".pkl", ".yaml")
OF_SPLITS = r"(?<![a-z])(train|test|val|dev|eval|hold_?out|held_?out|setid|folds?(?![a-z]))|split|partition"
# Words that say nothing of what a file holds, besides its side.
_PLAIN = r"lists?|sets?|ids?|idx|index|indices|images?|imgs?|files?|(file)?names|paths|data|labels?|annos|annotations?"
_SIDES = r"(train(ing|val)?|test(ing)?|val(id|idation)?|dev|eval|(hold|held)(out)?|out|setid|folds?)(list|ids)?|\d+"
_FLAGGED = "train_test_split.txt"  # of CUB and NABirds: an id of images.txt, and 1 for training
_REMEDY = "Give the split in a list with the columns path, label and split, or set data.split=stable for a new one."


def split_folder(items: list[Item], files: list[Path], finder: Finder) -> list[Item]:
    """A folder's rows, with what the `files` in it tell."""
    if named := [item.task for item in items if not item.split and split_in(item.task)[0]]:
        raise _refusal(f"{named[0]} may be a task or a split. Name a split train and test, and a task otherwise.")
    has_split = _has_split(items)
    listings, problems = _read_all(files, finder)
    items = _with_tasks(items, listings)
    if has_split:
        place = _identity()
        sides = _sides([listing for listing in listings if listing.items[0].split], place)
        for item in items if sides else ():
            side, file = sides.get(place(item.path), (item.split, None))
            if {side, item.split} == {"train", "test"}:
                raise _refusal(f"{file} has {item.path} in {side}, and its folder or list has it in {item.split}.")
        return items
    for file, problem in problems.items():
        if isinstance(problem, BrokenSplit) or (_is_of_split(file) and not isinstance(problem, NoList)):
            raise _refusal(str(problem))
    items = _with_sides(items, listings, in_folder=True)
    if not _has_split(items) and (unread := [file for file in problems if _is_of_split(file)]):
        raise _refusal(f"{unread[0]} may hold a split, but it is no list of these images that mindgap reads.")
    return items


def split_list(own: Listing, columns: Mapping[str, str], finder: Finder) -> list[Item]:
    """A list's rows, with the split of the lists beside it, or else of its images' folders."""
    if _has_split(own.items) or _side(own.path) in ("test", "val"):
        return own.items
    beside = [file for file in sorted(own.path.parent.glob("[!.]*")) if file.is_file() and file != own.path]
    beside = [file for file in beside if file.suffix.lower() in TABLES and re.search(OF_SPLITS, file.stem.lower())]
    if _side(own.path) and (scored := _scored_beside(own, beside, columns, finder)):
        return [item._replace(split="train") for item in own.items] + scored
    if _has_split(items := _by_folders(own)):
        return items
    listings, problems = _read_all(beside, finder)
    for problem in (problem for problem in problems.values() if isinstance(problem, BrokenSplit)):
        raise _refusal(str(problem))
    return _with_sides(own.items, listings, in_folder=False)


def _refusal(cause: str) -> UserError:
    return UserError(f"{cause} {_REMEDY}")


def _has_split(items: list[Item]) -> bool:
    return len({item.split for item in items}) > 1


def _side(file: Path) -> str:
    """As its name tells."""
    return "trainval" if re.search(r"train[\W_]?val(?!.*split)", file.stem.lower()) else split_in(file.stem)[0]


def _subject(file: Path) -> list[str]:
    """What else its name tells: real, for real_train_list.txt."""
    return [word for word in split_in(file.stem)[1] if not re.fullmatch(f"{_PLAIN}|train|val|trainval", word)]


def _is_of_split(file: Path) -> bool:
    """Whether its name leaves no doubt, unlike that of train_log.csv."""
    name = file.stem.lower()
    is_plain = all(re.fullmatch(_SIDES, word) for word in _subject(file))
    return bool(re.search("split|partition", name) or (is_plain and re.search(OF_SPLITS, name)))


def _identity() -> Callable[[str], str]:
    """Gives one name to all the paths that reach a file through its folder."""
    real = cache(os.path.realpath)
    return lambda path: os.path.join(real(os.path.dirname(path)), os.path.basename(path))


def _read_all(files: list[Path], finder: Finder) -> tuple[list[Listing], dict[Path, UserError]]:
    listings, problems = [], dict[Path, UserError]()
    for file in files:
        try:
            if file.name.lower() == _FLAGGED and file.with_name("images.txt").is_file():
                listings.append(_read_flags(file, finder))
            elif file.suffix.lower() in TABLES:
                listings.append(read_list(file, {}, finder, file.parent, labelled=False))
            else:
                problems[file] = NoList()
        except UserError as error:
            problems[file] = error
    return listings, problems


def _read_flags(file: Path, finder: Finder) -> Listing:
    index = file.with_name("images.txt")
    paths = dict(pair for line in read_text(index).split("\n") if len(pair := line.strip().split(maxsplit=1)) == 2)
    sheet = read_sheet(file, lambda _: False, paths.__contains__)
    if sheet is None or len(sheet.headings) != 2:
        raise BrokenSplit(f"{file} needs an id of {index} and a 1 or 0 on each line.")
    names, sides = {"1": "train", "0": "test"} | SPLITS, dict[str, str]()
    for line, key, flag in sheet.cells.itertuples():
        if key not in paths or (side := names.get(flag.lower())) is None or sides.setdefault(key, side) != side:
            raise BrokenSplit(str(sheet.error(line, f"this is not a new id of {index} with a 1 or 0")))
    found = finder.locate(str(file.parent), [paths[key] for key in sides], "", index)[0]
    items = [Item(path, "", side) for path, side in zip(found, sides.values(), strict=True) if path]
    if not items:
        raise NoList
    return Listing(file, items, [], sheet.headings, [])


def _sides(listings: list[Listing], place: Callable[[str], str]) -> dict[str, tuple[str, Path]]:
    """Each listed image's side, and the file that says so."""
    sides: dict[str, tuple[str, Path]] = {}
    for listing in sorted(listings, key=lambda listing: _side(listing.path) == "trainval"):
        named = _side(listing.path)
        for item in listing.items:
            side = item.split or named
            other, file = sides.setdefault(place(item.path), (side.replace("trainval", "train"), listing.path))
            if other not in (("train", "val") if side == "trainval" else (side,)):
                raise _refusal(f"{file} has {item.path} in {other}, and {listing.path} has it in {side}.")
    return sides


def _with_sides(items: list[Item], listings: list[Listing], in_folder: bool) -> list[Item]:
    """Where only the scored rows are listed, all others train. Where both sides are, the others are left out."""
    if not listings:
        return items
    place = _identity()
    places = [place(item.path) for item in items]
    known = set(places)
    listings = [listing for listing in listings if any(place(item.path) in known for item in listing.items)]
    telling = [listing for listing in listings if listing.items[0].split or _side(listing.path)]
    sides = _sides(telling, place)
    found = {sides[key][0] if key in sides else "" for key in places}
    if not {"train"} < found - {""}:
        for file in (listing.path for listing in listings if listing not in telling and _is_of_split(listing.path)):
            raise _refusal(f"{file} may hold a split, but it is unclear which side its images are on.")
    if len(found) == 1 or (found == {"train", ""} and not in_folder):
        return items
    files = [listing.path for listing in telling]
    if found == {"train", ""}:
        raise _refusal(f"{files[0]} lists some of the images for training, and no file lists any for testing.")
    if "train" not in found:
        for file in (listing.path for listing in telling if not (listing.items[0].split or _is_of_split(listing.path))):
            raise _refusal(f"{file} may list the test images. If it does, name it test{file.suffix}.")
    rest = "" if "train" in found else "train"
    rows = [
        item._replace(split=sides[key][0] if key in sides else rest) for item, key in zip(items, places, strict=True)
    ]
    kept, unlisted = [row for row in rows if row.split], [row for row in rows if not row.split]
    groups = {(row.task, row.label) for row in kept}
    for row in (row for row in unlisted if (row.task, row.label) not in groups):
        raise _refusal(f"The split in {files[0]} has neither {row.path} nor any other image of its class and task.")
    notice(
        f"The split comes from {', '.join(map(str, files[:3]))}{f' and {len(files) - 3} more' if files[3:] else ''}."
    )
    if unlisted:
        notice(f"Skipping {len(unlisted)} images that are on neither side of it, such as {unlisted[0].path}.")
    return kept


def _with_tasks(items: list[Item], listings: list[Listing]) -> list[Item]:
    listings = [listing for listing in listings if listing.items[0].task]
    if items[0].task or not listings:
        return items
    place, tasks = _identity(), dict[str, dict[str, None]]()
    for item in (item for listing in listings for item in listing.items):
        tasks.setdefault(place(item.path), {})[item.task] = None
    by_place = {place(item.path): item for item in items}
    for item in (item for key, item in by_place.items() if key not in tasks):
        raise UserError(f"{listings[0].path} gives {item.path} no task. List it there, or pass the list as data.path.")
    notice(f"The tasks come from {listings[0].path}.")
    # In the list's order, which is that of the tasks.
    return [by_place[key]._replace(task=task) for key, own in tasks.items() if key in by_place for task in own]


def _scored_beside(own: Listing, beside: list[Path], columns: Mapping[str, str], finder: Finder) -> list[Item]:
    """The rows of test.csv and val.csv, for train.csv."""
    files = [file for file in beside if _side(file) in ("test", "val")]
    if _side(own.path) == "trainval":
        files = [file for file in files if _side(file) == "test"]
    paired = [_subject(file) for file in beside if _side(file).startswith("train")]
    rows, used = list[Item](), list[Path]()
    for file in (file for file in files if _subject(file) == _subject(own.path)):
        if more := _scored_rows(own, file, columns, finder):
            rows, used = rows + more, [*used, file]
    if rows:
        notice(f"The split comes from {own.path} and {' and '.join(map(str, used))}.")
        return list(dict.fromkeys(rows))
    unpaired = [file for file in files if _subject(file) not in [*paired, _subject(own.path)]]
    for listing in _read_all(unpaired, finder)[0]:
        if not listing.lacks_labels_of(own):
            raise _refusal(f"{listing.path} may hold the test rows of {own.path}. If so, name the two alike.")
    return []


def _scored_rows(own: Listing, file: Path, columns: Mapping[str, str], finder: Finder) -> list[Item]:
    """Empty if the file has no labels."""
    try:
        bare = read_list(file, {}, finder, file.parent, labelled=False)
        if bare.lacks_labels_of(own):
            return []
        if bare.headings == own.headings and len(own.label_headings) == 1:
            columns = {**columns, "label": own.label_headings[0]}
        other = read_list(file, columns, finder, file.parent)
    except NoList as error:
        raise _refusal(f"{file} may hold the test rows of {own.path}, but its images are not found.") from error
    except UserError as error:
        raise _refusal(str(error)) from error
    labels = [{as_seen(item.label) for item in listing.items} for listing in (own, other)]
    if other.inferred and set(other.label_headings) - set(own.label_headings):
        raise _refusal(f"{file} and {own.path} have their labels in different columns. Head both with label.")
    if len(labels[1]) == 1 < min(len(labels[0]), len(other.items)):
        raise _refusal(f"{file} gives all its images the label {other.items[0].label!r}, which may be a placeholder.")
    if bool(other.items[0].task) != bool(own.items[0].task):
        raise _refusal(f"Only one of {own.path} and {file} gives its images a task.")
    return [item._replace(split=item.split or _side(file)) for item in other.items]


def _by_folders(own: Listing) -> list[Item]:
    """The rows with the split of their folders, as in train/1.jpg and test/2.jpg."""
    parts = {folder: Path(os.path.abspath(folder)).parts for folder in {os.path.dirname(i.path) for i in own.items}}
    shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*parts.values(), strict=False)))
    folders = [Folder(folder, whole[shared:], ["image"], [], True) for folder, whole in parts.items()]
    names, labels = FolderNames(folders), {item.label.lower() for item in own.items}
    sides = {folder.path: (names.place(folder.parts) or ("",))[0] for folder in folders}
    named = {SPLITS.get(part.lower()) for folder in folders for part in folder.parts if part.lower() not in labels}
    told = {side for side in (*sides.values(), *named) if side}
    if not told - {"train"} or ("train" not in told and len({bool(side) for side in sides.values()}) == 1):
        return own.items
    if outside := [folder for folder, side in sorted(sides.items()) if not side]:
        raise _refusal(f"{own.path} has images in the folders of a split, but those in {outside[0]} are on no side.")
    notice(f"The split of {own.path} comes from its images' folders.")
    return [item._replace(split=sides[os.path.dirname(item.path)]) for item in own.items]
