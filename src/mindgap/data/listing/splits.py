"""Giving labelled images the split and the tasks that the user keeps in separate files, such as test.txt.

A split that can be understood in only one way is used. Any other is refused, because ignoring it would silently train
on the user's test images.
"""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import parse_name
from mindgap.data.listing.errors import BrokenSplit, NotAnImageList
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.lists import ImageList
from mindgap.data.listing.split_files import is_surely_split_file, read_split_files, split_in_file_name
from mindgap.data.listing.tree import ImageEntry
from mindgap.support.console import count_of, format_list, notice
from mindgap.support.errors import UserError


class _ListedSplit(NamedTuple):
    """The split that a list puts an image in, and that list's file."""

    split: str
    file: Path


def add_splits_to_folder(entries: list[ImageEntry], files: list[Path], finder: ImageFinder) -> list[ImageEntry]:
    """Return a folder's images with the splits and tasks that `files`, such as train.txt and test.txt, give them."""
    for entry in entries:
        if not entry.split and parse_name(entry.task).split:  # train_old/cat/ and test_new/cat/
            raise unclear_split_error(
                f"The folder name {entry.task} may be a task or a split. Name splits just train and test, and keep "
                "those words out of the names of tasks."
            )
    already_split = has_several_splits(entries)
    image_lists, errors = read_split_files(files, finder)
    entries = _apply_listed_tasks(entries, image_lists)
    if already_split:
        _check_lists_agree_with_split(entries, image_lists)
        return entries

    for file, error in errors.items():
        is_faulty_split_file = is_surely_split_file(file) and not isinstance(error, NotAnImageList)
        if is_faulty_split_file or isinstance(error, BrokenSplit):
            raise unclear_split_error(str(error))
    entries = apply_listed_splits(entries, image_lists, refuse_training_list_alone=True)
    if not has_several_splits(entries):
        for file in errors:
            if is_surely_split_file(file):  # test_list.mat
                raise unclear_split_error(
                    f"{file} may hold a split, but mindgap cannot read it as a list of these images."
                )
    return entries


def unclear_split_error(cause: str) -> UserError:
    """Return an error that follows `cause` with the two remedies for any problem with a split."""
    return UserError(
        f"{cause} You can also give the split in one list with the columns path, label and split, or set "
        "data.split=stable to have mindgap make a new split."
    )


def has_several_splits(entries: list[ImageEntry]) -> bool:
    """Return whether the images are in more than one split."""
    return len({entry.split for entry in entries}) > 1


def _make_path_resolver() -> Callable[[str], str]:
    """Return a function that gives an image the same path, however a list or a symbolic link reaches its folder.

    It resolves each folder only once. A link to the file itself is not followed.
    """
    resolve_folder = cache(os.path.realpath)

    def resolve(path: str) -> str:
        return os.path.join(resolve_folder(os.path.dirname(path)), os.path.basename(path))

    return resolve


def _collect_listed_splits(image_lists: list[ImageList], resolve: Callable[[str], str]) -> dict[str, _ListedSplit]:
    """Return the split of each listed image by its resolved path. Raise if two lists disagree about an image.

    The split comes from the list's split column, or else from its name. An image in trainval.txt trains, unless it
    is also in val.txt.
    """
    listed_splits: dict[str, _ListedSplit] = {}
    trainval_last = sorted(image_lists, key=lambda image_list: split_in_file_name(image_list.path) == "trainval")
    for image_list in trainval_last:
        named_split = split_in_file_name(image_list.path)
        for entry in image_list.entries:
            split = entry.split or named_split
            allowed_splits = ("train", "val") if split == "trainval" else (split,)
            first = listed_splits.setdefault(resolve(entry.path), _ListedSplit(allowed_splits[0], image_list.path))
            if first.split not in allowed_splits:
                raise unclear_split_error(
                    f"{first.file} has {entry.path} in {first.split}, but {image_list.path} has it in {split}. "
                    "Correct one of them, or move it elsewhere."
                )
    return listed_splits


def _check_lists_agree_with_split(entries: list[ImageEntry], image_lists: list[ImageList]) -> None:
    """Raise if a list's split column has a training image in test, or a test image in train."""
    resolve = _make_path_resolver()
    listed_splits = _collect_listed_splits([image_list for image_list in image_lists if image_list.has_splits], resolve)
    if not listed_splits:
        return
    for entry in entries:
        listed_split = listed_splits.get(resolve(entry.path))
        if listed_split and {listed_split.split, entry.split} == {"train", "test"}:
            raise unclear_split_error(
                f"{listed_split.file} has {entry.path} in {listed_split.split}, but its folder or its list of labels "
                f"has it in {entry.split}. Correct one of them."
            )


