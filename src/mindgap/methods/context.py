"""What parts are told: a `Context` once, and a `Batch` at every update."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.data.examples import Examples
from mindgap.data.timeline import Position
from mindgap.methods.memory import Memory, Order
from mindgap.support.randomness import generator


class Batch(NamedTuple):
    inputs: Tensor  # (N, ...) floats
    labels: Tensor  # (N,)
    replayed: Tensor  # (N,) whether each row comes from the memory
    rows: np.ndarray  # (N,) numbers of the rows in `Context.train`
    position: Position
    step: int  # updates finished before this one, over all tasks
    tasks: Tensor  # (N,) the task of each row, from 1

    @property
    def incoming(self) -> "Batch":
        """The same without its replayed rows, which come last."""
        count = int((~self.replayed).sum())
        return Batch._make(own[:count] if isinstance(own, Tensor | np.ndarray) else own for own in self)


@dataclass(frozen=True)
class Context:
    train: Examples
    order: Order
    memory: Memory
    classes: int
    class_incremental: bool
    replay_size: int
    augment: bool = False

    def batch(self, incoming: np.ndarray, replayed: np.ndarray, step: int, rng: np.random.Generator | None) -> Batch:
        """Without `rng`, no row is augmented. Incoming rows come first, so their draws do not depend on the others."""
        rows, timeline = np.concatenate([incoming, replayed]), self.order.timeline
        inputs, labels = self.train.fetch(rows, rng.random((len(rows), 3)) if rng and self.augment else None)
        is_replayed = torch.arange(len(rows), device=labels.device) >= len(incoming)
        tasks = torch.from_numpy(self.train.tasks_of(rows)).to(labels.device)
        return Batch(inputs, labels, is_replayed, rows, timeline.before(min(step, timeline.total - 1)), step, tasks)

    def training_batch(self, incoming: np.ndarray, replayed: np.ndarray, step: int) -> Batch:
        rng = generator(self.order.seed, "augment", step) if self.augment else None
        return self.batch(incoming, replayed, step, rng)

    def earlier(self, step: int) -> np.ndarray:
        """The memory's rows from tasks before that of the update which follows `step`."""
        stored = self.memory.rows(step)
        return stored[stored < self.train.bounds[self.order.timeline.before(step).task - 1]]


class Component(nn.Module):
    """A module that fills one of a strategy's slots. Its attributes are checkpointed with the run."""

    def setup(self, context: Context) -> None:
        """Called once before training, and before a checkpoint is loaded."""

    def logged(self) -> dict[str, float]:
        """Values of the latest update, to record at each evaluation."""
        return {}


class GradientTransform(Component):
    """Changes the gradients between `backward` and the optimizer's step. This base class leaves them alone."""

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Called once, after `setup`, when the optimizer exists."""

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """Called at every update, when the parameters hold the batch's gradients."""
