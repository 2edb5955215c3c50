"""Closing the gap in someone else's training loop."""

import warnings
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.loops.batches import Source, batches_of, unwrapped
from mindgap.loops.outputs import scores_and_labels, scores_by_row
from mindgap.loops.rehearsal import Rehearsal
from mindgap.loops.served import ServedCopy
from mindgap.methods.averaging import decay_for
from mindgap.methods.calls import ModelBatch, device_of, innermost, overflowed
from mindgap.methods.protect.protections import ALL, thaw_statistics
from mindgap.methods.protect.protector import Protector, ProtectorState
from mindgap.methods.steps import StepHooks
from mindgap.store.migrations import FORMAT, check_format
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

REPLAY_ROWS, MAX_REPLAY_ROWS = 16, 64
MAX_UNSEEN_CHANGES = 8  # a few are legitimate, as in sharpness-aware training
ATTACHED = "_mindgap_stabilizer"


class StabilizerState(TypedDict):
    format: int
    memory: list[tuple[Any, ...]]
    protector: ProtectorState
    served: dict[str, Tensor]
    decay: float | None
    replay_size: int
    draws: int


class Stabilizer:
    """Keeps a deployed model's answers on earlier data while it learns a new task.

    Call `start_task` before each task, add `replay_loss()` to the loss, and predict with `served`. The rest happens
    inside `optimizer.step()`.

    Args:
        replay_size: rows of the memory in one `replay_loss()`. By default as many as the memory's first batch has,
            up to 64; or 16, if it comes as whole tensors.
        seed: of the draws from the memory. No global random stream is used.
        protections: `frozen_statistics`, `distillation`, `rank`, `omega`, `gain`, `new_class_gain` and `max_move`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        replay_size: int | None = None,
        seed: int = 0,
        **protections: Any,
    ) -> None:
        if unknown := protections.keys() - asdict(ALL).keys():
            raise UserError(f"{min(unknown)}: a Stabilizer has no such setting. It has {', '.join(asdict(ALL))}.")
        self._model, self._optimizer, self._seed = unwrapped(model), innermost(optimizer), int(seed)
        self._asked_size = None if replay_size is None else _count("replay_size", replay_size)
        self._check_optimizer()
        chosen = replace(ALL, **protections)
        if earlier := vars(self._optimizer).get(ATTACHED):  # two would each change every update
            earlier.remove()
        vars(self._optimizer)[ATTACHED] = self
        self._protector = Protector(self._model, self._optimizer, chosen, scores_by_row)
        self._unseen_changes: set[int] = set()
        self._average = ServedCopy(self._model)
        self._memory, self._replay_size, self._draws = Rehearsal(), 0, 0
        self._decay: float | None = None
        self._hook = StepHooks(self._optimizer, after=self._after_step)

    @property
    def served(self) -> nn.Module:
        """The module to predict with: an average of the model's recent weights, in eval mode."""
        return self._average.module

    def start_task(self, memory: Source | None, *, steps: int) -> None:
        """Begin a task of `steps` optimizer steps.

        `memory` holds labelled rows of all earlier tasks: batches, or a tuple or mapping of tensors. It is read once
        and kept. With None, as in a first task, there is nothing to protect, and only the average is kept."""
        decay = decay_for(_count("steps", steps))
        self._check_optimizer()
        with torch.random.fork_rng(devices=[]):  # a DataLoader draws a seed
            given = [] if memory is None else batches_of(memory, self._model, rows=REPLAY_ROWS)
            batches = [batch.to(torch.device("cpu")) for batch in given]
        pad_token = getattr(getattr(self._model, "config", None), "pad_token_id", None) or 0
        rehearsal = Rehearsal.of(batches, pad_token, generator(self._seed, "memory"))
        size = self._asked_size or min(len(batches[0]) if batches else 0, MAX_REPLAY_ROWS)
        self._average.catch_up(always=self._decay is None)
        thaw_statistics(self.served)
        self._protector.start_task(rehearsal.in_order(max(size, 8)), len(rehearsal), self.served.eval())
        self._memory, self._replay_size, self._decay = rehearsal, size, decay

    def replay_loss(self) -> Tensor:
        """Cross-entropy and distillation on rows drawn from the memory, as a mean. It is 0 without a memory."""
        device = device_of(self._model)
        if not self._memory:
            return torch.zeros((), device=device)
        self._notice_another_optimizer()
        self._draws += 1
        drawn = list(self._memory.draw(self._replay_size, generator(self._seed, "replay", self._draws)))
        pairs = [scores_and_labels(self._model, batch.to(device)) for batch, _ in drawn]
        scores, labels = (torch.cat(column) for column in zip(*pairs, strict=True))
        scores, rows = scores.float(), [row for _, own in drawn for row in own]
        entropy = F.cross_entropy(scores, labels, reduction="sum") / max(1, len(labels))
        return entropy + self._protector.distillation(scores, rows)

    def state_dict(self) -> StabilizerState:
        """All that is needed to go on in the middle of a task, the memory included."""
        return {
            "format": FORMAT,
            "memory": [(shelf.args, dict(shelf.kwargs), shelf.labels) for shelf in self._memory.shelves],
            "protector": self._protector.state_dict(),
            "served": self._average.state_dict(),
            "decay": self._decay,
            "replay_size": self._replay_size,
            "draws": self._draws,
        }

    def load_state_dict(self, state: StabilizerState) -> None:
        """In place of `start_task`, and after the model has been loaded."""
        check_format(state, "The stabilizer's state")  # type: ignore[arg-type]
        shapes = [{name: own.shape for name, own in side.items()} for side in (state["served"], self._served_now())]
        if shapes[0] != shapes[1]:
            raise UserError("This state is of a model with other trainable weights. Build the model as it was saved.")
        self._average.load_state_dict(state["served"])
        self._protector.load_state_dict(state["protector"])
        self._memory = Rehearsal([ModelBatch(*shelf).to(torch.device("cpu")) for shelf in state["memory"]])
        self._decay, self._replay_size, self._draws = state["decay"], state["replay_size"], state["draws"]

    def remove(self) -> None:
        """Detach from the optimizer, and let BatchNorm's statistics move again."""
        if vars(self._optimizer).get(ATTACHED) is self:
            del vars(self._optimizer)[ATTACHED]
            self._hook.remove()
            self._protector.remove()

    def _served_now(self) -> dict[str, Tensor]:
        self._average.catch_up()
        return self._average.state_dict()

    def _check_optimizer(self) -> None:
        trained = {id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]}
        if not any(id(parameter) in trained for parameter in self._model.parameters()):
            raise UserError("The optimizer trains none of this model's parameters. Give the one that does.")

    def _notice_another_optimizer(self) -> None:
        self._unseen_changes.add(sum(parameter._version for parameter in self._model.parameters()))
        if len(self._unseen_changes) == MAX_UNSEEN_CHANGES:
            warnings.warn(
                "The weights keep changing, but the Stabilizer's optimizer takes no step, so `served` does not learn. "
                "With a new optimizer, make a new Stabilizer.",
                stacklevel=3,
            )

    def _after_step(self) -> None:
        self._unseen_changes.clear()
        if not overflowed(self._optimizer):
            self._average.update(self._decay or 0.0)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{name}={value}: must be a whole number ≥ 1.")
    return int(value)
