"""Cutting any data set into a sequence of tasks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mindgap.data.class_groups import DEFAULT_TASK_COUNT, ClassGrouping
from mindgap.data.dataset import Dataset
from mindgap.data.train_test_split import choose_train_and_scored, describe_moved_examples, describe_uncovered_classes
from mindgap.store.identity import digest
from mindgap.support.console import count_of
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

CUTS = ("auto", "class", "rotation", "permutation", "random", "given")


def _no_indices() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Task:
    """One task: some examples of a data set, and how to transform their inputs.

    Attributes:
        name: The name that tables and figures show, such as "60°" or "cat, dog".
        train: The indices in the data set of the examples to train on.
        test: The indices of the examples to score. With `data.validation`, these are validation examples.
        angle: The degrees by which the task's images are rotated counter-clockwise, or None.
        permutation: The order into which the task's pixels or features are shuffled, or None.
        unscored: The indices of the real test examples, if `test` holds validation examples. Otherwise it is empty.
        train_origins: With blurry boundaries, the task that each training example comes from, counting from 1. An
            example keeps the rotation or permutation of that task. None if all are this task's own.
    """

    name: str
    train: np.ndarray
    test: np.ndarray
    angle: float | None = None
    permutation: np.ndarray | None = None
    unscored: np.ndarray = field(default_factory=_no_indices)
    train_origins: np.ndarray | None = None


@dataclass(frozen=True)
class TaskSequence:
    """A data set, and the tasks that a run learns from it one after another.

    Attributes:
        dataset: All the examples. `dataset.classes` has the class names.
        tasks: The tasks in the order of training. Task k, counting from 1, is `tasks[k - 1]`.
        class_incremental: Whether no class belongs to more than one of the benchmark's tasks.
        notes: Notices about the data, to show to the user before training.
        trained_keys: The keys (content hashes) of all examples that these tasks, or the model before them, train on.
            None if they are not tracked.
        left_out: The indices of the test examples that are not scored, because their keys are in `trained_keys`.
    """

    dataset: Dataset
    tasks: list[Task]
    class_incremental: bool
    notes: list[str] = field(default_factory=list)
    trained_keys: np.ndarray | None = None
    left_out: np.ndarray = field(default_factory=_no_indices)

    def fingerprint(self, dataset_fingerprint: str) -> str:
        """Return a hash that identifies the data, and also which test examples are left out.

        Args:
            dataset_fingerprint: The result of `dataset.fingerprint()`, which is slow to compute again.

        Returns:
            The hash. It is `dataset_fingerprint` itself if nothing is left out.
        """
        if len(self.left_out) == 0:
            return dataset_fingerprint
        return digest([dataset_fingerprint, self.left_out.tolist()], 16)


def cut_into_tasks(
    dataset: Dataset,
    cut: str,
    *,
    seed: int = 0,
    task_count: int | None = None,
    angles: Sequence[float] = (),
    order: Sequence[str] | None = None,
    shuffle_classes: bool = True,
    class_order: Sequence[str | int] | None = None,
    task_sizes: Sequence[int] | None = None,
    max_tasks: int | None = None,
    validation: float = 0.0,
    split: str = "shuffled",
    trained_keys: np.ndarray | None = None,
    max_test_examples: int | None = None,
) -> TaskSequence:
    """Cut a data set into tasks, each with examples to train on and examples to score.

    Args:
        dataset: A data set whose test examples are marked.
        cut: What a task is. "class": a group of classes. "rotation": all images at one angle. "permutation": all
            examples under one order of their pixels. "random": an even share of every class. "given": one of the
            data's own task labels. "auto": "given" if the data have task labels, and otherwise "class".
        seed: Decides the order of the classes, the permutations and the random shares.
        task_count: The number of tasks for the cuts "class", "permutation" and "random".
        angles: Each task's rotation in degrees, for the cut "rotation".
        order: The names of the tasks to use, in the order of training. None keeps them all in their order.
        shuffle_classes: Whether the cut "class" shuffles the classes before it groups them.
        class_order: For the cut "class", all classes in a fixed order, by name or by number.
        task_sizes: For the cut "class", the number of classes in each task.
        max_tasks: Keep only this many tasks, from the first on.
        validation: The share of the training examples to hold out, and to score in place of the test examples.
        split: How to choose validation examples: "stable" by their content, or "shuffled" as a share of each class.
        trained_keys: The keys (content hashes) of the examples that the model has already been trained on. If this is
            not None, even if it is empty, neither those nor copies of these tasks' training examples are scored.
        max_test_examples: Score at most this many examples of each task.
    """
    if cut == "auto":
        cut = "class" if dataset.domains is None else "given"
    if cut != "class" and (class_order or task_sizes):
        key = "class_order" if class_order else "task_sizes"
        raise UserError(
            f"benchmark.{key} applies only to a cut by class, but the cut is {cut}. Add benchmark.cut=class."
        )
    grouping = ClassGrouping(shuffle_classes, class_order, task_sizes)
    scored_split = "validation" if validation else "test"
    names, task_of_example = _assign_examples_to_tasks(dataset, cut, seed, task_count, grouping)
    train, test, moved = choose_train_and_scored(dataset, task_of_example, validation, split)
    unscored = np.flatnonzero(dataset.is_test) if validation and dataset.is_test is not None else _no_indices()
    all_examples = Task("", train, test, unscored=unscored)

    if cut == "rotation":
        tasks = _build_rotated_tasks(dataset, all_examples, angles)
    elif cut == "permutation":
        tasks = _build_permuted_tasks(dataset, all_examples, task_count or DEFAULT_TASK_COUNT, seed)
    else:
        tasks = _build_disjoint_tasks(all_examples, names, task_of_example)
    if order is not None:
        tasks = _select_tasks_by_name(tasks, order)
    if max_tasks is not None and max_tasks > len(tasks):
        raise UserError(f"tasks={max_tasks}: this benchmark has {len(tasks)} tasks, so 1 to {len(tasks)} are allowed.")
    class_incremental = _is_class_incremental(dataset, tasks)
    tasks = tasks[:max_tasks]

    left_out = _no_indices()
    if trained_keys is not None:
        keys = dataset.example_keys()
        trained_keys = np.union1d(trained_keys, keys[np.concatenate([task.train for task in tasks])])
        tasks, left_out = _leave_out_trained_examples(tasks, np.isin(keys, trained_keys), scored_split)
    _check_tasks_have_both_splits(tasks, scored_split)

    notes = describe_uncovered_classes(dataset, [(task.train, task.test) for task in tasks], scored_split)
    if len(moved):
        notes.append(describe_moved_examples(dataset, moved, scored_split))
    if len(left_out):
        notes.append(
            f"Leaving {count_of(len(left_out), f'{scored_split} example')} out of the scores, because the model is "
            "also trained on them."
        )
    if max_test_examples:
        tasks = [_limit_test_examples(task, max_test_examples) for task in tasks]
    return TaskSequence(dataset, tasks, class_incremental, notes, trained_keys, left_out)


def _assign_examples_to_tasks(
    dataset: Dataset, cut: str, seed: int, task_count: int | None, grouping: ClassGrouping
) -> tuple[list[str], np.ndarray]:
    """Return the tasks' names, and each example's task as an index into them.

    Under rotation and permutation every task has all the examples, so there are no names and every index is 0.
    """
    if cut in ("rotation", "permutation"):
        return [], np.zeros_like(dataset.labels)
    if cut == "given":
        if dataset.domains is None:
            raise UserError(
                "benchmark.cut=given needs task labels, and the data have none. Add a folder for each task, a task "
                "column or a task array, or choose another benchmark.cut."
            )
        return dataset.domain_names, dataset.domains
    if cut == "random":
        return _assign_at_random(dataset, seed, task_count or DEFAULT_TASK_COUNT)
    return _assign_by_class(dataset, grouping.group(dataset.classes, task_count, seed))


def _assign_at_random(dataset: Dataset, seed: int, task_count: int) -> tuple[list[str], np.ndarray]:
    """Return task names and each example's task, such that every task has an even share of each class and split."""
    assert dataset.is_test is not None
    # Sort by split, then by class, then at random, and deal the examples out like cards.
    tie_breaker = generator(seed, "random cut").permutation(len(dataset.labels))
    dealing_order = np.lexsort((tie_breaker, dataset.labels, dataset.is_test))
    names = [f"part {number}" for number in range(1, task_count + 1)]
    return names, np.argsort(dealing_order) % task_count


