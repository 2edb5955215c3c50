"""Turning a list of labelled image files into a data set: ordering them, choosing one size, and decoding them once."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from PIL import Image
from rich.progress import track

from mindgap.data.cache import CacheContents, load_or_build_cache
from mindgap.data.dataset import Dataset
from mindgap.data.decoding import (
    ValueRange,
    find_value_range,
    has_high_bit_depth,
    image_key,
    image_to_array,
    open_image,
    read_header,
)
from mindgap.data.labels import choose_spellings, encode_classes, encode_tasks, printable_name, select_used_splits
from mindgap.data.listing.tree import MAX_IMAGES, ImageEntry
from mindgap.data.pixels import check_brightness
from mindgap.data.resize_crop import ResizeCrop
from mindgap.store.identity import digest
from mindgap.support.console import count_of, err, notice
from mindgap.support.errors import UserError

IMAGES_DECODED_AT_ONCE = 256
_MAX_THREADS = 16
Result = TypeVar("Result")


@dataclass(frozen=True)
class ImageSizing:
    """The rules for the size to which images are decoded.

    `model_shape` and `resize_crop` fix the size, and take precedence over `square_side`. Without any of the three,
    images that all have one size keep it, up to `max_side`. Other images become squares.

    Attributes:
        square_side: The side of the square that the user asked for with `data.image_size`, if any.
        max_side: The largest height or width that is chosen automatically.
        model_shape: The input shape (C, H, W) of the existing model that the images are for, if any.
        resize_crop: How the model wants its images scaled and cropped, if it says.
    """

    square_side: int | None
    max_side: int
    model_shape: tuple[int, ...] | None = None
    resize_crop: ResizeCrop | None = None

    @property
    def required_shape(self) -> tuple[int, ...] | None:
        """The shape (C, H, W) that the model requires, or None if the images may decide."""
        if self.model_shape:
            return self.model_shape
        if self.resize_crop:
            channels = len(self.resize_crop.fill)
            return (channels, *self.resize_crop.size)
        return None


class _DecodedImages(NamedTuple):
    """The content of a list of image files."""

    inputs: np.ndarray  # (N, C, H, W) bytes
    digest: str  # a hash of all the inputs
    keys: np.ndarray  # a hash of each original image


class _LazilyUpscaledImages:
    """Acts like an array of large images, but stores small ones and scales each up when it is indexed.

    This keeps the cache small. Scaling an image up takes far less time than running a model on the result.
    """

    ndim = 4
    dtype = np.dtype(np.uint8)

    def __init__(self, small_images: np.ndarray, image_shape: tuple[int, ...], resize_crop: ResizeCrop | None) -> None:
        self.small_images = small_images
        self.shape = (len(small_images), *image_shape)
        self.resize_crop = resize_crop

    def __len__(self) -> int:
        return len(self.small_images)

    def min(self) -> np.uint8:
        """Return the smallest possible value, since finding the real one would scale up every image."""
        return np.uint8(0)

    def max(self) -> np.uint8:
        """Return the largest possible value, since finding the real one would scale up every image."""
        return np.uint8(255)

    def __getitem__(self, indices: Any) -> np.ndarray:
        selected = self.small_images[indices]
        batch_shape = selected.shape[:-3]  # empty for a single image
        is_grey = selected.shape[-3] == 1
        upscaled = np.empty((*batch_shape, *self.shape[1:]), self.dtype)
        for index in np.ndindex(batch_shape):
            image = Image.fromarray(selected[index][0] if is_grey else selected[index].transpose(1, 2, 0))
            upscaled[index] = image_to_array(image, self.shape[1:], self.resize_crop)
        return upscaled


def build_image_dataset(
    entries: list[ImageEntry], source: Path, root: Path, sizing: ImageSizing, keep_spelling: bool = True
) -> Dataset:
    """Decode labelled image files into a data set, or take them from the cache.

    Args:
        entries: Each image's path, label, split and task.
        source: The folder or list that they come from.
        root: The folder under which the cache lies.
        sizing: How to choose the images' size.
        keep_spelling: Whether to keep unusual spaces and invisible characters in the names of classes and tasks.
    """
    splits = select_used_splits({entry.split for entry in entries} - {""}, source)
    entries = [entry for entry in entries if entry.split in splits or not entry.split]
    min_classes = 1 if sizing.model_shape else 2  # New data for an existing model may all be of one class.
    labels, classes = encode_classes([entry.label for entry in entries], source, min_classes, keep_spelling)
    task_numbers, task_names = encode_tasks([entry.task for entry in entries], source, keep_spelling)
    has_tasks = any(task_names)

    order = _canonical_order(entries, keep_spelling)
    files = [entries[index].path for index in order]
    is_test = np.array([entry.split != "train" for entry in entries])[order] if len(splits) > 1 else None
    images = _load_images(root, source, files, sizing)
    return Dataset(
        inputs=images.inputs,
        labels=labels[order],
        classes=classes,
        is_test=is_test,
        domains=task_numbers[order] if has_tasks else None,
        domain_names=task_names if has_tasks else [],
        inputs_digest=images.digest,
        names=_relative_names(files, source if source.is_dir() else source.parent),
        keys=images.keys,
    )


def _canonical_order(entries: list[ImageEntry], keep_spelling: bool) -> list[int]:
    """Return the indices that sort images by task, class, file name and path.

    The data set then does not depend on the order in which the file system or a list gave them.
    """
    class_names = choose_spellings((entry.label for entry in entries), keep_spelling)
    sort_keys = [
        f"{task}\0{class_names[label]}\0{path.rpartition(os.sep)[2]}\0{path}" for path, label, _, task in entries
    ]
    return sorted(range(len(entries)), key=sort_keys.__getitem__)


def _relative_names(files: list[str], folder: Path) -> list[str]:
    """Return each file's path from `folder`, with forward slashes. A file outside it keeps its whole path."""
    prefix = os.path.join(os.path.normpath(folder), "")
    return [printable_name(file.removeprefix(prefix)).replace(os.sep, "/") for file in files]


