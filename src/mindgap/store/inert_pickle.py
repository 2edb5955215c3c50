"""A `pickle_module` for `torch.load` that builds tensors and arrays, and imports and calls nothing else."""

import pickle
from functools import partial
from typing import IO, Any

import numpy as np

_NUMPY = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
_CLASSES = {"collections.OrderedDict", "torch.Size", "numpy.dtype", "numpy.ndarray"}
_FUNCTIONS = {"torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter", "_codecs.encode"}
_FUNCTIONS |= {f"{_NUMPY}.multiarray.scalar", f"{_NUMPY}.multiarray._reconstruct"}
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
    def find_class(self, module: str, name: str) -> Any:
        if module in _HOSTILE or (module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        if module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            module = f"{_NUMPY}.multiarray"
        # A pickle can set attributes on whatever it gets, so it gets nothing that is shared and can be changed.
        if f"{module}.{name}" in _FUNCTIONS:
            return partial(super().find_class(module, name))
        return super().find_class(module, name) if f"{module}.{name}" in _CLASSES else type("Inert", (Inert,), {})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
