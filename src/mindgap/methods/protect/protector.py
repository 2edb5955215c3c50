"""The protections at work on one model and its optimizer."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.methods.calls import IGNORED, ModelBatch, Scoring, device_of, inspecting, overflowed
from mindgap.methods.lpr.low_rank import damp, dampable_layers
from mindgap.methods.protect.protections import Logits, Protections, StepLimit, freeze_statistics, thaw_statistics
from mindgap.methods.protect.survey import MemorySurvey, survey_memory
from mindgap.methods.steps import StepHooks

WITH_NEW_CLASSES = 5  # times the distillation, because new classes compete for the old rows


class ProtectorState(TypedDict):
    survey: MemorySurvey
    limit: dict[str, float]


class Protector:
    """Does nothing until `start_task` gives it a memory. `scale` turns the model's outputs into logits."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, protections: Protections, scoring: Scoring, scale: float = 1.0
    ) -> None:
        self.model, self.protections, self.scoring, self.scale = model, protections, scoring, scale
        self._before: dict[Tensor, Tensor] = {}
        before, after = partial(self._before_step, optimizer), partial(self._after_step, optimizer)
        self._hooks = StepHooks(optimizer, before=before, after=after)
        self.start_task([], 0, model)

    def start_task(
        self, memory: Iterable[ModelBatch], rows: int, deployed: nn.Module, absent: Tensor | None = None
    ) -> None:
        """`memory` gives its `rows` rows in a random order. `deployed` is the model, or its averaged copy.

        `absent` marks the classes that it knows, and of which no row will come."""
        names = dampable_layers(self.model) if self.protections.rank else {}
        layers = {name: deployed.get_submodule(name) for name in names}
        survey = survey_memory(deployed, memory, rows, layers, self.scoring, self.protections)
        if absent is not None and absent.any() and survey["probe"]:
            survey["absent_classes"] = absent
            survey["new_classes"] = None if survey["new_classes"] is None else survey["new_classes"] & ~absent
        self.load_state_dict({"survey": survey, "limit": {}})

    @property
    def absent_classes(self) -> Tensor | None:
        return self._survey.get("absent_classes")

    def distillation(self, scores: Tensor, rows: Iterable[int]) -> Tensor:
        """The loss of the (M, classes) scores of these rows of the memory."""
        deployed = Logits.joined([self._logits[row] for row in rows])
        weight = self.protections.distillation * (1 if self._survey["new_classes"] is None else WITH_NEW_CLASSES)
        return weight * self.scale**2 * deployed.distance(scores)

    def state_dict(self) -> ProtectorState:
        return {"survey": self._survey, "limit": asdict(self.limit)}

    def load_state_dict(self, state: ProtectorState) -> None:
        self._survey = survey = state["survey"]
        self._factors = dict(survey["factors"])
        self._logits = list(zip(*(column.split(survey["counts"]) for column in survey["logits"]), strict=True))
        self._probe = ModelBatch(*survey["probe"]) if survey["probe"] else None
        self.limit = StepLimit(**{**state["limit"], "max_move": self.protections.max_move})  # type: ignore[arg-type]
        (freeze_statistics if self._probe and self.protections.frozen_statistics else thaw_statistics)(self.model)

    def remove(self) -> None:
        thaw_statistics(self.model)
        self._hooks.remove()

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer) -> None:
        if self._probe and (self._factors or self.limit.max_move) and not overflowed(optimizer):
            trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
            self._reference = Logits.highest(self._probe_logits()) if self.limit.is_due else None
            self._before = {parameter: parameter.clone() for parameter in trained}

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer) -> None:
        before, self._before = self._before, {}  # freed while the activations need the room
        if not before:
            return
        with torch.autocast(device_of(self.model).type, enabled=False):
            for name, factor in self._factors.items():
                layer: Any = self.model.get_submodule(name)
                if layer.weight in before:
                    self._factors[name] = factor = factor.to(layer.weight.device)
                    damp(layer, before[layer.weight], factor, self.protections.gain)
                    if name == self._survey["head"] and (new := self._survey["new_classes"]) is not None:
                        further = (self.protections.new_class_gain - 1) * new.to(layer.weight)
                        layer.weight.lerp_(before[layer.weight], -further[:, None])

        def shrink(share: float) -> None:
            for parameter, old in before.items():
                parameter.lerp_(old, 1 - share)

        rate = max(1.0 if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups)
        self.limit.apply(rate, shrink, partial(self._move_from, self._reference) if self._reference else None)

    def _move_from(self, reference: Logits) -> float:
        # The floor lets a model that is still unsure of everything learn.
        return math.sqrt(float(reference.distance(self._probe_logits()) / reference.spread().clamp(min=1)))

    def _probe_logits(self) -> Tensor:
        assert self._probe
        with inspecting(self.model):
            scores, labels = self.scoring(self.model, self._probe.to(device_of(self.model)))
        return self.scale * scores[labels != IGNORED].float()
