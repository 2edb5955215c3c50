"""The protections that a Stabilizer gives each kind of model."""

from dataclasses import replace

from torch import nn

from mindgap.methods.protect.outputs import Distribution, Logits, Outputs, Values
from mindgap.methods.protect.protections import ALL, FOR_LANGUAGE, FOR_VALUES, Protections


def recipe_for(name: str, model: nn.Module) -> tuple[type[Outputs], Protections]:
    """How the deployed model's outputs are kept, and the protections' defaults."""
    if name == "language":
        # Adapters have few directions, and damping would halve their learning.
        return Distribution, replace(FOR_LANGUAGE, rank=0) if _trains_only_adapters(model) else FOR_LANGUAGE
    return {"classes": (Logits, ALL), "values": (Values, FOR_VALUES)}[name]


def _trains_only_adapters(model: nn.Module) -> bool:
    """Each matrix that trains is far narrower on one side than on the other, as LoRA's are."""
    shapes = [weight.shape for weight in model.parameters() if weight.requires_grad and weight.ndim == 2]
    return all(4 * min(shape) < max(shape) for shape in shapes)
