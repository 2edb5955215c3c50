"""A row's key: a number that follows from its content alone, and so decides its side wherever the row turns up."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from mindgap.data.decoding import is_deep

_HALVES = {"test": 0, "validation": 32}  # each purpose has its own bits, so that the two are independent


def draws(keys: np.ndarray, purpose: str) -> np.ndarray:
    """For each key, a number that is uniform in [0, 1)."""
    return (keys >> np.uint64(_HALVES[purpose])).astype(np.uint32) / 2**32


def array_keys(rows: np.ndarray) -> np.ndarray:
    """The same for the same values in any type of number."""
    return np.fromiter((_key((row.astype("<f4", order="C") + 0).data) for row in rows), np.uint64, len(rows))


def image_key(path: Path, image: Image.Image) -> int:
    """From the pixels at their own size, so that no name, tag, lossless format or setting has a say."""
    if image.format in ("JPEG", "MPO"):  # decoders differ in the last bit, so the coded pixels count
        content, start = path.read_bytes(), 2
        while content[start] == 0xFF and (0xE0 <= content[start + 1] <= 0xEF or content[start + 1] == 0xFE):
            start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")  # past a segment of metadata
        return _key(content[start:])
    return _key(np.asarray(image, "<f4").tobytes() if is_deep(image) else image.convert("RGBA").tobytes())


def _key(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
