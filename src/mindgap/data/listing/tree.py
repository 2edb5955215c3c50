"""Walking a folder of images, and finding the files that a list names."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import natural, readable, split_in
from mindgap.support.errors import UserError

EXTENSIONS = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif")
MAX_IMAGES = 5_000_000
MAX_DEPTH = 6
# Folders beside the images, with pictures that are no examples.
AUXILIARY = r"(\w+_)?(annotations?|masks|segmentations?|segmim|trimaps|labels|ground_?truth|gt|meta|thumbnails)"
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")
_SEARCH_DEPTH, _SEARCH_FOLDERS = 3, 20_000  # a list may lie in a home folder


class Item(NamedTuple):
    """An image file with what is known of it."""

    path: str
    label: str
    split: str = ""  # train, val or test, if the source says
    task: str = ""


@dataclass(frozen=True)
class Folder:
    path: str
    parts: tuple[str, ...]  # below the root. These are `readable`, and their accents are composed.
    images: list[str]  # names
    others: list[str]
    is_leaf: bool

    def files(self, names: list[str]) -> list[str]:
        prefix = "" if self.path == "." else os.path.join(self.path, "")
        return [prefix + name for name in names]


def walk(root: Path, search: bool = False) -> Iterator[Folder]:
    """Every folder but hidden ones. A `search` goes only a little way down, and passes what it cannot read."""

    def fail(error: OSError) -> None:
        raise error

    count = 0
    for path, children, files in os.walk(root, onerror=None if search else fail, followlinks=True):
        parts = tuple(unicodedata.normalize("NFC", readable(part)) for part in Path(path).relative_to(root).parts)
        if len(parts) > MAX_DEPTH:
            raise UserError(f"{path} lies too deep: more than {MAX_DEPTH} folders below {root}.")
        children[:] = [] if search and len(parts) == _SEARCH_DEPTH else sorted(_visible(children), key=natural)
        images, others = list[str](), list[str]()
        for name in _visible(files):
            (images if name.lower().endswith(EXTENSIONS) else others).append(name)
        if (count := count + len(images)) > MAX_IMAGES:
            raise UserError(f"{root} has more than {MAX_IMAGES:,} images, which is the limit.")
        yield Folder(os.path.normpath(path), parts, sorted(images), sorted(others), not children)


def _visible(names: list[str]) -> list[str]:
    return [name for name in names if name[0] != "." and name.lower() not in _CLUTTER]


def _folded(name: str) -> str:
    """As `read_text` would give the name, in lower case."""
    return unicodedata.normalize("NFC", readable(name)).casefold().replace("\r\n", "\n").replace("\r", "\n")


def _ids(name: str) -> tuple[str, ...]:
    """How a list may call an image. pandas writes a column of numbers with gaps as floats."""
    stem = name.rpartition(".")[0]
    return (stem, f"{stem}.0") if stem.isdigit() else (stem,)


class _Entries:
    """A folder's entries, found as Windows would: in any letter case, if only one matches."""

    def __init__(self, folder: str) -> None:
        self.prefix = "" if folder == "." else os.path.join(folder, "")
        try:
            with os.scandir(folder) as entries:
                self.is_file = {entry.name: entry.is_file() for entry in entries}
        except (OSError, ValueError):
            self.is_file = {}

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.is_file:
            names.setdefault(_folded(name), []).append(name)
            if name.lower().endswith(EXTENSIONS):  # an id
                for spelling in _ids(_folded(name)):
                    names.setdefault(spelling, []).append(name)
        return names

    def find(self, name: str, file: bool) -> str | None:
        if self.is_file.get(name) == file:
            return self.prefix + name
        matches = [match for match in self._alike.get(_folded(name), ()) if self.is_file[match] == file]
        if file and len({_folded(match) for match in matches}) > 1:
            raise UserError(f"{self.prefix}{name} could be {' or '.join(sorted(matches))}. List it with its extension.")
        return self.prefix + matches[0] if len(matches) == 1 else None


