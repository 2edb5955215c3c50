"""What parts are told: a `Context` once, and a `Batch` at every update."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.data.examples import Examples
from mindgap.data.timeline import Position
from mindgap.methods.memory import Memory, Order


class Batch(NamedTuple):
    inputs: Tensor  # (N, ...) floats
    labels: Tensor  # (N,)
    replayed: Tensor  # (N,) whether each row comes from the memory
    rows: np.ndarray  # (N,) numbers of the rows in `Context.train`
    position: Position
    step: int  # updates finished before this one, over all tasks


@dataclass(frozen=True)
class Context:
    train: Examples
    order: Order
    memory: Memory
    classes: int
    class_incremental: bool
    replay_size: int


class Part(nn.Module):
    """A module whose buffers are checkpointed with the run."""

    def setup(self, context: Context) -> None:
        """Called once before training, and before a checkpoint is loaded."""

    def logged(self) -> dict[str, float]:
        """Values of the latest update, to record at each evaluation."""
        return {}


class GradientTransform(Part):
    """Changes the gradients between `backward` and the optimizer's step. This base class leaves them alone."""

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Called once, after `setup`, when the optimizer exists."""

    def forward(self, model: nn.Module, batch: Batch) -> None:
        """Called at every update, when the parameters hold the batch's gradients."""
