"""Closing the stability gap in a user's own training loop."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.loops.arguments import require_positive_int
from mindgap.loops.distributed import (
    broadcast_from_first,
    gather_shards,
    process_count,
    require_same_weights_in_all_processes,
    require_supported_sharding,
)
from mindgap.loops.dropout import DropoutSwitch
from mindgap.loops.ema import ServedCopy
from mindgap.loops.evaluation.batches import BatchSource, unwrap_model
from mindgap.loops.evaluation.label_alignment import LabelAlignment, find_label_alignment
from mindgap.loops.evaluation.precision import run_in_32_bits
from mindgap.loops.memory_scorer import MemoryScorer
from mindgap.loops.optimizer_checks import OtherOptimizerDetector, require_usable_optimizer
from mindgap.loops.recipes import CLASSIFIER, CUSTOM_LOSS, LANGUAGE_MODEL, recipe_for
from mindgap.loops.replay_buffer import MEMORY_CHUNK_SIZE, MEMORY_CHUNK_TOKENS, ReplayBuffer, read_memory_batches
from mindgap.loops.weight_checks import require_own_weights
from mindgap.methods.averaging import decay_for_task_length, parameters_and_buffers
from mindgap.methods.calls import ModelBatch, device_of, step_overflowed, unwrap_optimizer
from mindgap.methods.protect.protections import CLASSIFIER_PROTECTIONS, thaw_statistics
from mindgap.methods.protect.protector import Protector, ProtectorState
from mindgap.methods.steps import StepHooks
from mindgap.models.shards import overwrite
from mindgap.store.migrations import FORMAT, upgrade_stabilizer
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.training.random_state import preserve_random_state

# The default `replay_size` is the size of the memory's first batch, within these limits.
MAX_REPLAY_EXAMPLES = 64
MAX_REPLAY_TOKENS = 2048
MIN_READING_BATCH_SIZE = 8  # for passes over the whole memory, which need no gradients
WEIGHT_CHECK_INTERVAL = 50  # steps between two comparisons of the processes' weights, of which the first is at step 1
OPTIMIZER_ATTRIBUTE = "_mindgap_stabilizer"  # under this name, an optimizer holds the Stabilizer that is attached to it


class StabilizerState(TypedDict):
    """What `Stabilizer.state_dict` returns. The keys are part of the stored format."""

    format: int
    recipe: str  # the kind of model
    pairing: dict[str, Any] | None  # the fields of the LabelAlignment
    memory: list[tuple[Any, ...]]  # the fields of each bucket of the ReplayBuffer
    elastic: bool  # whether the ReplayBuffer is paddable
    protector: ProtectorState
    served: dict[str, Tensor]  # the averaged weights
    decay: float | None
    replay_size: int
    draws: int  # the number of draws from the memory so far


class Stabilizer:
    """Keeps a trained model's predictions on earlier data stable while your own loop teaches it a new task.

    Call `start_task` before each task, add `replay_loss()` to your loss, and predict with `served`. The rest happens
    inside `optimizer.step()`: LPR damps the update, a limit shortens it if it moves the outputs too far, and the
    average of the weights is updated. Start with the learning rate that you would use without a Stabilizer.

    The protections from `frozen_statistics` to `max_move` have defaults that depend on the kind of model, which the
    Stabilizer detects from the memory. Leave them at None to get those. It needs room for one copy of the trainable
    weights for the average, and for a second during `optimizer.step()`. Under DDP or FSDP2, create it in every process
    and make the same calls in each.

    Args:
        model: The model to train. It returns a tensor of scores or an object with `.logits`. It may be compiled.
        optimizer: The `torch.optim` optimizer that trains it, also inside accelerate's or Lightning's wrapper. A new
            optimizer needs a new Stabilizer. Any earlier Stabilizer on this optimizer is removed.
        loss: A function of `(outputs, targets)` that returns their mean loss, such as `F.mse_loss`. It replaces the
            cross-entropy, for targets that are not class numbers.
        replay_size: The number of examples in one `replay_loss()`. The default is the size of the memory's first
            batch, up to 64 examples or 2,048 tokens, or 16 if the memory comes as whole tensors. A batch whose examples
            cannot be separated is replayed whole.
        average: Whether `served` is a moving average of the weights, rather than sharing the live ones. The default is
            True, except for a language model.
        seed: Seeds the draws from the memory. No global random stream is used.
        frozen_statistics: Whether BatchNorm keeps the running statistics that it had before the task. The default is
            True. False learns a very different domain faster, with a larger accuracy drop on old ones.
        distillation: The weight of a loss that holds the outputs on the memory near those before the task. 0 turns it
            off. The default is 0.3 for a classifier, 1 for a language model, and 0 with a custom `loss`.
        rank: The number of input directions in which LPR damps each layer's update. 0 turns LPR off. The default is
            64, or 0 for a language model that trains only adapters such as LoRA's.
        omega: LPR's strength ω. The default is 1.
        gain: A factor on the updates of the layers that LPR damps. The default is 4, or 1 for a language model.
        new_class_gain: A further factor on the head's weights for classes that the memory lacks. The default is 8, or
            1 for a language model.
        max_move: The most that one update may move the outputs on the memory, as a share of their spread. 0 turns the
            limit off. The default is 0.05, or 0 for a language model.

    Attributes:
        decay: The decay of the moving average in the current task, or None before the first `start_task`.

    Raises:
        UserError: If an argument is invalid, the optimizer does not train this model or is schedule-free, or the model
            is sharded by anything but FSDP2.

    Example:
        ```python
        import torch
        import torch.nn.functional as F

        import mindgap

        model = torch.nn.Linear(8, 3)  # stands in for your trained model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        memory = torch.randn(64, 8), torch.randint(3, (64,))  # examples of the earlier tasks
        new_batches = [(torch.randn(16, 8), torch.randint(3, (16,))) for _ in range(20)]

        stabilizer = mindgap.Stabilizer(model, optimizer)
        stabilizer.start_task(memory, steps=len(new_batches))
        for inputs, labels in new_batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels) + stabilizer.replay_loss()
            loss.backward()
            optimizer.step()
        predictions = stabilizer.served(torch.randn(5, 8)).argmax(dim=1)
        ```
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
        frozen_statistics: bool | None = None,
        distillation: float | None = None,
        rank: int | None = None,
        omega: float | None = None,
        gain: float | None = None,
        new_class_gain: float | None = None,
        max_move: float | None = None,
    ) -> None:
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise UserError(f"loss={loss!r}: must be a function of (outputs, targets), such as F.mse_loss.")
        require_supported_sharding(model)
        self._model = unwrap_model(model)
        self._optimizer = unwrap_optimizer(optimizer)
        self._seed = int(seed)
        self._requested_average = average
        self._requested_replay_size = None if replay_size is None else require_positive_int("replay_size", replay_size)
        requested: dict[str, Any] = {
            "frozen_statistics": frozen_statistics,
            "distillation": distillation,
            "rank": rank,
            "omega": omega,
            "gain": gain,
            "new_class_gain": new_class_gain,
            "max_move": max_move,
        }
        self._protection_overrides = {name: value for name, value in requested.items() if value is not None}
        # This is a classifier's recipe, until a memory shows otherwise.
        protections = replace(CLASSIFIER_PROTECTIONS, **self._protection_overrides)
        require_usable_optimizer(self._optimizer, self._model, protections)

        previous_stabilizer = attached_stabilizer(self._optimizer)
        if previous_stabilizer:  # otherwise both would change every update
            previous_stabilizer.remove()
        vars(self._optimizer)[OPTIMIZER_ATTRIBUTE] = self

        self.decay: float | None = None
        self._model_kind = CLASSIFIER
        self._memory = ReplayBuffer()
        self._replay_size = 0
        self._draw_count = 0
        self._step_count = 0
        self._dropout = DropoutSwitch(self._model)
        self._scorer = MemoryScorer(self._model, loss)
        self._other_optimizer = OtherOptimizerDetector(self._model)
        # The protector's hooks are registered first, so that the average gets the damped update.
        self._protector = _LoopProtector(self._model, self._optimizer, protections, self._scorer.scores_and_labels)
        self._served_copy = ServedCopy(self._model)
        self._step_hooks = StepHooks(self._optimizer, before=self._before_step, after=self._after_step)

    def __deepcopy__(self, memo: dict) -> "Stabilizer":
        """Return this same object. A model may hold its Stabilizer, and `served` is a deep copy of that model."""
        return self

    @property
    def served(self) -> nn.Module:
        """The module to predict with: a moving average of the model's recent weights, in eval mode.

        It is the same object throughout. A weight that you load, or train by other means, replaces its average. It
        shares frozen weights with the model, so copy it before you cast it or merge its adapters. Under FSDP2, or where
        a library has replaced the model's `forward`, each call swaps its weights into the model, so do not call it
        from another thread during training.
        """
        self._served_copy.catch_up()
        return self._served_copy.module

    def start_task(self, memory: BatchSource | None, *, steps: int) -> None:
        """Begin a task, and protect what the served model now predicts on the memory.

        If the task brings new classes, widen the head and add it to the optimizer first.

        Args:
            memory: A few hundred labelled examples of all earlier tasks: one batch of any length, a list of batches or
                a DataLoader. A batch is `(inputs, labels)`, `(*inputs, labels)` or a mapping with `labels`. The memory
                is read once and kept on the CPU, and those of several processes are pooled. With None, as in a first
                task, nothing is protected and only the average is kept.
            steps: The number of optimizer steps in the task. The average covers about the last twelfth of them.

        Raises:
            UserError: If the memory has no labelled example, or its batches or the model's outputs cannot be read.
        """
        decay = decay_for_task_length(require_positive_int("steps", steps))
        require_usable_optimizer(self._optimizer, self._model, self._protector.protections)
        self._served_copy.catch_up()
        with preserve_random_state(memory):
            batches = [] if memory is None else read_memory_batches(memory, self._model)
            if batches:
                self._use_recipe(self._scorer.inspect_model(batches))
            self._prepare_served_copy()
            if batches:
                self._verify_modules(batches[0])

            pad_token = getattr(getattr(self._model, "config", None), "pad_token_id", None) or 0
            shuffling = generator(self._seed, "memory")
            buffer = ReplayBuffer.from_batches(batches, pad_token, self._scorer.gives_same_outputs, shuffling)
            replay_size = self._requested_replay_size or _default_replay_size(batches)
            all_examples = buffer.batches_in_order(max(replay_size, MIN_READING_BATCH_SIZE))
            served_weights = self._served_copy.averaged_weights()
            self._protector.start_task(all_examples, len(buffer), self._model, weights=served_weights)
        if process_count() > 1:
            self._protector.load_state_dict(broadcast_from_first(self._protector.state_dict()))
        self._memory = buffer
        self._replay_size = replay_size
        self.decay = decay

    def replay_loss(self) -> Tensor:
        """Draw new examples from the memory, and return their loss for you to add to your own.

        With mixed precision, call it under autocast. With gradient accumulation, add it to each batch's loss and
        divide the sum as usual.

        Returns:
            A scalar: the mean loss on the drawn examples, plus distillation. It is 0 if there is no memory.

        Raises:
            UserError: If `start_task` has not been called, or another optimizer is training the model.
        """
        self._require_task()
        self._dropout.turn_on()  # A backward pass that raised may have left it off.
        if not self._memory:
            return torch.zeros((), device=device_of(self._model))
        self._other_optimizer.check()
        self._draw_count += 1
        if self._model_kind == LANGUAGE_MODEL:  # With dropout, distillation would mostly measure its noise.
            return self._dropout.loss_without_dropout(self._loss_on_drawn_examples)
        return self._loss_on_drawn_examples()

    def load_served(self) -> None:
        """Put the served weights into the model, so that whatever saves the model saves those."""
        load_matching_weights(self._model, self._served_copy.averaged_weights())

    def live_weights(self) -> dict[str, Tensor]:
        """Copy the model's tensors that `load_served` would overwrite, so that training can go on from them later.

        Returns:
            The copies by name. There are none if the weights are not averaged.
        """
        tensors = parameters_and_buffers(self._model)
        names = [name for name in self._served_copy.averaged_weights() if name in tensors]
        whole_tensors = gather_shards({name: tensors[name].detach() for name in names})
        return {name: tensor.clone() for name, tensor in whole_tensors.items()}

    def state_dict(self) -> StabilizerState:
        """Return all that is needed to resume in the middle of a task.

        Returns:
            A dict to save with your checkpoint. It includes the memory's examples and the averaged weights.
        """
        return {
            "format": FORMAT,
            "recipe": self._model_kind,
            "pairing": asdict(self._scorer.alignment),
            "memory": [bucket.fields() for bucket in self._memory.buckets],
            "elastic": self._memory.paddable,
            "protector": self._protector.state_dict(),
            "served": gather_shards(self._served_copy.state_dict()),
            "decay": self.decay,
            "replay_size": self._replay_size,
            "draws": self._draw_count,
        }

    def load_state_dict(self, state: StabilizerState) -> None:
        """Resume in the middle of a task. Load the model first, and do not call `start_task` for that task again.

        Args:
            state: What `state_dict` returned.

        Raises:
            UserError: If the state was saved with other trainable weights, or only one of the two has a `loss`.
        """
        state = upgrade_stabilizer(state)
        had_custom_loss = state["recipe"] == CUSTOM_LOSS
        if state["memory"] and had_custom_loss != (self._scorer.custom_loss is not None):
            raise UserError("This state was saved with another `loss`. Give the Stabilizer the same one.")
        self._served_copy.load_state_dict(state["served"])
        buckets = [ModelBatch(*fields).to(torch.device("cpu")) for fields in state["memory"]]
        self._memory = ReplayBuffer(buckets, paddable=state["elastic"])
        if state["pairing"]:
            self._scorer.alignment = LabelAlignment(**state["pairing"])
        else:  # an older format did not store it
            batches = self._memory.batches_in_order(MIN_READING_BATCH_SIZE)
            self._scorer.alignment = find_label_alignment(self._model, batches)
        self._use_recipe(state["recipe"])
        self._protector.load_state_dict(state["protector"])
        self.decay = state["decay"]
        self._replay_size = state["replay_size"]
        self._draw_count = state["draws"]

    def remove(self) -> None:
        """Detach from the optimizer, and let BatchNorm's statistics change again. `served` keeps its weights."""
        if attached_stabilizer(self._optimizer) is self:
            del vars(self._optimizer)[OPTIMIZER_ATTRIBUTE]
            self._step_hooks.remove()
            self._protector.remove()
            self._served_copy.release()

    def _loss_on_drawn_examples(self) -> Tensor:
        """Return the mean loss on the latest draw from the memory, plus distillation."""
        device = device_of(self._model)
        rng = generator(self._seed, "replay", self._draw_count)
        batch_scores = []
        summed_losses = []
        example_numbers = []
        for batch, numbers in self._memory.draw(self._replay_size, rng):
            scores, summed_loss = self._scorer.scores_and_summed_loss(batch.to(device))
            batch_scores.append(scores)
            summed_losses.append(summed_loss)
            example_numbers += numbers
        scores = torch.cat(batch_scores)
        mean_loss = sum(summed_losses) / max(1, len(scores))
        return mean_loss + self._protector.distillation_loss(scores, example_numbers)

    def _use_recipe(self, model_kind: str) -> None:
        """Switch to the default protections for this kind of model, with the user's arguments on top."""
        recipe = recipe_for(model_kind, self._model)
        self._model_kind = model_kind
        self._protector.outputs_class = recipe.output_type
        self._protector.protections = replace(recipe.protections, **self._protection_overrides)

    def _prepare_served_copy(self) -> None:
        """Turn averaging on or off for the coming task, and unfreeze any BatchNorm layers that the copy inherited."""
        should_average = self._requested_average
        if should_average is None:
            should_average = self._model_kind != LANGUAGE_MODEL
        if should_average != self._served_copy.is_averaging:
            self._served_copy.restart(should_average)
        thaw_statistics(self._served_copy.module)

    def _verify_modules(self, batch: ModelBatch) -> None:
        """Raise unless the model and its averaged copy each compute with their own weights on this batch."""
        examples = next(batch.split_into_chunks(MEMORY_CHUNK_SIZE, MEMORY_CHUNK_TOKENS)).to(device_of(self._model))
        require_own_weights(self._model, partial(self._scorer.alignment.call_model, batch=examples))
        if self._served_copy.is_averaging:
            self._served_copy.verify(partial(self._scorer.raw_scores, batch=examples))

    def _require_task(self) -> None:
        if self.decay is None:
            raise UserError("No task has begun. Call start_task(memory, steps=...) first, with None in a first task.")

    def _before_step(self) -> None:
        self._served_copy.catch_up(before_step=True)

    def _after_step(self) -> None:
        """Update the average after an optimizer step. Raise if the loop trains without `start_task` or replay."""
        self._other_optimizer.reset()
        # This cannot be checked before the step, since a closure runs within it. A step without gradients is allowed,
        # because it may only be setting up the optimizer's state.
        was_never_replayed = self._memory and not self._draw_count
        if (self.decay is None or was_never_replayed) and _has_gradients(self._model):
            self._require_task()
            raise UserError("The memory is not replayed, so the model would forget. Add replay_loss() to your loss.")
        if not step_overflowed(self._optimizer):
            self._served_copy.update(self.decay or 0.0)
        if self._step_count % WEIGHT_CHECK_INTERVAL == 0:
            require_same_weights_in_all_processes(self._model)
        self._step_count += 1


