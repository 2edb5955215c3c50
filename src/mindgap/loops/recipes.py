"""A Stabilizer's defaults for each kind of model."""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from mindgap.methods.protect.outputs import StoredDistribution, StoredLogits, StoredOutputs, StoredValues
from mindgap.methods.protect.protections import (
    CLASSIFIER_PROTECTIONS,
    LANGUAGE_PROTECTIONS,
    REGRESSION_PROTECTIONS,
    Protections,
)

# The kinds of model. A Stabilizer's state stores one of these strings under "recipe".
CLASSIFIER = "classes"
LANGUAGE_MODEL = "language"
CUSTOM_LOSS = "values"  # the user gave a `loss`, as for regression

ADAPTER_ASPECT_RATIO = 4  # a matrix that is more than this many times as long as it is wide counts as an adapter


class Recipe(NamedTuple):
    """How to protect one kind of model."""

    output_type: type[StoredOutputs]  # how the outputs before a task are stored, and compared with later ones
    protections: Protections  # the defaults, which the user's arguments override


def recipe_for(model_kind: str, model: nn.Module) -> Recipe:
    """Return the recipe for a classifier, a language model or a model with a custom loss."""
    if model_kind == LANGUAGE_MODEL:
        # Adapters have few directions to learn in, and LPR would halve their learning.
        protections = replace(LANGUAGE_PROTECTIONS, rank=0) if _trains_only_adapters(model) else LANGUAGE_PROTECTIONS
        return Recipe(StoredDistribution, protections)
    return {
        CLASSIFIER: Recipe(StoredLogits, CLASSIFIER_PROTECTIONS),
        CUSTOM_LOSS: Recipe(StoredValues, REGRESSION_PROTECTIONS),
    }[model_kind]


def _trains_only_adapters(model: nn.Module) -> bool:
    """Return whether every trainable matrix is long and narrow, as LoRA's are."""
    shapes = [weight.shape for weight in model.parameters() if weight.requires_grad and weight.ndim == 2]
    return all(ADAPTER_ASPECT_RATIO * min(shape) < max(shape) for shape in shapes)
