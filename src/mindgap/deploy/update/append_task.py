"""Building an update's tasks: those that the earlier run kept, followed by the new data as one more task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from mindgap.data.dataset import Dataset
from mindgap.data.keys import content_digest
from mindgap.data.labels import classes_file, loose_name_key, read_confirmed_classes
from mindgap.data.tasks import Task, TaskSequence
from mindgap.data.train_test_split import choose_train_and_scored, describe_moved_examples, describe_uncovered_classes
from mindgap.deploy.update.concatenation import LazyConcatenation
from mindgap.run.plan import task_name
from mindgap.store.identity import digest
from mindgap.store.kept import KeptExamples
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError

CHUNK_SIZE = 256  # examples that are read into memory at once


@dataclass(frozen=True)
class _NewExamples:
    """How the new data overlap with what the model has seen. Each array has an entry for each new example.

    Attributes:
        names: Each example's name, for messages.
        keys: Each example's content hash, of the kind that runs record for the examples that they train on.
        is_test: Whether the example is in the new data's test split.
        tested_in: The number of the earlier task that has the same example in its test split, or 0 if none has.
        is_in_memory: Whether the same example is in the earlier run's replay memory.
        is_recorded_as_trained: Whether the earlier runs recorded that they trained on the example.
    """

    names: Sequence[str]
    keys: np.ndarray
    is_test: np.ndarray
    tested_in: np.ndarray
    is_in_memory: np.ndarray
    is_recorded_as_trained: np.ndarray

    @property
    def is_old_test_example(self) -> np.ndarray:
        """Whether each example is already a test example of an earlier task."""
        return self.tested_in > 0

    @property
    def conflicts_with_kept(self) -> np.ndarray:
        """Whether each example is already tested on, or would be tested on although it is replayed in training."""
        return self.is_old_test_example | (self.is_test & self.is_in_memory)


def append_task(
    earlier: Summary,
    kept: KeptExamples,
    new: Dataset,
    source: Path,
    trained_keys: np.ndarray | None,
    test_only_unseen: bool = True,
) -> tuple[TaskSequence, str]:
    """Return the tasks of an update and the fingerprint of their data.

    Each earlier task trains on its share of the replay memory and keeps its test examples. The new data become the last
    task, without any examples that would leak between training and testing. Earlier classes keep their indices.

    Args:
        earlier: The summary of the run that is updated.
        kept: That run's test examples and replay memory.
        new: The new data.
        source: The path of the new data, for messages and for the new task's name.
        trained_keys: The content hashes of all examples that the earlier runs trained on, if they recorded them.
        test_only_unseen: Whether to leave out test examples that the model is trained on, and to correct old labels.
            It is False only to repeat an update by a version of mindgap that did neither.
    """
    _require_compatible_inputs(kept.test.inputs, new.inputs, source)
    added_classes = _find_added_classes(earlier["classes"], new.classes, source)
    classes = earlier["classes"] + added_classes
    notes = [f"New classes: {', '.join(added_classes)}."] if added_classes else []

    # The update's dataset holds the replay memory, then the old test examples, then the new data.
    inputs = LazyConcatenation([kept.memory.inputs, kept.test.inputs, new.inputs])
    test_start, new_start = inputs.starts[1:3]
    digests = list(_content_digests(inputs))

    _, test_indices, moved = choose_train_and_scored(new, np.zeros_like(new.labels), 0, "stable")
    if len(moved):
        notes.append(describe_moved_examples(new, moved, "test"))
    examples = _match_new_examples(kept, new, test_indices, digests, trained_keys)
    all_trained_keys = examples.keys[~examples.is_test & ~examples.conflicts_with_kept]
    all_trained_keys = np.union1d(all_trained_keys, examples.keys[:0] if trained_keys is None else trained_keys)

    is_leaked = np.zeros_like(examples.is_test)  # test examples that an earlier run or this update trains on
    if test_only_unseen:
        _require_complete_training_record(examples, source)
        is_leaked = examples.is_test & ~examples.conflicts_with_kept & np.isin(examples.keys, all_trained_keys)
    is_left_out = examples.conflicts_with_kept | is_leaked
    _require_new_test_examples(examples, is_left_out, earlier["task_names"], source)
    if is_left_out.any():
        notes.append(
            f"Leaving out {is_left_out.sum()} examples of {source} that are already used for testing or training."
        )

    tasks = _earlier_tasks(kept, earlier["task_names"])
    new_train = new_start + np.flatnonzero(~examples.is_test & ~is_left_out)
    new_test = new_start + np.flatnonzero(examples.is_test & ~is_left_out)
    if not len(new_train) or not len(new_test):
        raise UserError(
            f"{source} has {len(new_train)} new training examples and {len(new_test)} new test examples. "
            "An update needs some of each."
        )
    tasks.append(Task(_unused_task_name(source, earlier["task_names"]), new_train, new_test))

    new_labels = np.array([classes.index(name) for name in new.classes])[new.labels]
    labels = np.concatenate([kept.memory.index.labels, kept.test.index.labels, new_labels]).astype(np.int64)
    if test_only_unseen:
        was_corrected = _correct_old_labels(labels, digests, new_start)
        if was_corrected.any():
            notes.append(
                f"{source} corrects the labels of {was_corrected[test_start:].sum()} old test examples and "
                f"{was_corrected[:test_start].sum()} examples in the replay memory."
            )

    is_test = np.concatenate([np.arange(new_start) >= test_start, examples.is_test])
    names = [*kept.memory.index.names, *kept.test.index.names, *examples.names]
    dataset = Dataset(
        cast(np.ndarray, inputs), labels, classes, is_test, inputs_digest=digest(digests, 64), names=names
    )
    notes += _notes_on_split(dataset, tasks, len(earlier["classes"]))
    sequence = TaskSequence(
        dataset,
        tasks,
        class_incremental=False,
        notes=notes,
        trained_keys=all_trained_keys,
        left_out=np.flatnonzero(is_leaked),
    )
    return sequence, sequence.fingerprint(dataset.fingerprint())


def _content_digests(inputs: LazyConcatenation) -> Iterator[str]:
    """Yield a hash of each example's values."""
    for start in range(0, len(inputs), CHUNK_SIZE):
        stop = min(start + CHUNK_SIZE, len(inputs))
        for example in inputs[np.arange(start, stop)]:
            yield content_digest(example.data).hex()


