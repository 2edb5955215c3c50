"""A row's key: a number that follows from its content alone, and so knows the row wherever it turns up."""

import hashlib

import numpy as np

_HALVES = {"test": 0, "validation": 32}  # each purpose has its own bits, so that the two are independent


def content_digest(*parts: bytes | memoryview) -> bytes:
    """Of one row, whose content is these parts one after another."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def content_key(*parts: bytes | memoryview) -> int:
    """The first 64 bits of the digest."""
    return int.from_bytes(content_digest(*parts)[:8], "little")


def array_keys(rows: np.ndarray) -> np.ndarray:
    """The same for the same values in any type of number."""
    return np.fromiter((content_key((row.astype("<f4", order="C") + 0).data) for row in rows), np.uint64, len(rows))


def draws(keys: np.ndarray, purpose: str) -> np.ndarray:
    """For each key, a number that is uniform in [0, 1), which decides the row's side."""
    return (keys >> np.uint64(_HALVES[purpose])).astype(np.uint32) / 2**32
