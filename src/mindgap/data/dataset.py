"""A labelled data set as one pool of examples, whatever files it came from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mindgap.data.keys import array_keys, keys_to_uniform
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

_EXAMPLES_HASHED_AT_ONCE = 1024


@dataclass(frozen=True)
class Dataset:
    """All N examples of a data set, for training and for testing, before it is cut into tasks.

    Attributes:
        inputs: Images of shape (N, C, H, W) as bytes or floats, or feature vectors of shape (N, D) as floats. The
            array may be memory-mapped.
        labels: Each example's class, as an index into `classes`.
        classes: The names of the classes.
        is_test: Whether each example is a test example. None if the data came without a split and have none yet.
        domains: Each example's task, as an index into `domain_names`. None unless the data came with task labels.
        domain_names: The names of the tasks that the data came with.
        inputs_digest: A hash of `inputs` that is known already, or "". It saves reading all the inputs again.
        names: Each example's path within the data, or its number in an array file. None for some built-in sets.
        held_out: Whether mindgap chose the test examples, because the data came without a split.
        sample_reason: Why a small sample stands in for the full data set, or "" if this is the full set.
        keys: A 64-bit hash of each example's content before any scaling. None if they have not been computed.
        stable_share: The share of examples that were held out for testing by their keys, or 0 if the split was made
            in another way.
    """

    inputs: np.ndarray
    labels: np.ndarray
    classes: list[str]
    is_test: np.ndarray | None = None
    domains: np.ndarray | None = None
    domain_names: list[str] = field(default_factory=list)
    inputs_digest: str = ""
    names: Sequence[str] | None = None
    held_out: bool = False
    sample_reason: str = ""
    keys: np.ndarray | None = None
    stable_share: float = 0.0

    def __post_init__(self) -> None:
        # torch's losses need 64-bit labels, and NumPy 1 on Windows defaults to 32 bits.
        object.__setattr__(self, "labels", np.asarray(self.labels, np.int64))

    def fingerprint(self) -> str:
        """Return a short hash of the examples in their order, which does not depend on where or how they are stored."""
        digest = hashlib.sha256((self.inputs_digest or array_digest(self.inputs)).encode())
        for column in (self.labels, self.is_test, self.domains):
            if column is not None:
                digest.update(column.astype("<i8").tobytes())
        digest.update("\n".join(self.classes).encode())
        return digest.hexdigest()[:16]

    def with_split(self, test_share: float, method: str = "shuffled") -> "Dataset":
        """Return the data set with test examples held out, unless it has a split already.

        The choice does not depend on the run's seed.

        Args:
            test_share: The share of the examples to hold out.
            method: "shuffled" holds out that share of every class. "stable" decides for each example by its content
                alone, so that adding or removing other examples never moves it.
        """
        if self.is_test is not None:
            return self
        if method == "shuffled":
            return replace(self, is_test=stratified_mask(self.strata(), test_share, "test"), held_out=True)
        keys = self.example_keys()
        is_test = keys_to_uniform(keys, "test") < test_share
        return replace(self, is_test=is_test, held_out=True, keys=keys, stable_share=test_share)

    def example_keys(self) -> np.ndarray:
        """Return each example's key, a 64-bit hash of its content. They are computed if the reader gave none."""
        return array_keys(self.inputs) if self.keys is None else self.keys

    def strata(self) -> np.ndarray:
        """Return a group number for each example, which is the same for examples of the same class and task."""
        return self.labels if self.domains is None else self.domains * len(self.classes) + self.labels


def array_digest(array: np.ndarray) -> str:
    """Return the SHA-256 of an array's shape and values. It reads in chunks, since the array may be memory-mapped."""
    digest = hashlib.sha256(str(array.shape).encode())
    for start in range(0, len(array), _EXAMPLES_HASHED_AT_ONCE):
        digest.update(np.ascontiguousarray(array[start : start + _EXAMPLES_HASHED_AT_ONCE]).data)
    return digest.hexdigest()


def group_indices(values: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct value, from the smallest value up: [7, 3, 7] gives [[1], [0, 2]]."""
    if len(values) == 0:
        return []
    order = np.argsort(values, kind="stable")
    group_starts = np.flatnonzero(np.diff(values[order])) + 1
    return np.split(order, group_starts)


def stratified_mask(strata: np.ndarray, share: float, split: str) -> np.ndarray:
    """Return a mask that selects a random `share` of each group of examples, the same in every run.

    In a group of two or more, at least one example is selected and at least one is not. A lone example is not.

    Args:
        strata: Each example's group.
        share: The share to select.
        split: "test" or "validation", which names the random stream.
    """
    mask = np.zeros(len(strata), dtype=bool)
    shuffled = generator(0, split).permutation(len(strata))
    for positions in group_indices(strata[shuffled]):
        members = shuffled[positions]
        count = min(max(1, round(share * len(members))), len(members) - 1)
        mask[members[:count]] = True
    return mask


def join_train_and_test(
    train: tuple[np.ndarray, np.ndarray], test: tuple[np.ndarray, np.ndarray], classes: list[str], source: object
) -> Dataset:
    """Build a data set from the (inputs, labels) of its two splits. `source` names the data in errors."""
    train_inputs, train_labels = train
    test_inputs, test_labels = test
    if train_inputs.shape[1:] != test_inputs.shape[1:]:
        raise UserError(
            f"{source}: the training examples have the shape {train_inputs.shape[1:]}, but the test examples have "
            f"{test_inputs.shape[1:]}. Both must have the same shape."
        )
    labels = np.concatenate([train_labels, test_labels]).astype(np.int64)
    is_test = np.arange(len(labels)) >= len(train_labels)
    return Dataset(np.concatenate([train_inputs, test_inputs]), labels, classes, is_test)
