"""Images in a folder per class, with a level for the split, a level for the task, both or neither above it."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from mindgap.data.labels import NO_LABEL, SPLITS, as_seen, classes_file, means_no_label, split_in, stated_classes
from mindgap.data.listing.tree import AUXILIARY, Folder, Item
from mindgap.support.console import listed
from mindgap.support.errors import UserError

LAYOUTS = "CLASS/image or TASK/CLASS/image, each with or without train/ and test/ (or val/) above the classes"
CONTAINER = r"(jpeg|all_?)?images?|imgs?|jpe?g|png"  # says only that images are inside
_SERIAL = r"(part|shard|chunk|batch|fold|folder|dir|split|set|images|week|day|month|session|task|video|clip)[\W_]*\d+"
_SUBJECT = r"(patient|subject|participant|case|scan|study|series|slide|seq(uence)?)[\W_]*\d+"
_TASK = r".*\d.*|(\w+_)?(old|new|base|novel|before|after|first|second|third|tasks?)(_\w+)?"
_FILLERS = {"set", "data", "dataset", "images", "image", "imgs", "split"}
_TO_PREDICT = {"pred", "predict", "prediction", "predictions", "submission", *NO_LABEL}
Parts = tuple[str, ...]


@dataclass
class Layout:
    """What the folders' names say."""

    items: list[Item] = field(default_factory=list)
    unlabelled: list[Item] = field(default_factory=list)  # in a split's folder, or at the top, but in no class's
    notes: list[str] = field(default_factory=list)
    doubt: str = ""  # why the classes may be none
    says_little: bool = False  # whether a list's labels are the likelier ones


def read_layout(root: Path, folders: list[Folder]) -> Layout:
    stated = stated_classes(root)
    layout, names = Layout(), FolderNames(folders, stated)
    places: dict[Parts, tuple[str, list[str]]] = {}
    filled = []
    for folder in (folder for folder in folders if folder.images):
        if (place := names.place(folder.parts)) is None:
            layout.notes[:1] = layout.notes[:1] or [
                f"Skipping {folder.path} and its like: they hold no labelled examples."
            ]
        elif not place[1] or (place[0] in ("test", "val") and place[1] == ["unknown"] and names.is_alone(folder.parts)):
            layout.unlabelled += [Item(file, "", place[0]) for file in folder.files(folder.images)]
        else:
            places[folder.parts] = place
            filled.append(folder)
    if not filled:
        raise UserError(f"{root} has no class folders with images.")
    ((usual, _),) = Counter((bool(split), len(levels)) for split, levels in places.values()).most_common(1)
    for folder in filled:
        split, levels = places[folder.parts]
        if (bool(split), len(levels)) != usual:
            raise UserError(f"{folder.files(folder.images)[0]} is not at the level of a class folder.")
    task, label = _levels(root, [levels for _, levels in places.values()], usual[0], stated, layout)
    for folder in filled:
        split, levels = places[folder.parts]
        name, part = levels[label], "" if task is None else levels[task]
        layout.items += [Item(file, name, split, part) for file in folder.files(folder.images)]
    trained = {levels[label] for split, levels in places.values() if split in ("", "train")}
    depths = {len(parts) for parts in places}
    for folder in (folder for folder in folders if len(folder.parts) in depths):
        if _is_empty(folder) and trained and (place := names.place(folder.parts)):
            beside_classes = (bool(place[0]), len(place[1])) == usual and names.has_images(folder.parts[:-1])
            if beside_classes and place[1][label] not in trained and not _is(AUXILIARY, place[1][label]):
                raise EmptyClass(f"{folder.path} is an empty class: it has no images. Fill it or remove it.")
    return layout


class EmptyClass(UserError):
    """The layout is understood, but a class's folder has no images."""


def _is_empty(folder: Folder) -> bool:
    """Unlike one that holds the lists of a split."""
    return folder.is_leaf and not folder.images and not any(split_in(Path(name).stem)[0] for name in folder.others)


def _is(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name.lower()))


def _levels(
    root: Path, paths: list[list[str]], has_split: bool, stated: set[str], layout: Layout
) -> tuple[int | None, int]:
    """Which level names the task, if any, and which the class."""
    names = [sorted({path[level] for path in paths}) for level in range(len(paths[0]))]
    serial = [all(_is(_SERIAL, name) for name in level) for level in names]
    # A level that is the same everywhere, such as the archive's own folder, says nothing.
    levels, last = [level for level, seen in enumerate(names) if len(seen) > 1], len(names) - 1
    if named := [level for level, seen in enumerate(names) if set(map(as_seen, seen)) <= stated]:
        levels = [level for level in levels if level < named[-1]] + named[-1:]
    elif not levels or (levels[-1] != last and serial[levels[-1]]):
        levels.append(last)
    if len(levels) > 2:
        raise UserError(f"{root.joinpath(*paths[0])} lies too deep.")
    *task, label = levels
    told = {} if has_split else {SPLITS[name.lower()]: name for name in names[label] if name.lower() in SPLITS}
    if len(told) > 1 or any(_is(CONTAINER, name) for name in names[label]):
        raise UserError(f"The folders in {root} ({listed(names[label])}) are not all classes.")
    if not named:
        _doubt_classes(root, paths, task[0] if task else None, label, layout)
    for name in told.values():
        # A train is a vehicle, and valid has its opposite.
        is_word = name.lower() == "train" or sum("valid" in other.lower() for other in names[label]) > 1
        if not is_word and as_seen(name) not in stated:
            layout.doubt = (
                f"The folder {name} may be no class. If its images have no labels, move it elsewhere. "
                f"If it is a class, put its name on a line of {classes_file(root)}."
            )
    return (task[0] if task else None), label


