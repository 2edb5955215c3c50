"""Fingerprint a class or function that is defined in a notebook or in the running script.

Such code has no file of its own that could be hashed, so the hash is computed from the objects in memory.
"""

from inspect import isclass, isfunction, ismodule
from types import CodeType
from typing import Any

import joblib

# The attributes that hold the function inside a static or class method, a property and a partial function.
_WRAPPED_FUNCTION_ATTRIBUTES = ("__func__", "fget", "func")
# Attributes of a class that say nothing about its behaviour.
_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__weakref__",
    "__annotations__",
    "__slotnames__",
    "_abc_impl",
}


class DefinitionFingerprint:
    """The hash of a class or function of `__main__`, and of everything in `__main__` that it uses.

    Attributes:
        digest: The hash.
        modules: The names of the modules that the definition refers to. The hash does not cover their code.
    """

    def __init__(self, definition: object) -> None:
        self.modules: set[str] = set()
        self._visited_ids: set[int] = set()
        self.digest = str(joblib.hash(self._describe(definition)))

    def _describe(self, value: Any) -> Any:
        """Return plain data that change when the behaviour of `value` does, and that are the same in every process."""
        if ismodule(value):
            self.modules.add(value.__name__)
            return value.__name__
        if isclass(value) or isfunction(value):
            return self._describe_definition(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self._describe(value.co_consts)
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, dict):
            return [self._describe(item) for item in value.items()]
        return self._describe_instance(value)

    def _describe_definition(self, definition: Any) -> Any:
        """Describe a class or function by its name, and also by its body when one of `__main__` is first met."""
        self.modules.add(definition.__module__)
        needs_body = definition.__module__ == "__main__" and id(definition) not in self._visited_ids
        self._visited_ids.add(id(definition))
        body = self._describe(_body_of(definition)) if needs_body else False
        return definition.__module__, definition.__qualname__, body

    def _describe_instance(self, value: Any) -> Any:
        """Describe any other object, such as a wrapped function, a torch module, a tensor or a constant."""
        for attribute in _WRAPPED_FUNCTION_ATTRIBUTES:
            function = getattr(value, attribute, None)
            if callable(function):
                return self._describe([function, getattr(value, "args", ()), getattr(value, "keywords", {})])
        if callable(getattr(value, "state_dict", None)):
            return self._describe([type(value), repr(value), value.state_dict()])
        if callable(getattr(value, "detach", None)):  # A pickled tensor includes its memory address.
            value = value.detach().cpu().double().numpy()
        try:
            return self._describe(type(value)), joblib.hash(value)
        except Exception:  # A lock or an open file cannot be pickled, so only its type counts.
            return self._describe(type(value))


def _body_of(definition: Any) -> list[Any]:
    """Return a class's bases and attributes, or a function's code, default arguments and the outer values it uses."""
    if isclass(definition):
        attributes = {name: value for name, value in vars(definition).items() if name not in _IGNORED_CLASS_ATTRIBUTES}
        return [definition.__bases__, attributes]
    global_names = sorted(_names_used_by(definition.__code__) & definition.__globals__.keys())
    global_values = {name: definition.__globals__[name] for name in global_names}
    closure_values = [cell.cell_contents for cell in definition.__closure__ or ()]
    return [definition.__code__, definition.__defaults__, definition.__kwdefaults__, global_values, closure_values]


def _names_used_by(code: CodeType) -> set[str]:
    """Return the global and attribute names in a function's code, including those in the functions nested in it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_used_by(constant)
    return names
