"""A Watcher's arguments, checked and made plain before any training."""

import json
import math
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json
from torch import Tensor
from torch.utils.data import DataLoader

from mindgap.loops.evaluation.batches import Source
from mindgap.metrics.search import default_dense
from mindgap.store.summary import OWN_LOOP, Description, describe
from mindgap.support.errors import UserError

_WHOLE = TypeAdapter(int)


def named_tasks(test_sets: Any, task_names: Sequence[str] | None) -> tuple[Sequence[Source], list[str]]:
    """The test sets in their order, and their names if they have any."""
    if isinstance(test_sets, Mapping) and 0 not in test_sets:
        if task_names is not None or any(isinstance(own, Tensor) for own in test_sets.values()):
            raise UserError("A Watcher needs a list of test sets, or a mapping from the tasks' names to them.")
        test_sets, task_names = list(test_sets.values()), list(test_sets)
    if isinstance(test_sets, DataLoader | Iterator) or not len(test_sets):
        raise UserError("A Watcher needs a list with at least one test set: one for each task, in their order.")
    if any(isinstance(test_sets[index], Iterator) for index in range(len(test_sets))):
        raise UserError("A test set is read many times, so it cannot be a generator. Make it a list.")
    if any(isinstance(test_sets[index], str | bytes) for index in range(len(test_sets))):
        raise UserError("A test set is a list of rows or batches, and one of these is a single text. Put it in a list.")
    names = [] if task_names is None else distinct_names("task_names", task_names)
    if names and len(names) != len(test_sets):
        raise UserError(f"task_names: there are {len(names)} names for {len(test_sets)} test sets.")
    return test_sets, names


def distinct_names(name: str, given: Any) -> list[str]:
    """From a list, or from a mapping by number such as transformers' `id2label`."""
    names = texts(name, [given.get(place) for place in range(len(given))] if isinstance(given, Mapping) else given)
    if repeated := [text for text, count in Counter(names).items() if count > 1]:
        raise UserError(f"{name}: {repeated[0]!r} comes twice.")
    return names


def describe_watched(
    name: str = "custom",
    seed: int = 0,
    config: object = None,
    every: int = 50,
    dense: int | None = None,
    search: bool | None = None,
    search_budget: float | None = 1,
) -> Description:
    if not isinstance(plain_name := _plain("name", name), str) or not plain_name:
        raise UserError(f"name={name!r}: must be a text.")
    given = {} if config is None else _plain("config", config)
    if not isinstance(given, dict):
        raise UserError(f"config={config!r}: must map the names of settings to their values.")
    seed = whole("seed", seed)
    if given.get("seed", seed) != seed:
        warnings.warn(f"The run is recorded with seed={seed}, not with its config's. Pass seed= too.", stacklevel=1)
    settings = {"seed": seed, "eval": _schedule(every, dense, search, search_budget)}
    return describe(
        strategy=plain_name, benchmark=OWN_LOOP, seed=seed, task_names=[], config=given | settings, fingerprints={}
    )


def _schedule(every: int, dense: int | None, search: bool | None, budget: float | None) -> dict[str, Any]:
    """With the keys and the defaults of the trainer's `eval` settings."""
    if search not in (None, True, False):
        raise UserError(f"search={search!r}: must be True or False.")
    if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
        raise UserError(f"search_budget={budget!r}: must be a number above 0, or None for no limit.")
    search = dense is None if search is None else bool(search)
    if not search and budget != 1:
        raise UserError(f"search_budget={budget}: this Watcher has a fixed schedule. Add search=True.")
    every = whole("every", every)
    dense = default_dense(search) if dense is None else whole("dense", dense)
    if every < 1 or dense < 0:
        raise UserError("A Watcher needs every ≥ 1 and dense ≥ 0.")
    return {"every": every, "dense": dense, "search": search, "search_budget": _plain("search_budget", budget)}


def whole(name: str, value: object) -> int:
    try:
        return _WHOLE.validate_python(_plain(name, value))
    except ValidationError:
        raise UserError(f"{name}={value!r}: must be a whole number.") from None


def positive(name: str, value: object) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{name}={value}: must be a whole number ≥ 1.")
    return int(value)


def texts(name: str, given: Any) -> list[str]:
    if isinstance(given, str) or not (listed := list(given)) or not all(isinstance(t, str) and t for t in listed):
        raise UserError(f"{name}: must be a list of texts, none of them empty.")
    return list(map(str, listed))


def _plain(name: str, value: object) -> Any:
    """As it will be read back from run.json. Infinity and NaN, which JSON lacks, become text."""
    try:
        return json.loads(to_json(value, fallback=_simpler), parse_constant=str)
    except PydanticSerializationError as error:
        raise UserError(f"{name} cannot be stored: {error}") from None


def _simpler(value: Any) -> object:
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    if hasattr(value, "__qualname__"):  # a class or a function
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "as_dict"):  # W&B's config
        return value.as_dict()
    # Its repr may hold an address, which would keep a method's seeds from being pooled.
    raise ValueError(f"it holds a {type(value).__name__}. Give a name or a number in its place.")