def _doubt_classes(root: Path, paths: list[list[str]], task: int | None, label: int, layout: Layout) -> None:
    """Tells `layout` if the level `label` may not be that of the classes."""
    classes, tasks = sorted({path[label] for path in paths}), sorted({path[task] for path in paths if task is not None})
    # CLASS/SUBJECT/image looks just like tasks that each bring their own classes.
    nested = task is not None and len({(path[task], path[label]) for path in paths}) == len(classes)
    nested = nested and not all(_is(_TASK, name) for name in tasks)
    settle = f"Put the name of each class on a line of {classes_file(root)}."
    layout.says_little = all(_is(_SERIAL, name) for name in classes)
    if layout.says_little or all(_is(_SUBJECT, name) for name in classes):
        layout.doubt = f"The folders {listed(classes)} look like parts of the data, not like classes. {settle}"
    elif label != len(paths[0]) - 1:
        layout.doubt = f"The classes may be {listed(classes)}, or only {paths[0][-1]}. {settle}"
    elif nested and all(re.search(r"\d", name) for name in classes):
        layout.doubt = f"The classes may be {listed(tasks)}, or the folders in them ({listed(classes)}). {settle}"
    elif nested:
        layout.notes.append(f"{listed(tasks)} are the tasks, and {listed(classes)} their classes.")


class FolderNames:
    """What each folder's name means, which depends on its neighbours: beside bus/ and car/, train/ is a class."""

    def __init__(self, folders: list[Folder], stated: Collection[str] = ()) -> None:
        self._stated = stated  # the names that the user calls classes
        self._children: dict[Parts, set[str]] = {}  # those with images at or below them
        for parts in (folder.parts for folder in folders if folder.images):
            self._children.setdefault(parts, set())
            for depth, name in enumerate(parts):
                self._children.setdefault(parts[:depth], set()).add(name)
        self._meanings: dict[Parts, dict[str, tuple[str, str] | None]] = {}

    def has_images(self, parts: Parts) -> bool:
        return parts in self._children

    def is_alone(self, parts: Parts) -> bool:
        """Whether it is the only folder in its parent, and no other folder has its name."""
        return len(self._children[parts[:-1]]) == 1 == sum(parts[-1] in names for names in self._children.values())

    def place(self, parts: Parts) -> tuple[str, list[str]] | None:
        """A folder's split and its other levels, or None if it holds no examples."""
        split, levels = "", []
        for depth, name in enumerate(parts):
            if (parent := parts[:depth]) not in self._meanings:
                self._meanings[parent] = self._read(parent)
            if (meaning := self._meanings[parent].get(name, ("", name))) is None:
                return None
            if meaning[0] and split and name != parts[depth - 1]:
                meaning = "", name
            split = split or meaning[0]
            levels += [meaning[1]] if meaning[1] else []
        return split, levels

    def _read(self, parent: Parts) -> dict[str, tuple[str, str] | None]:
        """For the folders in `parent` that are no plain level: their split and what is left of their name."""
        names = self._children.get(parent, set())
        nested = {name for name in names if self._children[(*parent, name)]}
        beside_data = any(
            _is(CONTAINER, n) or (split_in(n)[0] and (n in nested or n.lower() not in SPLITS)) for n in names
        )
        beside_data |= len({SPLITS.get(name.lower()) for name in names} - {None}) > 1
        skipped = set(filter(means_no_label, names))
        if any(re.search(r"label(?!l?ed)", name.lower()) for name in names - skipped - nested) and not beside_data:
            skipped = {name for name in skipped if name.lower() in NO_LABEL}  # torn_label/ makes no_label/ a doubt
        if beside_data:
            skipped |= {name for name in names if _is(AUXILIARY, name) or _TO_PREDICT & set(split_in(name)[1])}
        skipped = {name for name in skipped if as_seen(name) not in self._stated}
        meanings: dict[str, tuple[str, str] | None] = dict.fromkeys(skipped)
        names = names - skipped
        if splits := _splits(names):
            return meanings | splits
        for name in names:
            repeats = len(names) == 1 and parent[-1:] == (name,) and split_in(name)[0]
            is_top = not parent and len(names) == 1
            if name.lower() in SPLITS and (name in nested or nested & names or is_top):
                meanings[name] = SPLITS[name.lower()], ""
            elif repeats or (len(names) == 1 and _is(CONTAINER, name)):  # seg_train/seg_train, n01443537/images
                meanings[name] = "", ""
        return meanings


def _splits(names: set[str]) -> dict[str, tuple[str, str] | None]:
    """Splits such as train and test, seg_train and seg_test, or week1_train and week1_test, if all `names` are such."""
    read = {name: split_in(name) for name in names}
    rests = {name: "_".join(word for word in words if word not in _FILLERS) for name, (_, words) in read.items()}
    kinds = [split for split, _ in read.values()]
    if not all(kinds) or len(set(kinds)) < 2:
        return {}
    if len(set(kinds)) == len(kinds) and len({re.sub(r"[\d_]+", "", rest) for rest in rests.values()}) == 1:
        return {name: (read[name][0], "") for name in names}
    if min(Counter(rests.values()).values()) > 1:
        return {name: (read[name][0], re.sub(r"(?<=\D)_(?=\d)", "", rests[name])) for name in names}
    return {}