def _load_images(root: Path, source: Path, files: Sequence[str], sizing: ImageSizing) -> _DecodedImages:
    """Return the files' images from the cache under `root`, decoding them into it first if necessary."""
    if len(files) > MAX_IMAGES:
        raise UserError(f"{source} has more than {MAX_IMAGES:,} images, which is the limit.")
    required_shape = sizing.required_shape

    def decode_all() -> CacheContents:
        """Choose the images' size, and return them as a generator that decodes them for the cache."""
        notice(f"Decoding {count_of(len(files), 'image')} from {source}. Later runs will read them from a cache.")
        paths = [Path(file) for file in files]
        cached_shape = _choose_cached_shape(paths, sizing)
        resize_crop = sizing.resize_crop if cached_shape == required_shape else None
        metadata: dict[str, Any] = {}
        return CacheContents((len(files), *cached_shape), _decode(paths, cached_shape, resize_crop, metadata), metadata)

    options = _cache_options(sizing)
    inputs, metadata = load_or_build_cache(root, source, files, options, decode_all)
    if metadata["deep"]:
        _check_value_ranges(metadata["deep"], source)
    keys = np.array(metadata["keys"], np.uint64)
    if required_shape and inputs.shape[1:] != required_shape:
        upscaled = cast(np.ndarray, _LazilyUpscaledImages(inputs, required_shape, sizing.resize_crop))
        return _DecodedImages(upscaled, digest([metadata["digest"], options], 64), keys)
    return _DecodedImages(inputs, metadata["digest"], keys)


def _cache_options(sizing: ImageSizing) -> Any:
    """Return the part of `sizing` that affects the images. It enters the cache's name and stored fingerprints."""
    if sizing.resize_crop:
        return [sizing.required_shape, astuple(sizing.resize_crop)]
    # The minus sign tells a limit of 64 pixels from a side of exactly 64.
    return sizing.required_shape or sizing.square_side or -sizing.max_side


