"""An exponential average of a model's weights and BatchNorm statistics."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

WINDOWS_PER_TASK = 12


def decay_for(steps: int) -> float:
    """An average that looks back a twelfth of a task of `steps` updates, so that it has caught up by the end."""
    return max(0.0, 1 - WINDOWS_PER_TASK / steps)


@torch.no_grad()
def update_average(averaged: nn.Module, live: nn.Module, decay: float, updates: int, from_start: bool) -> None:
    """Move the average on, after the `updates`-th update.

    Unless the starting weights count (`from_start`), the average is debiased as in Adam, so that the random
    initialisation has no share in it."""
    weight = (1 - decay) if from_start else (1 - decay) / (1 - decay**updates)
    for old, new in zip(_tensors(averaged).values(), _tensors(live).values(), strict=True):
        _approach(old, new, weight)


class AveragedCopy:
    """The average of a user's model, which may be moved, loaded or given another head between tasks.

    `module` is one object throughout. It shares the frozen weights, so under LoRA it costs next to nothing."""

    _live_was: list[tuple]
    _precise: dict[str, Tensor]

    def __init__(self, live: nn.Module) -> None:
        self.live = live
        self.module = self._copy()
        self._note_live()

    def catch_up(self, always: bool = False) -> None:
        """Start again from the model, if anything but its optimizer has changed it."""
        if always or self._live_was != self._describe_live():
            fresh = self._copy()
            vars(self.module).clear()  # assigning to `__dict__` would empty `fresh` on Python 3.13.0
            vars(self.module).update(vars(fresh))
            self._note_live()

    @torch.no_grad()
    def update(self, decay: float) -> None:
        live, own, now = _tensors(self.live), _tensors(self.module), self._describe_live()
        if [entry[:-1] for entry in self._live_was] != [entry[:-1] for entry in now]:  # more than the values differ
            return self.catch_up()
        for name, new in live.items():
            old = own.get(name)
            if old is None or old.shape != new.shape or old.data_ptr() == new.data_ptr() != 0:
                continue  # a cache that the model has grown, or a shared weight
            _approach(self._precise.get(name, old), new, 1 - decay)
            if name in self._precise:
                old.copy_(self._precise[name])
        self._live_was = now

    def state_dict(self) -> dict[str, Tensor]:
        saved = self.module.state_dict().keys() - self._frozen()
        return {name: self._precise.get(name, own) for name, own in _tensors(self.module).items() if name in saved}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.catch_up()
        own = _tensors(self.module)
        for name, tensor in self.state_dict().items():
            own[name].copy_(tensor.copy_(state[name]))

    def _frozen(self) -> set[str]:
        return {name for name, parameter in self.live.named_parameters() if not parameter.requires_grad}

    def _copy(self) -> nn.Module:
        own = {
            id(p): nn.Parameter(p.detach().clone(), requires_grad=False) if p.requires_grad else p
            for p in self.live.parameters()
        }
        # Such as the weight that weight_norm computes: deepcopy refuses a tensor with a history.
        computed = (value for module in self.live.modules() for value in vars(module).values())
        memo = {id(value): value.detach() for value in computed if isinstance(value, Tensor) and not value.is_leaf}
        return copy.deepcopy(self.live, memo | own).eval()

    def _note_live(self) -> None:
        self._live_was, frozen = self._describe_live(), self._frozen()
        # In 16 bits, the average's small steps would be rounded away.
        self._precise = {
            name: own.float()
            for name, own in self.module.named_parameters()
            if own.dtype in (torch.float16, torch.bfloat16) and name not in frozen
        }

    def _describe_live(self) -> list[tuple]:
        return [(id(p), p.shape, p.device, p.dtype, p.requires_grad, p._version) for p in self.live.parameters()]


def _approach(old: Tensor, new: Tensor, weight: float) -> None:
    if old.is_floating_point():
        old.lerp_(new.to(old.dtype), weight)
    else:
        old.copy_(new)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
