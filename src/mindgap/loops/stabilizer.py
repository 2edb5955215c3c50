"""Closing the gap in someone else's training loop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.loops.arguments import positive
from mindgap.loops.distributed import from_all, from_first, portable, process_count, refuse_unknown_sharding
from mindgap.loops.ema import ServedCopy, require_own_weights, samples_of
from mindgap.loops.evaluation.batches import Source, batches_of, unwrapped
from mindgap.loops.evaluation.label_alignment import (
    LabelAlignment,
    NotClasses,
    alike,
    find_pairing,
    is_language_model,
    scores_of,
    shaped_like,
)
from mindgap.loops.evaluation.precision import in_32_bits
from mindgap.loops.evaluation.test_sets import CHUNK_TOKENS, row_keys
from mindgap.loops.recipes import recipe_for
from mindgap.loops.replay_buffer import PASS_TOKENS, ReplayBuffer
from mindgap.methods.averaging import decay_for, tensors_of
from mindgap.methods.calls import IGNORED, ModelBatch, device_of, eager_eval_mode, innermost, overflowed
from mindgap.methods.protect.protections import ALL, Protections, thaw_statistics
from mindgap.methods.protect.protector import Protector, ProtectorState
from mindgap.methods.steps import StepHooks
from mindgap.models.shards import overwrite
from mindgap.store.migrations import FORMAT, upgrade_stabilizer
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.training.random_state import leaving_randomness_alone

REPLAY_ROWS, MAX_REPLAY_ROWS = 16, 64
MAX_UNSEEN_CHANGES = 8  # a few are legitimate, as in sharpness-aware training
ATTACHED = "_mindgap_stabilizer"


class StabilizerState(TypedDict):
    format: int
    recipe: str
    pairing: dict[str, Any] | None
    memory: list[tuple[Any, ...]]
    elastic: bool
    protector: ProtectorState
    served: dict[str, Tensor]
    decay: float | None
    replay_size: int
    draws: int


class _SharedProtector(Protector):
    def agree(self, measured: float) -> float:
        return from_first(measured)

    def probe_scores(self, probe: ModelBatch) -> tuple[Tensor, Tensor]:
        return in_32_bits(lambda: self.scoring(self.model, probe), device_of(self.model))


class Stabilizer:
    """Keeps a deployed model's answers on earlier data while it learns a new task.

    Call `start_task` before each task, add `replay_loss()` to the loss, and predict with `served`. The rest happens
    inside `optimizer.step()`.

    Args:
        loss: a function of (outputs, targets) that gives their mean loss, where the targets are no class numbers.
        replay_size: rows of the memory in one `replay_loss()`. By default as many as the memory's first batch has,
            up to 64 rows or 2,048 tokens; or 16, if it comes as whole tensors.
        average: whether `served` averages the weights. By default it does, except for a language model.
        seed: of the draws from the memory. No global random stream is used.
        protections: `frozen_statistics`, `distillation`, `rank`, `omega`, `gain`, `new_class_gain` and `max_move`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        replay_size: int | None = None,
        average: bool | None = None,
        seed: int = 0,
        **protections: Any,
    ) -> None:
        if unknown := protections.keys() - asdict(ALL).keys():
            raise UserError(f"{min(unknown)}: a Stabilizer has no such setting. It has {', '.join(asdict(ALL))}.")
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise UserError(f"loss={loss!r}: must be a function of (outputs, targets), such as F.mse_loss.")
        refuse_unknown_sharding(model)
        self._model, self._optimizer, self._seed = unwrapped(model), innermost(optimizer), int(seed)
        self._loss, self._asked, self._asked_average = loss, protections, average
        self._asked_size = None if replay_size is None else positive("replay_size", replay_size)
        chosen = replace(ALL, **protections)
        self._check_optimizer(chosen)
        if earlier := attached_to(self._optimizer):  # two would each change every update
            earlier.remove()
        vars(self._optimizer)[ATTACHED] = self
        self._pairing, self._recipe = LabelAlignment(), "classes"
        self._protector = _SharedProtector(self._model, self._optimizer, chosen, self._scoring)
        self._unseen_changes: set[float] = set()
        self._average = ServedCopy(self._model)
        self._memory, self._replay_size, self._draws = ReplayBuffer(), 0, 0
        self.decay: float | None = None  # of the average, once a task has begun
        self._hook = StepHooks(self._optimizer, before=self._before_step, after=self._after_step)

    def __deepcopy__(self, memo: dict) -> "Stabilizer":
        """A model may hold its Stabilizer, and `served` is a copy of that model."""
        return self

    @property
    def served(self) -> nn.Module:
        """The module to predict with: an average of the model's recent weights, in eval mode."""
        self._average.catch_up()
        return self._average.module

    def start_task(self, memory: Source | None, *, steps: int) -> None:
        """Begin a task of `steps` optimizer steps.

        `memory` holds labelled rows of all earlier tasks: batches, or a tuple or mapping of tensors. It is read once
        and kept. With None, as in a first task, there is nothing to protect, and only the average is kept."""
        decay = decay_for(positive("steps", steps))
        self._check_optimizer(self._protector.protections)
        self._average.catch_up()
        with leaving_randomness_alone(memory):
            batches = [] if memory is None else self._read(memory)
            if batches:
                self._choose_recipe(batches)
            averages = self._recipe != "language" if self._asked_average is None else self._asked_average
            if averages != self._average.averages:
                self._average.restart(averages)
            thaw_statistics(self._average.module)
            if batches:
                first = next(batches[0].cut(REPLAY_ROWS, PASS_TOKENS)).to(device_of(self._model))
                require_own_weights(self._model, partial(self._pairing.call, batch=first))
                if averages:
                    self._average.verify(lambda model: scores_of(self._pairing.call(model, first)))
            pad_token = getattr(getattr(self._model, "config", None), "pad_token_id", None) or 0
            rehearsal = ReplayBuffer.of(batches, pad_token, self._agree, generator(self._seed, "memory"))
            size = self._asked_size or (len(next(batches[0].cut(MAX_REPLAY_ROWS, CHUNK_TOKENS))) if batches else 0)
            self._protector.start_task(
                rehearsal.in_order(max(size, 8)), len(rehearsal), self._model, weights=self._average.weights()
            )
        if process_count() > 1:
            self._protector.load_state_dict(from_first(self._protector.state_dict()))
        self._memory, self._replay_size, self.decay = rehearsal, size, decay

    def replay_loss(self) -> Tensor:
        """The mean loss on rows drawn from the memory, plus distillation. It is 0 without a memory."""
        self._require_task()
        device = device_of(self._model)
        if not self._memory:
            return torch.zeros((), device=device)
        self._refuse_another_optimizer()
        self._draws += 1
        drawn = list(self._memory.draw(self._replay_size, generator(self._seed, "replay", self._draws)))
        with _without_dropout(self._model, self._recipe == "language"):
            parts = [self._fit(batch.to(device)) for batch, _ in drawn]
        scores, rows = torch.cat([own for own, _ in parts]), [row for _, own in drawn for row in own]
        return sum(fit for _, fit in parts) / max(1, len(scores)) + self._protector.distillation(scores, rows)

    def load_served(self) -> None:
        """Put the served weights into the model, so that whatever saves the model saves those."""
        load_weights(self._model, self._average.weights())

    def live_weights(self) -> dict[str, Tensor]:
        """Copies of those that `load_served` would replace."""
        own = tensors_of(self._model)
        live = portable({name: own[name].detach() for name in self._average.weights() if name in own})
        return {name: tensor.clone() for name, tensor in live.items()}

    def state_dict(self) -> StabilizerState:
        """All that is needed to go on in the middle of a task, the memory included."""
        return {
            "format": FORMAT,
            "recipe": self._recipe,
            "pairing": asdict(self._pairing),
            "memory": [shelf.fields() for shelf in self._memory.shelves],
            "elastic": self._memory.elastic,
            "protector": self._protector.state_dict(),
            "served": portable(self._average.state_dict()),
            "decay": self.decay,
            "replay_size": self._replay_size,
            "draws": self._draws,
        }

    def load_state_dict(self, state: StabilizerState) -> None:
        """In place of `start_task`, and after the model has been loaded."""
        state = upgrade_stabilizer(state)
        if state["memory"] and (state["recipe"] == "values") != (self._loss is not None):
            raise UserError("This state was saved with another `loss`. Give the Stabilizer the same.")
        self._average.load_state_dict(state["served"])
        shelves = [ModelBatch(*shelf).to(torch.device("cpu")) for shelf in state["memory"]]
        self._memory = ReplayBuffer(shelves, state["elastic"])
        saved = state["pairing"]
        self._pairing = LabelAlignment(**saved) if saved else find_pairing(self._model, self._memory.in_order(8))
        self._use(state["recipe"])
        self._protector.load_state_dict(state["protector"])
        self.decay, self._replay_size, self._draws = state["decay"], state["replay_size"], state["draws"]

    def remove(self) -> None:
        """Detach from the optimizer, and let BatchNorm's statistics move again."""
        if attached_to(self._optimizer) is self:
            del vars(self._optimizer)[ATTACHED]
            self._hook.remove()
            self._protector.remove()
            self._average.release()

    def _read(self, memory: Source) -> list[ModelBatch]:
        own = [batch.to(torch.device("cpu")) for batch in batches_of(memory, self._model, rows=REPLAY_ROWS)]
        # Every process has to hold the same rows. Where each was given its share, they are pooled.
        distinct = {_fingerprint(each): each for each in reversed(from_all(own))} if process_count() > 1 else {0: own}
        batches = list(chain.from_iterable(reversed(distinct.values())))
        if not any((batch.labels != IGNORED).any() for batch in batches if batch.labels is not None):
            raise UserError(
                "The memory has no labelled row, so nothing would be protected. Give None for a first task."
            )
        return batches

    def _choose_recipe(self, batches: list[ModelBatch]) -> None:
        pieces = [piece for batch in batches for piece in batch.cut(2, PASS_TOKENS)]
        self._pairing = find_pairing(self._model, pieces)
        if self._loss:
            return self._use("values")
        with eager_eval_mode(self._model):
            scores, _ = self._scoring(self._model, pieces[0].to(device_of(self._model)))
        self._use("language" if is_language_model(self._model, scores) else "classes")

    def _use(self, recipe: str) -> None:
        self._recipe, (self._protector.kind, protections) = recipe, recipe_for(recipe, self._model)
        self._protector.protections = replace(protections, **self._asked)

    def _scoring(self, model: nn.Module, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        if self._loss:
            outputs = scores_of(self._pairing.call(model, batch)).reshape(len(batch), 1, -1)
            return outputs, outputs.new_zeros(len(batch), 1, dtype=torch.long)
        try:
            return self._pairing.scoring(model, batch)
        except NotClasses as error:
            raise UserError(
                f"{error} For other targets, give the Stabilizer a loss, such as loss=F.mse_loss."
            ) from None

    def _fit(self, batch: ModelBatch) -> tuple[Tensor, Tensor]:
        """The (M, outputs) scores of the rows or tokens that count, and the sum of their losses."""
        if self._loss:
            assert batch.labels is not None
            outputs = scores_of(self._pairing.call(self._model, batch)).float()
            fit = self._loss(shaped_like(batch.labels, outputs), batch.labels).mean()
            return outputs.reshape(len(batch), -1), fit * len(batch)
        scores, labels = self._scoring(self._model, batch)
        scores, labels = scores[labels != IGNORED].float(), labels[labels != IGNORED]
        # Its own samples teach a model nothing that its distribution does not, and it would learn them by heart.
        return scores, scores.new_zeros(()) if batch.sampled else F.cross_entropy(scores, labels, reduction="sum")

    def _agree(self, one: ModelBatch, other: ModelBatch, order: Tensor) -> bool:
        device, outputs = device_of(self._model), []
        for batch, rows in ((one, order), (other, slice(None))):
            with eager_eval_mode(self._model):
                scores, labels = self._protector.probe_scores(batch.to(device))
            outputs.append(scores[rows][labels[rows] != IGNORED])
        return from_first(alike(outputs[0], outputs[1], self._model))

    def _check_optimizer(self, chosen: Protections) -> None:
        trained = {id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]}
        if not any(id(parameter) in trained for parameter in self._model.parameters()):
            raise UserError("The optimizer trains none of this model's parameters. Give the one that does.")
        if callable(getattr(self._optimizer, "eval", None)) and (chosen.rank or chosen.max_move):
            raise UserError(
                "A schedule-free optimizer keeps weights of its own, and would undo the damping. "
                "Use another optimizer, or set rank=0 and max_move=0."
            )

    def _refuse_another_optimizer(self) -> None:
        trained = (parameter for parameter in self._model.parameters() if parameter.requires_grad)
        # The first call after a step does not wait for the device.
        self._unseen_changes.add(float(samples_of(trained).sum().nan_to_num()) if self._unseen_changes else 0.0)
        if len(self._unseen_changes) == MAX_UNSEEN_CHANGES:
            raise UserError(
                "The weights keep changing, but the Stabilizer's optimizer takes no step, so nothing is protected. "
                "With a new optimizer, make a new Stabilizer."
            )

    def _require_task(self) -> None:
        if self.decay is None:
            raise UserError("No task has begun. Call start_task(memory, steps=...) first, with None in a first task.")

    def _before_step(self) -> None:
        self._average.catch_up(in_step=True)

    def _after_step(self) -> None:
        self._unseen_changes.clear()
        # Only now, since a closure runs within the step. One without gradients may only set up the optimizer's state.
        if (self.decay is None or (self._memory and not self._draws)) and _has_gradients(self._model):
            self._require_task()
            raise UserError("The memory is not replayed, so the model would forget. Add replay_loss() to your loss.")
        if not overflowed(self._optimizer):
            self._average.update(self.decay or 0.0)


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = tensors_of(model)
    for name in (name for name in weights if name in own and own[name].shape == weights[name].shape):
        overwrite(own[name], weights[name])


def attached_to(optimizer: Optimizer) -> Stabilizer | None:
    return vars(innermost(optimizer)).get(ATTACHED)


def _has_gradients(model: nn.Module) -> bool:
    return any(weight.grad is not None and weight.grad.norm() != 0 for weight in model.parameters())


def _fingerprint(batches: list[ModelBatch]) -> int:
    return hash(tuple(sorted(key for batch in batches for key in row_keys(batch).tolist())))


@contextmanager
def _without_dropout(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Only flags are set. A model without dropout keeps its mode, and with that its activation checkpointing."""
    drops = wanted and any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    # cuDNN's recurrent layers have no backward pass in eval mode.
    switched = [m for m in model.modules() if m.training and not isinstance(m, nn.RNNBase)] if drops else []
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
