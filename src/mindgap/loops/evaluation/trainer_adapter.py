"""The interface through which a Watcher evaluates in the same way as the user's trainer does."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class TrainerAdapter:
    """The adapter for a plain loop, which needs nothing special. Each callback has a subclass for its trainer."""

    def evaluating(self) -> AbstractContextManager:
        """Return the context for a whole evaluation. It puts in place the weights that the trainer would evaluate."""
        return nullcontext()

    def precision(self) -> AbstractContextManager:
        """Return the context for one forward pass, such as the trainer's autocast."""
        return nullcontext()

    def prepare_batch(self, batch: Any) -> Any:
        """Return a test batch as the trainer would hand it to the model. This is called at every evaluation."""
        return batch

    def prepare_test_set(self, source: Any) -> Any:
        """Return a user's test set as batches. This is called at the start of each of the trainer's runs."""
        return source

    def prepare_memory(self, source: Any) -> Any:
        """Return one task's memory as batches that are ready for the model."""
        return source

    def log(self, values: dict[str, float]) -> None:
        """Send the values of the latest evaluation to the trainer's logs."""
