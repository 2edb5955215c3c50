"""One pass of the deployed model over the memory, which collects all that the protections need for a task."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import NotRequired, TypedDict

from mindgap.methods.calls import IGNORED_LABEL, ModelBatch, Scoring, device_of
from mindgap.methods.layer_inputs import collect_layer_inputs
from mindgap.methods.lpr.layers import sample_input_matrix
from mindgap.methods.lpr.low_rank import InputSketch
from mindgap.methods.protect.outputs import StoredLogits, StoredOutputs
from mindgap.methods.protect.protections import Protections
from mindgap.support.errors import Diverged, UserError

SAMPLED_INPUTS = 1024  # about this many input vectors of each layer go into its LPR preconditioner
PROBE_BATCH_SIZE = 8  # the number of examples on which the step limit measures an update
MAX_SINGLETON_FRACTION = 0.05  # if more examples are alone in their class, the memory may have missed old classes


class MemorySurvey(TypedDict):
    """What the deployed model does on the memory. Checkpoints store it under these keys."""

    factors: dict[str, Tensor]
    """By layer name, the factor F of LPR's low-rank preconditioner I − FᵀF."""
    logits: list[Tensor]
    """The stored outputs on the whole memory, as the two fields of a `StoredOutputs`. It is empty if the memory is."""
    counts: list[int]
    """For each example, how many rows of `logits` it has: 1 for a classifier, or its number of scored tokens."""
    new_classes: Tensor | None
    """A boolean mask of the classes that the model has yet to learn, or None if no class counts as new."""
    absent_classes: NotRequired[Tensor]
    """A boolean mask of the classes that the model knows but no training example has, if there are any."""
    head: str | None
    """The name of the layer in `factors` that has a weight vector for each class, if there is one."""
    probe: tuple[Any, ...] | None
    """The fields of the small `ModelBatch` on which the step limit measures an update, or None without a memory."""


def survey_memory(
    deployed: nn.Module,
    memory: Iterable[ModelBatch],
    example_count: int,
    layers: Mapping[str, nn.Module],
    scoring: Scoring,
    protections: Protections,
    outputs_class: type[StoredOutputs],
) -> MemorySurvey:
    """Run the deployed model over the memory, and return its outputs, LPR's preconditioners and the new classes.

    Args:
        deployed: The model whose behaviour is to be preserved.
        memory: Batches of old examples, in a random order.
        example_count: The number of examples in all those batches.
        layers: The layers of `deployed` that LPR is to damp, by name.
        scoring: Calls a model on a batch, and returns its scores and the labels.
        protections: The settings, which give LPR's rank and strength.
        outputs_class: The class that stores this kind of model's outputs.
    """
    device = device_of(deployed)
    recorder = _OutputRecorder(deployed, scoring, outputs_class)
    sketches = {name: InputSketch(protections.rank) for name in layers}
    generator = torch.Generator().manual_seed(0)

    def add_to_sketch(name: str, inputs: Tensor, batch: ModelBatch) -> None:
        """Add a sample of the layer's inputs to its sketch, in proportion to the batch's size."""
        mask = batch.kwargs.get("attention_mask")
        if mask is not None and mask.shape == inputs.shape[:-1]:  # leave out the padding
            inputs = inputs[mask.to(inputs.device).bool()]
        if inputs.numel():
            sample_size = math.ceil(SAMPLED_INPUTS * len(batch) / example_count)
            sketches[name].add(sample_input_matrix(layers[name], inputs, sample_size, generator))

    examples_read = collect_layer_inputs(deployed, memory, layers, run_model=recorder.record, collect=add_to_sketch)
    if not examples_read:
        return MemorySurvey(factors={}, logits=[], counts=[], new_classes=None, head=None, probe=None)

    with torch.autocast(device.type, enabled=False):
        factors = {
            name: sketch.preconditioner_factor(protections.omega) for name, sketch in sketches.items() if sketch.chunks
        }
    if layers and not factors:
        raise UserError(
            "The model's forward pass calls none of its trainable layers, so LPR can damp none of them. Set rank=0."
        )
    return MemorySurvey(
        factors=factors,
        logits=list(recorder.validated_outputs()),
        counts=recorder.positions_per_example,
        new_classes=recorder.find_new_classes(),
        head=_find_head_layer(deployed, factors, recorder.class_count),
        probe=recorder.probe_batch_fields,
    )


