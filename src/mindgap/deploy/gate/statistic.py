"""A number that was measured on a group of test examples, and the functions that compute it for one group."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from mindgap.metrics.statistics import (
    Interval,
    dropped_beyond_chance,
    paired_drop_interval,
    percentage_interval,
    unpaired_drop_interval,
)

Quantity = Literal["accuracy", "precision"]


@dataclass(frozen=True, eq=False)
class Statistic:
    """A number that was measured on a group of test examples, such as one task's drop in accuracy.

    A class's precision is the accuracy on the examples that a model assigns to it, so its group differs between the
    two models. An example then "turns wrong" if only the new model wrongly assigns it to the class.

    Attributes:
        subject: The name of the group: a task, a class, a slice, "earlier tasks" or "all tasks".
        interval: The number with its 95% confidence interval, in points for a drop and otherwise in percent.
        total: The number of examples in the group.
        correct_before: How many of them the old model got right, or None if it was not evaluated on them.
        correct_after: How many of them the new model gets right.
        indices: The examples' positions in the table of evidence. Empty if only counts were recorded.
        turned_wrong: How many examples were right before and are wrong now.
        turned_right: How many examples were wrong before and are right now.
        by_chance: Whether chance explains the drop, so that it cannot fail a limit. Classes and slices are tested.
        step: For a worst drop, how many steps into the update it was measured.
        quantity: What has dropped.
        total_before: For precision, the number of examples that the old model assigned to the class.
        from_best: Whether the drop is measured from the best model in the chain of updates, and not from the old one.
        texts: If the counts are of tokens, the number of texts that hold them.
    """

    subject: str
    interval: Interval
    total: int
    correct_before: int | None
    correct_after: int
    indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    turned_wrong: int = 0
    turned_right: int = 0
    by_chance: bool = False
    step: int | None = None
    quantity: Quantity = "accuracy"
    total_before: int | None = None
    from_best: bool = False
    texts: int | None = None

    @property
    def value(self) -> float:
        """The measured number, without its confidence interval."""
        return self.interval.value

    @property
    def accuracy_before(self) -> float | None:
        """The accuracy that the drop is measured from, in percent, or None if it is unknown."""
        if self.from_best:
            return min(100.0, self.accuracy_after + self.value)
        if self.correct_before is None:
            return None
        return 100 * self.correct_before / (self.total_before or self.total)

    @property
    def accuracy_after(self) -> float:
        """The new model's accuracy on the group, in percent."""
        return 100 * self.correct_after / self.total

    def as_percentage(self, count: int) -> "Statistic":
        """Return a copy whose value is `count` as a percentage of the group. A text counts as one example."""
        return replace(self, interval=percentage_interval(count, self.total, independent=self.texts))

    def measured_from_best(self, points_below_best: float) -> "Statistic":
        """Return a copy that includes the points by which the old model was already below the best."""
        interval = Interval(*(points + points_below_best for points in self.interval))
        return replace(self, interval=interval, from_best=True)


def accuracy_drop(subject: str, indices: np.ndarray, was_right: np.ndarray, is_right: np.ndarray) -> Statistic:
    """Return the drop in accuracy on the examples at `indices`. The two masks have an entry for each of those."""
    turned_wrong = int((was_right & ~is_right).sum())
    turned_right = int((~was_right & is_right).sum())
    return Statistic(
        subject=subject,
        interval=paired_drop_interval(turned_wrong, turned_right, len(indices)),
        total=len(indices),
        correct_before=int(was_right.sum()),
        correct_after=int(is_right.sum()),
        indices=indices,
        turned_wrong=turned_wrong,
        turned_right=turned_right,
    )


def precision_drop(subject: str, labelled: np.ndarray, before: np.ndarray, after: np.ndarray) -> Statistic:
    """Return a class's drop in precision, from the indices of its examples and of those that each model gives it."""
    wrong_before = np.setdiff1d(before, labelled, assume_unique=True)
    wrong_after = np.setdiff1d(after, labelled, assume_unique=True)
    wrong_in_both = len(np.intersect1d(wrong_before, wrong_after, assume_unique=True))
    correct_before = len(before) - len(wrong_before)
    correct_after = len(after) - len(wrong_after)
    return Statistic(
        subject=subject,
        interval=unpaired_drop_interval(correct_before, correct_after, len(after), total_before=len(before)),
        total=len(after),
        correct_before=correct_before,
        correct_after=correct_after,
        indices=after,
        turned_wrong=len(wrong_after) - wrong_in_both,
        turned_right=len(wrong_before) - wrong_in_both,
        quantity="precision",
        total_before=len(before),
    )


def mark_chance_drops(drops: Sequence[Statistic]) -> list[Statistic]:
    """Mark the drops that chance explains, testing all together. Return them largest first, with those at the end."""
    if not drops:
        return []
    turned_wrong = np.array([drop.turned_wrong for drop in drops])
    turned_right = np.array([drop.turned_right for drop in drops])
    is_significant = dropped_beyond_chance(turned_wrong, turned_right)
    marked = [replace(drop, by_chance=not is_real) for drop, is_real in zip(drops, is_significant, strict=True)]
    return sorted(marked, key=lambda drop: (drop.by_chance, -drop.value, drop.subject))
