"""Deciding what each folder's name means: a split, a class or task, nothing at all, or "these are not examples".

The meaning depends on a folder's siblings. Beside test/, train/ is a split. Beside bus/ and car/, it is a class.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from mindgap.data.labels import NO_LABEL_NAMES, SPLITS, means_no_label, normalise_name, parse_name
from mindgap.data.listing.tree import AUXILIARY_FOLDER, Folder

# A name that says only that there are images inside, such as images/, JPEGImages/ or png/.
CONTAINER_FOLDER = r"(jpeg|all_?)?images?|imgs?|jpe?g|png"
# Words that add nothing to the name of a split, as in train_set/ and test_images/.
_FILLER_WORDS = {"set", "data", "dataset", "images", "image", "imgs", "split"}
# Words in the name of a folder of images whose labels are to be predicted, as in seg_pred/.
_PREDICTION_WORDS = {"pred", "predict", "prediction", "predictions", "submission", *NO_LABEL_NAMES}
PathParts = tuple[str, ...]


class FolderPlacement(NamedTuple):
    """What a folder's whole path says: week1/train/cat/images gives the split "train" and ["week1", "cat"]."""

    split: str  # "" if no folder on the path names one
    levels: list[str]  # the names that may be a task or a class, from the top down


class _Meaning(NamedTuple):
    """What one folder's name adds to a path: train/ a split, cat/ a level, week1_train/ both, images/ neither."""

    split: str = ""
    level: str = ""


def name_matches(pattern: str, name: str) -> bool:
    """Return whether the whole of a name, in lower case, matches a regular expression."""
    return bool(re.fullmatch(pattern, name.lower()))


class FolderNames:
    """Interprets the names in a tree of folders. Only folders with images in or below them count as siblings.

    Args:
        folders: Every folder in the tree.
        confirmed_classes: The names in the user's `classes.txt`. Folders with these names are never skipped.
    """

    def __init__(self, folders: list[Folder], confirmed_classes: Collection[str] = ()) -> None:
        self._confirmed_classes = confirmed_classes
        # For each folder with images in or below it, the names of its subfolders of which the same is true.
        self._children: dict[PathParts, set[str]] = {}
        for folder in folders:
            if folder.images:
                self._children.setdefault(folder.parts, set())
                for depth, name in enumerate(folder.parts):
                    self._children.setdefault(folder.parts[:depth], set()).add(name)
        self._meanings_by_parent: dict[PathParts, dict[str, _Meaning | None]] = {}

    def has_images(self, parts: PathParts) -> bool:
        """Return whether there are images in or below a folder."""
        return parts in self._children

    def is_only_child_with_unique_name(self, parts: PathParts) -> bool:
        """Return whether a folder has no siblings, and no folder elsewhere in the tree has its name."""
        folders_with_name = sum(parts[-1] in names for names in self._children.values())
        return len(self._children[parts[:-1]]) == 1 and folders_with_name == 1

    def interpret_path(self, parts: PathParts) -> FolderPlacement | None:
        """Return a folder's split and its other levels, or None if its images are not examples, as in masks/."""
        split = ""
        levels = []
        for depth, name in enumerate(parts):
            parent = parts[:depth]
            if parent not in self._meanings_by_parent:
                self._meanings_by_parent[parent] = self._interpret_children(parent)
            meaning = self._meanings_by_parent[parent].get(name, _Meaning(level=name))
            if meaning is None:
                return None
            # A path has only one split. In test/train/, "train" is a level, but train/train/ merely repeats itself.
            if meaning.split and split and name != parts[depth - 1]:
                meaning = _Meaning(level=name)
            split = split or meaning.split
            if meaning.level:
                levels.append(meaning.level)
        return FolderPlacement(split, levels)

    def _interpret_children(self, parent: PathParts) -> dict[str, _Meaning | None]:
        """Return the meanings of the subfolders of `parent`, with None for those to skip.

        A subfolder that is not in the result is an ordinary level: a class or a task.
        """
        all_names = self._children.get(parent, set())
        with_subfolders = {name for name in all_names if self._children[(*parent, name)]}
        skipped = self._find_skipped_names(all_names, with_subfolders)
        meanings: dict[str, _Meaning | None] = dict.fromkeys(skipped)
        names = all_names - skipped

        split_meanings = _interpret_as_splits(names)
        if split_meanings:
            meanings.update(split_meanings)
            return meanings

        is_only_child = len(names) == 1
        # A lone word for a split is one if class folders lie deeper, as in train/cat/, or if it is all that the root
        # holds. Otherwise it is a class, as train/ is beside bus/.
        split_word_is_split = bool(with_subfolders & names) or (is_only_child and not parent)
        for name in names:
            repeats_parent_split = parent[-1:] == (name,) and parse_name(name).split  # seg_train/seg_train/
            if name.lower() in SPLITS and split_word_is_split:
                meanings[name] = _Meaning(split=SPLITS[name.lower()])
            elif is_only_child and (repeats_parent_split or name_matches(CONTAINER_FOLDER, name)):  # cat/images/
                meanings[name] = _Meaning()
        return meanings

    def _find_skipped_names(self, names: set[str], with_subfolders: set[str]) -> set[str]:
        """Return which of these sibling folders hold no labelled examples, such as unlabeled/ beside cat/ and dog/.

        `with_subfolders` are those of the siblings that have images further down.
        """
        skipped = {name for name in names if means_no_label(name)}
        if _is_above_class_level(names, with_subfolders):
            # masks/ beside images/, and seg_pred/ beside seg_train/. Among classes, masks/ would be a class.
            for name in names:
                if name_matches(AUXILIARY_FOLDER, name) or _PREDICTION_WORDS & set(parse_name(name).other_words):
                    skipped.add(name)
        elif any(re.search(r"label(?!l?ed)", name.lower()) for name in names - skipped - with_subfolders):
            # Beside torn_label/, no_label/ may be a class. Keep it, so that the check of class names asks the user.
            skipped = {name for name in skipped if name.lower() in NO_LABEL_NAMES}
        return {name for name in skipped if normalise_name(name) not in self._confirmed_classes}


