"""The global random streams: leaving them where they were, and checkpointing them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def leaving_randomness_alone(loader: object = None) -> Iterator[None]:
    """Users' code may draw from any global stream, and a `loader` from a generator that their training shares."""
    owners = loader, getattr(loader, "sampler", None)
    generators = [own for owner in owners if isinstance(own := getattr(owner, "generator", None), torch.Generator)]
    generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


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
