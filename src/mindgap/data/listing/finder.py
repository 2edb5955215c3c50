r"""Finding the image file that a cell of a list refers to.

All of these can refer to `images/cat/7.jpg`:

    images/cat/7.jpg            a path from the list's folder
    Images\Cat\7.JPG            a path as Windows accepts it
    D:/data/images/cat/7.jpg    a path from another machine
    cat/7.jpg                   a path from some other folder below the list
    7.jpg                       a bare file name
    7                           an id without a suffix
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import parse_name, printable_name
from mindgap.data.listing.tree import AUXILIARY_FOLDER, IMAGE_SUFFIXES, path_prefix, walk_folders
from mindgap.support.errors import UserError

# Limits on the search for images, because a list may lie in a home folder.
_SEARCH_DEPTH = 3
_MAX_SEARCHED_FOLDERS = 20_000


class LocatedFiles(NamedTuple):
    """The files that a list's cells refer to."""

    paths: list[str | None]  # for each cell; None if there is no such file
    note: str  # for the user, if the files were not where the list says; otherwise ""


class ImageFinder:
    """Finds the files that lists refer to, and remembers the folders that it has read.

    A *reference* is the text of a cell. Its *base* is the folder from which it is a relative path.

    Args:
        root: The folder to search for images that are not where a list says they are.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._contents_by_folder: dict[str, _FolderContents] = {}
        # For a base and the folder part of a reference, the folders that those may mean.
        self._candidate_folders: dict[tuple[str, str], list[_FolderContents]] = {}

    def find(self, base: str, reference: str) -> str | None:
        """Return the file at the path `reference` from `base`, or None. The letter case and the suffix may be off."""
        folder, slash, name = reference.replace("\\", "/").rpartition("/")
        key = (base, folder + slash)
        candidates = self._candidate_folders.get(key)
        if candidates is None:
            candidates = [self._read_folder(path) for path in self._resolve_folder(base, folder + slash)]
            self._candidate_folders[key] = candidates
        for contents in candidates:
            file = contents.find(name, is_file=True)
            if file:
                return file
        return None

    def exists(self, base: str, reference: str) -> bool:
        """Return whether a reference names a file from `base`, or an image from any folder below the root."""
        return bool(reference and (self.find(base, reference) or self._search_bases(reference)))

    def locate_all(self, base: str, references: Sequence[str], split: str, list_path: Path) -> LocatedFiles:
        """Find the files of all references in a list. If none is found from `base`, search the folders below the root.

        Args:
            base: The folder from which the references should be paths.
            references: The cells.
            split: The split that these images are in, or "". It decides between folders that fit equally well.
            list_path: The list, for messages.
        """
        paths = [self.find(base, reference) for reference in references]
        if any(paths):
            return LocatedFiles(paths, "")

        bases_by_reference = {reference: self._search_bases(reference) for reference in dict.fromkeys(references)}
        nonempty_bases = [bases for bases in bases_by_reference.values() if bases]
        common_bases = set.intersection(*nonempty_bases) if nonempty_bases else set()
        if len(common_bases) > 1 and split:  # train.csv means train/1.jpg, even if there is a test/1.jpg too.
            common_bases = {folder for folder in common_bases if self._is_in_split(folder, split)} or common_bases

        # One folder has them all, as when the list says 1.jpg and the images are in images/.
        if len(common_bases) == 1:
            common_base = common_bases.pop()
            paths = [self.find(common_base, reference) for reference in references]
            return LocatedFiles(paths, f"{list_path}: its images are taken from {common_base}.")

        # They are spread over several folders, as in part_1/ and part_2/, so each name has to be unique.
        for reference, bases in bases_by_reference.items():
            if len(bases) > 1:
                options = " or ".join(sorted(common_bases or bases)[:2])
                raise UserError(
                    f"{list_path}: the image {reference} may be in {options}. Add its folder to its path in the list."
                )
        paths = []
        for reference in references:
            bases = bases_by_reference[reference]
            paths.append(self.find(min(bases), reference) if bases else None)
        return LocatedFiles(paths, f"{list_path}: its images were found by their names in folders below {self.root}.")

    def _is_in_split(self, folder: str, split: str) -> bool:
        """Return whether any folder on the way from the root to `folder` is named for `split`, as train_images/ is."""
        parts = Path(os.path.relpath(folder, self.root)).parts
        return any(parse_name(part).split == split for part in parts)

    def _read_folder(self, folder: str) -> "_FolderContents":
        """Return a folder's contents, which are read from the disk only once."""
        if folder not in self._contents_by_folder:
            self._contents_by_folder[folder] = _FolderContents(folder)
        return self._contents_by_folder[folder]

    def _resolve_folder(self, base: str, relative_folder: str) -> Iterator[str]:
        """Yield the existing folders that the folder part of a reference may mean, the likeliest first."""
        exact = os.path.normpath(os.path.join(base, os.path.expanduser(relative_folder)))
        if os.path.isdir(exact):
            yield exact
            return
        candidates = [Path(exact).parts]
        # An absolute path may be from another machine. For D:/data/img/, try data/img/, img/ and ./ in the base.
        if re.match(r"[A-Za-z]:/|/", relative_folder):
            names = [name for name in relative_folder.split("/") if name]
            candidates += [(*Path(base).parts, *names[start:]) for start in range(len(names) + 1)]
        for parts in candidates:
            folder = self._follow_ignoring_case(parts)
            if folder:
                yield folder

    def _follow_ignoring_case(self, parts: tuple[str, ...]) -> str | None:
        """Return the existing folder whose path has these parts in any letter case, or None."""
        folder = "."
        for part in parts:
            exact = os.path.normpath(os.path.join(folder, part))
            subfolder = exact if os.path.isdir(exact) else self._read_folder(folder).find(part, is_file=False)
            if subfolder is None:
                return None
            folder = subfolder
        return folder

    @cached_property
    def _folders_by_image_name(self) -> dict[str, set[str]]:
        """An index of the folders below the root. A folder with cat/7.jpg is under 7.jpg, 7, cat/7.jpg and cat/7."""
        index: dict[str, set[str]] = {}
        for folder in islice(walk_folders(self.root, _SEARCH_DEPTH), _MAX_SEARCHED_FOLDERS):
            if any(re.fullmatch(AUXILIARY_FOLDER, part.lower()) for part in folder.parts):
                continue  # masks/7.png is not the image 7.
            for file_name in map(_fold_name, folder.images):
                for name in (file_name, *_ids_for_file(file_name)):
                    index.setdefault(name, set()).add(folder.path)
                    if folder.parts:
                        index.setdefault(f"{_fold_name(folder.parts[-1])}/{name}", set()).add(folder.path)
        return index

    def _search_bases(self, reference: str) -> set[str]:
        """Return every folder from which a reference leads to an image below the root: images/, for cat/7.jpg."""
        parts = [part for part in _fold_name(reference).replace("\\", "/").split("/") if part != "."]
        image_folders = self._folders_by_image_name.get("/".join(parts[-2:]), set())
        if len(parts) == 1:
            return image_folders
        # The index knows only the last two parts, so go up to where the path would start, and check the whole of it.
        levels_up = [".."] * (len(parts) - 1)
        bases = {os.path.normpath(os.path.join(folder, *levels_up)) for folder in image_folders}
        return {base for base in bases if self.find(base, reference)}


