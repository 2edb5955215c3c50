"""The protections at work on one model and its optimizer."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import TypedDict

from mindgap.methods.batches import ModelBatch
from mindgap.methods.hooks import device_of, inspecting, on_input, overflowed
from mindgap.methods.lpr.layer_inputs import sampled_rows
from mindgap.methods.lpr.low_rank import Sketch, damp, dampable_layers
from mindgap.methods.outputs import IGNORED, scores_and_labels, scores_by_row
from mindgap.methods.protect.distillation import Logits
from mindgap.methods.protect.limit import StepLimit
from mindgap.methods.protect.protections import Protections
from mindgap.methods.protect.statistics import freeze_statistics, thaw_statistics
from mindgap.support.errors import Diverged, UserError

SKETCHED_ROWS = 1024  # of each layer's Z
PROBE_ROWS = 8  # of the memory, on which an update's move is measured


class ProtectorState(TypedDict):
    factors: dict[str, Tensor]
    logits: list[Tensor]
    counts: list[int]
    absent: Tensor | None
    probe: tuple[Any, ...] | None
    limit: dict[str, float]


class Protector:
    """Does nothing until `start_task` gives it a memory. `scale` turns the model's outputs into logits."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, protections: Protections, scale: float = 1.0) -> None:
        self.model, self.protections, self.scale = model, protections, scale
        self._before: dict[Tensor, Tensor] = {}
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        self.start_task([], 0, model)

    def start_task(self, memory: Iterable[ModelBatch], rows: int, deployed: nn.Module) -> None:
        """Read the `rows` rows of the memory, in a random order, with the model or with its averaged copy."""
        settings, generator = self.protections, torch.Generator().manual_seed(0)
        sketches = {name: Sketch(settings.rank) for name in dampable_layers(self.model) if settings.rank}
        logits, counts, labels_seen, probe, absent = [], [], set[int](), None, None

        def collect(name: str, inputs: Tensor) -> None:
            mask = batch.kwargs.get("attention_mask")
            if mask is not None and mask.shape == inputs.shape[:-1]:  # padding is no input
                inputs = inputs[mask.bool()]
            if inputs.numel():
                count = math.ceil(SKETCHED_ROWS * len(batch) / rows)
                sketches[name].add(sampled_rows(deployed.get_submodule(name), inputs, count, generator))

        kind = device_of(deployed).type  # the caller's precision, without leaving casts in its cache
        precision = torch.autocast(kind, cache_enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
        hooks = [on_input(deployed.get_submodule(name), partial(collect, name)) for name in sketches]
        with inspecting(deployed, hooks), precision:
            for stored in memory:
                batch = stored.to(device_of(deployed))
                scores, labels = scores_by_row(deployed, batch)
                kept, classes = labels != IGNORED, scores.shape[2]
                logits.append(Logits.highest(scores[kept]))
                counts += kept.sum(dim=1).tolist()
                labels_seen |= set(labels[kept].tolist())
                probe = probe or (stored[:PROBE_ROWS] if kept[:PROBE_ROWS].any() else None)
        with inspecting(deployed):
            factors = {name: sketch.factor(settings.omega) for name, sketch in sketches.items() if sketch.blocks}
        if logits:
            if outside := [label for label in labels_seen if not 0 <= label < classes]:
                raise UserError(f"The memory has the label {outside[0]}, but the model scores {classes} classes.")
            if not all(own.values[:, 0].isfinite().all() for own in logits):
                raise Diverged("the model's output on the memory")
            if labels.shape[1] == 1:  # of a vocabulary, any memory lacks the most
                absent = torch.tensor([label not in labels_seen for label in range(classes)], device=scores.device)
        self.load_state_dict(
            {
                "factors": factors,
                "logits": list(Logits.joined(logits)) if logits else [],
                "counts": counts,
                "absent": absent,
                "probe": probe and (probe.args, dict(probe.kwargs), probe.labels),
                "limit": {},
            }
        )

    def with_margin(self, scores: Tensor) -> Tensor:
        """The (M, classes) scores of replayed rows, as their cross-entropy should see them."""
        absent = self._state["absent"]
        return scores if absent is None else scores + self.protections.margin / self.scale * absent.to(scores)

    def distillation(self, scores: Tensor, rows: Iterable[int]) -> Tensor:
        """The loss of the (M, classes) scores of these rows of the memory."""
        deployed = Logits.joined([self._logits[row] for row in rows])
        return self.protections.distillation * self.scale**2 * deployed.distance(scores)

    def state_dict(self) -> ProtectorState:
        return {**self._state, "limit": asdict(self.limit)}

    def load_state_dict(self, state: ProtectorState) -> None:
        self._state, self._factors = state, dict(state["factors"])
        self._logits = list(zip(*(column.split(state["counts"]) for column in state["logits"]), strict=True))
        self._probe = state["probe"] and ModelBatch(*state["probe"])
        self.limit = StepLimit(**{**state["limit"], "max_move": self.protections.max_move})  # type: ignore[arg-type]
        (freeze_statistics if self._probe and self.protections.frozen_statistics else thaw_statistics)(self.model)

    def remove(self) -> None:
        thaw_statistics(self.model)
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._probe and (self._factors or self.limit.max_move) and not overflowed(optimizer):
            trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
            self._reference = Logits.highest(self._probe_logits()) if self.limit.is_due else None
            self._before = {parameter: parameter.clone() for parameter in trained}

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        before, self._before = self._before, {}  # freed while the activations need the room
        if not before:
            return
        with torch.autocast(device_of(self.model).type, enabled=False):
            for name, factor in self._factors.items():
                layer: Any = self.model.get_submodule(name)
                if layer.weight in before:
                    self._factors[name] = factor = factor.to(layer.weight.device)
                    damp(layer, before[layer.weight], factor, self.protections.gain)

        def shrink(share: float) -> None:
            for parameter, old in before.items():
                parameter.lerp_(old, 1 - share)

        rate = max(1.0 if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups)
        move: Callable[[], float] | None = self._reference and partial(self._move_from, self._reference)
        self.limit.apply(rate, shrink, move)

    def _move_from(self, reference: Logits) -> float:
        # The floor lets a model that is still unsure of everything learn.
        return math.sqrt(float(reference.distance(self._probe_logits()) / reference.spread().clamp(min=1)))

    def _probe_logits(self) -> Tensor:
        assert self._probe
        with inspecting(self.model):
            return self.scale * scores_and_labels(self.model, self._probe.to(device_of(self.model)))[0].float()
