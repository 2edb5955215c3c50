"""Images decoded once into a file of bytes, which later runs map into memory."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from rich.progress import track

from mindgap.data.dataset import array_digest
from mindgap.data.decoding import as_array, read_header, read_image
from mindgap.store.identity import digest
from mindgap.support.console import err, notice
from mindgap.support.errors import UserError
from mindgap.support.files import replacing, write_json

VERSION = 1  # of the decoding: a change makes every cache stale
MAX_IMAGES = 5_000_000
MAX_BYTES = 2**40
BLOCK = 256  # images in flight
Built = tuple[tuple[int, ...], Iterable[np.ndarray], dict[str, Any]]  # the shape, the rows, and facts to keep
T = TypeVar("T")


def cached(
    root: Path, source: Path, files: Sequence[Path], options: Any, build: Callable[[], Built]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The mapped rows of `source` and their facts, with a `digest`. They are built again if any of `files` changed."""
    stem = digest([VERSION, str(source), options], 16)
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]
    array, facts = (root / "cache" / f"{stem}-{digest(stamps, 16)}.{suffix}" for suffix in ("npy", "json"))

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
    root: Path,
    source: Path,
    files: Sequence[Path],
    size: int | None,
    largest: int,
    shape: tuple[int, ...] | None = None,
) -> tuple[np.ndarray, str]:
    """The images as (N, C, H, W) bytes, and their digest. They are grey if all are.

    Without a `size`, images that agree in size keep it, up to `largest` a side. Others become squares."""
    if len(files) > MAX_IMAGES:
        raise UserError(f"{source} has more than {MAX_IMAGES:,} images, which is the limit.")

    def build() -> Built:
        notice(f"Decoding {len(files):,} images from {source}, once.")
        if shape:
            return (len(files), *shape), _in_parallel(lambda f: as_array(read_image(f), shape), files, "Decoding"), {}
        grey, heights, widths = np.array(list(_in_parallel(read_header, files, "Checking"))).T
        sides = (int(heights[0]), int(widths[0]))
        if size or np.ptp(heights) or np.ptp(widths) or max(sides) > largest:
            sides = (size or min(largest, int(np.median(np.minimum(heights, widths)))),) * 2
        own = (1 if grey.all() else 3, *sides)
        return (len(files), *own), _in_parallel(lambda f: as_array(read_image(f), own), files, "Decoding"), {}

    inputs, facts = cached(root, source, files, shape or size or -largest, build)
    return inputs, facts["digest"]


def _in_parallel(work: Callable[[Path], T], files: Sequence[Path], words: str) -> Iterator[T]:
    """On threads, since Pillow releases the interpreter while it decodes and resizes."""
    blocks = [files[start : start + BLOCK] for start in range(0, len(files), BLOCK)]
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for block in track(blocks, words, console=err, transient=True, disable=not err.is_terminal):
            yield from pool.map(work, block)
