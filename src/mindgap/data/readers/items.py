"""Image files with their labels, on the way from a folder or a list to a data set."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindgap.data.cache import Decoding, cached_images
from mindgap.data.dataset import Dataset
from mindgap.data.readers.labels import encode_classes, encode_tasks, spellings, used_splits


class Item(NamedTuple):
    path: str
    label: str
    split: str = ""  # train, val or test, if the source says
    task: str = ""


def to_dataset(items: list[Item], source: Path, root: Path, decoding: Decoding, as_spelled: bool = True) -> Dataset:
    splits = used_splits({item.split for item in items} - {""}, source)
    items = [item for item in items if item.split in splits or not item.split]
    labels, classes = encode_classes([item.label for item in items], source, 1 if decoding.shape else 2, as_spelled)
    domains, tasks = encode_tasks([item.task for item in items], source, as_spelled)
    # In one order, however the file system or the list had them.
    seen = spellings((item.label for item in items), as_spelled)
    ranks = [f"{task}\0{seen[label]}\0{path.rpartition(os.sep)[2]}\0{path}" for path, label, _, task in items]
    order = sorted(range(len(items)), key=ranks.__getitem__)
    files = [items[row].path for row in order]
    is_test = np.array([item.split != "train" for item in items])[order] if len(splits) > 1 else None
    inputs, digest, keys = cached_images(root, source, files, decoding)
    task_of, tasks = (domains[order], tasks) if any(tasks) else (None, [])
    names = _names(files, source if source.is_dir() else source.parent)
    return Dataset(inputs, labels[order], classes, is_test, task_of, tasks, digest, names, keys=keys)


def _names(files: list[str], folder: Path) -> list[str]:
    """Paths from `folder` on, with forward slashes. A file elsewhere keeps its whole path."""
    prefix = os.path.join(os.path.normpath(folder), "")
    return [file.removeprefix(prefix).replace(os.sep, "/") for file in files]
