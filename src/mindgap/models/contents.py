"""Listing a model's modules and tensors at every training step, without walking through the model each time."""

import operator
from typing import Any

from torch import Tensor, nn

from mindgap.models.eval_mode import overrides_train_or_eval
from mindgap.models.shards import sharded_modules


class ModelContents:
    """A model's modules, parameters and buffers. They are listed again only after one has been added or replaced.

    With LoRA, a model has thousands of modules, and each call of `model.parameters()` takes milliseconds.

    Attributes:
        modules: What `model.modules()` gives. It stays the same list until the model changes.
        parameters: The parameters by name.
        buffers: The buffers by name.
        overrides_modes: Whether any module overrides `train()` or `eval()`.
        is_sharded: Whether FSDP2 manages any module.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._list_again()

    def refresh(self) -> None:
        """Bring the attributes up to date with the model."""
        members = self._current_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._list_again()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The parameters and the buffers by name."""
        return {**self.parameters, **self.buffers}

    def _list_again(self) -> None:
        model = self._model
        self.modules = list(model.modules())
        self.parameters = dict(model.named_parameters())
        self.buffers = dict(model.named_buffers())
        self.overrides_modes = overrides_train_or_eval(model)
        self.is_sharded = bool(sharded_modules(model))
        self._members = self._current_members()

    def _current_members(self) -> list[Any]:
        """Return the children, parameters and buffers that the listed modules hold now."""
        members: list[Any] = []
        for module in self.modules:
            members += module._modules.values()
            members += module._parameters.values()
            members += module._buffers.values()
        return members