def _match_new_examples(
    kept: KeptExamples, new: Dataset, test_indices: np.ndarray, digests: list[str], trained_keys: np.ndarray | None
) -> _NewExamples:
    """Look each new example up among the kept examples and those that were trained on.

    Args:
        kept: The earlier run's test examples and replay memory.
        new: The new data.
        test_indices: The positions in `new` of its test examples.
        digests: A hash of each example: first the memory's, then the old test examples', then the new ones'.
        trained_keys: The content hashes of the examples that the earlier runs trained on, if they recorded them.
    """
    test_start = len(kept.memory.inputs)
    new_start = test_start + len(kept.test.inputs)
    memory_digests = set(digests[:test_start])
    task_of_test_digest = dict(zip(digests[test_start:new_start], kept.test.index.tasks, strict=True))
    new_digests = digests[new_start:]
    keys = new.example_keys()
    return _NewExamples(
        names=[str(index) for index in range(len(new_digests))] if new.names is None else new.names,
        keys=keys,
        is_test=np.isin(np.arange(len(new_digests)), test_indices),
        tested_in=np.array([task_of_test_digest.get(content, 0) for content in new_digests]),
        is_in_memory=np.array([content in memory_digests for content in new_digests]),
        is_recorded_as_trained=np.zeros(len(keys), bool) if trained_keys is None else np.isin(keys, trained_keys),
    )


def _require_complete_training_record(examples: _NewExamples, source: Path) -> None:
    """Raise if a new test example is in the replay memory, yet the earlier runs did not record training on it.

    That shows that their record is incomplete, so other new test examples may have been trained on as well.
    """
    is_unrecorded = examples.conflicts_with_kept & ~examples.is_old_test_example & ~examples.is_recorded_as_trained
    if is_unrecorded.any():
        name = examples.names[is_unrecorded.argmax()]
        raise UserError(
            f"{source} has test examples that the model was trained on, such as {name}. The earlier runs did not "
            "record all of their training examples, so these cannot all be left out. Give only new examples."
        )


