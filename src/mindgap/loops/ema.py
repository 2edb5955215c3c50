"""The module that a Stabilizer serves: the average of a model that its user may change at any time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mindgap.loops.evaluation.label_alignment import alike
from mindgap.methods.averaging import (
    STATISTICS,
    BorrowedForward,
    averaged_weights,
    start_average,
    tensors_of,
    update_average,
)
from mindgap.methods.calls import eager_eval_mode
from mindgap.models.eval_mode import has_own_modes, preserve_state
from mindgap.models.shards import local, overwrite, reshard, sharded_modules
from mindgap.support.errors import UserError

SAMPLED_VALUES = 32  # of each weight. A fused optimizer, or a write to `.data`, shows only in the values.
_FOLLOWING: "WeakKeyDictionary[nn.Module, ref[ServedCopy]]" = WeakKeyDictionary()


class ServedCopy:
    """`module` is one object throughout, though the model may be moved, loaded or given another head.

    Until it `averages`, it shares the model's weights."""

    def __init__(self, live: nn.Module) -> None:
        self.live, self.averages, self._borrows = live, False, False
        self.module = self._copy()
        _FOLLOWING[self.module] = ref(self)

    @staticmethod
    def of(module: nn.Module) -> "ServedCopy | None":
        return known() if (known := _FOLLOWING.get(module)) else None

    def restart(self, averages: bool) -> None:
        self.averages = averages
        fresh = self._copy()
        vars(self.module).clear()  # assigning to `__dict__` would empty `fresh` on Python 3.13.0
        vars(self.module).update(vars(fresh))

    def catch_up(self, *, in_step: bool = False) -> None:
        """Take over whatever something other than the optimizer has changed in the model.

        Just before a step, a weight that was moved and put back, as in sharpness-aware training, has not changed."""
        if self.module not in _FOLLOWING:
            return
        reshard(self.live)
        if self._layout != self._describe_layout():
            self.restart(self.averages)
        elif not self.averages:
            self._move(1.0)
        elif changed := self._changed(by_version=not in_step):
            self._move(1.0, {*changed, *dict(self.live.named_buffers())})

    def update(self, decay: float) -> None:
        self._move(1 - decay)

    def release(self) -> None:
        """From now on `module` stays as it is."""
        self.catch_up()
        if not self.averages:
            self.restart(averages=True)
        _FOLLOWING.pop(self.module, None)
        for hook in self._hooks:
            hook.remove()

    def weights(self) -> dict[str, Tensor]:
        """Those that the live model has to be lent, to answer as `module` does."""
        self.catch_up()
        return averaged_weights(self.module, self.live) if self.averages else {}

    def verify(self, run: Callable[[nn.Module], Tensor]) -> None:
        """`module` has to answer as the model does with its weights."""
        if sharded_modules(self.live):  # there it is the model that runs
            return
        following = _FOLLOWING.pop(self.module)  # catching up reads the live weights too
        try:
            is_tied = runs_on(self.live, self.module, run)
        finally:
            _FOLLOWING[self.module] = following
        if is_tied and not self._borrows:
            self._borrows, self.module.forward = True, BorrowedForward(self.live, self.module)
        with eager_eval_mode(self.live, weights=self.weights()):
            expected = run(self.live)
        with eager_eval_mode(self.module):
            if not alike(run(self.module), expected, self.live):
                raise UserError(
                    "A copy of this model answers otherwise than the model does with the same weights, so its average "
                    "cannot be served. It may keep a state outside of itself. Set average=False."
                )

    def state_dict(self) -> dict[str, Tensor]:
        saved = self.module.state_dict().keys()
        return {name: self._precise.get(name, own) for name, own in self.weights().items() if name in saved}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.restart(averages=bool(state))
        if {name: own.shape for name, own in self.state_dict().items()} != {n: own.shape for n, own in state.items()}:
            raise UserError("This state is of a model with other trainable weights. Build the model as it was saved.")
        own = tensors_of(self.module.train())
        for name, tensor in self.state_dict().items():
            overwrite(tensor, state[name])
            overwrite(own[name], tensor)
        self.module.eval()

    def _copy(self) -> nn.Module:
        reshard(self.live)
        module = start_average(self.live, shared=not self.averages).train().eval()
        if self._borrows:
            module.forward = BorrowedForward(self.live, module)
        self._hooks = module.register_forward_pre_hook(_catch_up), module.register_state_dict_pre_hook(_catch_up)
        averaged = self._trained() if self.averages else {}
        # In 16 bits, the average's small steps would be rounded away.
        self._precise = {
            name: own.float()
            for name, own in tensors_of(module).items()
            if own.dtype in (torch.float16, torch.bfloat16) and (name in averaged or name.endswith(STATISTICS))
        }
        self._layout = self._describe_layout()
        self._note_values()
        return module

    @torch.no_grad()
    def _move(self, share: float, names: Collection[str] | None = None) -> None:
        own = {name: tensor for name, tensor in tensors_of(self.module).items() if names is None or name in names}
        precise = {name: tensor for name, tensor in self._precise.items() if name in own}
        with self._in_train_mode():
            update_average(own | precise, self.live, share)
            _copy_settings(self.live, self.module)
            for name, tensor in precise.items():
                own[name].copy_(tensor)
        self._note_values()

    @contextmanager
    def _in_train_mode(self) -> Iterator[None]:
        """Both networks, where eval mode may hold what it has merged or cached."""
        if not has_own_modes(self.module):
            yield
            return
        self.module.train()
        with nullcontext() if self.live.training else preserve_state(self.live) as writes:
            if writes:
                with writes:
                    self.live.train()
            yield
        self.module.eval()

    def _describe_layout(self) -> list[tuple]:
        shared = not self.averages
        return [
            (id(p), p.shape, p.device, p.dtype, p.requires_grad, shared and local(p).data_ptr())
            for p in self.live.parameters()
        ]

    def _note_values(self) -> None:
        if self.averages:
            trained = self._trained().values()
            self._values = [parameter._version for parameter in trained], samples_of(trained)

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.live.named_parameters() if parameter.requires_grad}

    def _changed(self, by_version: bool) -> list[str]:
        trained, (versions, then) = self._trained(), self._values
        moved = (samples_of(trained.values()) - then).abs().amax(dim=1) > 1e-5 * then.abs().amax(dim=1)
        flags = zip(trained.items(), versions, moved.tolist(), strict=True)
        return [name for (name, own), version, flag in flags if flag or (by_version and own._version != version)]


