"""The rows of a list or of a folder. In a folder, either its folders' names or the lists in it give the classes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mindgap.data.labels import as_seen, classes_file, split_in, stated_classes
from mindgap.data.listing.folders import CONTAINER, LAYOUTS, EmptyClass, FolderNames, Layout, read_layout
from mindgap.data.listing.lists import TABLES, Listing, NoLabels, NoList, read_list
from mindgap.data.listing.splits import OF_SPLITS, OTHER_FORMATS, split_folder, split_list
from mindgap.data.listing.tree import Finder, Folder, Item, walk
from mindgap.support.console import notice
from mindgap.support.errors import OTHER_DATA, UserError

_OF_LABELS = r"label|annot|metadata|class|truth|solution|list"
_NAMED_FOR_SPLITS = r"(?<![a-z])(train|test|val|split|setid)"
_DUMMIES = r"submission"  # Kaggle's sample has a made-up label for each test image


def list_rows(path: Path, columns: Mapping[str, str], resplit: bool = False) -> list[Item]:
    """`columns` gives the user's heading for any role in a list.

    With `resplit`, only a split column or the folders above the classes give a split, and no other file is asked."""
    if path.is_dir():
        folders, finder = list(walk(path)), Finder(path)
        items, used = _list_folder(path, folders, columns, finder, resplit)
        if resplit:
            return items
        if re.fullmatch(CONTAINER, path.name.lower()):  # Food-101 and CUB keep their split beside images/
            folders, finder = folders + list(_beside(path)), Finder(path.parent)
        return split_folder(items, [file for file in _candidates(folders, OF_SPLITS) if file not in used], finder)
    finder = Finder(path.parent)
    listing = read_list(path, columns, finder, path.parent, resplit=resplit)
    for note in listing.notes:
        notice(note)
    return listing.items if resplit else split_list(listing, columns, finder)


def _beside(images: Path) -> Iterator[Folder]:
    """The folder above, and those in it that hold no images, each with only the files that are named for a split."""
    for place in (images.parent, *sorted(images.parent.glob("[!.]*/"))):
        if place.is_dir() and not (folder := next(walk(place))).images and place != images:
            yield replace(folder, others=[name for name in folder.others if re.search(OF_SPLITS, name.lower())])


def _list_folder(
    root: Path, folders: list[Folder], columns: Mapping[str, str], finder: Finder, resplit: bool
) -> tuple[list[Item], list[Path]]:
    """The rows, and the lists that they come from, if any.

    The folders' names win, unless they say little, or the user names columns, or a metadata file differs."""
    candidates = _candidates(folders, f"{_OF_LABELS}|{_NAMED_FOR_SPLITS}")
    listings, problems = _read_all(candidates, columns, finder, resplit)
    used = [listing.path for listing in listings]
    unread = [
        file for file in candidates if file.suffix.lower() not in TABLES and re.search(_OF_LABELS, file.stem.lower())
    ]
    try:
        layout = read_layout(root, folders)
    except UserError as error:
        if listings:
            return _from_lists(listings, problems, folders, finder), used
        if isinstance(error, EmptyClass):
            raise
        if not problems and not any(folder.images for folder in folders):
            raise UserError(f"{_refusal(str(error), problems, unread)} {OTHER_DATA}") from error
        raise _refusal(str(error), problems, unread) from error
    names, rival = _match(layout, listings)
    for file, problem in problems.items():
        if file.stem == "metadata" and not isinstance(problem, NoLabels):
            raise problem
    overrules = rival and rival.path.stem == "metadata" and not rival.inferred
    if listings and (columns or overrules or _says_little(layout)):
        return _from_lists(listings, problems, folders, finder), used
    if rival:
        raise UserError(
            f"{rival.path} gives other classes than the folders do. For its labels, pass it as data.path. "
            "For the folders' names, move it elsewhere."
        )
    if layout.doubt or (columns and problems):
        raise _refusal(layout.doubt, problems, unread)
    _require_no_other_labels(root, layout, problems, unread)
    items = layout.items + _label_the_rest(layout, listings, names)
    for note in layout.notes:
        notice(note)
    if ignored := [file for file in problems if not re.search(OF_SPLITS, file.stem.lower())]:
        notice(f"The classes come from the folders' names, not from {ignored[0]}. {problems[ignored[0]]}")
    known = {str(file) for file in [*candidates, classes_file(root)]}
    if skipped := [file for f in folders if f.images for file in f.files(f.others) if file not in known]:
        notice(f"Skipping {len(skipped)} files that are not images of a known type, such as {skipped[0]}.")
    if (
        resplit
        and not items[0].task
        and (with_tasks := [listing.path for listing in listings if listing.items[0].task])
    ):
        notice(f"With data.split, the tasks in {with_tasks[0]} are not used. For those, pass it as data.path.")
    return items, []


