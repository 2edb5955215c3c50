"""Which rows train and which are scored, and what the user should know about that."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from mindgap.data.dataset import Dataset, groups, stratified
from mindgap.data.keys import draws
from mindgap.support.console import listed

_NAMED = 8  # classes in one note


def choose_sides(
    dataset: Dataset, member: np.ndarray, validation: float, split: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows to train on, those to score, and those that are not on their own side. `member` is each row's task."""
    assert dataset.is_test is not None
    pool = np.flatnonzero(~dataset.is_test) if validation else np.arange(len(member))
    purpose, share = ("validation", validation) if validation else ("test", dataset.stable_share)
    if not share or (validation and split != "stable"):
        scored = stratified(dataset.strata()[pool], validation, purpose) if validation else dataset.is_test
        return pool[~scored], pool[scored], pool[:0]
    keys = dataset.row_keys()[pool]
    own = draws(keys, purpose) < share if validation else dataset.is_test
    scored = own.copy()
    for rows in groups(dataset.strata()[pool]):
        if len(rows) > 1 and (keys[rows] == keys[rows[0]]).all():  # copies of one row, whose class still has to train
            scored[rows] = stratified(np.zeros(len(rows)), share, purpose)
    for rows in groups(member[pool]):
        if scored[rows].all() or not scored[rows].any():
            row = _nearest_to_other_side(rows, keys, dataset.labels[pool], purpose, scored[rows[0]])
            if row is not None:
                scored[keys == keys[row]] = not scored[row]
    return pool[~scored], pool[scored], pool[scored != own]


def _nearest_to_other_side(
    rows: np.ndarray, keys: np.ndarray, labels: np.ndarray, purpose: str, scored: bool
) -> int | None:
    """Of one task's rows. A class never gives up its only training row."""
    for row in rows[np.argsort(draws(keys[rows], purpose))][:: -1 if scored else 1]:
        peers = rows if scored else rows[labels[rows] == labels[row]]
        if (keys[peers] != keys[row]).any():
            return row
    return None


def moved_note(dataset: Dataset, moved: np.ndarray, side: str) -> str:
    name = dataset.names[moved[0]] if dataset.names is not None else moved[0]
    return (
        f"Too few different rows for each task to have training and {side} rows, so {len(moved)} changed sides, such "
        f"as {name} of class {dataset.classes[dataset.labels[moved[0]]]!r}. With other data they may change back. "
        "Add rows, or give the data a split of their own."
    )


def side_notes(
    dataset: Dataset, sides: Sequence[tuple[np.ndarray, np.ndarray]], side: str, known: int = 0
) -> list[str]:
    """What would make the scores mislead, given each task's training rows and scored rows. The model has learned
    the first `known` classes before."""
    notes, count = [], len(dataset.classes)
    trained, tested, untrained = (np.zeros(count, bool) for _ in range(3))
    trained[:known] = True
    for train, test in sides:
        trained[dataset.labels[train]] = tested[dataset.labels[test]] = True
        untrained |= tested & ~trained
    if untrained.any():
        learned = [name for name, seen in zip(dataset.classes, trained, strict=True) if seen]
        first = dataset.classes[untrained.argmax()]
        alike = [name for name in get_close_matches(first, learned, 2, 0.8) if name != first]
        hint = f"If {first!r} is {alike[0]!r}, spell them alike." if alike else "Add training rows."
        notes.append(f"These classes are scored without any training row so far: {_named(dataset, untrained)}. {hint}")
    if (untested := trained & ~tested).any():
        notes.append(f"These classes have no {side} row, so no score covers them: {_named(dataset, untested)}.")
    return notes


def _named(dataset: Dataset, chosen: np.ndarray) -> str:
    return listed([repr(dataset.classes[index]) for index in np.flatnonzero(chosen)], _NAMED)