def samples_of(weights: Iterable[Tensor]) -> Tensor:
    """A row of values for each weight, evenly spaced over this process's part of it."""
    parts = [own if own.numel() else own.new_zeros(1) for own in map(local, weights)] or [torch.zeros(1)]
    return torch.stack([own.take(_places(own.numel(), own.device)).real.float().to(parts[0].device) for own in parts])


@cache
def _places(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (torch.arange(SAMPLED_VALUES) * (count - 1) // (SAMPLED_VALUES - 1)).to(device)


def _catch_up(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and (copy := ServedCopy.of(module)):
        copy.catch_up()


def _copy_settings(live: nn.Module, served: nn.Module) -> None:
    """Such as the number of the active head, or a cache that training has emptied. Hooks are not copied, so neither is
    a flag that says that they are installed."""
    for theirs, own in zip(live.modules(), served.modules(), strict=True):
        plain = (item for item in vars(theirs).items() if isinstance(item[1], bool | int | float | str | None))
        vars(own).update(item for item in plain if item[0] != "training" and "hook" not in item[0])


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(own, Tensor) for own in tree_leaves(result)):  # and not just a weight's device or type
            self.weights.update(id(own) for own in tree_leaves((args, kwargs)) if isinstance(own, nn.Parameter))
        return result


def runs_on(live: nn.Module, served: nn.Module, run: Callable[[nn.Module], object]) -> bool:
    """Whether `served` computes with weights of the live model that are not its own."""
    foreign = set(map(id, live.parameters())) - set(map(id, served.parameters()))
    with eager_eval_mode(live), eager_eval_mode(served), _Reads() as reads:
        run(served)
    return not foreign.isdisjoint(reads.weights)


def require_own_weights(model: nn.Module, run: Callable[[nn.Module], object]) -> None:
    if sharded_modules(model) or any(isinstance(vars(own).get("forward"), BorrowedForward) for own in model.modules()):
        return
    with eager_eval_mode(model), _Reads() as reads:
        run(model)
    if reads.weights and reads.weights.isdisjoint(map(id, model.parameters())):
        raise UserError(
            "This model computes with another one's weights, as a copy does whose `forward` had been replaced. "
            "Copy a model before a trainer or torch.compile has prepared it, or load it again."
        )
