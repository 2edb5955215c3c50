"""The module that a Stabilizer serves: the average of a model that its user may change at any time."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mindgap.methods.averaging import start_average, tensors_of, update_average


class ServedCopy:
    """`module` is one object throughout, though the model may be moved, loaded or given another head between tasks."""

    _live_was: list[tuple]
    _precise: dict[str, Tensor]

    def __init__(self, live: nn.Module) -> None:
        self.live = live
        self.module = start_average(self.live).eval()
        self._note_live()

    def catch_up(self, always: bool = False) -> None:
        """Start again from the model, if anything but its optimizer has changed it."""
        if always or self._live_was != self._describe_live():
            fresh = start_average(self.live).eval()
            vars(self.module).clear()  # assigning to `__dict__` would empty `fresh` on Python 3.13.0
            vars(self.module).update(vars(fresh))
            self._note_live()

    @torch.no_grad()
    def update(self, decay: float) -> None:
        own, now = tensors_of(self.module), self._describe_live()
        if [entry[:-1] for entry in self._live_was] != [entry[:-1] for entry in now]:  # more than the values differ
            return self.catch_up()
        update_average(own | self._precise, self.live, 1 - decay)
        for name, precise in self._precise.items():
            own[name].copy_(precise)
        self._live_was = now

    def state_dict(self) -> dict[str, Tensor]:
        saved = self.module.state_dict().keys() - self._frozen()
        return {name: self._precise.get(name, own) for name, own in tensors_of(self.module).items() if name in saved}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.catch_up()
        own = tensors_of(self.module)
        for name, tensor in self.state_dict().items():
            own[name].copy_(tensor.copy_(state[name]))

    def _frozen(self) -> set[str]:
        return {name for name, parameter in self.live.named_parameters() if not parameter.requires_grad}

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
