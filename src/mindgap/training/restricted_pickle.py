"""Pickling a plugin's attributes such that loading them cannot run code of a checkpoint's choice."""

import io
import pickle
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

PICKLING_ERRORS = (pickle.PickleError, TypeError, AttributeError, RuntimeError)

_PICKLE_PROTOCOL = 4
# The classes and functions that do no harm whatever their arguments are, by their top-level package.
_HARMLESS_NAMES = {
    "builtins": {"bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range", "set", "slice"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {
        # Arrays and scalars
        "dtype",
        "ndarray",
        "_reconstruct",
        "_frombuffer",
        "scalar",
        # Random generators
        "__generator_ctor",
        "__randomstate_ctor",
        "__bit_generator_ctor",
        "__pyx_unpickle_SeedSequence",
        "SeedSequence",
        "PCG64",
        "MT19937",
    },
    "pathlib": {"PosixPath", "WindowsPath"},
    "random": {"Random"},
    "torch": {"Generator", "Size", "device"},
}
# The classes in these packages, which are torch's layers and optimizers, are harmless too.
_HARMLESS_CLASS_PACKAGES = ("torch.nn.modules.", "torch.optim.")


@dataclass(frozen=True)
class AllowList:
    """The classes and functions that a pickle may use, beside a fixed list of harmless ones.

    Attributes:
        modules: The names of the modules from which everything is allowed. These hold the plugins' own code.
        classes: Further classes that are allowed, such as those of the model's layers.
    """

    modules: Collection[str]
    classes: Collection[type]

    def allows(self, module_name: str, name: str, target: object) -> bool:
        """Return whether a pickle may use `target`, which it asked for as `module_name.name`."""
        package = module_name.partition(".")[0]
        if name in _HARMLESS_NAMES.get(package, ()) or isinstance(target, torch.dtype):
            return True
        # A module may import any function, so what counts is where the target was defined.
        defining_module = getattr(target, "__module__", None) or ""
        if defining_module in self.modules:
            return True
        if not isinstance(target, type):
            return False
        return target in self.classes or defining_module.startswith(_HARMLESS_CLASS_PACKAGES)


def dump_pickle(value: object, references: Mapping[str, object]) -> tuple[Tensor, list[Tensor]]:
    """Pickle a value, but leave out its tensors and the objects in `references`.

    The pickle names a referenced object by its key, and a tensor by its index in the returned list.

    Returns:
        The pickle's bytes as a uint8 tensor, and the tensors that were left out of it.
    """
    buffer = io.BytesIO()
    pickler = _ReferencePickler(buffer, references)
    pickler.dump(value)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8), pickler.tensors


def load_pickle(content: Tensor, tensors: list[Tensor], references: Mapping[str, object], allow_list: AllowList) -> Any:
    """Return the value that `dump_pickle` turned into `content` and `tensors`.

    Raises:
        pickle.UnpicklingError: If the pickle uses a class or a function that is not allowed.
    """
    return _RestrictedUnpickler(io.BytesIO(content.numpy().tobytes()), tensors, references, allow_list).load()


def code_used_by(value: object) -> list[Any]:
    """Return the functions and classes that pickling the value would need, in a fixed order.

    Python's built-in ones are left out, because a pickle that can use `getattr` can reach any code.
    """
    collector = _CodeCollector(io.BytesIO(), protocol=_PICKLE_PROTOCOL)
    collector.found = {}
    with suppress(*PICKLING_ERRORS):  # No copy of such a value can be saved anyway.
        collector.dump(value)
    return [code for code in collector.found.values() if code.__module__ not in ("builtins", None)]


class _CodeCollector(pickle.Pickler):
    """A pickler that only notes the functions and classes that it meets, by their ids."""

    found: dict[int, Any]

    def persistent_id(self, value: object) -> int | None:
        """Note a function or a class. Return an id for those and for tensors, so that they are not pickled."""
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            self.found[id(value)] = value
            return 0
        return 0 if isinstance(value, Tensor) else None


class _ReferencePickler(pickle.Pickler):
    """A pickler that writes an id in place of each referenced object and each tensor, and collects those tensors."""

    def __init__(self, file: io.BytesIO, references: Mapping[str, object]) -> None:
        super().__init__(file, protocol=_PICKLE_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._persistent_ids: dict[int, str | int] = {id(target): key for key, target in references.items()}

    def persistent_id(self, value: object) -> str | int | None:
        """Return a referenced object's key, a tensor's index, or None for a value that is to be pickled as usual."""
        if isinstance(value, Tensor) and id(value) not in self._persistent_ids:
            self._persistent_ids[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._persistent_ids.get(id(value))


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and uses only the classes and functions on an allow list."""

    def __init__(
        self, file: io.BytesIO, tensors: list[Tensor], references: Mapping[str, object], allow_list: AllowList
    ) -> None:
        super().__init__(file)
        self._tensors = tensors
        self._references = references
        self._allow_list = allow_list

    def persistent_load(self, persistent_id: str | int) -> object:
        """Return the tensor with this index, or the referenced object with this key."""
        if isinstance(persistent_id, int):
            return self._tensors[persistent_id]
        return self._references[persistent_id]

    def find_class(self, module_name: str, name: str) -> Any:
        """Return a class or a function from a module that is already imported, and raise unless it is allowed."""
        target: Any = sys.modules.get(module_name)
        for attribute in name.split("."):
            target = getattr(target, attribute)
        if not self._allow_list.allows(module_name, name, target):
            raise pickle.UnpicklingError(f"it would run {module_name}.{name}.")
        return target