def _assign_by_class(dataset: Dataset, classes_by_task: list[np.ndarray]) -> tuple[list[str], np.ndarray]:
    """Return task names and each example's task, such that every task has its own group of classes."""
    names = []
    task_of_class = np.empty(len(dataset.classes), dtype=np.int64)
    for task_index, task_classes in enumerate(classes_by_task):
        task_of_class[task_classes] = task_index
        names.append(", ".join(dataset.classes[label] for label in task_classes))
    return names, task_of_class[dataset.labels]


def _build_rotated_tasks(dataset: Dataset, all_examples: Task, angles: Sequence[float]) -> list[Task]:
    """Return a task for each angle, each with all the examples."""
    if dataset.inputs.ndim != 4:
        raise UserError("benchmark.cut=rotation needs images, but the data are feature vectors. Choose another cut.")
    return [replace(all_examples, name=f"{angle:g}°", angle=float(angle)) for angle in angles]


def _build_permuted_tasks(dataset: Dataset, all_examples: Task, task_count: int, seed: int) -> list[Task]:
    """Return tasks that each have all the examples, with their pixels in another order. The first is unchanged."""
    is_images = dataset.inputs.ndim == 4
    size = int(np.prod(dataset.inputs.shape[-2:])) if is_images else dataset.inputs.shape[1]
    tasks = [replace(all_examples, name="original")]
    for number in range(1, task_count):
        permutation = generator(seed, "permutation", number).permutation(size)
        tasks.append(replace(all_examples, name=f"permutation {number}", permutation=permutation))
    return tasks


