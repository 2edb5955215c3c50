"""The module that a Stabilizer serves: an exponential moving average (EMA) of the model that is training."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from mindgap.loops.weight_checks import uses_live_weights
from mindgap.methods.averaging import (
    RUNNING_STATISTICS,
    BorrowedForward,
    averaged_weights,
    copy_for_averaging,
    parameters_and_buffers,
    update_average,
)
from mindgap.methods.calls import eager_eval_mode
from mindgap.models.contents import ModelContents
from mindgap.models.eval_mode import preserve_state
from mindgap.models.invariants import equal_up_to_rounding, sample_weight_values
from mindgap.models.shards import local_shard, overwrite, reshard
from mindgap.support.errors import UserError

CHANGE_TOLERANCE = 1e-5  # as a share of the weight's largest sampled entry
_PLAIN_TYPES = (bool, int, float, str, type(None))

# Maps each served module that still follows its live model to the ServedCopy that manages it.
_ACTIVE_COPIES: "WeakKeyDictionary[nn.Module, ref[ServedCopy]]" = WeakKeyDictionary()


class ServedCopy:
    """Keeps a copy of a model to predict with, while the user may move, load or extend the original at any time.

    Attributes:
        live: The model that is training.
        module: The copy, in eval mode. It stays the same object throughout, so users can hold on to it.
        is_averaging: Whether the copy has averaged weights of its own. If not, it shares the live model's.
    """

    def __init__(self, live: nn.Module) -> None:
        self.live = live
        self.is_averaging = False
        self._borrows_forward = False  # whether the copy predicts by swapping its weights into the live model
        self._live_contents = ModelContents(live)
        self.module = self._build_copy()
        self._copy_contents = ModelContents(self.module)
        _ACTIVE_COPIES[self.module] = ref(self)

    @staticmethod
    def find(module: nn.Module) -> "ServedCopy | None":
        """Return the ServedCopy that keeps `module` up to date, or None if there is none."""
        reference = _ACTIVE_COPIES.get(module)
        return reference() if reference else None

    def restart(self, is_averaging: bool) -> None:
        """Make `module` a fresh copy of the live model, while it stays the same object."""
        self.is_averaging = is_averaging
        fresh = self._build_copy()
        vars(self.module).clear()  # assigning to `__dict__` would empty `fresh` on Python 3.13.0
        vars(self.module).update(vars(fresh))

    def catch_up(self, *, before_step: bool = False) -> None:
        """Take over whatever has changed in the live model other than through the optimizer, such as loaded weights.

        Just `before_step`, only a change of values counts. Sharpness-aware training moves the weights and puts them
        back at that point, which must not reset their average.
        """
        if self.module not in _ACTIVE_COPIES or (before_step and not self.is_averaging):
            return
        self._refresh_live_contents()
        if self._layout != self._parameter_layout():
            self.restart(self.is_averaging)
        elif not self.is_averaging:
            self._move_towards_live(1.0)
        else:
            changed = self._changed_weights(count_any_write=not before_step)
            if changed:
                self._move_towards_live(1.0, names={*changed, *self._live_contents.buffers})

    def update(self, decay: float) -> None:
        """Set the average to `decay * average + (1 - decay) * live`, after an optimizer step."""
        if self.is_averaging:
            self._refresh_live_contents()
            self._move_towards_live(1 - decay)
        else:
            self.catch_up()

    def release(self) -> None:
        """Stop following the live model, and leave `module` with its own copy of the present weights."""
        self.catch_up()
        _ACTIVE_COPIES.pop(self.module, None)
        if not self.is_averaging:
            self.restart(is_averaging=True)
        for hook in self._hooks:
            hook.remove()

    def averaged_weights(self) -> dict[str, Tensor]:
        """Return the tensors to swap into the live model so that it predicts as `module` does. Empty without an EMA."""
        self.catch_up()
        return averaged_weights(self.module, self.live) if self.is_averaging else {}

    def verify(self, run: Callable[[nn.Module], Tensor]) -> None:
        """Raise unless `run(module)` gives the same outputs as the live model does with the averaged weights.

        A copy whose `forward` still runs the live model is repaired first: it then swaps its weights in for each call.
        """
        if self._live_contents.is_sharded:  # a sharded model's copy always runs the live model
            return
        # Catching up would read the live weights too, so it is turned off during this test.
        reference = _ACTIVE_COPIES.pop(self.module)
        try:
            runs_live_model = uses_live_weights(self.module, self.live, run)
        finally:
            _ACTIVE_COPIES[self.module] = reference
        if runs_live_model and not self._borrows_forward:
            self.module.forward = BorrowedForward(self.live, self.module)
            self._borrows_forward = True

        with eager_eval_mode(self.live, weights=self.averaged_weights()):
            expected = run(self.live)
        with eager_eval_mode(self.module):
            if not equal_up_to_rounding(run(self.module), expected, self.live):
                raise UserError(
                    "A copy of this model gives different outputs than the model does with the same weights, so its "
                    "average cannot be served. It may keep some state outside of itself. Set average=False."
                )

    def state_dict(self) -> dict[str, Tensor]:
        """Return the averaged tensors that a checkpoint of the model would have, with 16-bit ones in float32."""
        persistent_names = self.module.state_dict().keys()
        weights = self.averaged_weights()
        return {
            name: self._float32_averages.get(name, tensor)
            for name, tensor in weights.items()
            if name in persistent_names
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the average from `state_dict()`. An empty state means that the weights are not averaged."""
        self.restart(is_averaging=bool(state))
        expected_shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        if expected_shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise UserError("This state is of a model with other trainable weights. Build the model as it was saved.")
        module_tensors = parameters_and_buffers(self.module.train())
        for name, average in self.state_dict().items():
            overwrite(average, state[name])
            overwrite(module_tensors[name], average)  # a different tensor if the module is in 16 bits
        self.module.eval()

    def _build_copy(self) -> nn.Module:
        """Return a new copy of the live model in eval mode, and reset all that this object tracks about the two."""
        self._refresh_live_contents()
        module = copy_for_averaging(self.live, share_trainable=not self.is_averaging).train().eval()
        if self._borrows_forward:
            module.forward = BorrowedForward(self.live, module)
        self._hooks = [module.register_forward_pre_hook(_catch_up), module.register_state_dict_pre_hook(_catch_up)]
        will_be_updated = self.is_averaging and self.module in _ACTIVE_COPIES
        averaged_names = self._trainable_weights().keys() if will_be_updated else ()
        # In 16 bits, the average's small steps would be rounded away.
        self._float32_averages = {
            name: tensor.float()
            for name, tensor in parameters_and_buffers(module).items()
            if tensor.dtype in (torch.float16, torch.bfloat16)
            and (name in averaged_names or name.endswith(RUNNING_STATISTICS))
        }
        self._layout = self._parameter_layout()
        self._remember_live_weights()
        return module

    def _refresh_live_contents(self) -> None:
        """List the live model's modules and tensors as they are now. Under FSDP2, those are the shards."""
        self._live_contents.refresh()
        if self._live_contents.is_sharded:
            reshard(self.live)
            self._live_contents.refresh()

    @torch.no_grad()
    def _move_towards_live(self, share: float, names: Collection[str] | None = None) -> None:
        """Move the copy's tensors, or only those in `names`, this `share` of the way to the live model's."""
        self._copy_contents.refresh()
        tensors = {
            name: tensor for name, tensor in self._copy_contents.tensors.items() if names is None or name in names
        }
        float32_averages = {name: tensor for name, tensor in self._float32_averages.items() if name in tensors}
        with self._both_in_train_mode():
            update_average(tensors | float32_averages, self._live_contents.tensors, share)
            _copy_plain_attributes(self._live_contents.modules, self._copy_contents.modules)
            for name, average in float32_averages.items():
                tensors[name].copy_(average)
        self._remember_live_weights()

    @contextmanager
    def _both_in_train_mode(self) -> Iterator[None]:
        """Put the copy and the live model in train mode for a while, if they have a custom `train` or `eval`.

        Such a model may merge adapters into its weights or cache results in eval mode, which must not be averaged.
        """
        if not self._copy_contents.overrides_modes:
            yield
            return
        self.module.train()
        with ExitStack() as stack:
            if not self.live.training:
                undoable_writes = stack.enter_context(preserve_state(self.live))
                with undoable_writes:
                    self.live.train()
                self._live_contents.refresh()  # for now, the model has copies of its buffers
            yield
        self.module.eval()

    def _parameter_layout(self) -> list[tuple]:
        """Describe the live model's parameters without their values. If this changes, the copy has to be rebuilt."""
        layout = []
        for weight in self._live_contents.parameters.values():
            shared_address = None if self.is_averaging else local_shard(weight).data_ptr()
            layout.append((id(weight), weight.shape, weight.device, weight.dtype, weight.requires_grad, shared_address))
        return layout

    def _trainable_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._live_contents.parameters.items() if weight.requires_grad}

    def _remember_live_weights(self) -> None:
        """Keep torch's write counter and a few values of each trainable weight, in order to notice later changes."""
        if self.is_averaging:
            weights = self._trainable_weights().values()
            self._known_versions = [weight._version for weight in weights]
            self._known_samples = sample_weight_values(weights)

    def _changed_weights(self, count_any_write: bool) -> list[str]:
        """Return the names of the trainable weights that have changed since `_remember_live_weights`.

        Values are always compared, because a fused optimizer or a write to `.data` does not advance torch's write
        counter. With `count_any_write`, an advanced counter is enough too.
        """
        weights = self._trainable_weights()
        differences = (sample_weight_values(weights.values()) - self._known_samples).abs().amax(dim=1)
        moved_flags = (differences > CHANGE_TOLERANCE * self._known_samples.abs().amax(dim=1)).tolist()
        changed = []
        for (name, weight), version, has_moved in zip(weights.items(), self._known_versions, moved_flags, strict=True):
            if has_moved or (count_any_write and weight._version != version):
                changed.append(name)
        return changed


def _catch_up(module: nn.Module, *_: Any) -> None:
    """Bring a served module up to date. This hook runs before its forward pass and before its `state_dict`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return
    served_copy = ServedCopy.find(module)
    if served_copy:
        served_copy.catch_up()


def _copy_plain_attributes(live_modules: list[nn.Module], served_modules: list[nn.Module]) -> None:
    """Copy each submodule's flags, numbers, strings and Nones from the live model to the served one.

    Examples are the index of the active head, or a cache that training has set to None. The train mode is left out.
    So is any flag about hooks, since the hooks themselves are not copied.
    """
    for live_module, served_module in zip(live_modules, served_modules, strict=True):
        for name, value in vars(live_module).items():
            if isinstance(value, _PLAIN_TYPES) and name != "training" and "hook" not in name:
                vars(served_module)[name] = value
