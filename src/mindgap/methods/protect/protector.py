"""Applying the protections to one model, through hooks on its optimizer."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import NotRequired, TypedDict

from mindgap.methods.calls import IGNORED_LABEL, ModelBatch, Scoring, device_of, eager_eval_mode, step_overflowed
from mindgap.methods.lpr.low_rank import damp_update, dampable_layers, has_independent_weight_rows
from mindgap.methods.protect.editing import edit_weight
from mindgap.methods.protect.outputs import StoredLogits, StoredOutputs
from mindgap.methods.protect.protections import Protections, freeze_statistics, thaw_statistics, trained_batch_norms
from mindgap.methods.protect.step_limit import StepLimit
from mindgap.methods.protect.survey import MemorySurvey, survey_memory
from mindgap.methods.steps import StepHooks
from mindgap.models.eval_mode import Weights, swap_weights
from mindgap.models.shards import local_shard
from mindgap.support.errors import UserError

WEIGHT_RESOLUTION = 1e-6  # an update below this fraction of the weights is lost in their rounding
TINY_KEPT_FRACTION = 0.01  # only a step limit that keeps less than this is blamed for such an update
NEW_CLASS_DISTILLATION_FACTOR = 5  # new classes compete for the old examples, so distillation has to be stronger


class ProtectorState(TypedDict):
    """What a checkpoint holds of a `Protector`."""

    survey: MemorySurvey
    limit: dict[str, float]  # the fields of the `StepLimit`
    batch_norms: NotRequired[list[str]]  # the names of those that had seen data when the task began


class Protector:
    """Preserves a model's predictions on the memory while it is trained. It does nothing until `start_task`.

    It freezes BatchNorm statistics, and after each optimizer step it damps the update with LPR and limits its length.
    The caller adds `distillation_loss` to the loss.

    Args:
        model: The model that is trained.
        optimizer: Its optimizer.
        protections: Which protections are on, and how strong they are.
        scoring: Calls a model on a batch, and returns its scores and the labels.
        scale: The factor that turns the model's outputs into logits.

    Attributes:
        outputs_class: The class that stores and compares this kind of model's outputs. Set it before `start_task`.
        limit: The step limit of the current task.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, protections: Protections, scoring: Scoring, scale: float = 1.0
    ) -> None:
        self.model = model
        self.protections = protections
        self.scoring = scoring
        self.scale = scale
        self.outputs_class: type[StoredOutputs] = StoredLogits
        self._weights_before_step: dict[Tensor, Tensor] = {}
        self._outputs_before_step: StoredOutputs | None = None  # None unless the step limit measures the current step
        self._hooks = StepHooks(
            optimizer, before=partial(self._before_step, optimizer), after=partial(self._after_step, optimizer)
        )
        self.start_task([], 0, model)

    def start_task(
        self,
        memory: Iterable[ModelBatch],
        example_count: int,
        deployed: nn.Module,
        absent: Tensor | None = None,
        weights: Weights | None = None,
    ) -> None:
        """Record how the deployed model behaves on the memory, and protect that behaviour from now on.

        Args:
            memory: Batches of old examples, in a random order. With none, nothing is protected.
            example_count: The number of examples in all those batches.
            deployed: The model whose outputs are to be preserved: the trained model or its averaged copy.
            absent: A boolean mask of the classes that the model knows, but of which no example will come.
            weights: Parameters and buffers, by name, to use in place of those of `deployed`.
        """
        layer_names = dampable_layers(self.model) if self.protections.rank else {}
        layers = {name: deployed.get_submodule(name) for name in layer_names}
        with swap_weights(deployed, weights):
            survey = survey_memory(
                deployed, memory, example_count, layers, self.scoring, self.protections, self.outputs_class
            )
        if absent is not None and absent.any() and survey["probe"]:
            survey["absent_classes"] = absent
            if survey["new_classes"] is not None:
                survey["new_classes"] = survey["new_classes"] & ~absent
        self.load_state_dict({"survey": survey, "limit": {}})

    @property
    def absent_classes(self) -> Tensor | None:
        """A boolean mask of the classes that the model knows but no training example has, or None if there are none."""
        return self._survey.get("absent_classes")

    def distillation_loss(self, scores: Tensor, memory_positions: Iterable[int]) -> Tensor:
        """Return the weighted loss that keeps the scores of some memory examples near the deployed model's.

        Args:
            scores: The current scores, of shape (M, classes). A classifier has a row for each example, and a language
                model has one for each scored token.
            memory_positions: The positions of those examples in the memory that `start_task` received.
        """
        deployed_outputs = self.outputs_class.concatenate(
            [self._outputs_by_example[position] for position in memory_positions]
        )
        weight = self.protections.distillation
        if self._survey["new_classes"] is not None:
            weight *= NEW_CLASS_DISTILLATION_FACTOR
        return weight * self.scale**2 * deployed_outputs.distance(scores)

    def state_dict(self) -> ProtectorState:
        """Return the state to save in a checkpoint."""
        return {"survey": self._survey, "limit": asdict(self.limit), "batch_norms": self._batch_norms}

    def load_state_dict(self, state: ProtectorState) -> None:
        """Take over a saved or newly computed state, and freeze or thaw the BatchNorm statistics to match it."""
        survey = state["survey"]
        self._survey = survey
        self._lpr_factors = dict(survey["factors"])
        # Each example gets its own (values, classes) pair of the deployed model's stored outputs.
        split_fields = [field.split(survey["counts"]) for field in survey["logits"]]
        self._outputs_by_example = list(zip(*split_fields, strict=True))
        # The few examples on which the step limit measures an update. It is None if the memory is empty.
        self._probe_batch = ModelBatch(*survey["probe"]) if survey["probe"] else None
        self.limit = StepLimit(**{**state["limit"], "max_move": self.protections.max_move})  # type: ignore[arg-type]
        self._batch_norms = state["batch_norms"] if "batch_norms" in state else trained_batch_norms(self.model)
        if self._probe_batch and self.protections.frozen_statistics:
            freeze_statistics(self.model, self._batch_norms)
        else:
            thaw_statistics(self.model)

    def remove(self) -> None:
        """Thaw the BatchNorm statistics, and detach from the optimizer."""
        thaw_statistics(self.model)
        self._hooks.remove()

    def synchronize_measurement(self, measured: float) -> float:
        """Return the measurement that all processes should act on. A subclass for distributed training overrides it."""
        return measured

    def score_batch(self, probe: ModelBatch) -> tuple[Tensor, Tensor]:
        """Return the model's (N, positions, classes) scores on a batch, and the (N, positions) labels."""
        return self.scoring(self.model, probe)

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer) -> None:
        """Copy the weights whose update will be changed, and record the outputs if the step is to be measured."""
        changes_updates = self._lpr_factors or self.limit.max_move
        if not self._probe_batch or not changes_updates or step_overflowed(optimizer):
            return
        self._outputs_before_step = (
            self.outputs_class.from_scores(self._probe_batch_logits()) if self.limit.is_measurement_due else None
        )
        damped_weights = {self.model.get_submodule(name).weight for name in self._lpr_factors}
        self._weights_before_step = {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and (self.limit.max_move or parameter in damped_weights):
                    self._weights_before_step[parameter] = parameter.clone()

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer) -> None:
        """Damp the update that the optimizer has just made with LPR, and then apply the step limit."""
        old_weights = self._weights_before_step
        self._weights_before_step = {}  # frees the copies before the next forward pass needs the room
        if not old_weights:
            return
        with torch.autocast(device_of(self.model).type, enabled=False):
            for name in self._lpr_factors:
                layer: Any = self.model.get_submodule(name)
                if layer.weight in old_weights:
                    self._damp_layer_update(name, old_weights[layer.weight])
        self._limit_update(old_weights, _highest_learning_rate(optimizer))

    def _damp_layer_update(self, name: str, old_weight: Tensor) -> None:
        """Apply LPR and the gain to the named layer's update. In the head, also enlarge the new classes' updates."""
        layer: Any = self.model.get_submodule(name)
        new_classes = self._survey["new_classes"] if name == self._survey["head"] else None
        factor = self._lpr_factors[name].to(old_weight.device)
        self._lpr_factors[name] = factor
        rows_are_independent = has_independent_weight_rows(layer) and new_classes is None
        seed = (self.limit.updates, name)
        with edit_weight(layer.weight, old_weight, seed=seed, rows_are_independent=rows_are_independent) as (new, old):
            if new.numel():  # this process's shard may be empty
                damp_update(layer, new, old, factor, self.protections.gain)
            if new_classes is not None:
                extra_gains = (self.protections.new_class_gain - 1) * new_classes.to(new)  # 0 for an old class
                new.lerp_(old, -extra_gains[:, None])  # a negative weight moves further away from the old values

    def _limit_update(self, old_weights: dict[Tensor, Tensor], rate: float) -> None:
        """Shorten the latest update as the step limit requires. Raise if too little is left to change the weights."""

        def scale_update(factor: float) -> None:
            for number, (parameter, old_weight) in enumerate(old_weights.items()):
                with edit_weight(parameter, old_weight, seed=(self.limit.updates, number, factor)) as (new, old):
                    new.lerp_(old, 1 - factor)

        if self._outputs_before_step is None:
            self.limit.apply(rate, scale_update, None)
            return
        unlimited_size = self.synchronize_measurement(_relative_update_size(old_weights))
        self.limit.apply(rate, scale_update, partial(self._measure_move, self._outputs_before_step))
        # Limited to the allowed rate, an update has the relative size `unlimited_size * allowed_rate / rate`.
        is_lost_in_rounding = 0 < unlimited_size * self.limit.allowed_rate < WEIGHT_RESOLUTION * rate
        if self.limit.kept_fraction < TINY_KEPT_FRACTION and is_lost_in_rounding:
            raise UserError(
                f"max_move={self.limit.max_move:g} keeps only {self.limit.kept_fraction:.1g} of each update, which is "
                "too little to learn from. Raise max_move, or set it to 0 to turn the limit off."
            )

    def _measure_move(self, outputs_before: StoredOutputs) -> float:
        """Return how far the outputs on the step limit's examples have moved, relative to their standard deviation."""
        return self.synchronize_measurement(outputs_before.relative_change(self._probe_batch_logits()))

    def _probe_batch_logits(self) -> Tensor:
        """Return the model's current logits on the step limit's examples, as (scored positions, classes)."""
        assert self._probe_batch
        with eager_eval_mode(self.model):
            scores, labels = self.score_batch(self._probe_batch.to(device_of(self.model)))
        return self.scale * scores[labels != IGNORED_LABEL].float()


def _highest_learning_rate(optimizer: Optimizer) -> float:
    """Return the highest learning rate of the parameter groups. A group without one, as in Adafactor, counts as 1."""
    return max(1.0 if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups)


def _relative_update_size(old_weights: dict[Tensor, Tensor]) -> float:
    """Return the norm of the update divided by the norm of the weights, given each parameter's copy from before it."""
    device = local_shard(next(iter(old_weights))).device
    norm_pairs = []
    for parameter, old_weight in old_weights.items():
        new = local_shard(parameter)  # of a sharded tensor, this process's shard
        old = local_shard(old_weight)
        norm_pairs.append(torch.stack([(new - old).float().norm(), old.float().norm()]).to(device))
    update_norm, weight_norm = torch.stack(norm_pairs).norm(dim=0)
    return float(update_norm / weight_norm)
