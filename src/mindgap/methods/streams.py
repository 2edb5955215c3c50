"""Streams say which rows are in a batch: the incoming ones, and the ones replayed from the memory."""

from collections.abc import Callable

import numpy as np

from mindgap.methods.context import Context
from mindgap.support.randomness import generator

Stream = Callable[[Context, int], tuple[np.ndarray, np.ndarray]]
NO_ROWS = np.empty(0, dtype=np.int64)


def current(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The current task alone."""
    return context.order.incoming(context.order.timeline.before(step)), NO_ROWS


def joint(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The union of all tasks so far: `batch_size` rows for each, or a replay batch's worth if classes are added."""
    order, position = context.order, context.order.timeline.before(step)
    size = order.batch_size + context.replay_size if context.class_incremental else order.batch_size * position.task
    return order.batch(position, 0, size), NO_ROWS


def replay(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The current task, and rows drawn from the memory without replacement."""
    stored = context.memory.rows(step)
    drawn = generator(context.order.seed, "replay", step).permutation(stored)[: context.replay_size]
    return current(context, step)[0], drawn
