"""Rows written once into a file of bytes, which later runs map into memory. Each user's are private to them."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from mindgap.data.dataset import array_digest
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.support.files import replacing, write_json

VERSION = 4  # of the decoding: a change makes every cache stale
MAX_BYTES = 2**40
# The shape, the rows, and facts to keep once they are read.
Built = tuple[tuple[int, ...], Iterable[np.ndarray], dict[str, Any]]


def cached(
    root: Path, source: Path, files: Sequence[str | Path], options: Any, build: Callable[[], Built]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The mapped rows of `source` and their facts, with a `digest`. They are built again if any of `files` changed."""
    stem = digest([1, str(source), options], 16)  # without VERSION, so that stale caches are found
    stamps = (f"{file}\0{(s := os.stat(file)).st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for file in files)
    state = hashlib.sha256(os.fsencode("\0".join([str(VERSION), str(Path.home()), *stamps]))).hexdigest()[:16]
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
            if os.access(stale, os.R_OK):  # else it is another user's
                stale.unlink()
        _write(array, shape, rows, source)
        write_json(facts, known | {"digest": array_digest(np.load(array, mmap_mode="r"))}, private=True)
        return read()


def _write(path: Path, shape: tuple[int, ...], rows: Iterable[np.ndarray], source: Path) -> None:
    needed, room = math.prod(shape), min(MAX_BYTES, shutil.disk_usage(path.parent).free)
    if needed > room:
        raise UserError(
            f"{source} needs a cache of {needed / 2**30:.1f} GiB, and {path.parent} has room for {room / 2**30:.1f}. "
            "Use a smaller data.image_size, or another data.root."
        )
    # Plain writes, because a full disk under a writable mapping kills the process.
    with replacing(path, private=True) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for row in rows:
            file.write(row.tobytes())
