"""Every public name has an explicit signature, a complete docstring, and an example that runs."""

import dataclasses
import inspect
import re
import sys
import textwrap
from types import ModuleType

import griffe
import pytest

import mindgap

EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def sections(documented):
    """The docstring's Google-style sections, by kind."""
    parsed = griffe.Docstring(documented.__doc__ or "").parse("google", warnings=False)
    return {section.kind.value: section.value for section in parsed}


def described(documented, kind):
    return {entry.name.lstrip("*") for entry in sections(documented).get(kind, [])}


def is_framework_hook(cls, name):
    """Whether torch, Lightning or transformers calls this method. Their manuals describe it."""
    if name in ("forward", "state_dict", "load_state_dict"):
        return False
    return any(hasattr(base, name) for base in cls.__mro__ if not base.__module__.startswith("mindgap"))


def public_members(cls):
    """The methods and properties that mindgap defines on a class or on its bases."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("mindgap"):
            members.update(vars(base))
    return {
        name: getattr(cls, name)
        for name, member in members.items()
        if not name.startswith("_")
        and not is_framework_hook(cls, name)
        and (inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod))
    }


def check_arguments(function, documented, label):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    open_ended = [name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_KEYWORD]
    assert not open_ended, f"{label} hides its arguments behind **{open_ended[0]}"
    assert described(documented, "parameters") == set(parameters), f"{label}: Args does not match the signature"


def check_function(function, label):
    assert function.__doc__, f"{label} has no docstring"
    check_arguments(function, function, label)
    if inspect.signature(function).return_annotation not in (None, "None"):
        assert {"returns", "yields"} & set(sections(function)), f"{label} does not say what it returns"


@pytest.mark.parametrize("name", mindgap.__all__)
def test_the_docstring_is_complete(name):
    public = getattr(mindgap, name)
    if not inspect.isclass(public):
        check_function(public, name)
        return

    if dataclasses.is_dataclass(public) or issubclass(public, tuple):
        fields = {field for field in inspect.signature(public).parameters if not field.startswith("_")}
        assert fields <= described(public, "attributes"), f"{name}: Attributes lacks a field"
    elif getattr(public.__init__, "__module__", "").startswith("mindgap"):
        check_arguments(public.__init__, public, name)

    for member_name, member in public_members(public).items():
        if isinstance(member, property):
            assert member.__doc__, f"{name}.{member_name} has no docstring"
        else:
            check_function(member, f"{name}.{member_name}")


@pytest.mark.parametrize("name", mindgap.__all__)
def test_the_example_runs(name, no_figures, monkeypatch):
    examples = EXAMPLE.findall(inspect.cleandoc(getattr(mindgap, name).__doc__))
    assert examples, f"{name} has no example"
    script = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    for example in examples:
        exec(textwrap.dedent(example), vars(script))