class _OutputRecorder:
    """Runs a model on the memory's batches, and keeps its outputs, the labels' counts and a few examples."""

    def __init__(self, model: nn.Module, scoring: Scoring, outputs_class: type[StoredOutputs]) -> None:
        self.model = model
        self.scoring = scoring
        self.outputs_class = outputs_class
        self.device = device_of(model)
        # This has to be read now, because the pass over the memory turns autocast off.
        device_type = self.device.type
        self.uses_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)

        self.output_chunks: list[StoredOutputs] = []
        self.positions_per_example: list[int] = []  # counts only the positions that are scored
        self.label_counts: Counter[int] = Counter()
        self.sequence_length = 0  # 1 for a classifier
        self.class_count = 0
        self.probe_batch_fields: tuple[Any, ...] | None = None

    def record(self, batch: ModelBatch) -> None:
        """Run the model on one batch, and keep its outputs. The first scored examples become the step limit's batch."""
        # Use the caller's precision, but without autocast's cache, which would keep casts that have no gradient.
        with torch.autocast(self.device.type, cache_enabled=False) if self.uses_autocast else nullcontext():
            scores, labels = self.scoring(self.model, batch.to(self.device))
        _, self.sequence_length, self.class_count = scores.shape
        is_scored = labels != IGNORED_LABEL  # (examples, positions)
        self.output_chunks.append(self.outputs_class.from_scores(scores[is_scored]))
        self.positions_per_example += is_scored.sum(dim=1).tolist()
        self.label_counts.update(labels[is_scored].tolist())

        if not self.probe_batch_fields and is_scored.any():
            probe_batch = batch
            if batch.can_be_split:
                scored_examples = is_scored.any(dim=1).nonzero()[:, 0]
                probe_batch = batch[scored_examples[:PROBE_BATCH_SIZE].cpu()]
            self.probe_batch_fields = probe_batch.fields()

    def validated_outputs(self) -> StoredOutputs:
        """Return the outputs on all batches. Raise if a label is out of range, or if an output is not finite."""
        outputs = self.outputs_class.concatenate(self.output_chunks)
        for label in self.label_counts:
            if not 0 <= label < self.class_count:
                raise UserError(f"The memory has the label {label}, but the model scores {self.class_count} classes.")
        if not outputs.values[:, 0].isfinite().all():
            raise Diverged("the model's output on the memory")
        return outputs

    def find_new_classes(self) -> Tensor | None:
        """Return a boolean mask of a classifier's classes that the memory lacks, or None if none counts as new."""
        is_classifier = self.outputs_class is StoredLogits and self.sequence_length == 1
        lacks_classes = len(self.label_counts) < self.class_count
        if not (is_classifier and lacks_classes and _probably_has_every_old_class(self.label_counts)):
            return None
        return torch.tensor([label not in self.label_counts for label in range(self.class_count)], device=self.device)


def _find_head_layer(model: nn.Module, layer_names: Iterable[str], class_count: int) -> str | None:
    """Return the name of the last of these layers whose weight matrix has a row for each class, or None."""
    for name in reversed(list(layer_names)):
        weight = model.get_parameter(f"{name}.weight" if name else "weight")  # the model itself has the empty name
        if weight.shape[:-1] == (class_count,):
            return name
    return None


def _probably_has_every_old_class(label_counts: Counter[int]) -> bool:
    """Return whether a memory with these counts of labels is likely to include every class of the old data.

    The fraction of its examples that are alone in their class estimates the fraction of the old data that belongs to
    classes it has missed (Good 1953).
    """
    singleton_count = sum(count == 1 for count in label_counts.values())
    return singleton_count <= MAX_SINGLETON_FRACTION * label_counts.total()
