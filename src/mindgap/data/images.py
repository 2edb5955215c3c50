"""From listed image files to a data set: their order, their common size, and decoding them all once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from rich.progress import track

from mindgap.data.cache import Built, cached
from mindgap.data.dataset import Dataset
from mindgap.data.decoding import as_array, full_scale, image_key, is_deep, opened, read_header
from mindgap.data.labels import encode_classes, encode_tasks, spellings, used_splits
from mindgap.data.listing.tree import MAX_IMAGES, Item
from mindgap.data.pixels import check_brightness
from mindgap.support.console import err, notice
from mindgap.support.errors import UserError

BLOCK = 256  # images in flight
T = TypeVar("T")


@dataclass(frozen=True)
class Decoding:
    """The size that images get. Without a `side` or `shape`, those that agree in size keep it, up to `largest` a side.
    Others become squares."""

    side: int | None
    largest: int
    shape: tuple[int, ...] | None = None  # (C, H, W) of an existing model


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
    inputs, digest, keys = _cached_images(root, source, files, decoding)
    task_of, tasks = (domains[order], tasks) if any(tasks) else (None, [])
    names = _names(files, source if source.is_dir() else source.parent)
    return Dataset(inputs, labels[order], classes, is_test, task_of, tasks, digest, names, keys=keys)


def _names(files: list[str], folder: Path) -> list[str]:
    """Paths from `folder` on, with forward slashes. A file elsewhere keeps its whole path."""
    prefix = os.path.join(os.path.normpath(folder), "")
    return [file.removeprefix(prefix).replace(os.sep, "/") for file in files]


def _cached_images(
    root: Path, source: Path, files: Sequence[str], decoding: Decoding
) -> tuple[np.ndarray, str, np.ndarray]:
    """The images as (N, C, H, W) bytes, their digest and their keys. They are grey if all are."""
    if len(files) > MAX_IMAGES:
        raise UserError(f"{source} has more than {MAX_IMAGES:,} images, which is the limit.")

    def build() -> Built:
        notice(f"Decoding {len(files):,} images from {source}, once.")
        paths, facts = [Path(file) for file in files], dict[str, Any]()
        shape = decoding.shape or _common_shape(paths, decoding)
        return (len(files), *shape), _decode(paths, shape, facts), facts

    inputs, facts = cached(root, source, files, decoding.shape or decoding.side or -decoding.largest, build)
    if facts["deep"]:
        _check_scales(facts["deep"], source)
    return inputs, facts["digest"], np.array(facts["keys"], np.uint64)


def _common_shape(files: Sequence[Path], decoding: Decoding) -> tuple[int, ...]:
    grey, heights, widths = np.array(list(_in_parallel(read_header, files, "Checking"))).T
    sides = (int(heights[0]), int(widths[0]))
    if decoding.side or np.ptp(heights) or np.ptp(widths) or max(sides) > decoding.largest:
        sides = (decoding.side or min(decoding.largest, int(np.median(np.minimum(heights, widths)))),) * 2
    return (1 if grey.all() else 3, *sides)


def _decode(files: Sequence[Path], shape: tuple[int, ...], facts: dict[str, Any]) -> Iterator[np.ndarray]:
    """Each image's pixels. `facts` gets their keys and, for each scale of deep images, the brightest and its file."""

    def read(file: Path) -> tuple[np.ndarray, int, tuple[int, float]]:
        with opened(file) as image:
            image.load()
            return as_array(image, shape), image_key(file, image), full_scale(image) if is_deep(image) else (0, 0)

    facts.update(keys=[], deep={})
    for file, (pixels, key, (white, brightest)) in zip(files, _in_parallel(read, files, "Decoding"), strict=True):
        facts["keys"].append(key)
        if brightest > facts["deep"].get(white, [0])[0]:
            facts["deep"][white] = brightest, str(file)
        yield pixels


def _check_scales(deep: dict[str, tuple[float, str]], source: Path) -> None:
    (white, (brightest, file)), *others = deep.items()
    for _, (other_brightest, other_file) in others:
        raise UserError(
            f"{file} goes up to {brightest:g} and {other_file} to {other_brightest:g}, so it is unclear which value is "
            "white. Save all the images with 8 or 16 bits."
        )
    check_brightness(brightest, int(white), source)


def _in_parallel(work: Callable[[Path], T], files: Sequence[Path], words: str) -> Iterator[T]:
    """On threads, since Pillow releases the interpreter while it decodes and resizes."""
    blocks = [files[start : start + BLOCK] for start in range(0, len(files), BLOCK)]
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for block in track(blocks, words, console=err, transient=True, disable=not err.is_terminal):
            yield from pool.map(work, block)
