"""Choosing the examples to train on and to score, and warning the user where that choice makes scores misleading."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from mindgap.data.dataset import Dataset, group_indices, stratified_mask
from mindgap.data.keys import keys_to_uniform
from mindgap.support.console import count_of, format_list

_MAX_CLASSES_IN_NOTE = 8


class SplitIndices(NamedTuple):
    """A split of a data set, as indices into it."""

    train: np.ndarray
    scored: np.ndarray  # the test examples, or the validation examples if the run uses those instead
    moved: np.ndarray  # those of either kind that are not in the split that their content chose


def choose_train_and_scored(
    dataset: Dataset, task_of_example: np.ndarray, validation: float, method: str
) -> SplitIndices:
    """Choose the examples to train on and the examples to score.

    A split by content can leave a tiny task without training examples or without scored ones, in which case a few
    examples are moved.

    Args:
        dataset: A data set whose test examples are marked.
        task_of_example: Each example's task.
        validation: The share of the training examples to score in place of the test examples, or 0.
        method: "stable" chooses validation examples by their content. Otherwise they are a share of each class.
    """
    assert dataset.is_test is not None
    if validation:
        pool = np.flatnonzero(~dataset.is_test)
        scored_split = "validation"
        share = validation
        is_by_content = method == "stable"
    else:
        pool = np.arange(len(task_of_example))
        scored_split = "test"
        share = dataset.stable_share
        is_by_content = bool(share)

    if not is_by_content:
        is_scored = stratified_mask(dataset.strata()[pool], share, scored_split) if validation else dataset.is_test
        return SplitIndices(pool[~is_scored], pool[is_scored], moved=pool[:0])

    keys = dataset.example_keys()[pool]
    chosen_by_content = keys_to_uniform(keys, scored_split) < share if validation else dataset.is_test
    is_scored = chosen_by_content.copy()

    # Copies of one example all land in one split. A class that has nothing else still needs training examples.
    for members in group_indices(dataset.strata()[pool]):
        if len(members) > 1 and (keys[members] == keys[members[0]]).all():
            is_scored[members] = stratified_mask(np.zeros(len(members)), share, scored_split)

    # A task that lies wholly in one split gives one example, with its copies, to the other split.
    for members in group_indices(task_of_example[pool]):
        all_scored = bool(is_scored[members].all())
        if all_scored or not is_scored[members].any():
            example = _pick_example_to_move(members, keys, dataset.labels[pool], scored_split, all_scored)
            if example is not None:
                is_scored[keys == keys[example]] = not all_scored

    return SplitIndices(pool[~is_scored], pool[is_scored], moved=pool[is_scored != chosen_by_content])


def _pick_example_to_move(
    members: np.ndarray, keys: np.ndarray, labels: np.ndarray, scored_split: str, all_scored: bool
) -> int | None:
    """Return the example of one task whose key came closest to putting it in the other split.

    A class never gives up its only training example, and a task never gives up its only scored one. Copies count as
    one example. The result is None if no example can move.

    Args:
        members: The task's examples, as indices into `keys` and `labels`.
        keys: The content hash of each example.
        labels: The class of each example.
        scored_split: "test" or "validation".
        all_scored: True if all the members are scored, and False if they all train.
    """
    # Examples with low numbers are scored, so the lowest comes closest to being scored, and the highest to training.
    candidates = members[np.argsort(keys_to_uniform(keys[members], scored_split))]
    if all_scored:
        candidates = candidates[::-1]
    for example in candidates:
        peers = members if all_scored else members[labels[members] == labels[example]]
        if (keys[peers] != keys[example]).any():
            return example
    return None


def describe_moved_examples(dataset: Dataset, moved: np.ndarray, scored_split: str) -> str:
    """Return a notice that the examples `moved` were put into the other split because the data are so few."""
    name = dataset.names[moved[0]] if dataset.names is not None else moved[0]
    class_name = dataset.classes[dataset.labels[moved[0]]]
    return (
        f"There are too few different examples to give every task both training and {scored_split} examples, so "
        f"{count_of(len(moved), 'example')} moved to the other split, such as {name} of class {class_name!r}. They "
        "may move back when the data change. Add examples, or split the data yourself."
    )


def describe_uncovered_classes(
    dataset: Dataset,
    task_splits: Sequence[tuple[np.ndarray, np.ndarray]],
    scored_split: str,
    known_class_count: int = 0,
) -> list[str]:
    """Return notices about classes that are scored before they are trained on, or are never scored.

    Args:
        dataset: The data set.
        task_splits: For each task in order, the indices of its training examples and of its scored examples.
        scored_split: "test" or "validation".
        known_class_count: How many classes, from the first on, the model has learned before these tasks.
    """
    class_count = len(dataset.classes)
    is_trained = np.zeros(class_count, bool)
    is_scored = np.zeros(class_count, bool)
    is_scored_too_early = np.zeros(class_count, bool)
    is_trained[:known_class_count] = True
    for train, scored in task_splits:
        is_trained[dataset.labels[train]] = True
        is_scored[dataset.labels[scored]] = True
        is_scored_too_early |= is_scored & ~is_trained

    notes = []
    if is_scored_too_early.any():
        first_name = dataset.classes[is_scored_too_early.argmax()]
        trained_names = [dataset.classes[index] for index in np.flatnonzero(is_trained)]
        close_names = get_close_matches(first_name, trained_names, n=2, cutoff=0.8)
        similar_names = [name for name in close_names if name != first_name]
        if similar_names:
            remedy = f"If {first_name!r} is {similar_names[0]!r}, spell them the same."
        else:
            remedy = "Add training examples of them."
        notes.append(
            "These classes are scored before the model has trained on any example of them: "
            f"{_list_classes(dataset, is_scored_too_early)}. {remedy}"
        )
    is_never_scored = is_trained & ~is_scored
    if is_never_scored.any():
        notes.append(
            f"These classes have no {scored_split} examples, so no score covers them: "
            f"{_list_classes(dataset, is_never_scored)}."
        )
    return notes


def _list_classes(dataset: Dataset, class_mask: np.ndarray) -> str:
    """Return the names of the classes that a mask selects, as text for a notice."""
    return format_list([repr(dataset.classes[index]) for index in np.flatnonzero(class_mask)], _MAX_CLASSES_IN_NOTE)
