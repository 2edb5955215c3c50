"""Streams, which decide the examples of each training batch.

A stream takes the run's context and the number of finished updates. It returns two arrays of indices in the training
set: the incoming examples, and the examples that are replayed from the memory.
"""

from collections.abc import Callable

import numpy as np

from mindgap.methods.context import Context
from mindgap.support.randomness import generator

Stream = Callable[[Context, int], tuple[np.ndarray, np.ndarray]]
NO_EXAMPLES = np.empty(0, dtype=np.int64)


def current(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch of the current task, and nothing to replay."""
    position = context.order.timeline.before(step)
    return context.order.incoming(position), NO_EXAMPLES


def joint(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch from all the data of the tasks so far, and nothing to replay.

    The batch has `batch_size` examples for each task so far. If tasks add classes, it is as large as one with replay.
    """
    order = context.order
    position = order.timeline.before(step)
    size = order.batch_size + context.replay_size if context.class_incremental else order.batch_size * position.task
    return order.fade_in(position, order.batch(position, first_index=0, size=size)), NO_EXAMPLES


def replay(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch of the current task, and up to `replay_size` examples from the memory, without replacement."""
    stored = context.memory.rows(step)
    replayed = generator(context.order.seed, "replay", step).permutation(stored)[: context.replay_size]
    incoming, _ = current(context, step)
    return incoming, replayed


def pooled(context: Context, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch from the current task and the memory at its start together, as iCaRL trains."""
    order = context.order
    position = order.timeline.before(step)
    pool = np.concatenate([context.train.rows(position.task), context.memory.rows(step - position.step)])
    batch = pool[order.places_in_pool(position, len(pool), order.batch_size)]
    is_incoming = batch >= order.bounds[position.task - 1]
    return order.fade_in(position, batch[is_incoming]), batch[~is_incoming]
