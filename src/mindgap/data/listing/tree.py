"""Walking a folder of images, and the records that describe what it holds."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import natural_sort_key, printable_name
from mindgap.support.errors import UserError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif")
MAX_IMAGES = 5_000_000
MAX_DEPTH = 6
# The name of a folder whose pictures are not examples, such as masks/ or train_annotations/.
AUXILIARY_FOLDER = r"(\w+_)?(annotations?|masks|segmentations?|segmim|trimaps|labels|ground_?truth|gt|meta|thumbnails)"
# What operating systems and tools leave behind, besides hidden files.
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")


class ImageEntry(NamedTuple):
    """An image file, with its class, and with its split and its task if the data give them."""

    path: str
    label: str
    split: str = ""  # "train", "val", "test" or ""
    task: str = ""


@dataclass(frozen=True)
class Folder:
    """One folder, with the files that are directly in it.

    Attributes:
        path: Its path, for opening it.
        parts: The names of the folders from below the root down to it, such as ("train", "cat"). They are printable,
            and their accents are composed (NFC).
        images: The names of its image files, sorted.
        other_files: The names of its other files, sorted.
        is_leaf: Whether it has no subfolders.
    """

    path: str
    parts: tuple[str, ...]
    images: list[str]
    other_files: list[str]
    is_leaf: bool

    def image_paths(self) -> list[str]:
        """Return the paths of its image files."""
        prefix = path_prefix(self.path)
        return [prefix + name for name in self.images]

    def other_file_paths(self) -> list[str]:
        """Return the paths of its files that are not images."""
        prefix = path_prefix(self.path)
        return [prefix + name for name in self.other_files]


def path_prefix(folder: str) -> str:
    """Return what to put before a file's name to get its path in `folder`. That is faster than `os.path.join`."""
    return "" if folder == "." else os.path.join(folder, "")


def walk_folders(root: Path, search_depth: int | None = None) -> Iterator[Folder]:
    """Yield `root` and every folder below it, parents first. Hidden files and clutter such as __MACOSX are left out.

    Args:
        root: Where to start.
        search_depth: For searching a folder that may hold much besides the data: go only this many levels down, and
            skip folders that cannot be read. By default, an unreadable folder is an error.
    """

    def raise_error(error: OSError) -> None:
        raise error

    image_count = 0
    on_error = raise_error if search_depth is None else None
    for path, subfolders, files in os.walk(root, onerror=on_error, followlinks=True):
        parts = tuple(unicodedata.normalize("NFC", printable_name(part)) for part in Path(path).relative_to(root).parts)
        if len(parts) > MAX_DEPTH:
            raise UserError(
                f"{path} is more than {MAX_DEPTH} folders below {root}, which is too deep for a folder of images. "
                "Point data.path at the folder that holds the classes."
            )
        # os.walk goes on into whatever is left in this list.
        if len(parts) == search_depth:
            subfolders.clear()
        else:
            subfolders[:] = sorted(_without_clutter(subfolders), key=natural_sort_key)

        images = []
        other_files = []
        for name in _without_clutter(files):
            if name.lower().endswith(IMAGE_SUFFIXES):
                images.append(name)
            else:
                other_files.append(name)
        image_count += len(images)
        if image_count > MAX_IMAGES:
            raise UserError(f"{root} has more than {MAX_IMAGES:,} images, which is the limit.")
        yield Folder(os.path.normpath(path), parts, sorted(images), sorted(other_files), is_leaf=not subfolders)


def _without_clutter(names: list[str]) -> list[str]:
    """Return the names that are neither hidden nor left behind by an operating system or a tool."""
    return [name for name in names if name[0] != "." and name.lower() not in _CLUTTER]
