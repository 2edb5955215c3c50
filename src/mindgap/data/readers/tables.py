"""Images named in a list, with their labels and, optionally, their tasks and splits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mindgap.data.readers.columns import find_roles, open_list
from mindgap.data.readers.items import Item
from mindgap.data.readers.labels import SPLITS, as_seen, split_in
from mindgap.data.readers.tree import Finder
from mindgap.support.console import notice
from mindgap.support.spreadsheet import Sheet

TABLES = (".csv", ".tsv", ".txt", ".jsonl")


@dataclass(frozen=True)
class Listing:
    path: Path
    items: list[Item]
    notes: list[str]  # what was guessed


def list_table(path: Path, columns: Mapping[str, str]) -> list[Item]:
    listing = read_list(path, columns, Finder(path.parent), path.parent)
    for note in listing.notes:
        notice(note)
    if not listing.items[0].split:
        folders = {item.path.rpartition(os.sep)[0] for item in listing.items}
        if {"train"} < {SPLITS.get(part.lower()) for f in folders for part in Path(f).parts} - {None}:
            notice(f"{path} has no split column, so its images' train and test folders are pooled and split anew.")
        elif split_in(path.stem)[0] == "train":
            notice(f"Test rows are held out of {path}. To bring your own, list them there too, with a split column.")
    return listing.items


def read_list(path: Path, columns: Mapping[str, str], finder: Finder, base: Path) -> Listing:
    """Relative paths start at `base`."""

    def is_image(text: str) -> bool:
        return finder.exists(str(base), text)

    sheet = open_list(path, columns, is_image)
    roles, notes = find_roles(sheet, columns, is_image)
    lines = sheet.cells.index.tolist()
    texts = {
        role: sheet.cells[roles[role]].tolist() if role in roles else [""] * len(lines) for role in (*Item._fields,)
    }
    for role, cells in texts.items():
        if "" in cells and (role in ("path", "label") or any(cells)):
            raise sheet.error(lines[cells.index("")], f"the {role} is empty. Fill it in, or remove the row")
    for text in set(texts["split"]) - {""}:
        if text.lower() not in SPLITS:
            raise sheet.error(lines[texts["split"].index(text)], f"the split {text!r} is none of train, test and val")
    splits = [SPLITS.get(text.lower(), "") for text in texts["split"]]
    files = _files(sheet, texts["path"], splits, finder, base, notes)
    items = list(map(Item, files, texts["label"], splits, texts["task"]))
    if len(set(files)) < len(files):
        once: dict[tuple[str, str], Item] = {}
        for row, item in enumerate(items):
            other = once.setdefault((item.path, item.task), item)
            if (as_seen(other.label), other.split) != (as_seen(item.label), item.split):
                raise sheet.error(lines[row], f"{texts['path'][row]} was already listed with another label or split")
        items = list(once.values())
    return Listing(path, items, notes)


def _files(
    sheet: Sheet, texts: list[str], splits: list[str], finder: Finder, base: Path, notes: list[str]
) -> list[str]:
    files = [""] * len(texts)
    for split in dict.fromkeys(splits):  # each may have its own folder
        rows = [row for row, its in enumerate(splits) if its == split]
        hint = split or split_in(sheet.path.stem)[0]
        found, guess = finder.locate(str(base), [texts[row] for row in rows], hint, sheet.path)
        notes += [guess] if guess and guess not in notes else []
        for row, file in zip(rows, found, strict=True):
            files[row] = file or ""
    if "" in files:
        row = files.index("")
        raise sheet.error(sheet.cells.index[row], f"there is no file {texts[row]}, looking from {base}")
    return files
