"""From listed image files to a data set: their order, their common size, and decoding them all once."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from PIL import Image
from rich.progress import track

from mindgap.data.cache import Built, cached
from mindgap.data.dataset import Dataset
from mindgap.data.decoding import as_array, full_scale, image_key, is_deep, opened, read_header
from mindgap.data.labels import encode_classes, encode_tasks, readable, spellings, used_splits
from mindgap.data.listing.tree import MAX_IMAGES, Item
from mindgap.data.pixels import check_brightness
from mindgap.data.resize_crop import ResizeCrop
from mindgap.store.identity import digest
from mindgap.support.console import err, notice
from mindgap.support.errors import UserError

BLOCK = 256  # images in flight
T = TypeVar("T")


@dataclass(frozen=True)
class Decoding:
    """The size that images get. Without a `side`, `shape` or `framing`, those that agree in size keep it, up to
    `largest` a side. Others become squares."""

    side: int | None
    largest: int
    shape: tuple[int, ...] | None = None  # (C, H, W) of an existing model
    framing: ResizeCrop | None = None

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        return self.shape or ((len(self.framing.fill), *self.framing.size) if self.framing else None)


class _FramedOnDemand:
    """Small images as an array of large ones. Scaling them up takes far less time than a model of that size does."""

    ndim, dtype = 4, np.dtype(np.uint8)

    def __init__(self, small: np.ndarray, shape: tuple[int, ...], framing: ResizeCrop | None) -> None:
        self.small, self.shape, self.framing = small, (len(small), *shape), framing

    def __len__(self) -> int:
        return len(self.small)

    def min(self) -> np.uint8:
        return np.uint8(0)

    def max(self) -> np.uint8:
        return np.uint8(255)

    def __getitem__(self, rows: Any) -> np.ndarray:
        small = self.small[rows]
        found = np.empty((*small.shape[:-3], *self.shape[1:]), self.dtype)
        for row in np.ndindex(small.shape[:-3]):
            image = Image.fromarray(small[row][0] if small.shape[-3] == 1 else small[row].transpose(1, 2, 0))
            found[row] = as_array(image, self.shape[1:], self.framing)
        return found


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
    inputs, contents, keys = _cached_images(root, source, files, decoding)
    task_of, tasks = (domains[order], tasks) if any(tasks) else (None, [])
    names = _names(files, source if source.is_dir() else source.parent)
    return Dataset(inputs, labels[order], classes, is_test, task_of, tasks, contents, names, keys=keys)


def _names(files: list[str], folder: Path) -> list[str]:
    """Paths from `folder` on, with forward slashes. A file elsewhere keeps its whole path."""
    prefix = os.path.join(os.path.normpath(folder), "")
    return [readable(file.removeprefix(prefix)).replace(os.sep, "/") for file in files]


def _cached_images(
    root: Path, source: Path, files: Sequence[str], decoding: Decoding
) -> tuple[np.ndarray, str, np.ndarray]:
    """The images as (N, C, H, W) bytes, their digest and their keys. Without a model, they are grey if all are."""
    if len(files) > MAX_IMAGES:
        raise UserError(f"{source} has more than {MAX_IMAGES:,} images, which is the limit.")
    fixed, framing = decoding.fixed_shape, decoding.framing

    def build() -> Built:
        notice(f"Decoding {len(files):,} images from {source}, once.")
        paths, facts = [Path(file) for file in files], dict[str, Any]()
        shape = _cached_shape(paths, decoding)
        return (len(files), *shape), _decode(paths, shape, framing if shape == fixed else None, facts), facts

    options = [fixed, astuple(framing)] if framing else fixed or decoding.side or -decoding.largest
    inputs, facts = cached(root, source, files, options, build)
    if facts["deep"]:
        _check_scales(facts["deep"], source)
    keys = np.array(facts["keys"], np.uint64)
    if fixed and inputs.shape[1:] != fixed:
        return cast(np.ndarray, _FramedOnDemand(inputs, fixed, framing)), digest([facts["digest"], options], 64), keys
    return inputs, facts["digest"], keys


def _cached_shape(files: Sequence[Path], decoding: Decoding) -> tuple[int, ...]:
    if decoding.shape and not decoding.framing:
        return decoding.shape
    grey, heights, widths = np.array(list(_in_parallel(read_header, files, "Checking"))).T
    channels, sides = 1 if grey.all() else 3, (int(heights[0]), int(widths[0]))
    alike = not np.ptp(heights) and not np.ptp(widths)
    if fixed := decoding.fixed_shape:  # images of one small size are cached as they are
        small = alike and 2 * math.prod(sides) <= math.prod(fixed[1:])
        return (min(channels, fixed[0]), *sides) if small else fixed
    if decoding.side or not alike or max(sides) > decoding.largest:
        sides = (decoding.side or min(decoding.largest, int(np.median(np.minimum(heights, widths)))),) * 2
    return (channels, *sides)


def _decode(
    files: Sequence[Path], shape: tuple[int, ...], framing: ResizeCrop | None, facts: dict[str, Any]
) -> Iterator[np.ndarray]:
    """Each image's pixels. `facts` gets their keys and, for each scale of deep images, the brightest and its file."""

    def read(file: Path) -> tuple[np.ndarray, int, tuple[int, float]]:
        with opened(file) as image:
            image.load()
            scale = full_scale(image) if is_deep(image) else (0, 0)
            return as_array(image, shape, framing), image_key(file, image), scale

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
