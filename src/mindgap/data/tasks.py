"""Cutting any data set into a sequence of tasks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mindgap.data.dataset import Dataset
from mindgap.data.train_test_split import choose_sides, moved_note, side_notes
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

CUTS = ("auto", "class", "rotation", "permutation", "random", "given")
DEFAULT_TASK_COUNT = 5


@dataclass(frozen=True)
class Task:
    name: str
    train: np.ndarray  # rows of the data set
    test: np.ndarray
    angle: float | None = None
    permutation: np.ndarray | None = None  # of the pixels, or of a vector's features
    # The real test rows, where `test` holds validation rows.
    unscored: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))


@dataclass(frozen=True)
class TaskSequence:
    dataset: Dataset
    tasks: list[Task]
    class_incremental: bool
    notes: list[str] = field(default_factory=list)  # what the user should know about the rows
    trained: np.ndarray | None = None  # the keys of the rows that these tasks, or a model before them, train on
    left_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # test rows with such a key

    def fingerprint(self, of_dataset: str) -> str:
        return digest([of_dataset, self.left_out.tolist()], 16) if len(self.left_out) else of_dataset


def cut_into_tasks(
    dataset: Dataset,
    cut: str,
    *,
    seed: int = 0,
    task_count: int | None = None,
    angles: Sequence[float] = (),
    order: Sequence[str] | None = None,
    shuffle_classes: bool = True,
    first: int | None = None,
    validation: float = 0.0,
    split: str = "shuffled",
    trained: np.ndarray | None = None,
    test_rows: int | None = None,
) -> TaskSequence:
    """The `first` tasks of the cut. With `validation`, that share of the training rows stands in for the test rows.

    Given the keys of the rows that the model has `trained` on, if any, neither those nor a copy of a training row
    is scored."""
    if cut == "auto":
        cut = "class" if dataset.domains is None else "given"
    count, side = task_count or DEFAULT_TASK_COUNT, "validation" if validation else "test"
    names, member = _membership(dataset, cut, seed, task_count, shuffle_classes)
    train, test, moved = choose_sides(dataset, member, validation, split)
    unscored = np.flatnonzero(dataset.is_test) if validation and dataset.is_test is not None else test[:0]
    if cut == "rotation":
        if dataset.inputs.ndim != 4:
            raise UserError("benchmark.cut=rotation needs images, but the data are feature vectors.")
        tasks = [Task(f"{angle:g}°", train, test, float(angle), None, unscored) for angle in angles]
    elif cut == "permutation":
        size = int(np.prod(dataset.inputs.shape[-2:])) if dataset.inputs.ndim == 4 else dataset.inputs.shape[1]
        orders = [generator(seed, "permutation", k).permutation(size) if k else None for k in range(count)]
        names = ["original", *(f"permutation {k}" for k in range(1, count))]
        tasks = [Task(name, train, test, None, own, unscored) for name, own in zip(names, orders, strict=True)]
    else:
        sides = [[rows[member[rows] == k] for rows in (train, test, unscored)] for k in range(len(names))]
        tasks = [Task(name, own[0], own[1], unscored=own[2]) for name, own in zip(names, sides, strict=True)]
    if order is not None:
        tasks = _in_order(tasks, order)
    if first is not None and first > len(tasks):
        raise UserError(f"tasks={first}: this benchmark has {len(tasks)} tasks, so 1 to {len(tasks)} are allowed.")
    classes = np.concatenate([np.unique(dataset.labels[task.train]) for task in {id(t): t for t in tasks}.values()])
    tasks, left_out = tasks[:first], test[:0]
    if trained is not None:
        tasks, trained, left_out = _scoring_only_new_rows(tasks, dataset.row_keys(), trained, side)
    for task in tasks:
        if not len(task.train) or not len(task.test):
            raise UserError(
                f"Task '{task.name}' has {len(task.train)} training rows and {len(task.test)} {side} rows. "
                "It needs both: add rows, check the spelling of its classes, or use fewer tasks."
            )
    notes = side_notes(dataset, [(task.train, task.test) for task in tasks], side)
    if test_rows:  # by no seed, so that all runs are scored on the same rows
        tasks = [replace(t, test=np.sort(generator(0, "scored rows").permutation(t.test)[:test_rows])) for t in tasks]
    notes += [moved_note(dataset, moved, side)] if len(moved) else []
    if len(left_out):
        notes.append(f"{len(left_out)} {side} rows are not scored, because the model is trained on them.")
    return TaskSequence(dataset, tasks, len(set(classes)) == len(classes), notes, trained, left_out)


def _in_order(tasks: list[Task], order: Sequence[str]) -> list[Task]:
    """A name such as `0, 1` comes in pieces unless it was in quotes, and so does a list such as `0, 1; 2, 3`."""

    def pieces(*names: str) -> tuple[str, ...]:
        return tuple(piece.strip() for name in names for piece in re.split("[,;]", name))

    by_name, by_pieces = {task.name: task for task in tasks}, {pieces(task.name): task for task in tasks}
    if all(name in by_name for name in order):
        return [by_name[name] for name in order]
    rest, found = pieces(*order), []
    while rest:
        if not (match := max((own for own in by_pieces if rest[: len(own)] == own), key=len, default=None)):
            raise UserError(f"benchmark.order: there is no task {rest[0]!r}. The tasks are: {'; '.join(by_name)}.")
        found.append(by_pieces[match])
        rest = rest[len(match) :]
    return found


def _scoring_only_new_rows(
    tasks: list[Task], keys: np.ndarray, trained: np.ndarray, side: str
) -> tuple[list[Task], np.ndarray, np.ndarray]:
    """Also all keys that are trained on, and the rows that were left out."""
    trained = np.union1d(trained, keys[np.concatenate([task.train for task in tasks])])
    known = np.isin(keys, trained)
    for task in (task for task in tasks if len(task.test) and known[task.test].all()):
        raise UserError(
            f"The model trains on all {len(task.test)} {side} rows of task '{task.name}', or on copies of them, so "
            "their score would mean nothing. Add rows that are new to it."
        )
    left_out = np.unique(np.concatenate([task.test[known[task.test]] for task in tasks]))
    kept = [replace(t, test=t.test[~known[t.test]], unscored=t.unscored[~known[t.unscored]]) for t in tasks]
    return kept, trained, left_out


def _membership(
    dataset: Dataset, cut: str, seed: int, task_count: int | None, shuffle_classes: bool
) -> tuple[list[str], np.ndarray]:
    """The tasks' names, and each row's task."""
    if cut in ("rotation", "permutation"):  # every task has all the rows
        return [], np.zeros_like(dataset.labels)
    if cut == "given":
        if dataset.domains is None:
            raise UserError("benchmark.cut=given needs task labels: a folder per task, or a task column or array.")
        return dataset.domain_names, dataset.domains
    if cut == "random":
        assert dataset.is_test is not None
        count, rows = task_count or DEFAULT_TASK_COUNT, len(dataset.labels)
        # Dealt out like cards, so that every task gets its share of each class on both sides of the split.
        order = np.lexsort((generator(seed, "random cut").permutation(rows), dataset.labels, dataset.is_test))
        return [f"part {k + 1}" for k in range(count)], np.argsort(order) % count
    classes = len(dataset.classes)
    count = task_count or max(1, min(DEFAULT_TASK_COUNT, classes // 2))
    if count > classes:
        raise UserError(f"benchmark.task_count={count}: the data have {classes} classes, so at most that is allowed.")
    order = generator(seed, "class order").permutation(classes) if shuffle_classes else np.arange(classes)
    groups = np.array_split(order, count)
    task_of_class = np.empty(classes, dtype=np.int64)
    for k, group in enumerate(groups):
        task_of_class[group] = k
    return [", ".join(dataset.classes[c] for c in group) for group in groups], task_of_class[dataset.labels]