class _LoopProtector(Protector):
    """A Protector whose step limit also works across several processes and with 16-bit models."""

    def synchronize_measurement(self, measured: float) -> float:
        """Return the measurement of process 0, so that all processes shorten an update alike."""
        return broadcast_from_first(measured)

    def score_batch(self, probe: ModelBatch) -> tuple[Tensor, Tensor]:
        """Return the scores and labels in float32, since one update may move them by less than 16 bits can show."""
        return run_in_32_bits(lambda: self.scoring(self.model, probe), device_of(self.model))


@torch.no_grad()
def load_matching_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights` into the model's tensors of the same name and shape, and ignore the rest."""
    tensors = parameters_and_buffers(model)
    for name, weight in weights.items():
        if name in tensors and tensors[name].shape == weight.shape:
            overwrite(tensors[name], weight)


def attached_stabilizer(optimizer: Optimizer) -> Stabilizer | None:
    """Return the Stabilizer that is hooked into this optimizer, or None."""
    return vars(unwrap_optimizer(optimizer)).get(OPTIMIZER_ATTRIBUTE)


def _default_replay_size(memory: list[ModelBatch]) -> int:
    """Return the size of the memory's first batch, within the limits on examples and tokens. 0 without a memory."""
    return len(next(memory[0].split_into_chunks(MAX_REPLAY_EXAMPLES, MAX_REPLAY_TOKENS))) if memory else 0


def _has_gradients(model: nn.Module) -> bool:
    return any(weight.grad is not None and weight.grad.norm() != 0 for weight in model.parameters())
