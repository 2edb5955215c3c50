"""The order in which rows arrive: a function of the seed and the step, so a resumed run needs no saved state."""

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
    one_pass: bool = False  # every row arrives, so a task's last batch may be short

    def batch(self, position: Position, first_row: int, size: int) -> np.ndarray:
        """`size` rows from `first_row` to the end of the current task, in shuffled epochs."""
        count = self.bounds[position.task] - first_row
        batches = math.ceil(count / size) if self.one_pass else max(1, count // size)
        epoch, index = divmod(position.step // self.repeats, batches)
        return first_row + _epoch(self.seed, position.task, epoch, count)[index * size : (index + 1) * size]

    def incoming(self, position: Position) -> np.ndarray:
        return self.batch(position, self.bounds[position.task - 1], self.batch_size)
