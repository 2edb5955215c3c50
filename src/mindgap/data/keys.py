"""Keys: 64-bit hashes of examples' content.

A key recognises an example after it was renamed, relabelled or moved. mindgap uses keys to split data so that an
example always lands in the same split, and to avoid testing on an example that the model was trained on.
"""

import hashlib

import numpy as np

# The test split uses the low 32 bits of a key and the validation split the high 32, so that the two are independent.
_FIRST_BIT = {"test": 0, "validation": 32}


def content_digest(*pieces: bytes | memoryview) -> bytes:
    """Return the SHA-256 digest of one example, whose content is these pieces one after another."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def content_key(*pieces: bytes | memoryview) -> int:
    """Return an example's key: the first 64 bits of the SHA-256 digest of its content."""
    return int.from_bytes(content_digest(*pieces)[:8], "little")


def array_keys(inputs: np.ndarray) -> np.ndarray:
    """Return the key of each example in an array. Equal values give equal keys, whatever their dtype."""
    # Adding 0 turns -0.0 into 0.0.
    keys = (content_key((example.astype("<f4", order="C") + 0).data) for example in inputs)
    return np.fromiter(keys, np.uint64, len(inputs))


def keys_to_uniform(keys: np.ndarray, split: str) -> np.ndarray:
    """Map each key to a number that is uniform in [0, 1).

    An example belongs to `split` ("test" or "validation") if its number is below that split's share of the data.
    """
    return (keys >> np.uint64(_FIRST_BIT[split])).astype(np.uint32) / 2**32
