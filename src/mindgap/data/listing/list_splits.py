"""Finding the split of a list that is passed as `data.path`, in the files beside it or in its images' folders."""

import os
from collections.abc import Mapping
from pathlib import Path

from mindgap.data.labels import SPLITS, normalise_name
from mindgap.data.listing.errors import BrokenSplit, NotAnImageList
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.folder_names import FolderNames
from mindgap.data.listing.lists import TABLE_SUFFIXES, ImageList, read_list
from mindgap.data.listing.split_files import has_split_hint, read_split_files, split_in_file_name, topic_words
from mindgap.data.listing.splits import apply_listed_splits, has_several_splits, unclear_split_error
from mindgap.data.listing.tree import Folder, ImageEntry
from mindgap.support.console import notice
from mindgap.support.errors import UserError


def add_splits_to_list(main_list: ImageList, user_headings: Mapping[str, str], finder: ImageFinder) -> list[ImageEntry]:
    """Return the images of the list at `data.path`, with a split from the first of these that gives one.

    1. The list's own split column.
    2. A labelled test.csv or val.csv beside a list called train.csv. Its images are added.
    3. The images' folders, as in train/1.jpg and test/2.jpg.
    4. Files beside the list, such as train.txt and test.txt, that name some of its images.

    A list that is itself called test.csv or val.csv is returned as it is. `user_headings` is `data.columns`.
    """
    named_split = split_in_file_name(main_list.path)
    if has_several_splits(main_list.entries) or named_split in ("test", "val"):
        return main_list.entries
    sibling_files = [
        file
        for file in sorted(main_list.path.parent.glob("[!.]*"))
        if file != main_list.path and file.suffix.lower() in TABLE_SUFFIXES and has_split_hint(file) and file.is_file()
    ]

    if named_split:
        test_entries = _read_matching_test_lists(main_list, sibling_files, user_headings, finder)
        if test_entries:
            return [entry._replace(split="train") for entry in main_list.entries] + test_entries

    entries = _apply_splits_of_folders(main_list)
    if has_several_splits(entries):
        return entries

    image_lists, errors = read_split_files(sibling_files, finder)
    for error in errors.values():
        if isinstance(error, BrokenSplit):
            raise unclear_split_error(str(error))
    return apply_listed_splits(main_list.entries, image_lists, refuse_training_list_alone=False)


def _read_matching_test_lists(
    train_list: ImageList, sibling_files: list[Path], user_headings: Mapping[str, str], finder: ImageFinder
) -> list[ImageEntry]:
    """Return the labelled images of the test and validation lists that go with a training list, if there are any.

    Lists go together if their names differ only in the split: real_test.txt goes with real_train.txt, and
    sketch_test.txt does not.
    """
    wanted_splits = ("test",) if split_in_file_name(train_list.path) == "trainval" else ("test", "val")
    test_files = [file for file in sibling_files if split_in_file_name(file) in wanted_splits]
    topic = topic_words(train_list.path)

    test_entries = []
    used_files = []
    for file in test_files:
        if topic_words(file) == topic:
            entries = _read_test_list(train_list, file, user_headings, finder)
            if entries:
                test_entries += entries
                used_files.append(file)
    if test_entries:
        notice(f"The split comes from {train_list.path} and {' and '.join(map(str, used_files))}.")
        return list(dict.fromkeys(test_entries))

    # A labelled test_a.csv may be meant for train.csv, unless there is a train_a.csv that it goes with.
    training_topics = [topic_words(file) for file in sibling_files if split_in_file_name(file) in ("train", "trainval")]
    unmatched_files = [file for file in test_files if topic_words(file) not in [*training_topics, topic]]
    unmatched_lists, _ = read_split_files(unmatched_files, finder)
    for image_list in unmatched_lists:
        if not image_list.is_unlabelled_version_of(train_list):
            raise unclear_split_error(
                f"{image_list.path} may hold the test images for {train_list.path}. If so, give the two matching "
                "names, such as train.csv and test.csv."
            )
    return []