def _require_no_other_labels(root: Path, layout: Layout, problems: dict[Path, UserError], unread: list[Path]) -> None:
    """A file of labels that cannot be read may differ from the folders' names."""
    classes = set(map(as_seen, {item.label for item in layout.items}))
    causes = {
        file: str(error)
        for file, error in problems.items()
        if not isinstance(error, NoLabels) and not re.search(OF_SPLITS, file.stem.lower())
    }
    for file in (file for file in unread if re.fullmatch("metadata|labels?|annotations?", file.stem.lower())):
        text = file.read_text("utf-8", "replace") if file.suffix.lower() == ".json" else ""
        if not all(f'"{name}"' in text for name in classes):  # else it only numbers the folders
            causes[file] = f"{file} may hold the labels, in a format that is not read."
    if causes and not classes <= stated_classes(root):
        raise UserError(
            f"{next(iter(causes.values()))} If the folders' names are the classes, move that file elsewhere, or put "
            f"each on a line of {classes_file(root)}."
        )


def _says_little(layout: Layout) -> bool:
    one_class = len({item.label for item in layout.items}) == 1
    return one_class or layout.says_little or sum(not item.split for item in layout.unlabelled) > len(layout.items)


def _candidates(folders: list[Folder], hints: str) -> list[Path]:
    """Tables, and other files with `hints` in their names, but not one for each image."""
    found = []
    for folder in folders:
        for name in folder.others:
            stem, suffix = os.path.splitext(name.lower())
            hinted = suffix in (".txt", *OTHER_FORMATS) and re.search(hints, stem)
            if (hinted or (suffix in TABLES and suffix != ".txt")) and not re.search(_DUMMIES, stem):
                found.append(Path(folder.path, name))
    stems = {name.rpartition(".")[0] for folder in folders for name in folder.images} if found else set()
    return [file for file in found if file.stem not in stems]


def _read_all(
    files: list[Path], columns: Mapping[str, str], finder: Finder, resplit: bool
) -> tuple[list[Listing], dict[Path, UserError]]:
    listings, problems = [], {}
    for file in (file for file in files if file.suffix.lower() in TABLES):
        try:
            listings.append(read_list(file, columns, finder, file.parent, resplit=resplit))
        except NoList:
            continue
        except UserError as error:
            problems[file] = error

    def has_labels(listing: Listing) -> bool:
        """The only other column of split.txt, or of Kaggle's test.csv, is no label."""
        of_split = re.search("split|partition", listing.path.stem.lower())
        return not (listing.inferred and (of_split or any(map(listing.lacks_labels_of, listings))))

    return list(filter(has_labels, listings)), problems


def _refusal(cause: str, problems: dict[Path, UserError], unread: list[Path]) -> UserError:
    hint = (
        str(next(iter(problems.values())))
        if problems
        else f"{unread[0]} is in a format that is not read."
        if unread
        else ""
    )
    accepted = f"Accepted: {LAYOUTS}; or a list with the columns path and label. A file's name is no label."
    return UserError(" ".join(part for part in (cause, hint, accepted) if part))


