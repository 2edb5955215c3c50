"""Checkpointing whatever a plugin holds in its attributes, without letting a checkpoint run code of its choice."""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import joblib
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from mindgap.methods.context import Batch, Context
from mindgap.support.errors import UserError
from mindgap.training.model_structure import ModelStructure

# What can be built from any arguments without harm, by its package.
_HARMLESS = {
    "builtins": {"bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range", "set", "slice"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}
    | {"__generator_ctor", "__randomstate_ctor", "__bit_generator_ctor", "__pyx_unpickle_SeedSequence"}
    | {"SeedSequence", "PCG64", "MT19937"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "random": {"Random"},
    "torch": {"Generator", "Size", "device"},
}
_HARMLESS_HOMES = ("torch.nn.modules.", "torch.optim.")  # their classes


class PluginState:
    """The state of some `plugins`. What belongs to the run, such as the model's weights, is kept as a reference."""

    def __init__(
        self,
        plugins: Mapping[str, object],
        strategy: nn.Module,
        optimizer: torch.optim.Optimizer,
        context: Context,
        device: torch.device,
    ) -> None:
        self.plugins, self.model, self.device = plugins, strategy.get_submodule("model"), device
        self._of_the_run: dict[str, object] = {
            "optimizer": optimizer,
            "context": context,
            "labels": context.train.labels,
        }
        self._of_the_run |= {f"context.{name}": getattr(context, name) for name in ("train", "order", "memory")}
        self._of_the_run |= {f"plugin.{name}": plugin for name, plugin in plugins.items()}
        self._of_the_run |= dict(chain(strategy.named_modules(prefix="run"), strategy.named_parameters("run")))
        trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
        known = set(strategy.parameters())
        self._added = [parameter for parameter in trained if parameter not in known]  # by a part, to the optimizer
        self._of_the_run |= {f"trained.{place}": parameter for place, parameter in enumerate(self._added)}
        self._of_the_run |= dict(_functions({**dict(strategy.named_modules()), **plugins})) if plugins else {}
        self._kinds = {Batch, type(context.order.timeline.after(0)), *map(type, strategy.modules())}
        self._homes = {kind.__module__ for plugin in plugins.values() for kind in type(plugin).__mro__}
        self._homes = {home for home in self._homes if not home.startswith(("builtins", "torch", "mindgap", "typing"))}
        self._wiring = ModelStructure(self.model, optimizer, self._is_plugins)
        # These need not be kept for as long as they stay as they were made.
        self._as_made = {
            (name, key): contents
            for name, plugin in plugins.items()
            for key, value in _state_of(plugin).items()
            if self._dump(value) is None and (contents := _contents(value))
        }
        if problem := self.state_dict().get("problem"):
            raise UserError(f"A run could not resume. {problem}")

    def state_dict(self) -> dict[str, Any]:
        """A run is not lost over an attribute that appears later and cannot be kept. Its checkpoint is refused."""
        if not self.plugins:
            return {}
        if problem := self._wiring.problem:
            return {"problem": f"{problem} Make the change in setup, and switch it on by an attribute."}
        saved = {}
        for name, plugin in self.plugins.items():
            state = {key: value for key, value in _state_of(plugin).items() if not self._is_as_made(name, key, value)}
            saved[name] = self._dump(state)
            if saved[name] is None:
                key = next(key for key, value in state.items() if self._dump(value) is None)
                return {
                    "problem": f"A checkpoint cannot hold {type(plugin).__name__}.{key}. Leave it out in __getstate__."
                }
        trained = [parameter.detach() for parameter in self._added]
        return {"plugins": saved, "trained": trained, "wiring": self._wiring.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "problem" in state:
            raise ValueError(state["problem"])
        for name, (content, tensors) in state["plugins"].items():
            try:
                attributes = self._load(content, [self._placed(*pair) for pair in tensors])
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise ValueError(error) from error
            plugin = self.plugins[name]
            getattr(plugin, "__setstate__", vars(plugin).update)(attributes)
        for parameter, values in zip(self._added, state["trained"], strict=False):
            parameter.detach().copy_(values)
        self._wiring.load_state_dict(state["wiring"])

    def _is_plugins(self, function: Any) -> bool:
        return getattr(getattr(function, "func", function), "__module__", None) in self._homes

    def _is_as_made(self, name: str, key: str, value: object) -> bool:
        return (name, key) in self._as_made and self._as_made[name, key] == _contents(value)

    def _references(self) -> dict[str, object]:
        return self._of_the_run | dict(self.model.named_buffers("buffer"))  # a forward pass may replace those

    def _dump(self, value: object) -> tuple[Tensor, list[tuple[Tensor, bool]]] | None:
        """The pickle, and its tensors with whether each is on the run's device. None unless it can be read again."""
        names: dict[int, str | int] = {id(own): name for name, own in self._references().items()}
        tensors: list[Tensor] = []

        class Writer(pickle.Pickler):
            def persistent_id(self, own: object) -> str | int | None:
                if isinstance(own, Tensor) and id(own) not in names:
                    names[id(own)] = len(tensors)
                    tensors.append(own)
                return names.get(id(own))

        try:
            Writer(buffer := io.BytesIO(), protocol=4).dump(value)
            self._load(content := torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8), tensors)
        except (pickle.PickleError, TypeError, AttributeError):
            return None
        return content, [(tensor, tensor.device.type == self.device.type) for tensor in tensors]

    def _load(self, content: Tensor, tensors: list[Tensor]) -> Any:
        references, allows = self._references(), self._allows

        class Reader(pickle.Unpickler):
            def persistent_load(self, name: str | int) -> object:
                return tensors[name] if isinstance(name, int) else references[name]

            def find_class(self, module: str, name: str) -> Any:
                found = reduce(getattr, name.split("."), sys.modules.get(module))
                if not allows(module, name, found):
                    raise pickle.UnpicklingError(f"it would run {module}.{name}.")
                return found

        return Reader(io.BytesIO(content.numpy().tobytes())).load()

    def _allows(self, module: str, name: str, found: object) -> bool:
        if name in _HARMLESS.get(module.partition(".")[0], ()) or isinstance(found, torch.dtype):
            return True
        home = getattr(found, "__module__", None) or ""
        is_class = isinstance(found, type)
        return home in self._homes or (is_class and (found in self._kinds or home.startswith(_HARMLESS_HOMES)))

    def _placed(self, tensor: Tensor, was_on_device: bool) -> Tensor:
        moved = tensor.detach().to(self.device if was_on_device else "cpu").requires_grad_(tensor.requires_grad)
        return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _state_of(plugin: object) -> dict[str, Any]:
    return getattr(plugin, "__getstate__", lambda: vars(plugin))() or {}


def _contents(value: object) -> str | None:
    with suppress(pickle.PickleError, TypeError, AttributeError):
        return joblib.hash(value)
    return None


def _functions(owners: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """And hooks' handles. Those that the run was built with are made again when it resumes, so they are not pickled."""
    for name, owner in owners.items():
        for key, value in vars(owner).items():
            if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
                yield f"function.{name}.{key}", value
            handles = (own for own in tree_leaves(value) if isinstance(own, RemovableHandle))
            yield from ((f"handle.{name}.{key}.{place}", own) for place, own in enumerate(handles))
