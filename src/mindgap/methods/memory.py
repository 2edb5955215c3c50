"""The order in which training examples arrive, and the replay memories that keep some of them.

The order and the memories here are functions of the seed and the step, so a resumed run needs no saved state. Those
in chosen_memory.py depend on the model. A memory holds the indices of examples in the training set, so it never stores
an augmented image.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mindgap.data.timeline import Position, Timeline
from mindgap.support.randomness import generator

NEW_EXAMPLES_DIVISOR = 10  # in a `Carried` memory, new examples get a tenth of the size in extra slots


@lru_cache(maxsize=2)
def _epoch_permutation(seed: int, task: int, epoch: int, count: int) -> np.ndarray:
    """Return the shuffled order of `count` examples in one epoch of a task."""
    return generator(seed, "epoch", task, epoch).permutation(count)


@dataclass(frozen=True)
class Order:
    """The order in which the training examples arrive: task by task, in shuffled epochs."""

    seed: int
    """The run's seed."""
    timeline: Timeline
    """Each task's number of updates (`steps`), and the step at which it ends (`ends`)."""
    bounds: list[int]
    """Task k, counted from 1, has the examples with indices from `bounds[k - 1]` up to but excluding `bounds[k]`."""
    batch_size: int
    """The number of incoming examples in an update."""
    repeats: int = 1
    """The number of consecutive updates on each incoming batch."""
    one_pass: bool = False
    """Whether each example arrives only once. A task's last batch may then be short; otherwise it is left out."""
    fade: int = 0
    """The number of steps after a switch over which the new task's share of the incoming examples rises to 1."""

    def batch(self, position: Position, first_index: int, size: int) -> np.ndarray:
        """Return the indices of the batch of `size` examples for the update at `position`.

        The epochs run over the examples from `first_index` to the end of the current task.
        """
        return first_index + self.places_in_pool(position, self.bounds[position.task] - first_index, size)

    def places_in_pool(self, position: Position, count: int, size: int) -> np.ndarray:
        """Return which `size` of a pool of `count` examples come next, if the task runs in epochs over that pool."""
        batches_per_epoch = math.ceil(count / size) if self.one_pass else max(1, count // size)
        epoch, batch_number = divmod(position.step // self.repeats, batches_per_epoch)
        permutation = _epoch_permutation(self.seed, position.task, epoch, count)
        return permutation[batch_number * size : (batch_number + 1) * size]

    def incoming(self, position: Position) -> np.ndarray:
        """Return the indices of the examples that arrive for the update at `position`."""
        return self.fade_in(position, self.batch(position, self.bounds[position.task - 1], self.batch_size))

    def fade_in(self, position: Position, indices: np.ndarray) -> np.ndarray:
        """Return a batch in which, during a fade, the previous task takes the place of some of the current one."""
        first_step_on_batch = position.step - position.step % self.repeats
        if position.task == 1 or first_step_on_batch >= self.fade:
            return indices
        previous_start, current_start = self.bounds[position.task - 2 : position.task]
        places = np.flatnonzero(indices >= current_start)
        replaced_places = places[round(len(places) * first_step_on_batch / self.fade) :]
        previous_count = current_start - previous_start
        rng = generator(self.seed, "fade", position.task, first_step_on_batch)
        drawn = rng.choice(previous_count, len(replaced_places), replace=len(replaced_places) > previous_count)
        faded = indices.copy()
        faded[replaced_places] = previous_start + drawn
        return faded


class Memory:
    """The base class of replay memories."""

    size: int
    """The most examples that it holds."""

    def rows(self, step: int) -> np.ndarray:
        """Return the indices of the examples in the memory after `step` updates."""
        raise NotImplementedError


class SampledMemory(Memory):
    """A memory that samples from the stream. It works out in advance what each of its slots holds at every step.

    Each example is offered to the memory once: after the first update on it, or, in a single pass, after the last
    repeat of its batch. A subclass's `slots` decides whether it is stored, and which example it replaces.

    Args:
        order: The order in which the examples arrive.
        size: The number of slots.
        labels: The labels of all training examples.
    """

    def __init__(self, order: Order, size: int, labels: np.ndarray) -> None:
        offers_by_task = [self.offers(order, task) for task in range(1, len(order.bounds))]
        steps = np.concatenate([task_steps for task_steps, _ in offers_by_task])
        indices = np.concatenate([task_indices for _, task_indices in offers_by_task])
        self.size = size
        draws = generator(order.seed, "reservoir").random(len(indices))
        slots = self.slots(labels[indices], draws)

        # The writes to the memory, in order: at which step, which example goes into which slot.
        is_stored = slots < size
        self._write_steps = steps[is_stored]
        self._write_indices = indices[is_stored]
        self._write_slots = slots[is_stored]

    def offers(self, order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays of equal length: the steps at which a task's examples are offered, and their indices."""
        return _offers_on_arrival(order, task)

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the slot that each offered example takes, or a number ≥ `size` if it is not stored.

        All slots have to be filled, in order, before any is overwritten.

        Args:
            labels: The examples' labels, in the order of their offers.
            draws: A uniform random number in [0, 1) for each example.
        """
        raise NotImplementedError

    def rows(self, step: int) -> np.ndarray:
        """Return the indices of the examples in the memory after `step` updates, one for each filled slot."""
        write_count = int(np.searchsorted(self._write_steps, step, side="right"))
        latest_write = np.zeros(min(write_count, self.size), dtype=np.int64)  # for each slot
        np.maximum.at(latest_write, self._write_slots[:write_count], np.arange(write_count))
        return self._write_indices[latest_write]


class Reservoir(SampledMemory):
    """A memory in which every example so far is equally likely to be (Vitter's algorithm R)."""

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Fill the slots in order. Then give offer n a random slot from 0 to n, which may lie beyond the memory."""
        offer_numbers = np.arange(len(labels))
        random_slots = (draws * (offer_numbers + 1)).astype(np.int64)
        return np.where(offer_numbers < self.size, offer_numbers, random_slots)


class Balanced(SampledMemory):
    """A memory with equal room for each class (Chrysakis and Moens 2020)."""

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return each offered example's slot under class-balanced reservoir sampling."""
        return _class_balanced_slots(labels, draws, self.size)


class Finished(Balanced):
    """A class-balanced memory that takes in a task's examples only when the task ends (De Lange et al. 2023)."""

    def offers(self, order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the task's last step once for each of its examples, and the examples' indices."""
        _, indices = super().offers(order, task)
        return np.full(len(indices), order.timeline.ends[task - 1]), indices


class Carried(SampledMemory):
    """The memory for updating a deployed model, in which new examples never displace old ones.

    The old examples are those of the tasks that the model knows from the start. New examples get a tenth as much room
    beside them, so that a new class has a mean for the nearest-class-mean read-out. Both groups are class-balanced.
    """

    def __init__(self, order: Order, size: int, labels: np.ndarray) -> None:
        self.old_example_count = order.bounds[order.timeline.known_task_count]
        old_labels = labels[: self.old_example_count]
        new_labels = labels[self.old_example_count :]
        self.old_slot_count = min(self.old_example_count, memory_size_for_all_classes(old_labels, size))
        new_class_count = len(np.setdiff1d(new_labels, old_labels))
        new_slot_count = max(size // NEW_EXAMPLES_DIVISOR, new_class_count) if size else 0
        total_size = self.old_slot_count + new_slot_count if self.old_example_count else size
        super().__init__(order, total_size, labels)

    def slots(self, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return each offered example's slot. The old examples share the first slots, and the new ones the rest."""
        old = slice(self.old_example_count)
        new = slice(self.old_example_count, None)
        old_slots = _class_balanced_slots(labels[old], draws[old], self.old_slot_count)
        old_slots = np.where(old_slots < self.old_slot_count, old_slots, self.size)  # "not stored" is `self.size` here
        new_slots = _class_balanced_slots(labels[new], draws[new], self.size - self.old_slot_count)
        return np.concatenate([old_slots, self.old_slot_count + new_slots])


def memory_size_for_all_classes(labels: np.ndarray, size: int) -> int:
    """Return the memory size, raised to the number of classes so that each can have an example. A size of 0 stays 0."""
    if not size:
        return size
    return max(size, len(np.unique(labels)))


def _class_balanced_slots(labels: np.ndarray, draws: np.ndarray, size: int) -> np.ndarray:
    """Return each example's slot in a class-balanced memory of `size` slots, or `size` if it is not stored.

    Once the memory is full, a class takes slots from the largest class until it is among the largest itself. From then
    on, it does reservoir sampling within its own slots. `draws` has a uniform random number for each example.
    """
    class_count = labels.max(initial=0) + 1
    slots_by_class: list[list[int]] = [[] for _ in range(class_count)]
    stored_counts = np.zeros(class_count, dtype=np.int64)
    offered_counts = np.zeros(class_count, dtype=np.int64)
    has_been_largest = np.zeros(class_count, dtype=bool)
    slots = np.arange(len(labels))  # right for the first `size` examples, which fill the memory in order
    for offer, (label, draw) in enumerate(zip(labels, draws, strict=True)):
        offered_counts[label] += 1
        if offer >= size:
            has_been_largest |= (stored_counts == stored_counts.max()) & (offered_counts > 0)
            if has_been_largest[label] or not size:
                position = int(draw * offered_counts[label])
                slots[offer] = slots_by_class[label][position] if position < stored_counts[label] else size
                continue
            largest_class = stored_counts.argmax()
            slots[offer] = slots_by_class[largest_class].pop(int(draw * stored_counts[largest_class]))
            stored_counts[largest_class] -= 1
        slots_by_class[label].append(slots[offer])
        stored_counts[label] += 1
    return slots


def _offers_on_arrival(order: Order, task: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the step at which each of a task's examples has first been trained on, and the examples' indices.

    A task of 0 steps stands for what a loaded model already knows, so all of its examples are offered at its start.
    """
    first_step = order.timeline.starts[task - 1]
    length = order.timeline.steps[task - 1]
    first_index = order.bounds[task - 1]
    count = order.bounds[task] - first_index
    if not length:
        return np.full(count, first_step), np.arange(first_index, first_index + count)

    delay = order.repeats if order.one_pass else 1  # updates from a batch's arrival to its offer
    was_offered = np.zeros(count, dtype=bool)
    remaining = count
    steps = []
    indices = []
    for step in range(0, length, order.repeats):
        batch = order.incoming(Position(task, step, length))
        batch = batch[batch >= first_index]  # The previous task, which fills a fade, has had its offers.
        first_arrivals = batch[~was_offered[batch - first_index]]
        was_offered[first_arrivals - first_index] = True
        steps.append(np.full(len(first_arrivals), first_step + step + delay))
        indices.append(first_arrivals)
        remaining -= len(first_arrivals)
        if not remaining:
            break
    return np.concatenate(steps), np.concatenate(indices)


def sample_indices_per_task(order: Order, size: int, tasks: int) -> np.ndarray:
    """Return the indices of `size` random examples from each of the first `tasks` tasks. The seed fixes the choice."""
    chosen = [np.empty(0, dtype=np.int64)]
    for task, (start, end) in enumerate(zip(order.bounds[:tasks], order.bounds[1:], strict=False), start=1):
        permutation = generator(order.seed, "task memory", task).permutation(end - start)
        chosen.append(start + permutation[:size])
    return np.concatenate(chosen)


def sample_balanced_indices(tasks: np.ndarray, labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the sorted indices of at most `size` random examples, spread evenly over the tasks and classes.

    `tasks` and `labels` have one entry for each example. The choice goes in rounds, in which each class of each task
    gives one example. Within a round, every class gives one before any class gives a second from another task.
    """
    shuffled = generator(seed, "kept memory").permutation(len(labels))
    rounds = _count_earlier_duplicates(np.stack([tasks[shuffled], labels[shuffled]], axis=1))
    turns_in_round = _count_earlier_duplicates(np.stack([rounds, labels[shuffled]], axis=1))
    by_priority = np.lexsort((turns_in_round, rounds))  # the last key is the primary one
    return np.sort(shuffled[by_priority[:size]])


def _count_earlier_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return, for each row of the matrix `keys`, how many equal rows come before it."""
    _, group_ids = np.unique(keys, axis=0, return_inverse=True)
    group_ids = group_ids.reshape(-1)
    by_group = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[by_group]
    group_starts = np.searchsorted(sorted_ids, sorted_ids)
    counts = np.empty_like(by_group)
    counts[by_group] = np.arange(len(by_group)) - group_starts
    return counts
