"""The two teachers of a repair of mindgap's own update. They use the training examples that the run has kept."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mindgap.data.examples import crop_and_flip
from mindgap.deploy.gate.scoring import Predictor
from mindgap.methods.calls import device_of
from mindgap.methods.repair.teacher import CLASSIFIER_TEMPERATURE, OLD_IMPORTANCE_FOR_CLASSIFIER, Teacher
from mindgap.models.classifier import CosineHead
from mindgap.support.randomness import generator

STEPS = 100
OLD_BATCH_SIZE = 20
NEW_BATCH_SIZE = 12
COSINE_SCALE = 16  # turns a cosine head's scores into logits of a usual size
MAX_CROP_PADDING = 4
MAX_MIXED_SHARE = 0.5


def teachers_for_run(predictor: Predictor, task_count: int) -> tuple[Teacher, Teacher] | None:
    """Return the old and the new teacher, or None if the run has kept no old or no new training examples."""
    is_new = np.array(predictor.examples.memory.index.tasks) == task_count
    if is_new.all() or not is_new.any():
        return None
    old = _make_teacher(predictor, predictor.weights_before, np.flatnonzero(~is_new), OLD_BATCH_SIZE)
    new = _make_teacher(predictor, predictor.weights_after, np.flatnonzero(is_new), NEW_BATCH_SIZE)
    return replace(old, importance=OLD_IMPORTANCE_FOR_CLASSIFIER), new


def _make_teacher(predictor: Predictor, weights: dict[str, Tensor], indices: np.ndarray, batch_size: int) -> Teacher:
    """Return a teacher whose batches are random variations of the kept examples at `indices`.

    A few hundred examples are soon learned by heart. Teachers need no labels, so the examples can be varied freely:
    images are cropped and flipped, and each example is mixed with another.
    """
    network = predictor.network
    scale = COSINE_SCALE if isinstance(network.head, CosineHead) else 1

    def compute_logits(step: int) -> Tensor:
        rng = generator(step, "repair")
        device = device_of(network)
        chosen = predictor.examples.memory.inputs[rng.choice(indices, 2 * batch_size)]
        inputs, others = predictor.model.as_floats(torch.from_numpy(chosen).to(device)).chunk(2)
        draws = torch.from_numpy(rng.random((batch_size, 4), np.float32)).to(device)
        if inputs.ndim == 4:
            inputs = crop_and_flip(inputs, draws[:, :3], padding=min(MAX_CROP_PADDING, inputs.shape[-1] // 8))
        shares = MAX_MIXED_SHARE * draws[:, 3].reshape(-1, *[1] * (inputs.ndim - 1))
        return network(inputs.lerp(others, shares)) * scale / CLASSIFIER_TEMPERATURE

    return Teacher(weights, range(STEPS), compute_logits)