def _choose_cached_shape(files: Sequence[Path], sizing: ImageSizing) -> tuple[int, ...]:
    """Return the shape (C, H, W) in which to cache the images. Unless a model decides, C is 1 if all are grey."""
    if sizing.model_shape and not sizing.resize_crop:
        return sizing.model_shape
    is_grey, heights, widths = np.array(list(_map_in_threads(read_header, files, "Checking"))).T
    channels = 1 if is_grey.all() else 3
    have_one_size = np.ptp(heights) == 0 and np.ptp(widths) == 0
    height = int(heights[0])
    width = int(widths[0])

    required_shape = sizing.required_shape
    if required_shape:
        # Images with at most half of the pixels that the model takes are cached as they are, and scaled up on use.
        if have_one_size and 2 * height * width <= math.prod(required_shape[1:]):
            return (min(channels, required_shape[0]), height, width)
        return required_shape
    if sizing.square_side:
        return (channels, sizing.square_side, sizing.square_side)
    if have_one_size and max(height, width) <= sizing.max_side:
        return (channels, height, width)
    median_short_side = int(np.median(np.minimum(heights, widths)))
    side = min(sizing.max_side, median_short_side)
    return (channels, side, side)


def _decode(
    files: Sequence[Path], shape: tuple[int, ...], resize_crop: ResizeCrop | None, metadata: dict[str, Any]
) -> Iterator[np.ndarray]:
    """Yield each file's image as bytes of `shape`, and fill in the cache's `metadata` on the way.

    `metadata["keys"]` gets a hash of each image. `metadata["deep"]` describes the images with more than 8 bits a
    pixel: for each value that stands for white in some of them, it has their brightest value and its file.
    """

    def decode_one(file: Path) -> tuple[np.ndarray, int, ValueRange | None]:
        with open_image(file) as image:
            image.load()
            value_range = find_value_range(image) if has_high_bit_depth(image) else None
            return image_to_array(image, shape, resize_crop), image_key(file, image), value_range

    keys: list[int] = []
    brightest_by_white: dict[int, tuple[float, str]] = {}
    metadata.update(keys=keys, deep=brightest_by_white)
    for file, (pixels, key, value_range) in zip(files, _map_in_threads(decode_one, files, "Decoding"), strict=True):
        keys.append(key)
        if value_range is not None:
            brightest_so_far, _ = brightest_by_white.get(value_range.white, (0, ""))
            if value_range.brightest > brightest_so_far:
                brightest_by_white[value_range.white] = (value_range.brightest, str(file))
        yield pixels


def _check_value_ranges(brightest_by_white: dict[str, tuple[float, str]], source: Path) -> None:
    """Raise if the images with more than 8 bits a pixel are on different scales, or are too dark to become bytes.

    `brightest_by_white` maps each value that stands for white to the brightest value on that scale and its file.
    """
    if len(brightest_by_white) > 1:
        (brightest, file), (other_brightest, other_file), *_ = brightest_by_white.values()
        raise UserError(
            f"The pixel values of {file} go up to {brightest:g} and those of {other_file} to {other_brightest:g}, so "
            "it is unclear which value is white. Save all the images with 8 or 16 bits a pixel."
        )
    white, (brightest, _) = next(iter(brightest_by_white.items()))
    check_brightness(brightest, int(white), source)


def _map_in_threads(function: Callable[[Path], Result], files: Sequence[Path], description: str) -> Iterator[Result]:
    """Yield `function(file)` for each file in order, under a progress bar that shows `description`.

    Threads are enough, because Pillow releases the GIL while it decodes and resizes.
    """
    batches = [files[start : start + IMAGES_DECODED_AT_ONCE] for start in range(0, len(files), IMAGES_DECODED_AT_ONCE)]
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        for batch in track(batches, description, console=err, transient=True, disable=not err.is_terminal):
            yield from pool.map(function, batch)
