"""A disk cache of decoded images, which later runs map into memory. Each user can read only their own entries.

An entry is a `.npy` file of bytes and a `.json` file of metadata, both named `<source id>-<state id>`. The source id
says which data were decoded and how. The state id changes whenever one of the data's files does.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from mindgap.data.dataset import array_digest
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.support.files import atomic_write, write_json

VERSION = 4  # Raise this when decoding changes. It makes every entry stale.
MAX_BYTES = 2**40
_MISSING_OR_DAMAGED = (OSError, ValueError, EOFError)


class CacheContents(NamedTuple):
    """What to write into a new cache entry."""

    shape: tuple[int, ...]  # (N, C, H, W)
    images: Iterable[np.ndarray]  # each as (C, H, W) bytes
    metadata: dict[str, Any]  # It is saved after the images, so a generator of images may fill it in as it goes.


def load_or_build_cache(
    root: Path, source: Path, files: Sequence[str | Path], options: Any, build: Callable[[], CacheContents]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a data set's memory-mapped images and their metadata, building the cache entry first if necessary.

    Args:
        root: The folder under which `cache/` lies.
        source: The data set's path.
        files: The files that the images come from. If any of them has changed, the entry is built again.
        options: Everything else that affects the images, such as their size. Other options get another entry.
        build: Decodes the images.

    Returns:
        The images, and the metadata from `build` with a hash of the images added under "digest".
    """
    source_id = digest([1, str(source), options], 16)  # without VERSION, so that stale entries can be found
    entry_name = f"{source_id}-{_hash_file_states(files)}"
    folder = root / "cache"
    array_path = folder / f"{entry_name}.npy"
    metadata_path = folder / f"{entry_name}.json"

    def read_entry() -> tuple[np.ndarray, dict[str, Any]]:
        return np.load(array_path, mmap_mode="r"), json.loads(metadata_path.read_text("utf-8"))

    with suppress(*_MISSING_OR_DAMAGED):
        return read_entry()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f".{source_id}.lock"):
        with suppress(*_MISSING_OR_DAMAGED):  # Another job may have built it while this one waited for the lock.
            return read_entry()
        contents = build()
        for stale_file in folder.glob(f"*{source_id}-*"):
            if os.access(stale_file, os.R_OK):  # An unreadable file is another user's.
                stale_file.unlink()
        _write_images(array_path, contents, source)
        images_digest = array_digest(np.load(array_path, mmap_mode="r"))
        write_json(metadata_path, contents.metadata | {"digest": images_digest}, private=True)
        return read_entry()


def _hash_file_states(files: Sequence[str | Path]) -> str:
    """Return a hash of the files' paths, sizes and times of change. It also differs by user and by `VERSION`."""
    fields = [str(VERSION), str(Path.home())]
    for file in files:
        status = os.stat(file)
        fields.append(f"{file}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return hashlib.sha256(os.fsencode("\0".join(fields))).hexdigest()[:16]


def _write_images(path: Path, contents: CacheContents, source: Path) -> None:
    """Write the images to a `.npy` file, after checking that the disk has room for them."""
    needed_bytes = math.prod(contents.shape)
    available_bytes = min(MAX_BYTES, shutil.disk_usage(path.parent).free)
    if needed_bytes > available_bytes:
        raise UserError(
            f"{source} needs a cache of {needed_bytes / 2**30:.1f} GiB for its decoded images, but {path.parent} has "
            f"room for only {available_bytes / 2**30:.1f} GiB. Use a smaller data.image_size, or set data.root to a "
            "folder on a larger disk."
        )
    # These are plain writes, because a full disk kills a process that writes through a memory map.
    with atomic_write(path, private=True) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": contents.shape})
        for image in contents.images:
            file.write(image.tobytes())
