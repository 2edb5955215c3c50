"""A fingerprint of what a notebook or the running script defines, which has no file of its own to read."""

from contextlib import suppress
from inspect import isclass, isfunction, ismodule
from types import CodeType
from typing import Any

import joblib

_WRAPPED = ("__func__", "fget", "func")  # of static and class methods, properties and partial functions
_BOOKKEEPING = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__weakref__",
    "__annotations__",
    "__slotnames__",
    "_abc_impl",
}


class Definitions:
    """A class or function of `__main__`, with all that it uses of that module, and the other `modules`."""

    def __init__(self, root: object) -> None:
        self.modules: set[str] = set()
        self._seen: set[int] = set()
        self.digest = str(joblib.hash(self._describe(root)))

    def _describe(self, value: Any) -> Any:
        if ismodule(value):
            self.modules.add(value.__name__)
            return value.__name__
        if isclass(value) or isfunction(value):
            self.modules.add(value.__module__)
            is_new = value.__module__ == "__main__" and id(value) not in self._seen
            self._seen.add(id(value))
            return value.__module__, value.__qualname__, is_new and self._contents(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self._describe(value.co_consts)
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, dict):
            return [self._describe(item) for item in value.items()]
        if inner := next((name for name in _WRAPPED if callable(getattr(value, name, None))), None):
            return self._describe([getattr(value, inner), getattr(value, "args", ()), getattr(value, "keywords", {})])
        if callable(state := getattr(value, "state_dict", None)):
            return self._describe([type(value), repr(value), state()])
        if callable(getattr(value, "detach", None)):  # a tensor's pickle has its address
            value = value.detach().cpu().double().numpy()
        with suppress(Exception):  # a lock or an open file is known by its type alone
            return self._describe(type(value)), joblib.hash(value)
        return self._describe(type(value))

    def _contents(self, value: Any) -> Any:
        if isclass(value):
            return self._describe([value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}])
        used = {name: value.__globals__[name] for name in sorted(_names(value.__code__) & value.__globals__.keys())}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return self._describe([value.__code__, value.__defaults__, value.__kwdefaults__, used, cells])


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(own) for own in code.co_consts if isinstance(own, CodeType)))
