"""Checking the examples that a plugin asks for: that they are valid indices, and that a method may use them."""

from typing import Any

import numpy as np
import torch

from mindgap.methods.memory import Memory, Order
from mindgap.support.errors import UserError


def as_example_indices(chosen: Any, example_count: int, method: str) -> np.ndarray:
    """Return what a plugin's `method` returned as an array, and raise unless it holds indices of training examples."""
    is_valid = chosen is not None
    if is_valid:
        # An array is copied, because torch cannot wrap one with negative strides.
        indices = torch.as_tensor(np.array(chosen) if isinstance(chosen, np.ndarray) else chosen)
        is_valid = indices.ndim == 1
    if is_valid and len(indices):  # An empty list is fine, although torch reads it as floats.
        are_integers = not indices.is_floating_point() and indices.dtype != torch.bool
        is_valid = are_integers and bool(0 <= indices.min() <= indices.max() < example_count)
    if not is_valid:
        raise UserError(f"{method} has to return a list of example indices from 0 to {example_count - 1}, and no mask.")
    return indices.long().cpu().numpy()


class ReplayLedger:
    """Counts the examples that are replayed, so that no method is credited with a smaller memory than it used.

    An example of an earlier task can be replayed only if it was stored when the current task began. So in one task, a
    method may replay at most as many different ones as the memory holds, whether or not it keeps them itself.
    """

    def __init__(self, order: Order, memory: Memory) -> None:
        self._order = order
        self._memory = memory
        self._task = 1
        self._replayed: set[int] = set()

    def start_task(self, task: int) -> None:
        """Start counting for a task, unless that has been done."""
        if task != self._task:
            self._task = task
            self._replayed = set()

    def record(self, indices: np.ndarray, step: int) -> None:
        """Count examples as replayed after `step` updates, and raise if they are too many or have yet to arrive."""
        if len(indices) == 0 or not torch.is_grad_enabled():  # Without gradients, a probe only measures.
            return
        timeline = self._order.timeline
        task = max(self._task, timeline.before(min(step, timeline.total - 1)).task)
        if indices.max() >= self._order.bounds[task]:
            raise UserError(f"A part replays an example of a later task during task {task}. It has not arrived yet.")
        earlier = indices[indices < self._order.bounds[self._task - 1]]
        self._replayed.update(earlier.tolist())
        if len(self._replayed) > self._memory.size:
            raise UserError(
                f"In task {task}, the run has replayed {len(self._replayed):,} different examples of earlier tasks, "
                f"but the memory holds only {self._memory.size:,}. Replay from `context.memory.rows(step)`, choose the "
                "memory's contents with a `mindgap.ChosenMemory`, or raise memory_size."
            )
