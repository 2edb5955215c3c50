"""Treating several arrays as one, without copying them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindgap.data.pixels import to_fractions


class LazyConcatenation:
    """A read-only stand-in for `np.concatenate(arrays)` that reads examples only when they are indexed.

    The arrays may be memory-mapped files that are larger than the RAM. If some hold bytes and others floats, the bytes
    are converted to floats from 0 to 1.

    Attributes:
        starts: The index of each array's first example, followed by the total number of examples.
    """

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays = arrays
        self.starts = np.cumsum([0, *map(len, arrays)])
        self.shape = (int(self.starts[-1]), *arrays[0].shape[1:])
        self.ndim = arrays[0].ndim
        self.dtype = np.result_type(*arrays)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> np.ndarray:
        """Return a copy of the examples at an integer index or an array of them."""
        indices = np.asarray(indices)
        examples = np.empty((*indices.shape, *self.shape[1:]), self.dtype)
        for start, array in zip(self.starts[:-1], self.arrays, strict=True):
            is_in_array = (start <= indices) & (indices < start + len(array))
            examples[is_in_array] = self._to_common_scale(array[indices[is_in_array] - start])
        return examples

    def min(self) -> float:
        """Return the smallest value in any of the arrays."""
        return min(self._to_common_scale(array.min()) for array in self.arrays if len(array))

    def max(self) -> float:
        """Return the largest value in any of the arrays."""
        return max(self._to_common_scale(array.max()) for array in self.arrays if len(array))

    def _to_common_scale(self, values: Any) -> Any:
        """Convert bytes to floats from 0 to 1, if another of the arrays holds floats."""
        return values if values.dtype == self.dtype else to_fractions(values)
