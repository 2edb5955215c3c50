"""A labelled data set as one pool of rows, whatever files it came from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mindgap.data.keys import array_keys, draws
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator


@dataclass(frozen=True)
class Dataset:
    inputs: np.ndarray  # (N, C, H, W) bytes or floats, or (N, D) floats; may be mapped from disk
    labels: np.ndarray  # (N,) indices into `classes`
    classes: list[str]
    is_test: np.ndarray | None = None  # (N,); None where the source has no split of its own
    domains: np.ndarray | None = None  # (N,) the source's own task labels: indices into `domain_names`
    domain_names: list[str] = field(default_factory=list)
    inputs_digest: str = ""  # given where reading all the inputs again would be slow
    names: Sequence[str] | None = None  # (N,) each row's path within its data, or its number there
    held_out: bool = False  # whether mindgap chose the test rows, since the source has none
    sample_reason: str = ""  # why the sample stands in for the full set, if it does
    keys: np.ndarray | None = None  # (N,) from each row's content before any scaling; see `keys.py`
    stable_share: float = 0.0  # the share of test rows, where their keys chose them

    def __post_init__(self) -> None:
        # Losses need 64 bits, and NumPy 1 on Windows counts in 32.
        object.__setattr__(self, "labels", np.asarray(self.labels, np.int64))

    def fingerprint(self) -> str:
        """The same for the same rows in the same order, wherever and however they are stored."""
        columns = (self.labels, self.is_test, self.domains)
        digest = hashlib.sha256((self.inputs_digest or array_digest(self.inputs)).encode())
        for column in (column for column in columns if column is not None):
            digest.update(column.astype("<i8").tobytes())
        digest.update("\n".join(self.classes).encode())
        return digest.hexdigest()[:16]

    def with_split(self, test_share: float, split: str = "shuffled") -> "Dataset":
        """Keep the source's own split, or else hold out a share, the same for every run's seed: of every class if
        `shuffled`, and by each row's content alone if `stable`."""
        if self.is_test is not None:
            return self
        if split == "shuffled":
            return replace(self, is_test=stratified(self.strata(), test_share, "test"), held_out=True)
        keys = self.row_keys()
        return replace(
            self, is_test=draws(keys, "test") < test_share, held_out=True, keys=keys, stable_share=test_share
        )

    def row_keys(self) -> np.ndarray:
        return array_keys(self.inputs) if self.keys is None else self.keys

    def strata(self) -> np.ndarray:
        return self.labels if self.domains is None else self.domains * len(self.classes) + self.labels


def array_digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(str(array.shape).encode())
    for start in range(0, len(array), 1024):
        digest.update(np.ascontiguousarray(array[start : start + 1024]).data)
    return digest.hexdigest()


def groups(values: np.ndarray) -> list[np.ndarray]:
    """For each value in turn, the places that have it."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else []


def stratified(strata: np.ndarray, share: float, purpose: str) -> np.ndarray:
    """A mask over `share` of each stratum. A stratum of two or more rows has some on both sides."""
    mask = np.zeros(len(strata), dtype=bool)
    order = generator(0, purpose).permutation(len(strata))
    for rows in (order[places] for places in groups(strata[order])):
        mask[rows[: min(max(1, round(share * len(rows))), len(rows) - 1)]] = True
    return mask


def pooled(parts: Sequence[tuple[np.ndarray, np.ndarray]], classes: list[str], source: object) -> Dataset:
    """A data set from (inputs, labels) for training and (inputs, labels) for testing."""
    (train_inputs, train_labels), (test_inputs, test_labels) = parts
    if train_inputs.shape[1:] != test_inputs.shape[1:]:
        raise UserError(f"{source}: training rows are {train_inputs.shape[1:]}, test rows {test_inputs.shape[1:]}.")
    labels = np.concatenate([train_labels, test_labels]).astype(np.int64)
    is_test = np.arange(len(labels)) >= len(train_labels)
    return Dataset(np.concatenate([train_inputs, test_inputs]), labels, classes, is_test)
