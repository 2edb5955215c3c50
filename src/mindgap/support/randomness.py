"""Independent random streams, each determined by the seed and by what the stream is for."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """Return a new random generator whose draws depend only on the arguments.

    Each use of randomness has its own stream, so drawing more numbers in one place never changes those of another.

    Args:
        seed: The run's seed, or 0 for a choice that must be the same in every run.
        purpose: A name for the stream, such as "class order". It is hashed into the seed, so rewording it changes
            the results.
        *counters: Further numbers that select a stream, such as a task or a step.
    """
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *counters])
