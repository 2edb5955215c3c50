"""The protections at work on one model and its optimizer."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.methods.calls import IGNORED, ModelBatch, Scoring, device_of, eager_eval_mode, overflowed
from mindgap.methods.lpr.low_rank import damp, dampable_layers, damps_rows_apart
from mindgap.methods.protect.editing import editing
from mindgap.methods.protect.outputs import Logits, Outputs
from mindgap.methods.protect.protections import Protections, StepLimit, freeze_statistics, thaw_statistics
from mindgap.methods.protect.survey import MemorySurvey, survey_memory
from mindgap.methods.steps import StepHooks
from mindgap.models.eval_mode import Weights, swap_weights
from mindgap.models.shards import local
from mindgap.support.errors import UserError

RESOLUTION = 1e-6  # an update below this share of the weights is lost in their rounding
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
        self.kind: type[Outputs] = Logits
        self._before: dict[Tensor, Tensor] = {}
        before, after = partial(self._before_step, optimizer), partial(self._after_step, optimizer)
        self._hooks = StepHooks(optimizer, before=before, after=after)
        self.start_task([], 0, model)

    def start_task(
        self,
        memory: Iterable[ModelBatch],
        rows: int,
        deployed: nn.Module,
        absent: Tensor | None = None,
        weights: Weights | None = None,
    ) -> None:
        """`memory` gives its `rows` rows in a random order. `deployed` is the model or its averaged copy, and runs
        with these `weights`.

        `absent` marks the classes that it knows, and of which no row will come."""
        names = dampable_layers(self.model) if self.protections.rank else {}
        layers = {name: deployed.get_submodule(name) for name in names}
        with swap_weights(deployed, weights):
            survey = survey_memory(deployed, memory, rows, layers, self.scoring, self.protections, self.kind)
        if absent is not None and absent.any() and survey["probe"]:
            survey["absent_classes"] = absent
            survey["new_classes"] = None if survey["new_classes"] is None else survey["new_classes"] & ~absent
        self.load_state_dict({"survey": survey, "limit": {}})

    @property
    def absent_classes(self) -> Tensor | None:
        return self._survey.get("absent_classes")

    def distillation(self, scores: Tensor, rows: Iterable[int]) -> Tensor:
        """The loss of the (M, classes) scores of these rows of the memory."""
        deployed = self.kind.joined([self._logits[row] for row in rows])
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

    def agree(self, measured: float) -> float:
        """The value that every process goes by."""
        return measured

    def probe_scores(self, probe: ModelBatch) -> tuple[Tensor, Tensor]:
        return self.scoring(self.model, probe)

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer) -> None:
        if self._probe and (self._factors or self.limit.max_move) and not overflowed(optimizer):
            self._reference = self.kind.of(self._probe_outputs()) if self.limit.is_due else None
            damped = {self.model.get_submodule(name).weight for name in self._factors}
            trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
            self._before = {p: p.clone() for p in trained if self.limit.max_move or p in damped}

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer) -> None:
        before, self._before = self._before, {}  # freed while the activations need the room
        if not before:
            return
        with torch.autocast(device_of(self.model).type, enabled=False):
            for name in self._factors:
                if (weight := self.model.get_submodule(name).weight) in before:
                    self._damp(name, before[weight])  # type: ignore[index]

        def shrink(share: float) -> None:
            for place, (parameter, old) in enumerate(before.items()):
                with editing(parameter, old, seed=(self.limit.updates, place, share)) as (now, then):
                    now.lerp_(then, 1 - share)

        rate = max(1.0 if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups)
        if not self._reference:
            return self.limit.apply(rate, shrink, None)
        asked = self.agree(_relative_change(before))
        self.limit.apply(rate, shrink, partial(self._move_from, self._reference))
        if self.limit.kept < 0.01 and 0 < asked * self.limit.allowed_rate < RESOLUTION * rate:
            raise UserError(
                f"max_move={self.limit.max_move:g} keeps only {self.limit.kept:.1g} of each update, too little "
                "to learn from. Raise max_move, or set it to 0."
            )

    def _damp(self, name: str, before: Tensor) -> None:
        layer: Any = self.model.get_submodule(name)
        new = self._survey["new_classes"] if name == self._survey["head"] else None
        self._factors[name] = factor = self._factors[name].to(before.device)
        apart = damps_rows_apart(layer) and new is None
        with editing(layer.weight, before, seed=(self.limit.updates, name), rows_apart=apart) as (now, then):
            if now.numel():
                damp(layer, now, then, factor, self.protections.gain)
            if new is not None:
                now.lerp_(then, -((self.protections.new_class_gain - 1) * new.to(now))[:, None])

    def _move_from(self, reference: Outputs) -> float:
        return self.agree(reference.move(self._probe_outputs()))

    def _probe_outputs(self) -> Tensor:
        assert self._probe
        with eager_eval_mode(self.model):
            scores, labels = self.probe_scores(self._probe.to(device_of(self.model)))
        return self.scale * scores[labels != IGNORED].float()


def _relative_change(before: dict[Tensor, Tensor]) -> float:
    pairs = [(local(now), local(old)) for now, old in before.items()]
    norms = [torch.stack([(now - old).float().norm(), old.float().norm()]).to(pairs[0][0].device) for now, old in pairs]
    change, size = torch.stack(norms).norm(dim=0)
    return float(change / size)
