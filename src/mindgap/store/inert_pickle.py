"""Reading pickles: this builds tensors, arrays and plain containers, and imports and calls nothing else.

The module is also a `pickle_module` for `torch.load`."""

import pickle
import re
from functools import partial
from typing import IO, Any

import numpy as np

from mindgap.support.errors import UserError

_NUMPY = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
_CLASSES = {"collections.OrderedDict", "collections.defaultdict", "builtins.list", "__builtin__.list"}
_CLASSES |= {"torch.Size", "numpy.dtype", "numpy.ndarray"}
_FUNCTIONS = {"torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter", "_codecs.encode"}
_FUNCTIONS |= {f"{_NUMPY}.multiarray.scalar", f"{_NUMPY}.multiarray._reconstruct", f"{_NUMPY}.numeric._frombuffer"}
# These would be inert too. But no training script saves them, so the user should hear of such a file.
_HOSTILE = {"os", "posix", "nt", "sys", "subprocess", "shutil", "socket", "runpy"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Inert(dict):
    """Stands in for any other object, and for what calling it gives. Its items are that one's items or attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Inert":
        return Inert()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, _: object) -> None:
        pass

    extend = append


class Unpickler(pickle.Unpickler):
    """Any other object is read as an `Inert`, or with `strict` is refused."""

    def __init__(self, file: IO[bytes], *, strict: bool = False, **options: Any) -> None:
        super().__init__(file, **options)
        self._strict = strict

    def find_class(self, module: str, name: str) -> Any:
        module = re.sub(r"^numpy\._?core(?=\.)", _NUMPY, module)
        # A pickle can set attributes on whatever it gets, so it gets nothing that is shared and can be changed.
        if f"{module}.{name}" in _FUNCTIONS:
            return partial(super().find_class(module, name))
        if f"{module}.{name}" in _CLASSES:
            return super().find_class(module, name)
        if self._strict or module in _HOSTILE or (module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS):
            raise pickle.UnpicklingError(f"refused, because it would run code (GLOBAL {module}.{name})")
        return type("Inert", (Inert,), {})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def read_pickle(file: IO[bytes], name: object, *keys: str) -> list[Any]:
    """The values of `keys` in a pickled dict of arrays, written by Python 2 or 3."""
    try:
        content = load(file, strict=True, encoding="latin1")
        content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{name} cannot be read: {error}.") from error
    if missing := [key for key in keys if key not in content]:
        raise UserError(f"{name} lacks {', '.join(missing)}.")
    return [content[key] for key in keys]