def _is_above_class_level(names: set[str], with_subfolders: set[str]) -> bool:
    """Return whether sibling folders organise a data set, as images/ or seg_train/ do, instead of being its classes."""
    for name in names:
        if name_matches(CONTAINER_FOLDER, name):
            return True
        # A plain train/ with only images in it may be a class. seg_train/, or train/ with subfolders, is not.
        if parse_name(name).split and (name in with_subfolders or name.lower() not in SPLITS):
            return True
    named_splits = {SPLITS[name.lower()] for name in names if name.lower() in SPLITS}
    return len(named_splits) > 1  # train/ and test/


def _interpret_as_splits(names: set[str]) -> dict[str, _Meaning]:
    """Return the meanings of sibling folders if they are all splits, of two kinds or more. Otherwise return {}."""
    splits = {}
    remainders = {}  # each name without its split and its filler words
    for name in names:
        split, other_words = parse_name(name)
        splits[name] = split
        remainders[name] = "_".join(word for word in other_words if word not in _FILLER_WORDS)
    distinct_splits = set(splits.values())
    if "" in distinct_splits or len(distinct_splits) < 2:
        return {}

    # One folder for each split, named alike apart from digits: seg_train/ and seg_test/, or train/ and test1/.
    remainders_without_digits = {re.sub(r"[\d_]+", "", remainder) for remainder in remainders.values()}
    if len(distinct_splits) == len(names) and len(remainders_without_digits) == 1:
        return {name: _Meaning(split=splits[name]) for name in names}

    # Several splits for each task: week1_train/, week1_test/, week2_train/ and week2_test/.
    if min(Counter(remainders.values()).values()) > 1:
        # Cutting the name into words turned week1 into week_1, so join the number to its word again.
        return {name: _Meaning(splits[name], re.sub(r"(?<=\D)_(?=\d)", "", remainders[name])) for name in names}
    return {}
