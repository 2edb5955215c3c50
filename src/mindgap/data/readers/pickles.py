"""Reading pickles of arrays without running any code in them."""

import pickle
from typing import IO, Any

import numpy as np

from mindgap.support.errors import UserError

_NUMPY = {"_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"}
_PLAIN = {("collections", "OrderedDict"), ("collections", "defaultdict"), ("_codecs", "encode")}
_PLAIN |= {("builtins", "list"), ("__builtin__", "list")}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.split(".")
        if package[0] == "numpy" and name in _NUMPY and package[-1] in ("numpy", "multiarray", "numeric"):
            core = "_core" if int(np.__version__.split(".")[0]) >= 2 else "core"
            return super().find_class(module if len(package) == 1 else f"numpy.{core}.{package[-1]}", name)
        if (module, name) in _PLAIN:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"refused, because it would run {module}.{name}")


def read_pickle(file: IO[bytes], name: object, *keys: str) -> list[Any]:
    """The values of `keys` in a pickled dict, written by Python 2 or 3."""
    try:
        content = _ArraysOnly(file, encoding="latin1").load()
        content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{name} cannot be read: {error}.") from error
    if missing := [key for key in keys if key not in content]:
        raise UserError(f"{name} lacks {', '.join(missing)}.")
    return [content[key] for key in keys]
