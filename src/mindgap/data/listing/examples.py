"""The entry point for listing the images of a folder or a list, with their labels, splits and tasks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.folder_names import CONTAINER_FOLDER, name_matches
from mindgap.data.listing.label_source import label_folder
from mindgap.data.listing.list_splits import add_splits_to_list
from mindgap.data.listing.lists import find_candidate_files, read_list
from mindgap.data.listing.split_files import SPLIT_HINT
from mindgap.data.listing.splits import add_splits_to_folder
from mindgap.data.listing.tree import Folder, ImageEntry, walk_folders
from mindgap.support.console import notice


def list_examples(path: Path, user_headings: Mapping[str, str], resplit: bool = False) -> list[ImageEntry]:
    """Return the images of a folder or a list, each with its label, and with its split and task if the data give them.

    Args:
        path: The folder or the list.
        user_headings: The heading that the user has given for "path", "label", "split" or "task" (`data.columns`).
        resplit: Whether the user wants a new split. If so, separate files such as test.txt are not searched for one.
            A column that is headed as the split, or train/ and test/ above the classes, still give one.
    """
    if not path.is_dir():
        finder = ImageFinder(path.parent)
        image_list = read_list(path, user_headings, finder, path.parent, resplit=resplit)
        for note in image_list.notes:
            notice(note)
        return image_list.entries if resplit else add_splits_to_list(image_list, user_headings, finder)

    folders = list(walk_folders(path))
    finder = ImageFinder(path)
    entries, used_lists = label_folder(path, folders, user_headings, finder, resplit)
    if resplit:
        return entries
    if name_matches(CONTAINER_FOLDER, path.name):  # Food-101 and CUB keep their split beside images/, not in it.
        folders = folders + list(_find_folders_beside(path))
        finder = ImageFinder(path.parent)
    split_files = [file for file in find_candidate_files(folders, SPLIT_HINT) if file not in used_lists]
    return add_splits_to_folder(entries, split_files, finder)


def _find_folders_beside(image_folder: Path) -> Iterator[Folder]:
    """Yield the parent and the siblings of a folder, each with only its files that are named for a split.

    Those that directly hold images are left out. For food-101/images/, this yields food-101/ and food-101/meta/.
    """
    for path in (image_folder.parent, *sorted(image_folder.parent.glob("[!.]*/"))):
        if not path.is_dir() or path == image_folder:
            continue
        folder = next(walk_folders(path))
        if not folder.images:
            split_files = [name for name in folder.other_files if re.search(SPLIT_HINT, name.lower())]
            yield replace(folder, other_files=split_files)
