"""The two contracts for plugins that stack: a `Part` of a method, and a `Probe` that only looks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.methods.context import Batch, Context
from mindgap.methods.losses import Loss, logit_scale
from mindgap.methods.streams import NO_ROWS
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import UserError


class Part:
    """Override any of the hooks. The attributes below exist from `setup` on, and your own are checkpointed."""

    model: Classifier
    optimizer: torch.optim.Optimizer
    context: Context
    criterion: Loss  # the run's own
    rng: np.random.Generator  # seeded, and this part's alone
    _kept: tuple[np.ndarray, Tensor] | None = None  # the memory's rows slot by slot, and what goes with each

    def __deepcopy__(self, memo: dict) -> "Part":
        """The model may hold one of its methods as a hook, and is copied."""
        return self

    def setup(self) -> None:
        """Once, before training and before a checkpoint is loaded."""

    def start_task(self, task: int) -> None:
        """Before the task's first update. Tasks count from 1."""

    def choose(self, batch: Batch) -> np.ndarray | None:
        """The numbers of the rows to replay, in place of the batch's."""
        return None

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """A term to add to the loss."""
        return None

    def gradients(self, batch: Batch) -> None:
        """When the parameters hold the batch's gradients, which it may change."""

    def remember(self, outputs: Tensor, batch: Batch) -> Tensor:
        """A value for each row of the batch. That of a row which enters the memory stays with it, for `recall`."""
        raise NotImplementedError

    def end_task(self, task: int) -> None:
        """After the task's last update. Tasks of 0 steps end just before the run's first one."""

    def logged(self) -> dict[str, float]:
        """Values of the latest update, to record at each evaluation."""
        return {}

    def replay(self, rows: np.ndarray, step: int, count: int | None = None) -> Batch:
        """These rows, or `count` drawn from them, as replayed rows: on the device, and augmented as in training."""
        return self.context.batch(
            NO_ROWS, rows if count is None else self.rng.permutation(rows)[:count], step, self.rng
        )

    def logits(self, outputs: Tensor) -> Tensor:
        """The outputs in fp32, and scaled if they are the cosines of a cosine head."""
        return logit_scale(self.criterion) * outputs.float()

    def row_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Each row's cross-entropy."""
        return F.cross_entropy(self.logits(outputs), batch.labels, reduction="none")

    def recall(self, rows: np.ndarray) -> Tensor:
        """What `remember` gave for these rows of the memory."""
        held, values = self._kept or (NO_ROWS, torch.empty(0))
        if not np.isin(rows, held).all():
            raise KeyError(f"{type(self).__name__}.recall: it has kept nothing for row {np.setdiff1d(rows, held)[0]}.")
        return values[torch.from_numpy(_places(rows, held)).to(values.device)]


class Probe:
    """`measure` is called at every look, in eval mode and without gradients. It must not write to the weights."""

    model: Classifier  # the live network
    context: Context

    def measure(self, step: int) -> Mapping[str, float]:
        """Numbers by name, after `step` updates."""
        raise NotImplementedError


def numbers_by_name(values: Any, source: str) -> dict[str, float]:
    try:
        return {str(name): float(own.detach() if isinstance(own, Tensor) else own) for name, own in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(f"{source} has to return a dict with one number for each name.") from None


def follow_memory(part: Part, step: int, outputs: Tensor | None = None, batch: Batch | None = None) -> None:
    """Make what `part` keeps match the memory after `step` updates, of which the last had this `batch`."""
    if type(part).remember is Part.remember:
        return
    context, (held, values) = part.context, part._kept or (NO_ROWS, None)
    stored = context.memory.rows(step)
    slots = np.flatnonzero(stored != np.pad(held, (0, len(stored) - len(held)), constant_values=-1))
    found: list[tuple[np.ndarray, Tensor]] = []
    if batch is not None and outputs is not None and (in_batch := np.isin(stored[slots], batch.rows)).any():
        with torch.no_grad():
            own = _remembered(part, outputs.detach(), batch)
        places = torch.from_numpy(_places(stored[slots[in_batch]], batch.rows))
        found.append((slots[in_batch], own[places.to(own.device)]))
        slots = slots[~in_batch]
    if len(slots):  # they enter at the start or at a task's end, so the model is run for them
        with eval_mode(part.model):
            for chunk in context.train.split(slots):
                entering = context.batch(stored[chunk], NO_ROWS, step, None)
                found.append((chunk, _remembered(part, part.model(entering.inputs), entering)))
    for chunk, own in found:
        if values is None:
            dtype = torch.promote_types(own.dtype, torch.float32) if own.is_floating_point() else own.dtype
            values = own.new_zeros((min(context.memory.size, len(context.train.labels)), *own.shape[1:]), dtype=dtype)
        values[torch.from_numpy(chunk).to(values.device)] = own.to(values.dtype)
        part._kept = stored, values


def _remembered(part: Part, outputs: Tensor, batch: Batch) -> Tensor:
    values = part.remember(outputs, batch)
    if not isinstance(values, Tensor) or values.shape[:1] != (len(batch.rows),):
        raise UserError(f"{type(part).__name__}.remember has to return a tensor with a value for each of the rows.")
    return values


def _places(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    order = np.argsort(among, kind="stable")
    return order[np.searchsorted(among, rows, sorter=order)]
