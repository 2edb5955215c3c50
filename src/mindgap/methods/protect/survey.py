"""All that the protections need to know, from one pass of the deployed model over the memory."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import TypedDict

from mindgap.methods.batches import ModelBatch
from mindgap.methods.hooks import device_of, inspecting, on_input
from mindgap.methods.lpr.layer_inputs import sampled_rows
from mindgap.methods.lpr.low_rank import Sketch
from mindgap.methods.outputs import IGNORED, scores_by_row
from mindgap.methods.protect.distillation import Logits
from mindgap.methods.protect.protections import Protections
from mindgap.support.errors import Diverged, UserError

SKETCHED_ROWS = 1024  # of each layer's Z
PROBE_ROWS = 8
MAX_LONE_SHARE = 0.05


class Survey(TypedDict):
    factors: dict[str, Tensor]  # by layer: F, with P = I − FᵀF
    logits: list[Tensor]  # the fields of one `Logits`
    counts: list[int]  # for each row of the memory, how many rows of `logits` it has
    new_classes: Tensor | None  # which classes are new, if any is
    head: str | None  # the layer of `factors` that has a row for each class
    probe: tuple[Any, ...] | None  # the fields of a `ModelBatch`, on which an update's move is measured


def survey_memory(
    deployed: nn.Module, memory: Iterable[ModelBatch], rows: int, layers: Sequence[str], protections: Protections
) -> Survey:
    survey = Survey(factors={}, logits=[], counts=[], new_classes=None, head=None, probe=None)
    sketches, generator = {name: Sketch(protections.rank) for name in layers}, torch.Generator().manual_seed(0)
    device, logits, seen = device_of(deployed), [], Counter[int]()

    def collect(name: str, inputs: Tensor) -> None:
        mask = batch.kwargs.get("attention_mask")
        if mask is not None and mask.shape == inputs.shape[:-1]:  # padding is no input
            inputs = inputs[mask.bool()]
        if inputs.numel():
            count = math.ceil(SKETCHED_ROWS * len(batch) / rows)
            sketches[name].add(sampled_rows(deployed.get_submodule(name), inputs, count, generator))

    # In the caller's precision, but without leaving casts that have no gradient in its cache.
    mixed = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    hooks = [on_input(deployed.get_submodule(name), partial(collect, name)) for name in layers]
    with inspecting(deployed, hooks):
        for stored in memory:
            batch = stored.to(device)
            with torch.autocast(device.type, cache_enabled=False) if mixed else nullcontext():
                scores, labels = scores_by_row(deployed, batch)
            kept = labels != IGNORED
            logits.append(Logits.highest(scores[kept]))
            survey["counts"] += kept.sum(dim=1).tolist()
            seen.update(labels[kept].tolist())
            if not survey["probe"] and kept.any():
                probe = stored[kept.any(dim=1).nonzero()[:PROBE_ROWS, 0].cpu()]
                survey["probe"] = probe.args, dict(probe.kwargs), probe.labels
        survey["factors"] = {name: own.factor(protections.omega) for name, own in sketches.items() if own.blocks}
    if not logits:
        return survey

    survey["logits"], classes = list(Logits.joined(logits)), scores.shape[2]
    if outside := [label for label in seen if not 0 <= label < classes]:
        raise UserError(f"The memory has the label {outside[0]}, but the model scores {classes} classes.")
    if not survey["logits"][0][:, 0].isfinite().all():
        raise Diverged("the model's output on the memory")
    weights = {name: deployed.get_parameter(f"{name}.weight".lstrip(".")) for name in survey["factors"]}
    survey["head"] = next((name for name in reversed(weights) if weights[name].shape[:-1] == (classes,)), None)
    if labels.shape[1] == 1 and len(seen) < classes and _has_every_old_class(seen):
        survey["new_classes"] = torch.tensor([label not in seen for label in range(classes)], device=device)
    return survey


def _has_every_old_class(seen: Counter[int]) -> bool:
    """The share of rows that are alone in their class estimates how much of the old data is in none (Good 1953)."""
    return sum(count == 1 for count in seen.values()) <= MAX_LONE_SHARE * seen.total()