class Finder:
    """Finds files by paths with either slash, by bare names, and by ids without an extension."""

    def __init__(self, root: Path) -> None:
        self.root = root  # where to search for what is not at its stated place
        self._entries: dict[str, _Entries] = {}
        self._places: dict[tuple[str, str], list[_Entries]] = {}

    def find(self, base: str, text: str) -> str | None:
        """The file at the path `text` from the folder `base`."""
        folder, slash, name = text.replace("\\", "/").rpartition("/")
        if (places := self._places.get(key := (base, folder + slash))) is None:
            places = self._places[key] = [self._listed(path) for path in self._folders(*key)]
        for entries in places:
            if found := entries.find(name, file=True):
                return found
        return None

    def exists(self, base: str, text: str) -> bool:
        return bool(text and (self.find(base, text) or self._bases(text)))

    def locate(self, base: str, texts: Sequence[str], split: str, source: Path) -> tuple[list[str | None], str]:
        """Each text's file, and a note on where. If `base` has none of them, one other folder may have them all."""
        files = [self.find(base, text) for text in texts]
        if any(files):
            return files, ""
        options = [self._bases(text) for text in dict.fromkeys(texts)]
        common = set.intersection(*[bases for bases in options if bases] or [set()])
        if len(common) > 1 and split:  # train.csv means train/, although test/ has the same names
            common = {
                b for b in common if split in (split_in(p)[0] for p in Path(os.path.relpath(b, self.root)).parts)
            } or common
        if len(common) == 1:
            base = common.pop()
            return [self.find(base, text) for text in texts], f"{source}: its images are taken from {base}."
        by_text = dict(zip(dict.fromkeys(texts), options, strict=True))
        for text, bases in by_text.items():
            if len(bases) > 1:
                raise UserError(
                    f"{source}: {text} may be in {' or '.join(sorted(common or bases)[:2])}. List its folder too."
                )
        files = [self.find(min(by_text[text]), text) if by_text[text] else None for text in texts]
        return files, f"{source}: its images are found by their names below {self.root}."

    def _listed(self, folder: str) -> _Entries:
        if folder not in self._entries:
            self._entries[folder] = _Entries(folder)
        return self._entries[folder]

    def _folders(self, base: str, text: str) -> Iterator[str]:
        exact = os.path.normpath(os.path.join(base, os.path.expanduser(text)))
        if os.path.isdir(exact):
            yield exact
            return
        candidates = [Path(exact).parts]
        if re.match(r"[A-Za-z]:/|/", text):  # a path from another machine can only mean its tail, beside the list
            tails = [part for part in text.split("/") if part]
            candidates += [(*Path(base).parts, *tails[start:]) for start in range(len(tails) + 1)]
        for parts in candidates:
            found: str | None = "."
            for part in parts:
                if found is not None:
                    whole = os.path.normpath(os.path.join(found, part))
                    found = whole if os.path.isdir(whole) else self._listed(found).find(part, file=False)
            if found:
                yield found

    @cached_property
    def _index(self) -> dict[str, set[str]]:
        """For the name and the id of each image, with and without its folder's name: where that path may start."""
        index: dict[str, set[str]] = {}
        for _, folder in zip(range(_SEARCH_FOLDERS), walk(self.root, search=True), strict=False):
            if any(re.fullmatch(AUXILIARY, part.lower()) for part in folder.parts):
                continue
            for name in map(_folded, folder.images):
                for tail in (name, *_ids(name)):
                    index.setdefault(tail, set()).add(folder.path)
                    if folder.parts:
                        index.setdefault(f"{_folded(folder.parts[-1])}/{tail}", set()).add(folder.path)
        return index

    def _bases(self, text: str) -> set[str]:
        parts = [part for part in _folded(text).replace("\\", "/").split("/") if part != "."]
        folders = self._index.get("/".join(parts[-2:]), set())
        if len(parts) == 1:
            return folders
        bases = {os.path.normpath(os.path.join(folder, *[".."] * (len(parts) - 1))) for folder in folders}
        return {base for base in bases if self.find(base, text)}
