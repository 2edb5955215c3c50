"""The process that mindgap runs in: its environment, import path and allocator."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


def offline() -> bool:
    """`MINDGAP_OFFLINE=1` means that nothing touches the network."""
    return os.environ.get("MINDGAP_OFFLINE", "").lower() not in ("", "0", "false", "no")


def data_root(configured: str | None) -> Path:
    return Path(configured or os.environ.get("MINDGAP_DATA") or user_cache_path("mindgap")).expanduser()


def add_import_paths(folders: list[Path]) -> None:
    """Let `_target_` name the user's modules, here and in a sweep's workers, without shadowing installed ones."""
    sys.path.extend([str(folder) for folder in folders if str(folder) not in sys.path])


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Otherwise every step hands its activations back to the system, and faults them in again page by page.

    This cannot be undone, so it is only for processes that are mindgap's own."""
    import ctypes

    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
        libc.mallopt(_TRIM_THRESHOLD, 2**30)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def leaving_environment() -> Iterator[None]:
    """Afterwards, the environment variables are as they were."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
