"""The global random generators of Python, NumPy and torch: restoring them after a block, and checkpointing them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def preserve_random_state(loader: object = None) -> Iterator[None]:
    """Restore every global random generator after the block, so that what the block draws does not affect training.

    Args:
        loader: A DataLoader that the block iterates over. Its generator and its sampler's are restored too, since the
            user's training may share them.
    """
    generators = [torch.default_generator]
    for owner in (loader, getattr(loader, "sampler", None)):
        generator = getattr(owner, "generator", None)
        if isinstance(generator, torch.Generator):
            generators.append(generator)
    if torch.cuda.is_initialized():
        generators.extend(torch.cuda.default_generators)

    torch_states = [(generator, generator.get_state()) for generator in generators]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


class RandomState:
    """Saves and loads the global random generators for a checkpoint, including that of the run's device.

    The batches do not depend on them, but a user's model may draw dropout masks, and a plugin may draw from any.
    """

    def __init__(self, device: torch.device) -> None:
        # The modules that have `get_rng_state` and `set_rng_state`, by the type of device.
        self.backends = {"cpu": torch}
        if device.type != "cpu":
            self.backends[device.type] = getattr(torch, device.type)

    def state_dict(self) -> dict[str, Any]:
        """Return each generator's state, under "python", "numpy", "cpu" and the type of any other device."""
        algorithm, key_array, *counters = np.random.get_state()
        numpy_state = (algorithm, np.asarray(key_array).tolist(), *counters)  # A checkpoint holds no NumPy arrays.
        state: dict[str, Any] = {"python": random.getstate(), "numpy": numpy_state}
        for device_type, backend in self.backends.items():
            state[device_type] = backend.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the generators that both `state` and this run have. It may have been saved on another device."""
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            np.random.set_state(state["numpy"])
        for device_type, backend in self.backends.items():
            if device_type in state:
                backend.set_rng_state(state[device_type])