def apply_listed_splits(
    entries: list[ImageEntry], image_lists: list[ImageList], refuse_training_list_alone: bool
) -> list[ImageEntry]:
    """Return the images with the splits that lists such as train.txt and test.txt give them.

    If only test images are listed, all the others train. If both kinds are listed, unlisted images are left out.
    If the lists do not divide these images, the images are returned as they are.

    Args:
        entries: The labelled images.
        image_lists: Lists that may give a split. Those that name none of the images are ignored.
        refuse_training_list_alone: Whether it is an error if some images are listed for training and none for
            testing. Otherwise such a list is ignored.
    """
    if not image_lists:
        return entries
    resolve = _make_path_resolver()
    paths = [resolve(entry.path) for entry in entries]
    path_set = set(paths)
    split_lists = []  # those whose name or split column says which split their images are in
    unexplained_lists = []
    for image_list in image_lists:
        if not any(resolve(entry.path) in path_set for entry in image_list.entries):
            continue
        if image_list.has_splits or split_in_file_name(image_list.path):
            split_lists.append(image_list)
        else:
            unexplained_lists.append(image_list)

    listed_splits = _collect_listed_splits(split_lists, resolve)
    splits = [listed_splits[path].split if path in listed_splits else "" for path in paths]  # "" if unlisted
    distinct_splits = set(splits)
    lists_training_images = "train" in distinct_splits
    lists_test_images = bool(distinct_splits - {"train", ""})

    if not (lists_training_images and lists_test_images):
        _check_no_unexplained_split_file(unexplained_lists)
    if len(distinct_splits) == 1:
        return entries
    if not lists_test_images:
        if refuse_training_list_alone:
            raise unclear_split_error(
                f"{split_lists[0].path} lists some of the images for training, but no file lists any for testing. "
                "List the test images in test.txt."
            )
        return entries
    if not lists_training_images:
        _check_surely_test_lists(split_lists)
        splits = [split or "train" for split in splits]

    entries = [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]
    return _drop_unlisted_images(entries, [image_list.path for image_list in split_lists])


def _check_no_unexplained_split_file(unexplained_lists: list[ImageList]) -> None:
    """Raise if one of these lists, whose images are in no known split, has a name like holdout.txt or folds.csv."""
    for image_list in unexplained_lists:
        if is_surely_split_file(image_list.path):
            raise unclear_split_error(
                f"{image_list.path} may hold a split, but it is unclear which split its images are in. If they are "
                f"the test images, name it test{image_list.path.suffix}."
            )


def _check_surely_test_lists(test_lists: list[ImageList]) -> None:
    """Raise if a list that would decide the test images on its own has a doubtful name, such as test_errors.txt."""
    for image_list in test_lists:
        if not image_list.has_splits and not is_surely_split_file(image_list.path):
            raise unclear_split_error(
                f"{image_list.path} may list the test images. If it does, name it test{image_list.path.suffix}. If "
                "not, move it elsewhere."
            )


def _drop_unlisted_images(entries: list[ImageEntry], split_files: list[Path]) -> list[ImageEntry]:
    """Return the images that have a split, and tell the user where it came from and what is left out.

    Raises if that would drop a whole class from a task, as when a class was added after the lists were written.
    """
    listed_entries = [entry for entry in entries if entry.split]
    unlisted_entries = [entry for entry in entries if not entry.split]
    listed_classes = {(entry.task, entry.label) for entry in listed_entries}
    for entry in unlisted_entries:
        if (entry.task, entry.label) not in listed_classes:
            raise unclear_split_error(
                f"The split in {split_files[0]} has neither {entry.path} nor any other image of its class and task. "
                "Add those images to it."
            )
    notice(f"The split comes from {format_list([str(file) for file in split_files])}.")
    if unlisted_entries:
        notice(
            f"Skipping {count_of(len(unlisted_entries), 'image')} that the split does not list, such as "
            f"{unlisted_entries[0].path}."
        )
    return listed_entries


def _apply_listed_tasks(entries: list[ImageEntry], image_lists: list[ImageList]) -> list[ImageEntry]:
    """Return the images with the tasks from a list's task column, unless they have tasks already.

    The result is in the lists' order, which may decide the order of the tasks. An image in two tasks appears twice.
    """
    task_lists = [image_list for image_list in image_lists if image_list.has_tasks]
    if entries[0].task or not task_lists:
        return entries
    resolve = _make_path_resolver()
    tasks_by_path: dict[str, list[str]] = {}
    for image_list in task_lists:
        for entry in image_list.entries:
            tasks = tasks_by_path.setdefault(resolve(entry.path), [])
            if entry.task not in tasks:
                tasks.append(entry.task)

    entry_by_path = {resolve(entry.path): entry for entry in entries}
    for path, entry in entry_by_path.items():
        if path not in tasks_by_path:
            raise UserError(
                f"{task_lists[0].path} gives the images their tasks, but does not list {entry.path}. Add that image "
                "to it, or pass the list as data.path to use only the images that it names."
            )
    notice(f"The tasks come from {task_lists[0].path}.")
    entries_with_tasks = []
    for path, tasks in tasks_by_path.items():
        if path in entry_by_path:
            entries_with_tasks += [entry_by_path[path]._replace(task=task) for task in tasks]
    return entries_with_tasks