def _build_disjoint_tasks(all_examples: Task, names: list[str], task_of_example: np.ndarray) -> list[Task]:
    """Return a task for each name, with the examples that `task_of_example` assigns to it."""
    tasks = []
    for task_index, name in enumerate(names):
        train, test, unscored = (
            indices[task_of_example[indices] == task_index]
            for indices in (all_examples.train, all_examples.test, all_examples.unscored)
        )
        tasks.append(Task(name, train, test, unscored=unscored))
    return tasks


def _select_tasks_by_name(tasks: list[Task], names: Sequence[str]) -> list[Task]:
    """Return the tasks that `benchmark.order` names, in its order.

    A task's name may contain commas, and the command line cuts it there unless it is in quotes. So the tasks "0, 1"
    and "2, 3" may arrive as ["0", "1", "2", "3"], or as ["0", "1; 2", "3"]. Such pieces are put back together.
    """

    def cut_into_pieces(*texts: str) -> tuple[str, ...]:
        return tuple(piece.strip() for text in texts for piece in re.split("[,;]", text))

    task_by_name = {task.name: task for task in tasks}
    if all(name in task_by_name for name in names):
        return [task_by_name[name] for name in names]

    task_by_pieces = {cut_into_pieces(task.name): task for task in tasks}
    remaining = cut_into_pieces(*names)
    selected = []
    while remaining:
        matches = [pieces for pieces in task_by_pieces if remaining[: len(pieces)] == pieces]
        if not matches:
            raise UserError(
                f"benchmark.order: there is no task {remaining[0]!r}. The tasks are: {'; '.join(task_by_name)}."
            )
        longest_match = max(matches, key=len)
        selected.append(task_by_pieces[longest_match])
        remaining = remaining[len(longest_match) :]
    return selected


def _is_class_incremental(dataset: Dataset, tasks: list[Task]) -> bool:
    """Return whether no two tasks train on the same class. A task that `benchmark.order` repeats counts once."""
    distinct_tasks = {id(task): task for task in tasks}.values()
    classes = np.concatenate([np.unique(dataset.labels[task.train]) for task in distinct_tasks])
    return len(set(classes)) == len(classes)


def _leave_out_trained_examples(
    tasks: list[Task], is_trained: np.ndarray, scored_split: str
) -> tuple[list[Task], np.ndarray]:
    """Return the tasks without the test examples that the model trains on, and the indices of those examples.

    `is_trained` is a mask over the whole data set. This raises if it leaves a task with nothing to score.
    """
    for task in tasks:
        if len(task.test) and is_trained[task.test].all():
            raise UserError(
                f"The model trains on all {len(task.test)} {scored_split} examples of task '{task.name}', or on "
                "copies of them, so their score would mean nothing. Add examples that are new to the model."
            )
    left_out = np.unique(np.concatenate([task.test[is_trained[task.test]] for task in tasks]))
    cleaned_tasks = [
        replace(task, test=task.test[~is_trained[task.test]], unscored=task.unscored[~is_trained[task.unscored]])
        for task in tasks
    ]
    return cleaned_tasks, left_out


def _check_tasks_have_both_splits(tasks: list[Task], scored_split: str) -> None:
    """Raise if a task has no examples to train on, or none to score."""
    for task in tasks:
        if len(task.train) == 0 or len(task.test) == 0:
            raise UserError(
                f"Task '{task.name}' has {len(task.train)} training examples and {len(task.test)} {scored_split} "
                "examples, but it needs both kinds. Add examples, check the spelling of its classes, or use fewer "
                "tasks."
            )


def _limit_test_examples(task: Task, limit: int) -> Task:
    """Return the task with a random sample of at most `limit` of its test examples."""
    # The run's seed is not used, so that all runs are scored on the same examples.
    shuffled = generator(0, "scored rows").permutation(task.test)
    return replace(task, test=np.sort(shuffled[:limit]))
