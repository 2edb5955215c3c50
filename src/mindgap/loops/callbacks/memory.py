"""Checking and reading the arguments with which a callback sets up its Stabilizer."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from mindgap.loops.evaluation.batches import BatchSource, SampledBatch, read_batches
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.replay_buffer import MEMORY_CHUNK_SIZE
from mindgap.loops.stabilizer import Stabilizer
from mindgap.methods.calls import ModelBatch
from mindgap.support.errors import UserError
from mindgap.training.random_state import preserve_random_state

SELF_GENERATED = "self"  # as `memory`, it lets a language model generate its own


def is_self_generated(memory: object) -> bool:
    """Return whether a callback's `memory` argument asks the model to generate its own."""
    return isinstance(memory, str) and memory == SELF_GENERATED


def check_memory(memory: object, task_count: int) -> None:
    """Raise unless `memory` is None, "self", or a list with examples of each task but the last."""
    if memory is None or is_self_generated(memory):
        return
    expected = task_count - 1
    if not isinstance(memory, list | tuple) or len(memory) != expected or any(isinstance(one, str) for one in memory):
        raise UserError(
            f"memory: give a list of {expected}, with examples of each task but the last, or give '{SELF_GENERATED}'."
        )


def check_stabilizer_settings(settings: Mapping[str, Any]) -> None:
    """Raise if a key of a callback's `stabilizer` argument is not a keyword argument of `Stabilizer`."""
    parameters = inspect.signature(Stabilizer).parameters.values()
    known_names = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in settings:
        if name not in known_names:
            raise UserError(f"stabilizer: there is no setting {name!r}. The settings are {', '.join(known_names)}.")


def read_task_memories(memories: Sequence[BatchSource], model: nn.Module, adapter: TrainerAdapter) -> list[ModelBatch]:
    """Return the memories of the first tasks as one list of batches. Raise if any task's memory is empty."""
    batches = []
    for task, memory in enumerate(memories, start=1):
        with preserve_random_state(memory):
            # Batches from `sample_memory` are ready for the model. Only real examples go through the trainer.
            generated, real = _split_off_generated(memory)
            prepared = adapter.prepare_memory(real)
            task_batches = [
                *read_batches(generated, model, chunk_size=MEMORY_CHUNK_SIZE),
                *read_batches(prepared, model, chunk_size=MEMORY_CHUNK_SIZE),
            ]
        if not task_batches:
            raise UserError(f"memory: the entry for task {task} is empty, so nothing would be protected.")
        batches += task_batches
    return batches


def _split_off_generated(memory: BatchSource) -> tuple[list[SampledBatch], BatchSource]:
    """Return the batches in a task's memory that the model generated, and the rest of that memory."""
    if not isinstance(memory, list):
        return [], memory
    generated = [entry for entry in memory if isinstance(entry, SampledBatch)]
    real = [entry for entry in memory if not isinstance(entry, SampledBatch)]
    return generated, real
