"""Keeping what `update` and `check` will need of a run."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mindgap.config.settings import Settings
from mindgap.data.examples import Examples
from mindgap.data.pixels import to_bytes
from mindgap.data.tasks import TaskSequence
from mindgap.methods.memory import evenly, room_for
from mindgap.store.kept import RowList
from mindgap.store.migrations import FORMAT
from mindgap.store.record import Record
from mindgap.store.tensors import save_tensors
from mindgap.training.callbacks.base import StepCallback

CHUNK_ROWS = 256


class SnapshotCallback(StepCallback):
    """Copies the served weights just before the last task, and where an earlier task then falls the furthest."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.state: dict[str, Any] = {}

    def observe(self, step: int) -> None:
        history, start = self.record.history, self.timeline.starts[-1]
        if not history or history[-1].step != step or step < start or start == self.timeline.total:
            return
        tasks, served = len(self.timeline.steps), self.record.readouts[0]
        latest = (row for row in history[-tasks * len(self.record.readouts) :] if row.step == step)
        now = [row.correct / row.total for row in latest if row.readout == served and row.eval_task < tasks]
        if step == start:
            self.state = {"before": self._weights(), "levels": now, "deepest": 0.0}
        elif self.state and (drop := float(np.subtract(self.state["levels"], now).max())) > self.state["deepest"]:
            self.state |= {"lowest": self._weights(), "lowest_step": step, "deepest": drop}

    def _weights(self) -> dict[str, Tensor]:
        averaged = self.strategy.readouts[self.record.readouts[0]].averaged
        network: Any = self.strategy.averaged if averaged else self.strategy.model
        return {name: value.to("cpu", copy=True) for name, value in network.settled_state().items()}

    def write_weights(self, path: Path) -> None:
        if weights := {key: value for key, value in self.state.items() if key not in ("levels", "deepest")}:
            save_tensors(path, {"format": FORMAT, **weights})

    @property
    def state_key(self) -> str:
        return "Keeper"  # Stored checkpoints hold this callback's state under this name.

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict


def rows_to_keep(sequence: TaskSequence, settings: Settings) -> dict[str, tuple[RowList, Iterable[np.ndarray]]]:
    """All test rows, and a memory with equal room for each class of each task."""
    train, test, dtype = Examples(sequence, "train"), Examples(sequence, "test"), sequence.dataset.inputs.dtype
    labels = train.labels.numpy()
    memory = evenly(
        train.tasks_of(np.arange(len(labels))), labels, room_for(labels, settings.memory_size), settings.seed
    )
    chosen = {"test": (test, np.arange(test.bounds[-1])), "memory": (train, memory)}
    return {side: (_index(*own), _inputs(*own, dtype)) for side, own in chosen.items()}


def _index(examples: Examples, rows: np.ndarray) -> RowList:
    names, labels = examples.names(), examples.labels.cpu().numpy()
    return RowList(examples.tasks_of(rows).tolist(), labels[rows].tolist(), [names[row] for row in rows])


def _inputs(examples: Examples, rows: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
    yield np.empty((0, *examples.shape), dtype)
    for start in range(0, len(rows), CHUNK_ROWS):
        inputs = examples.fetch(rows[start : start + CHUNK_ROWS])[0].cpu()
        yield (to_bytes(inputs) if dtype == np.uint8 else inputs).numpy()
