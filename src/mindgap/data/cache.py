"""Images decoded once into a file of bytes, which later runs map into memory."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from rich.progress import track

from mindgap.data.dataset import array_digest
from mindgap.data.decoding import as_array, check_brightness, full_scale, is_deep, opened, read_header
from mindgap.data.keys import image_key
from mindgap.store.identity import digest
from mindgap.support.console import err, notice
from mindgap.support.errors import UserError
from mindgap.support.files import replacing, write_json

VERSION = 2  # of the decoding: a change makes every cache stale
MAX_IMAGES = 5_000_000
MAX_BYTES = 2**40
BLOCK = 256  # images in flight
Built = tuple[
    tuple[int, ...], Iterable[np.ndarray], dict[str, Any]
]  # the shape, the rows, and facts to keep once they are read
T = TypeVar("T")


@dataclass(frozen=True)
class Decoding:
    """The size that images get. Without a `side` or `shape`, those that agree in size keep it, up to `largest` a side.
    Others become squares."""

    side: int | None
    largest: int
    shape: tuple[int, ...] | None = None  # (C, H, W) of an existing model


def cached(
    root: Path, source: Path, files: Sequence[str | Path], options: Any, build: Callable[[], Built]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The mapped rows of `source` and their facts, with a `digest`. They are built again if any of `files` changed."""
    stem = digest([1, str(source), options], 16)  # as in every version, so that stale caches are found
    stamps = (f"{file}\0{(s := os.stat(file)).st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for file in files)
    state = hashlib.sha256(os.fsencode("\0".join([str(VERSION), *stamps]))).hexdigest()[:16]
    array, facts = (root / "cache" / f"{stem}-{state}.{suffix}" for suffix in ("npy", "json"))

    def read() -> tuple[np.ndarray, dict[str, Any]]:
        return np.load(array, mmap_mode="r"), json.loads(facts.read_text("utf-8"))

    with suppress(OSError, ValueError, EOFError):
        return read()
    array.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(array.with_name(f".{stem}.lock")):
        with suppress(OSError, ValueError, EOFError):  # another job may have built it meanwhile
            return read()
        shape, rows, known = build()
        for stale in array.parent.glob(f"*{stem}-*"):
            stale.unlink()
        _write(array, shape, rows, source)
        write_json(facts, known | {"digest": array_digest(np.load(array, mmap_mode="r"))})
        return read()


def _write(path: Path, shape: tuple[int, ...], rows: Iterable[np.ndarray], source: Path) -> None:
    needed, room = math.prod(shape), min(MAX_BYTES, shutil.disk_usage(path.parent).free)
    if needed > room:
        raise UserError(
            f"{source} needs a cache of {needed / 2**30:.1f} GiB, and {path.parent} has room for {room / 2**30:.1f}. "
            "Use a smaller data.image_size, or another data.root."
        )
    # Plain writes, because a full disk under a writable mapping kills the process.
    with replacing(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for row in rows:
            file.write(row.tobytes())


def cached_images(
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
