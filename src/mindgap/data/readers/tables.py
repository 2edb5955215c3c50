"""Images named in a CSV or TSV list, with their labels and, optionally, their tasks and splits."""

import os
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path

from mindgap.data.readers.items import SPLITS, Item
from mindgap.support.spreadsheet import read_sheet

_HEADINGS = {
    "path": ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path", "img_path"),
    "label": ("label", "class", "class_name", "category", "target"),
    "task": ("task", "domain"),
    "split": ("split", "set", "subset"),
}


def _column(heading: str) -> str | None:
    return next((name for name, headings in _HEADINGS.items() if heading in headings), None)


def list_table(path: Path, images: Path | None = None) -> list[Item]:
    """Relative paths start at `images`, by default the list's own folder."""
    sheet, find = read_sheet(path, _column, {"path", "label"}), finder(images or path.parent)
    columns = [name for name in sheet.columns if name in ("path", "label") or any(r[name] for r in sheet.rows.values())]
    items: dict[tuple[Path, str], Item] = {}
    for line, row in sheet.rows.items():
        if empty := [name for name in columns if not row[name]]:
            raise sheet.error(line, f"the {empty[0]} is empty")
        split = row.get("split", "").lower()
        if split and split not in SPLITS:
            raise sheet.error(line, f"the split {row['split']!r} is none of train, test and val")
        if (file := find(row["path"])) is None:
            raise sheet.error(line, f"there is no file {row['path']}, looking from {images or path.parent}")
        item = Item(file, row["label"], SPLITS.get(split, ""), row.get("task", ""))
        if items.setdefault((file, item.task), item) != item:
            raise sheet.error(line, f"{row['path']} was already listed with another label or split")
    return list(items.values())


def finder(base: Path) -> Callable[[str], Path | None]:
    """Finds a file as Windows would: with either slash, and in any letter case if only one file matches."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @cache
    def entries(folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in os.listdir(folder) if folder.is_dir() else []:
            names.setdefault(folded(name), []).append(name)
        return names

    def find(text: str) -> Path | None:
        text = os.path.expanduser(text.replace("\\", "/"))
        if os.path.isfile(exact := os.path.normpath(base / text)):
            return Path(exact)
        # A path from another machine's drive can only mean its tail, beside the list.
        parts = Path(exact).parts if not re.match(r"[A-Za-z]:/", text) else None
        tails = text.split("/")
        for candidate in [parts] if parts else [(*base.parts, *tails[start:]) for start in range(1, len(tails))]:
            found = Path(candidate[0])
            for part in candidate[1:]:
                matches = [part] if os.path.exists(found / part) else entries(found).get(folded(part), [])
                found = found / (matches[0] if len(matches) == 1 else part)
            if os.path.isfile(found):
                return found
        return None

    return find
