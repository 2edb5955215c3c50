"""Making glibc keep the memory that a training step frees."""

import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Otherwise every step hands its activations back to the system, and faults them in again page by page.

    This cannot be undone, so it is only for processes that are mindgap's own."""
    import ctypes

    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
