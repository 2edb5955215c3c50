"""How the owner of a training loop evaluates, and where it shows figures."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class TrainerAdapter:
    """A plain loop, which has no ways of its own. The callbacks follow their trainers'."""

    def evaluating(self) -> AbstractContextManager:
        """Around a look: puts in place the weights that the trainer evaluates."""
        return nullcontext()

    def precision(self) -> AbstractContextManager:
        """Around a forward pass."""
        return nullcontext()

    def prepare(self, batch: Any) -> Any:
        return batch

    def show(self, figures: dict[str, float]) -> None:
        pass
