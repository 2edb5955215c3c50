"""All that the protections need to know, from one pass of the deployed model over the memory."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import NotRequired, TypedDict

from mindgap.methods.calls import IGNORED, ModelBatch, Scoring, device_of, read_memory
from mindgap.methods.lpr.layers import sampled_rows
from mindgap.methods.lpr.low_rank import Sketch
from mindgap.methods.protect.outputs import Logits, Outputs
from mindgap.methods.protect.protections import Protections
from mindgap.support.errors import Diverged, UserError

SKETCHED_ROWS = 1024  # of each layer's Z
PROBE_ROWS = 8
MAX_LONE_SHARE = 0.05


class MemorySurvey(TypedDict):
    factors: dict[str, Tensor]  # by layer: F, with P = I − FᵀF
    logits: list[Tensor]  # the fields of one `Outputs`
    counts: list[int]  # for each row of the memory, how many rows of `logits` it has
    new_classes: Tensor | None  # which classes are new, if any is
    absent_classes: NotRequired[Tensor]  # which classes the model knows and no row has, if there are any
    head: str | None  # the layer of `factors` that has a row for each class
    probe: tuple[Any, ...] | None  # the fields of a `ModelBatch`, on which an update's move is measured


def survey_memory(
    deployed: nn.Module,
    memory: Iterable[ModelBatch],
    rows: int,
    layers: Mapping[str, nn.Module],
    scoring: Scoring,
    protections: Protections,
    kind: type[Outputs],
) -> MemorySurvey:
    survey = MemorySurvey(factors={}, logits=[], counts=[], new_classes=None, head=None, probe=None)
    sketches, generator = {name: Sketch(protections.rank) for name in layers}, torch.Generator().manual_seed(0)
    device, logits, seen = device_of(deployed), list[Outputs](), Counter[int]()
    positions = classes = 0
    mixed = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)

    def run(batch: ModelBatch) -> None:
        nonlocal positions, classes
        # In the caller's precision, but without leaving casts that have no gradient in its cache.
        with torch.autocast(device.type, cache_enabled=False) if mixed else nullcontext():
            scores, labels = scoring(deployed, batch.to(device))
        kept, (_, positions, classes) = labels != IGNORED, scores.shape
        logits.append(kind.of(scores[kept]))
        survey["counts"] += kept.sum(dim=1).tolist()
        seen.update(labels[kept].tolist())
        if not survey["probe"] and kept.any():
            probe = batch[kept.any(dim=1).nonzero()[:PROBE_ROWS, 0].cpu()] if batch.divisible else batch
            survey["probe"] = probe.fields()

    def collect(name: str, inputs: Tensor, batch: ModelBatch) -> None:
        mask = batch.kwargs.get("attention_mask")
        if mask is not None and mask.shape == inputs.shape[:-1]:  # padding is no input
            inputs = inputs[mask.to(inputs.device).bool()]
        if inputs.numel():
            count = math.ceil(SKETCHED_ROWS * len(batch) / rows)
            sketches[name].add(sampled_rows(layers[name], inputs, count, generator))

    if not read_memory(deployed, memory, layers, run=run, collect=collect):
        return survey
    with torch.autocast(device.type, enabled=False):
        survey["factors"] = {name: own.factor(protections.omega) for name, own in sketches.items() if own.blocks}
    if layers and not survey["factors"]:
        raise UserError(
            "The model's forward pass calls none of its trainable layers, so none can be damped. Set rank=0."
        )
    survey["logits"] = list(kind.joined(logits))
    if outside := [label for label in seen if not 0 <= label < classes]:
        raise UserError(f"The memory has the label {outside[0]}, but the model scores {classes} classes.")
    if not survey["logits"][0][:, 0].isfinite().all():
        raise Diverged("the model's output on the memory")
    weights = {name: deployed.get_parameter(f"{name}.weight".lstrip(".")) for name in survey["factors"]}
    survey["head"] = next((name for name in reversed(weights) if weights[name].shape[:-1] == (classes,)), None)
    if kind is Logits and positions == 1 and len(seen) < classes and _has_every_old_class(seen):
        survey["new_classes"] = torch.tensor([label not in seen for label in range(classes)], device=device)
    return survey


def _has_every_old_class(seen: Counter[int]) -> bool:
    """The share of rows that are alone in their class estimates how much of the old data is in none (Good 1953)."""
    return sum(count == 1 for count in seen.values()) <= MAX_LONE_SHARE * seen.total()
