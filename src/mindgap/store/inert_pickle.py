"""Read a pickle safely: build its tensors, arrays and plain containers, and import or call nothing else.

This module has `Unpickler` and `load`, so it can be passed to `torch.load` as its `pickle_module`.
"""

import pickle
import re
from functools import partial
from typing import IO, Any

import numpy as np

from mindgap.support.errors import UserError

# NumPy 2 renamed this module, and a pickle may have been written under either name.
_NUMPY_CORE = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
_ALLOWED_CLASSES = {
    "collections.OrderedDict",
    "collections.defaultdict",
    "builtins.list",
    "__builtin__.list",
    "torch.Size",
    "numpy.dtype",
    "numpy.ndarray",
}
_ALLOWED_FUNCTIONS = {
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
    "_codecs.encode",
    f"{_NUMPY_CORE}.multiarray.scalar",
    f"{_NUMPY_CORE}.multiarray._reconstruct",
    f"{_NUMPY_CORE}.numeric._frombuffer",
}
# These would be harmless as placeholders too. But no training script saves them, so the user should hear of the file.
_HOSTILE_MODULES = {"os", "posix", "nt", "sys", "subprocess", "shutil", "socket", "runpy"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Inert(dict):
    """A placeholder for a pickled object whose class is not allowed, such as a training script's arguments.

    It is a dict of the original object's items or attributes. Its methods accept what pickle does to rebuild an
    object, and run none of that object's code.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Inert":
        """Return another placeholder, for whatever the original call would have built."""
        return Inert()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, _: object) -> None:
        """Discard the items of an object that behaves like a list."""

    extend = append


class Unpickler(pickle.Unpickler):
    """An unpickler that reads any object but tensors, arrays and plain containers as an `Inert` placeholder.

    With `strict`, it refuses such objects instead. `options` are those of `pickle.Unpickler`.
    """

    def __init__(self, file: IO[bytes], *, strict: bool = False, **options: Any) -> None:
        super().__init__(file, **options)
        self._strict = strict

    def find_class(self, module: str, name: str) -> Any:
        """Return the class or function that the pickle names if it is allowed, and otherwise a placeholder class."""
        module = re.sub(r"^numpy\._?core(?=\.)", _NUMPY_CORE, module)
        full_name = f"{module}.{name}"
        # A pickle can set attributes on whatever it gets. So it gets a wrapper of a function and a new subclass of
        # `Inert`, and never an object that is shared and can be changed.
        if full_name in _ALLOWED_FUNCTIONS:
            return partial(super().find_class(module, name))
        if full_name in _ALLOWED_CLASSES:
            return super().find_class(module, name)
        is_hostile_builtin = module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS
        if self._strict or module in _HOSTILE_MODULES or is_hostile_builtin:
            # torch's own refusals say "GLOBAL" too, and callers recognise both by that word.
            raise pickle.UnpicklingError(f"it is refused because it would run code (GLOBAL {full_name})")
        return type("Inert", (Inert,), {})


def load(file: IO[bytes], **options: Any) -> Any:
    """Read a pickle like `pickle.load`, but with this module's safe `Unpickler`."""
    return Unpickler(file, **options).load()


def read_pickle(file: IO[bytes], name: object, *keys: str) -> list[Any]:
    """Return the values of `keys` from a pickled dict of arrays that Python 2 or 3 wrote.

    `name` is what error messages call the file.
    """
    try:
        content = load(file, strict=True, encoding="latin1")
        content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{name} cannot be read: {error}.") from error
    if missing := [key for key in keys if key not in content]:
        raise UserError(f"{name} lacks {', '.join(missing)}.")
    return [content[key] for key in keys]
