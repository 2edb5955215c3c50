"""Images in a folder per class, with a level for the split, a level for the task, both or neither above it."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from mindgap.data.cache import MAX_IMAGES
from mindgap.data.decoding import EXTENSIONS
from mindgap.data.readers.items import SPLITS, Item, natural
from mindgap.support.console import notice
from mindgap.support.errors import UserError

LAYOUTS = "CLASS/image or TASK/CLASS/image, each with or without train/ and test/ (or val/) above the classes"
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")
_MAX_DEPTH = 6


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def image_folders(root: Path) -> dict[Path, list[Path]]:
    """The images of every folder that has some, and the empty list for a folder with nothing below it."""
    found, count, skipped = {}, 0, []

    def fail(error: OSError) -> None:
        raise error

    for name, children, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        children[:] = sorted((child for child in children if not is_clutter(child)), key=natural)
        if len(folder.relative_to(root).parts) > _MAX_DEPTH:
            raise UserError(f"{folder} lies too deep. Accepted: {LAYOUTS}.")
        visible = [file for file in files if not is_clutter(file)]
        images = [folder / file for file in visible if file.lower().endswith(EXTENSIONS)]
        skipped += [folder / file for file in visible if images and not file.lower().endswith(EXTENSIONS)]
        if images or not children:
            found[folder] = images
        if (count := count + len(images)) > MAX_IMAGES:
            raise UserError(f"{root} has more than {MAX_IMAGES:,} images, which is the limit.")
    if skipped:
        notice(f"Skipping {len(skipped)} files that are not images of a known type, such as {skipped[0]}.")
    return found


def list_folder(root: Path) -> list[Item]:
    folders = image_folders(root)
    if (loose := folders.pop(root, None)) and any(folders.values()):
        notice(f"Skipping {len(loose)} images that are in no class folder, such as {loose[0]}.")
    if not any(folders.values()):
        raise UserError(f"{root} has no class folders with images. Accepted: {LAYOUTS}.")
    places = {folder: _place(folder.relative_to(root).parts) for folder in folders}
    filled = {folder: place for folder, place in places.items() if folders[folder]}
    ((usual, _),) = Counter((bool(split), len(names)) for split, names in filled.values()).most_common(1)
    for folder, (split, names) in filled.items():
        if (bool(split), len(names)) != usual or not names:
            raise UserError(f"{folders[folder][0]} is not at the level of a class folder. Accepted: {LAYOUTS}.")
    # A level that is the same everywhere, such as the archive's own folder or images/, says nothing.
    levels = [level for level in range(usual[1]) if len({names[level] for _, names in filled.values()}) > 1] or [-1]
    if len(levels) > 2:
        raise UserError(f"{next(iter(filled))} lies too deep. Accepted: {LAYOUTS}.")
    items = [
        Item(image, names[levels[-1]], split, names[levels[0]] if len(levels) == 2 else "")
        for folder, (split, names) in filled.items()
        for image in folders[folder]
    ]
    trained = {item.label for item in items if item.split in ("", "train")}
    for folder, (split, names) in places.items():
        if (bool(split), len(names)) == usual and names[levels[-1]] not in trained and trained and not folders[folder]:
            raise UserError(f"{folder} is an empty class: it has no images. Fill it or remove it.")
    return items


def _place(parts: tuple[str, ...]) -> tuple[str, list[str]]:
    """A folder's split, and its other levels. macOS stores accents decomposed."""
    names = [unicodedata.normalize("NFC", part) for part in parts]
    for index, name in enumerate(names[:-1] or names):
        if name.lower() in SPLITS:
            return SPLITS[name.lower()], names[:index] + names[index + 1 :]
    return "", names
