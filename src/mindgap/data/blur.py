"""Blurry task boundaries: each task's training examples include some from every other task."""

from dataclasses import replace

import numpy as np

from mindgap.data.tasks import TaskSequence
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator


def blur_tasks(sequence: TaskSequence, share: float, seed: int) -> TaskSequence:
    """Deal a random `share` of each task's training examples evenly to the other tasks. Test examples stay put."""
    tasks = sequence.tasks
    if len(tasks) < 2:
        raise UserError(f"benchmark.blur={share:g}: there is only one task, so no other can take its examples.")

    # For each task, the examples that it trains on, as one array from each task of origin.
    portions_by_task: list[list[np.ndarray]] = [[] for _ in tasks]
    for origin, task in enumerate(tasks):
        shuffled = generator(seed, "blur", origin).permutation(task.train)
        dealt_count = round(share * len(shuffled))
        portions = np.array_split(shuffled[:dealt_count], len(tasks) - 1)
        portions.insert(origin, shuffled[dealt_count:])
        if len(portions[origin]) == 0:
            raise UserError(f"benchmark.blur={share:g} leaves task '{task.name}' none of its own training examples.")
        for received, portion in zip(portions_by_task, portions, strict=True):
            received.append(np.sort(portion))

    blurred_tasks = []
    for task, portions in zip(tasks, portions_by_task, strict=True):
        origins = np.repeat(np.arange(1, len(tasks) + 1), [len(portion) for portion in portions])
        blurred_tasks.append(replace(task, train=np.concatenate(portions), train_origins=origins))
    return replace(sequence, tasks=blurred_tasks)
