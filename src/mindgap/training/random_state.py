"""The global random streams: leaving them where they were, and checkpointing them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def leaving_random_state() -> Iterator[None]:
    """A user's module may draw from any generator, or seed them all."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class RandomState:
    """Batches need no state, but a user's model may draw dropout masks, and a plugin from any generator."""

    def __init__(self, device: torch.device) -> None:
        self.backends = {"cpu": torch} | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type)})

    def state_dict(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state()
        own = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
        return own | {name: backend.get_rng_state() for name, backend in self.backends.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        setters = {name: backend.set_rng_state for name, backend in self.backends.items()}
        setters |= {"python": random.setstate, "numpy": np.random.set_state}
        for name in setters.keys() & state.keys():
            setters[name](state[name])