class _FolderContents:
    """The files and subfolders of one folder. A folder that cannot be read counts as empty."""

    def __init__(self, folder: str) -> None:
        self._prefix = path_prefix(folder)
        try:
            with os.scandir(folder) as entries:
                self._is_file_by_name = {entry.name: entry.is_file() for entry in entries}
        except (OSError, ValueError):  # A path with a null byte raises a ValueError.
            self._is_file_by_name = {}

    @cached_property
    def _names_by_alias(self) -> dict[str, list[str]]:
        """The real names that each lower-case name or id may mean. Cat.JPG is under cat.jpg and under cat."""
        names_by_alias: dict[str, list[str]] = {}
        for name in self._is_file_by_name:
            folded = _fold_name(name)
            names_by_alias.setdefault(folded, []).append(name)
            if name.lower().endswith(IMAGE_SUFFIXES):
                for image_id in _ids_for_file(folded):
                    names_by_alias.setdefault(image_id, []).append(name)
        return names_by_alias

    def find(self, name: str, is_file: bool) -> str | None:
        """Return the path of the file or subfolder with this name, or None.

        Without an exact match, another letter case or an image's id will do, as long as only one entry fits. An id
        that fits two files, as 7 fits 7.jpg and 7.png, is an error.
        """
        if self._is_file_by_name.get(name) == is_file:
            return self._prefix + name
        aliased = self._names_by_alias.get(_fold_name(name), ())
        matches = [match for match in aliased if self._is_file_by_name[match] == is_file]
        if is_file and len({_fold_name(match) for match in matches}) > 1:
            raise UserError(
                f"{self._prefix}{name} could be {' or '.join(sorted(matches))}. Add the file's extension in the list."
            )
        return self._prefix + matches[0] if len(matches) == 1 else None


def _fold_name(name: str) -> str:
    """Return a file name in lower case, with its accents and line ends normalised as those in a list's text are."""
    return unicodedata.normalize("NFC", printable_name(name)).casefold().replace("\r\n", "\n").replace("\r", "\n")


def _ids_for_file(file_name: str) -> tuple[str, ...]:
    """Return the ids by which a list may refer to a file: "7" and "7.0" for 7.jpg.

    pandas writes 7.0 for 7 in a column that has a missing value.
    """
    stem = file_name.rpartition(".")[0]
    return (stem, f"{stem}.0") if stem.isdigit() else (stem,)