def _match(layout: Layout, listings: list[Listing]) -> tuple[dict[str, str], Listing | None]:
    """The folder's name for each of the lists' labels, and a list that groups the images otherwise, if there is one."""
    by_file = {item.path: item.label for item in layout.items} if listings else {}
    classes, names = set(map(as_seen, set(by_file.values()))), dict[str, str]()
    for listing in listings:
        pairs = {(item.label, by_file[item.path]) for item in listing.items if item.path in by_file}
        pairs = {(as_seen(label), as_seen(folder)) for label, folder in pairs}
        one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
        # Numbers may stand for the folders in any order, but a folder's name stands for that folder.
        renamed = any(
            label != folder and not label.isdigit() and (label in classes or listing.path.stem == "metadata")
            for label, folder in pairs
        )
        if not one_to_one or renamed:
            return names, listing
        names |= dict(pairs)
    return names, None


def _label_the_rest(layout: Layout, listings: list[Listing], names: dict[str, str]) -> list[Item]:
    """The test images that lie in no class folder, as far as a list gives their classes."""
    if not layout.unlabelled:
        return []
    classes = {as_seen(name): name for name in {item.label for item in layout.items}}
    numbered = {str(int(name)): name for name in classes if name.isdecimal()}
    listed = {item.path: (as_seen(item.label), listing.path) for listing in listings for item in listing.items}
    items, skipped = [], []
    for item in layout.unlabelled:
        if item.path not in listed or not item.split or not layout.items[0].split:
            skipped.append(item.path)
            continue
        label, file = listed[item.path]
        if (name := names.get(label) or (label if label in classes else numbered.get(label))) is None:
            raise UserError(f"{file} gives {item.path} the label {label!r}, which is no class folder's name.")
        if layout.items[0].task:
            raise UserError(f"{item.path} is in no task's folder. Move it, or list all images with a task column.")
        items.append(item._replace(label=classes[name]))
    if items:
        layout.notes.append(f"{len(items)} images in no class folder get their labels from {listed[items[0].path][1]}.")
    if skipped:
        layout.notes.append(f"Skipping {len(skipped)} images that are in no class folder, such as {skipped[0]}.")
    return items


def _headings(file: Path, finder: Finder) -> list[str]:
    """Of a list whose labels are unclear. If another list has the same, it was meant to have labels too."""
    with suppress(UserError):
        return read_list(file, {}, finder, file.parent, labelled=False).headings
    return []


def _from_lists(
    listings: list[Listing], problems: dict[Path, UserError], folders: list[Folder], finder: Finder
) -> list[Item]:
    """A row's split is in its list, or else in its list's name, or else in its folder's."""
    for file, error in problems.items():
        if not isinstance(error, NoLabels) or _headings(file, finder) in [one.headings for one in listings]:
            raise error
    names = FolderNames(folders)
    split_of = {folder.path: place[0] for folder in folders if (place := names.place(folder.parts))}
    items: dict[tuple[str, str], tuple[Item, Path]] = {}
    for listing in listings:
        named = split_in(listing.path.stem)[0]
        for item in listing.items:
            item = item._replace(split=item.split or named or split_of.get(os.path.dirname(item.path), ""))
            other, file = items.setdefault((item.path, item.task), (item, listing.path))
            if other != item:
                raise UserError(f"{file} and {listing.path} disagree about {item.path}. Pass one of them as data.path.")
    for field in ("split", "task"):
        if len(files := {bool(getattr(item, field)): file for item, file in items.values()}) > 1:
            raise UserError(f"{files[False]} gives images no {field}, unlike {files[True]}. Add a {field} column.")
    more = f" and {len(listings) - 3} more" if listings[3:] else ""
    notice(f"The labels come from {', '.join(str(listing.path) for listing in listings[:3])}{more}.")
    for note in [note for listing in listings for note in listing.notes][:6] + [str(e) for e in problems.values()][:3]:
        notice(note)
    listed = {path for path, _ in items}
    if skipped := [file for folder in folders for file in folder.files(folder.images) if file not in listed]:
        notice(f"Skipping {len(skipped)} images that have no label there, such as {skipped[0]}.")
    return [item for item, _ in items.values()]
