"""One new batch of data, as the next task after those that a run has kept."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np

from mindgap.data.dataset import Dataset
from mindgap.data.keys import content_digest
from mindgap.data.labels import bare, classes_file, stated_classes
from mindgap.data.pixels import to_fractions
from mindgap.data.tasks import Task, TaskSequence
from mindgap.data.train_test_split import choose_sides, moved_note, side_notes
from mindgap.run.plan import task_name
from mindgap.store.identity import digest
from mindgap.store.kept import Kept
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


class _Joined:
    """Several arrays as one, of which rows are read on demand: any of them may be larger than the memory."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.shape, self.ndim = (int(self.starts[-1]), *parts[0].shape[1:]), parts[0].ndim
        self.dtype = np.result_type(*parts)

    def __len__(self) -> int:
        return self.shape[0]

    def min(self) -> float:
        return min(self._as_joined(part.min()) for part in self.parts if len(part))

    def max(self) -> float:
        return max(self._as_joined(part.max()) for part in self.parts if len(part))

    def _as_joined(self, values: Any) -> Any:
        return values if values.dtype == self.dtype else to_fractions(values)

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        found = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        for start, part in zip(self.starts, self.parts, strict=False):
            own = (start <= rows) & (rows < start + len(part))
            found[own] = self._as_joined(part[rows[own] - start])
        return found


def join(
    run: Summary, kept: Kept, new: Dataset, source: Path, trained: np.ndarray | None, distinct: bool = True
) -> tuple[TaskSequence, str]:
    """The tasks and their fingerprint. Earlier classes keep their places.

    `trained` has the keys of rows that the chain has trained on, if it kept any. If `distinct`, none is scored."""
    _require_same_kind(kept.test.inputs, new.inputs, source)
    classes, notes = _all_classes(run["classes"], new.classes, source)
    memory, test = kept.memory.index, kept.test.index
    inputs = _Joined([kept.memory.inputs, kept.test.inputs, new.inputs])
    tested_from, new_from = inputs.starts[1:3]
    contents = list(_row_digests(inputs))
    scored_in = dict(zip(contents[tested_from:new_from], test.tasks, strict=True))
    remembered, own = set(contents[:tested_from]), contents[new_from:]

    _, test_rows, moved = choose_sides(new, np.zeros_like(new.labels), 0, "stable")
    notes += [moved_note(new, moved, "test")] if len(moved) else []
    new_is_test = np.isin(np.arange(len(own)), test_rows)
    scored = np.array([row in scored_in for row in own])
    in_memory = np.array([row in remembered for row in own])
    repeated = scored | (new_is_test & in_memory)
    keys, new_names = new.row_keys(), [*map(str, range(len(own)))] if new.names is None else new.names
    trained = keys[:0] if trained is None else trained
    learned = np.union1d(keys[~new_is_test & ~repeated], trained)
    copies = new_is_test & ~repeated & np.isin(keys, learned) & distinct
    if distinct and (unlisted := repeated & ~scored & ~np.isin(keys, trained)).any():
        raise UserError(
            f"{source} would score rows that the model was trained on, such as {new_names[unlisted.argmax()]}, and the "
            "earlier runs do not tell all of those. Give only rows that are new."
        )
    repeated |= copies
    if repeated[new_is_test].all() and scored.any():
        task = run["task_names"][scored_in[own[scored.argmax()]] - 1]
        if np.isin(keys[~new_is_test], trained).all() or in_memory.any():
            raise UserError(
                f"{source} was already learned, as the task '{task}'. Give new data, with any corrections among them."
            )
        raise UserError(
            f"The test rows of {source} already score the task '{task}', and a new task needs some of its own. Add "
            "some, or give only the new rows, of which a share is then held out."
        )
    if repeated.any():
        notes.append(f"Leaving out {repeated.sum()} rows of {source} that are already scored or trained on.")

    tasks = [
        Task(name, np.flatnonzero(np.equal(memory.tasks, k)), tested_from + np.flatnonzero(np.equal(test.tasks, k)))
        for k, name in enumerate(run["task_names"], start=1)
    ]
    sides = [new_from + np.flatnonzero(side & ~repeated) for side in (~new_is_test, new_is_test)]
    if not all(map(len, sides)):
        raise UserError(f"{source} has {len(sides[0])} new training rows and {len(sides[1])} new test rows.")
    tasks.append(Task(_free_name(source, run["task_names"]), *sides))

    places = np.array([classes.index(name) for name in new.classes])
    labels = np.concatenate([memory.labels, test.labels, places[new.labels]]).astype(np.int64)
    if distinct and (corrected := _correct(labels, contents, new_from)).any():
        counts = corrected[tested_from:].sum(), corrected[:tested_from].sum()
        notes.append(
            "{} corrects the labels of {} earlier test rows and {} rows of the memory.".format(source, *counts)
        )
    is_test = np.concatenate([np.arange(new_from) >= tested_from, new_is_test])
    names = [*memory.names, *test.names, *new_names]
    joined = Dataset(
        cast(np.ndarray, inputs), labels, classes, is_test, inputs_digest=digest(contents, 64), names=names
    )
    everything = [np.concatenate([getattr(task, side) for task in tasks]) for side in ("train", "test")]
    notes += side_notes(joined, [(everything[0], everything[1])], "test", known=len(run["classes"]))
    sequence = TaskSequence(joined, tasks, False, notes, learned, np.flatnonzero(copies))
    return sequence, sequence.fingerprint(joined.fingerprint())


def _correct(labels: np.ndarray, contents: list[str], new_from: int) -> np.ndarray:
    """Gives each earlier row the label that it has in the new data, if it has just one there. Returns which changed."""
    given: dict[str, set[int]] = defaultdict(set)
    for content, label in zip(contents[new_from:], labels[new_from:].tolist(), strict=True):
        given[content].add(label)
    earlier = labels[:new_from].copy()
    for row, content in enumerate(contents[:new_from]):
        if len(given.get(content, ())) == 1:
            (labels[row],) = given[content]
    return labels[:new_from] != earlier


def _row_digests(inputs: _Joined) -> Iterator[str]:
    for start in range(0, len(inputs), 256):
        for row in inputs[np.arange(start, min(start + 256, len(inputs)))]:
            yield content_digest(row.data).hex()


def _require_same_kind(old: np.ndarray, new: np.ndarray, source: Path) -> None:
    if new.shape[1:] != old.shape[1:]:
        raise UserError(f"{source} has rows of shape {new.shape[1:]}, and the model takes {old.shape[1:]}.")
    floats = [part[:256] for part in (old, new) if part.dtype != np.uint8]
    if len(floats) == 1 and not (floats[0].min() >= 0 and floats[0].max() <= 1):
        raise UserError(
            f"{source} has {new.dtype} pixels and the earlier data had {old.dtype}, "
            "but the floats are not from 0 to 1. Store both alike."
        )


def _all_classes(old: list[str], new: list[str], source: Path) -> tuple[list[str], list[str]]:
    added, spellings = [name for name in new if name not in old], {bare(name): name for name in old}
    for name in (name for name in added if name not in stated_classes(source)):
        if other := spellings.get(bare(name)):
            raise UserError(
                f"{source}: {name!r} may be the model's class {other!r}. Spell them alike, or if it is a class of its "
                f"own, put its name on a line of {classes_file(source)}."
            )
    return old + added, [f"New classes: {', '.join(added)}."] if added else []


def _free_name(source: Path, taken: list[str]) -> str:
    name = task_name(source)
    return next(own for own in (name if k == 1 else f"{name} ({k})" for k in count(1)) if own not in taken)