def _read_test_list(
    train_list: ImageList, file: Path, user_headings: Mapping[str, str], finder: ImageFinder
) -> list[ImageEntry]:
    """Return the labelled images of a test or validation list, or [] if it has no labels, as is usual on Kaggle."""
    try:
        without_labels = read_list(file, {}, finder, file.parent, with_labels=False)
        if without_labels.is_unlabelled_version_of(train_list):
            return []
        if without_labels.headings == train_list.headings and len(train_list.label_headings) == 1:
            user_headings = {**user_headings, "label": train_list.label_headings[0]}
        test_list = read_list(file, user_headings, finder, file.parent)
    except NotAnImageList as error:
        raise unclear_split_error(
            f"{file} may hold the test images for {train_list.path}, but the images that it names were not found."
        ) from error
    except UserError as error:
        raise unclear_split_error(str(error)) from error
    _check_test_list_fits(train_list, test_list)
    named_split = split_in_file_name(file)
    return [entry._replace(split=entry.split or named_split) for entry in test_list.entries]


def _check_test_list_fits(train_list: ImageList, test_list: ImageList) -> None:
    """Raise if a test list's labels may not be real, or if only one of the two lists gives tasks."""
    if test_list.labels_are_inferred and set(test_list.label_headings) - set(train_list.label_headings):
        raise unclear_split_error(
            f"{test_list.path} and {train_list.path} seem to have their labels in different columns. Give that column "
            "the heading label in both."
        )
    train_classes = {normalise_name(entry.label) for entry in train_list.entries}
    test_classes = {normalise_name(entry.label) for entry in test_list.entries}
    if len(test_classes) == 1 and len(train_classes) > 1 and len(test_list.entries) > 1:
        raise unclear_split_error(
            f"{test_list.path} gives all its images the label {test_list.entries[0].label!r}, which may be a "
            "placeholder. If it is, move that file elsewhere."
        )
    if test_list.has_tasks != train_list.has_tasks:
        raise unclear_split_error(
            f"Only one of {train_list.path} and {test_list.path} has a task column. Add one to the other."
        )


def _apply_splits_of_folders(image_list: ImageList) -> list[ImageEntry]:
    """Return a list's images with the splits that their folders name, as in train/1.jpg and test/2.jpg.

    The images are returned as they are if their folders name no split, or only train, or only test and val.
    """
    folders = _describe_folders({os.path.dirname(entry.path) for entry in image_list.entries})
    names = FolderNames(folders)
    split_by_folder = {}
    for folder in folders:
        placement = names.interpret_path(folder.parts)
        split_by_folder[folder.path] = placement.split if placement else ""

    # Beside more/, the folder test/ was not taken for a split. It still suggests one, unless it is a class's name.
    labels = {entry.label.lower() for entry in image_list.entries}
    folder_names = {part.lower() for folder in folders for part in folder.parts} - labels
    named_splits = {SPLITS[name] for name in folder_names if name in SPLITS} | set(split_by_folder.values())
    outside_folders = sorted(folder for folder, split in split_by_folder.items() if not split)
    only_some_are_outside = 0 < len(outside_folders) < len(folders)

    names_test_split = bool(named_splits & {"test", "val"})
    if not names_test_split or not ("train" in named_splits or only_some_are_outside):
        return image_list.entries
    if outside_folders:
        raise unclear_split_error(
            f"{image_list.path} has images in folders that are named for a split, but those in {outside_folders[0]} "
            "are in no split. Keep all its images in train/ and test/."
        )
    notice(f"The split of {image_list.path} comes from the folders that its images are in.")
    return [entry._replace(split=split_by_folder[os.path.dirname(entry.path)]) for entry in image_list.entries]


def _describe_folders(paths: set[str]) -> list[Folder]:
    """Describe folders of images as if their deepest common ancestor had been walked, without reading the disk."""
    parts_by_path = {path: Path(os.path.abspath(path)).parts for path in paths}
    common_depth = 0
    for names_at_depth in zip(*parts_by_path.values(), strict=False):
        if len(set(names_at_depth)) > 1:
            break
        common_depth += 1
    return [
        Folder(path, parts[common_depth:], images=["placeholder"], other_files=[], is_leaf=True)
        for path, parts in parts_by_path.items()
    ]
