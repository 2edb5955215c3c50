"""Image files with their labels, on the way from a folder or a list to a data set."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindgap.data.cache import cached_images
from mindgap.data.dataset import Dataset
from mindgap.support.console import notice
from mindgap.support.errors import UserError

SPLITS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing"), "test")
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


class Item(NamedTuple):
    path: Path
    label: str
    split: str = ""  # train, val or test, if the source says
    task: str = ""


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key under which task2 comes before task10."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", name))], name


def encode(names: Sequence[str], order: list[str], what: str, source: Path) -> np.ndarray:
    """Each name's place in `order`."""
    spellings: dict[str, str] = {}
    for name in order:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UserError(f"{source}: {other!r} and {name!r} may be one {what} or two. Spell them alike, or apart.")
    places = {name: index for index, name in enumerate(order)}
    return np.array([places[name] for name in names], dtype=np.int64)


def task_order(names: Iterable[str]) -> list[str]:
    """By their numbers if all have one, and otherwise as they first appear."""
    distinct = list(dict.fromkeys(names))
    return sorted(distinct, key=natural) if all(re.search(r"\d", name) for name in distinct) else distinct


def used_splits(present: set[str], source: Path) -> set[str]:
    if present and "train" not in present:
        raise UserError(f"{source} has no training rows, only {' and '.join(sorted(present))}.")
    if {"val", "test"} <= present:
        notice(f"{source} has both test and validation rows. The validation rows are not used.")
        return present - {"val"}
    return present


def to_dataset(
    items: list[Item], source: Path, root: Path, size: int | None, largest: int, shape: tuple[int, ...] | None = None
) -> Dataset:
    splits, tasks = used_splits({item.split for item in items} - {""}, source), task_order(i.task for i in items)
    # In one order, however the file system or the list had them.
    items = sorted(
        (i for i in items if i.split in splits | {""}), key=lambda i: (i.task, i.label, i.path.name, str(i.path))
    )
    classes = sorted({item.label for item in items}, key=natural)
    if len(classes) < 2 and shape is None:
        raise UserError(f"{source} has only the class {classes[0]!r}. A classifier needs two or more.")
    labels = encode([item.label for item in items], classes, "class", source)
    domains = encode([item.task for item in items], tasks, "task", source) if any(tasks) else None
    is_test = np.array([item.split != "train" for item in items]) if len(splits) > 1 else None
    inputs, digest = cached_images(root, source, [item.path for item in items], size, largest, shape)
    return Dataset(inputs, labels, classes, is_test, domains, tasks if any(tasks) else [], digest)
