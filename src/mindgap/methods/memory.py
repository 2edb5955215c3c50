"""The order in which rows arrive, and the memories that keep some of them.

Both follow from the seed and the step, so a resumed run needs no saved state. Memories hold row numbers, so they never
store an augmented image."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mindgap.data.timeline import Position, Timeline
from mindgap.support.randomness import generator


@lru_cache(maxsize=2)
def _epoch(seed: int, task: int, epoch: int, count: int) -> np.ndarray:
    return generator(seed, "epoch", task, epoch).permutation(count)


@dataclass(frozen=True)
class Order:
    seed: int
    timeline: Timeline
    bounds: list[int]  # task k holds rows bounds[k - 1] to bounds[k]
    batch_size: int
    repeats: int = 1  # updates per incoming batch
    one_pass: bool = False  # rows arrive once, and a task's last batch may be short

    def batch(self, position: Position, first_row: int, size: int) -> np.ndarray:
        """`size` rows from `first_row` to the end of the current task, in shuffled epochs."""
        count = self.bounds[position.task] - first_row
        batches = math.ceil(count / size) if self.one_pass else max(1, count // size)
        epoch, index = divmod(position.step // self.repeats, batches)
        return first_row + _epoch(self.seed, position.task, epoch, count)[index * size : (index + 1) * size]

    def incoming(self, position: Position) -> np.ndarray:
        return self.batch(position, self.bounds[position.task - 1], self.batch_size)


class Memory:
    """Each row is offered once: after the update that first uses it, or in one pass after the last of its repeats.

    A subclass decides where it goes."""

    def __init__(self, order: Order, size: int, labels: np.ndarray) -> None:
        """`labels` are those of all training rows."""
        offers = [self.offers(order, task) for task in range(1, len(order.bounds))]
        steps, rows = (np.concatenate(column) for column in zip(*offers, strict=True))
        self.size = size
        slots = self.slots(labels[rows], generator(order.seed, "reservoir").random(len(rows)))
        kept = slots < size
        self._steps, self._rows, self._slots = steps[kept], rows[kept], slots[kept]

    def offers(self, order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a task's rows are offered, and those rows."""
        return _on_arrival(order, task)

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """For each offered row, with its label and a uniform draw: the slot that it takes, or `size` or more for none.
        Slots are filled in order before any is taken again."""
        raise NotImplementedError

    def rows(self, step: int) -> np.ndarray:
        """The contents after `step` updates, slot by slot."""
        accepted = int(np.searchsorted(self._steps, step, side="right"))
        latest = np.zeros(min(accepted, self.size), dtype=np.int64)
        np.maximum.at(latest, self._slots[:accepted], np.arange(accepted))
        return self._rows[latest]


class Reservoir(Memory):
    """Vitter's algorithm R: every row has the same chance to be kept."""

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        number = np.arange(len(labels))
        return np.where(number < self.size, number, (draws * (number + 1)).astype(np.int64))


class Balanced(Memory):
    """Equal room for each class (Chrysakis and Moens 2020). A class grows at the cost of the largest one until it is
    among the largest itself, and is a reservoir of its own from then on."""

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return _balanced_slots(labels, draws, self.size)


class Finished(Balanced):
    """A task's rows are offered only when it ends (De Lange et al. 2023)."""

    def offers(self, order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
        rows = super().offers(order, task)[1]
        return np.full(len(rows), order.timeline.ends[task - 1]), rows


class Carried(Memory):
    """For updates: the rows of the tasks that are known from the start all stay, however many new ones arrive. Those
    get a tenth as much room beside them, so that a new class has a mean."""

    def __init__(self, order: Order, size: int, labels: np.ndarray) -> None:
        self.known = order.bounds[order.timeline.known]
        old, new = labels[: self.known], labels[self.known :]
        self.room = min(self.known, room_for(old, size))
        beside = max(size // 10, len(np.setdiff1d(new, old))) if size else 0
        super().__init__(order, self.room + beside if self.known else size, labels)

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        old = _balanced_slots(labels[: self.known], draws[: self.known], self.room)
        new = _balanced_slots(labels[self.known :], draws[self.known :], self.size - self.room)
        return np.concatenate([np.where(old < self.room, old, self.size), self.room + new])


def room_for(labels: np.ndarray, size: int) -> int:
    """`size`, or more if a class would otherwise have no row. 0 asks for none."""
    return size and max(size, len(np.unique(labels)))


def _balanced_slots(labels: np.ndarray, draws: np.ndarray, size: int) -> np.ndarray:
    members: list[list[int]] = [[] for _ in range(labels.max(initial=0) + 1)]
    held, seen = np.zeros((2, len(members)), dtype=np.int64)
    grown_up, slots = np.zeros(len(members), dtype=bool), np.arange(len(labels))
    for number, (label, draw) in enumerate(zip(labels, draws, strict=True)):
        seen[label] += 1
        if number >= size:
            grown_up |= (held == held.max()) & (seen > 0)
            if grown_up[label] or not size:
                place = int(draw * seen[label])
                slots[number] = members[label][place] if place < held[label] else size
                continue
            largest = held.argmax()
            slots[number] = members[largest].pop(int(draw * held[largest]))
            held[largest] -= 1
        members[label].append(slots[number])
        held[label] += 1
    return slots


def _on_arrival(order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
    """A task of 0 steps is known from the start."""
    start, length = order.timeline.starts[task - 1], order.timeline.steps[task - 1]
    first_row, count = order.bounds[task - 1], order.bounds[task] - order.bounds[task - 1]
    if not length:
        return np.full(count, start), np.arange(first_row, first_row + count)
    offered, waiting = np.zeros(count, dtype=bool), count
    steps, rows = [], []
    for step in range(0, length, order.repeats):
        batch = order.incoming(Position(task, step, length))
        new = batch[~offered[batch - first_row]]
        offered[new - first_row] = True
        steps.append(np.full(len(new), start + step + (order.repeats if order.one_pass else 1)))
        rows.append(new)
        waiting -= len(new)
        if not waiting:
            break
    return np.concatenate(steps), np.concatenate(rows)


def rows_per_task(order: Order, size: int, tasks: int) -> np.ndarray:
    """A fixed memory: `size` rows of each of the first `tasks` tasks."""
    chosen = [
        start + generator(order.seed, "task memory", task).permutation(end - start)[:size]
        for task, (start, end) in enumerate(zip(order.bounds[:tasks], order.bounds[1:], strict=False), start=1)
    ]
    return np.concatenate([np.empty(0, dtype=np.int64), *chosen])


def evenly(tasks: np.ndarray, labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """At most `size` row numbers, in order: each class of each task gets one in turn, and no class two in a row."""
    shuffled = generator(seed, "kept memory").permutation(len(labels))
    turn = _ranks(np.stack([tasks[shuffled], labels[shuffled]], axis=1))
    within_turn = _ranks(np.stack([turn, labels[shuffled]], axis=1))
    return np.sort(shuffled[np.lexsort((within_turn, turn))[:size]])


def _ranks(keys: np.ndarray) -> np.ndarray:
    """For each row of `keys`, how many equal ones come before it."""
    groups = np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
