"""The two teachers of a repair of mindgap's own update. They use training examples, and never test examples."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mindgap.data.examples import crop_and_flip
from mindgap.deploy.gate.scoring import Predictor
from mindgap.deploy.update.api import rebuild_update_tasks
from mindgap.methods.calls import device_of
from mindgap.methods.repair.teacher import Teacher
from mindgap.models.classifier import CosineHead
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

STEPS = 100
OLD_BATCH_SIZE = 20
NEW_BATCH_SIZE = 12
OLD_IMPORTANCE = 8  # how many times as much the old examples count as the new ones
TEMPERATURE = 4  # A network is very sure of its training examples. Softer predictions tell a student more about it.
COSINE_SCALE = 16  # turns a cosine head's scores into logits of a usual size
MAX_CROP_PADDING = 4
MAX_MIXED_SHARE = 0.5


def teachers_for_run(predictor: Predictor, summary: Summary) -> tuple[Teacher, Teacher] | None:
    """Return the old and the new teacher, or None if there are no old or no new training examples."""
    inputs, old_indices, new_indices = _training_examples(predictor, summary)
    if len(old_indices) == 0 or len(new_indices) == 0:
        return None
    old = _make_teacher(predictor, predictor.weights_before, inputs, old_indices, OLD_BATCH_SIZE)
    new = _make_teacher(predictor, predictor.weights_after, inputs, new_indices, NEW_BATCH_SIZE)
    return replace(old, importance=OLD_IMPORTANCE), new


def _training_examples(predictor: Predictor, summary: Summary) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an array of inputs, and the indices of the old and of the new training examples in it.

    They are all that the update trained on if those can still be read, and otherwise the fewer that it has kept.
    """
    if "lineage" in summary:
        try:
            sequence = rebuild_update_tasks(summary)
        except UserError as error:
            notice(f"The repair has only the examples that the update kept, because {error}")
        else:
            *old_tasks, new_task = sequence.tasks
            return sequence.dataset.inputs, np.concatenate([task.train for task in old_tasks]), new_task.train
    memory = predictor.examples.memory
    is_new = np.array(memory.index.tasks) == len(summary["steps"])
    return memory.inputs, np.flatnonzero(~is_new), np.flatnonzero(is_new)


def _make_teacher(
    predictor: Predictor, weights: dict[str, Tensor], all_inputs: np.ndarray, indices: np.ndarray, batch_size: int
) -> Teacher:
    """Return a teacher whose batches are random variations of the examples at `indices`.

    A few hundred examples are soon learned by heart. Teachers need no labels, so the examples can be varied freely:
    images are cropped and flipped, and each example is mixed with another.
    """
    network = predictor.network
    scale = COSINE_SCALE if isinstance(network.head, CosineHead) else 1

    def compute_logits(step: int) -> Tensor:
        rng = generator(step, "repair")
        device = device_of(network)
        chosen = np.asarray(all_inputs[rng.choice(indices, 2 * batch_size)])
        inputs, others = predictor.model.as_floats(torch.from_numpy(chosen).to(device)).chunk(2)
        draws = torch.from_numpy(rng.random((batch_size, 4), np.float32)).to(device)
        if inputs.ndim == 4:
            inputs = crop_and_flip(inputs, draws[:, :3], padding=min(MAX_CROP_PADDING, inputs.shape[-1] // 8))
        shares = MAX_MIXED_SHARE * draws[:, 3].reshape(-1, *[1] * (inputs.ndim - 1))
        return network(inputs.lerp(others, shares)) * scale / TEMPERATURE

    return Teacher(weights, range(STEPS), compute_logits)