def _require_new_test_examples(
    examples: _NewExamples, is_left_out: np.ndarray, task_names: list[str], source: Path
) -> None:
    """Raise if no test example is left because the new data repeat an earlier task, or at least its test split."""
    if not is_left_out[examples.is_test].all() or not examples.is_old_test_example.any():
        return
    first_repeat = examples.is_old_test_example.argmax()
    task = task_names[examples.tested_in[first_repeat] - 1]
    repeats_training_data = examples.is_recorded_as_trained[~examples.is_test].all() or examples.is_in_memory.any()
    if repeats_training_data:
        raise UserError(
            f"{source} was already learned, as the task '{task}'. Give new data, and include any corrected labels "
            "with them."
        )
    raise UserError(
        f"The test examples of {source} already belong to the task '{task}', and a new task needs some of its own. "
        "Add new test examples, or give only the new data, of which a share is then held out for testing."
    )


def _earlier_tasks(kept: KeptExamples, task_names: list[str]) -> list[Task]:
    """Return the earlier tasks, with indices into a dataset that starts with the memory and then the test examples."""
    test_start = len(kept.memory.inputs)
    tasks = []
    for number, name in enumerate(task_names, start=1):
        train = np.flatnonzero(np.equal(kept.memory.index.tasks, number))
        test = test_start + np.flatnonzero(np.equal(kept.test.index.tasks, number))
        tasks.append(Task(name, train, test))
    return tasks


def _correct_old_labels(labels: np.ndarray, digests: list[str], new_start: int) -> np.ndarray:
    """Give each old example that recurs in the new data the label that it has there, in place.

    An example that has several labels in the new data keeps its old one.

    Args:
        labels: The labels of the old examples, followed by those of the new ones.
        digests: A hash of each example, in the same order.
        new_start: The index of the first new example.

    Returns:
        A boolean mask over the old examples that marks the changed labels.
    """
    new_labels_by_digest: dict[str, set[int]] = defaultdict(set)
    for content, label in zip(digests[new_start:], labels[new_start:].tolist(), strict=True):
        new_labels_by_digest[content].add(label)
    original_labels = labels[:new_start].copy()
    for index, content in enumerate(digests[:new_start]):
        new_labels = new_labels_by_digest.get(content, set())
        if len(new_labels) == 1:
            labels[index] = next(iter(new_labels))
    return labels[:new_start] != original_labels


def _notes_on_split(dataset: Dataset, tasks: list[Task], old_class_count: int) -> list[str]:
    """Return warnings about the split of all tasks together, such as a class that has no test examples."""
    train = np.concatenate([task.train for task in tasks])
    test = np.concatenate([task.test for task in tasks])
    return describe_uncovered_classes(dataset, [(train, test)], "test", known_class_count=old_class_count)


def _require_compatible_inputs(old: np.ndarray, new: np.ndarray, source: Path) -> None:
    """Raise unless old and new examples have one shape, and any floats that are mixed with bytes lie from 0 to 1."""
    if new.shape[1:] != old.shape[1:]:
        raise UserError(f"{source} has examples of shape {new.shape[1:]}, but the model takes {old.shape[1:]}.")
    old_is_bytes = old.dtype == np.uint8
    new_is_bytes = new.dtype == np.uint8
    if old_is_bytes == new_is_bytes:
        return
    float_sample = new[:CHUNK_SIZE] if old_is_bytes else old[:CHUNK_SIZE]
    if not (float_sample.min() >= 0 and float_sample.max() <= 1):
        raise UserError(
            f"{source} has {new.dtype} pixels and the earlier data had {old.dtype} pixels, but the floats do not lie "
            "from 0 to 1. Store both in the same way."
        )


def _find_added_classes(old_classes: list[str], new_classes: list[str], source: Path) -> list[str]:
    """Return the classes that only the new data have.

    Raises:
        UserError: If one differs from an old class only in case or punctuation, and the user's list of classes does not
            confirm it.
    """
    added = [name for name in new_classes if name not in old_classes]
    old_class_by_bare_name = {loose_name_key(name): name for name in old_classes}
    for name in added:
        if name in read_confirmed_classes(source):
            continue
        similar_class = old_class_by_bare_name.get(loose_name_key(name))
        if similar_class:
            raise UserError(
                f"{source}: {name!r} may be the model's class {similar_class!r}. If it is, spell them the same. If it "
                f"is a new class, put its name on a line of {classes_file(source)}."
            )
    return added


def _unused_task_name(source: Path, used_names: list[str]) -> str:
    """Return the name of the file or folder, with a number such as "week (2)" if a task already has that name."""
    base_name = task_name(source)
    name = base_name
    number = 1
    while name in used_names:
        number += 1
        name = f"{base_name} ({number})"
    return name
