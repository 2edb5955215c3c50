"""Deciding which classes each task has, when a data set is cut by class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mindgap.support.console import format_list
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

DEFAULT_TASK_COUNT = 5


@dataclass(frozen=True)
class ClassGrouping:
    """The settings of a cut by class.

    Attributes:
        shuffle: Whether the seed shuffles the classes before they are grouped.
        order: All classes in the order of training, by name or by number. It takes the place of `shuffle`.
        task_sizes: The number of classes in each task. It takes the place of the number of tasks.
    """

    shuffle: bool = True
    order: Sequence[str | int] | None = None
    task_sizes: Sequence[int] | None = None

    def group(self, classes: list[str], task_count: int | None, seed: int) -> list[np.ndarray]:
        """Return the classes of each task, as indices into `classes`."""
        if self.order is not None:
            ordered = _find_classes(self.order, classes)
        elif self.shuffle:
            ordered = generator(seed, "class order").permutation(len(classes))
        else:
            ordered = np.arange(len(classes))

        if self.task_sizes is not None:
            if sum(self.task_sizes) != len(classes):
                raise UserError(
                    f"benchmark.task_sizes adds up to {sum(self.task_sizes)}, but the data have {len(classes)} "
                    "classes. Give every class a task. To train on only the first few tasks, add tasks=N."
                )
            return np.split(ordered, np.cumsum(self.task_sizes)[:-1])

        if not task_count:  # By default, a task has at least two classes.
            task_count = max(1, min(DEFAULT_TASK_COUNT, len(classes) // 2))
        if task_count > len(classes):
            raise UserError(
                f"benchmark.task_count={task_count}: the data have {len(classes)} classes, and each task needs at "
                f"least one. Ask for {len(classes)} tasks or fewer."
            )
        return np.array_split(ordered, task_count)


def _find_classes(order: Sequence[str | int], classes: list[str]) -> np.ndarray:
    """Return the indices of the classes in `benchmark.class_order`, and raise unless it has each exactly once.

    The entries are names. Only if some are not, and all are whole numbers, are they positions that count from 0.
    """
    names = [str(entry) for entry in order]
    are_positions = all(isinstance(entry, int) and 0 <= entry < len(classes) for entry in order)
    if are_positions and not set(names) <= set(classes):
        names = [classes[int(entry)] for entry in order]

    if unknown := [name for name in names if name not in classes]:
        raise UserError(
            f"benchmark.class_order: there is no class {unknown[0]!r}. Give either names ({format_list(classes)}) or "
            f"numbers from 0 to {len(classes) - 1}."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"benchmark.class_order has the class {repeated[0]!r} more than once.")
    if missing := [name for name in classes if name not in names]:
        raise UserError(
            f"benchmark.class_order lacks {format_list(missing)}. List every class. To train on only the first few "
            "tasks, add tasks=N."
        )
    return np.array([classes.index(name) for name in names])
