"""The process that mindgap runs in: its environment variables, import path and memory allocator."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIDDLE_COLLECTIONS_FOR_EACH_FULL_ONE = 200  # Python's default is 10.


def offline() -> bool:
    """Return whether `MINDGAP_OFFLINE` is set, in which case nothing may use the network."""
    return os.environ.get("MINDGAP_OFFLINE", "").lower() not in ("", "0", "false", "no")


def data_root(configured: str | None) -> Path:
    """Return the folder for data sets and caches: `data.root`, else `$MINDGAP_DATA`, else the user's cache folder."""
    return Path(configured or os.environ.get("MINDGAP_DATA") or user_cache_path("mindgap")).expanduser()


def add_import_paths(folders: list[Path]) -> None:
    """Append folders to `sys.path`, so that a config's `_target_` can name the user's modules in them.

    They go last, so that they never shadow an installed package. A sweep's workers call this too.
    """
    sys.path.extend([str(folder) for folder in folders if str(folder) not in sys.path])


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse, instead of returning it to the operating system.

    Otherwise every training step returns the memory of its activations, and the next step faults it in again page by
    page. The change cannot be undone, so call this only in processes that mindgap started. Without glibc, it does
    nothing.
    """
    import ctypes

    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def make_full_collections_rarer() -> None:
    """Let Python search all its objects for garbage less often. Call this only in processes that mindgap started.

    Importing torch and Lightning makes a million objects, and the default setting searches them about ten times on the
    way. Garbage that is short-lived is still collected as soon as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _MIDDLE_COLLECTIONS_FOR_EACH_FULL_ONE)


@contextmanager
def swap_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value` inside the `with` block, and restore it afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Undo any change that the `with` block makes to the environment variables."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for added_name in os.environ.keys() - original.keys():
            del os.environ[added_name]
        os.environ.update(original)
