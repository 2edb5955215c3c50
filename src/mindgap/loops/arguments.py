"""Checking users' arguments and converting them to plain values, so that mistakes show before any training."""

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

from mindgap.loops.evaluation.batches import BatchSource
from mindgap.metrics.schedule import default_dense_steps
from mindgap.store.summary import OWN_LOOP, Description, describe
from mindgap.support.errors import UserError

_INTEGER = TypeAdapter(int)


def parse_test_sets(test_sets: Any, task_names: Sequence[str] | None) -> tuple[Sequence[BatchSource], list[str]]:
    """Return the test sets in task order, and the tasks' names (empty if the user gave none).

    A user's list is returned as the same object, because they may fill in a later task's test set during training.
    """
    if isinstance(test_sets, Mapping) and 0 not in test_sets:  # a mapping from 0, 1, ... is indexed like a list
        is_single_batch = any(isinstance(value, Tensor) for value in test_sets.values())
        if task_names is not None or is_single_batch:
            raise UserError("A Watcher needs a list of test sets, or a mapping from the tasks' names to them.")
        task_names = list(test_sets)
        test_sets = list(test_sets.values())
    if isinstance(test_sets, DataLoader | Iterator) or not len(test_sets):
        raise UserError("A Watcher needs a list with at least one test set: one for each task, in their order.")

    entries = [test_sets[index] for index in range(len(test_sets))]
    if any(isinstance(entry, Iterator) for entry in entries):
        raise UserError("A test set is read many times, so it cannot be a generator. Make it a list.")
    if any(isinstance(entry, str | bytes) for entry in entries):
        raise UserError("A test set has to be a list of examples or batches, not a single text. Put it in a list.")

    names = [] if task_names is None else parse_names("task_names", task_names)
    if names and len(names) != len(test_sets):
        raise UserError(f"task_names: there are {len(names)} names for {len(test_sets)} test sets.")
    return test_sets, names


def parse_names(argument: str, value: Any) -> list[str]:
    """Return distinct names from a list, or from a mapping by number such as transformers' `id2label`."""
    if isinstance(value, Mapping):
        value = [value.get(index) for index in range(len(value))]
    names = parse_texts(argument, value)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(f"{argument}: {repeated[0]!r} occurs twice. Give distinct names.")
    return names


def parse_texts(argument: str, value: Any) -> list[str]:
    """Return `value` as a list of one or more non-empty strings, or raise an error that names the `argument`."""
    texts = [] if isinstance(value, str) else list(value)
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise UserError(f"{argument}: must be a list of strings, none of them empty.")
    return list(map(str, texts))


def parse_int(argument: str, value: object) -> int:
    """Convert a value such as `3.0` or a one-number tensor to an int, or raise an error that names the `argument`."""
    try:
        return _INTEGER.validate_python(_as_json_value(argument, value))
    except ValidationError:
        raise UserError(f"{argument}={value!r}: must be a whole number.") from None


def require_positive_int(argument: str, value: object) -> int:
    """Return `value` if it is an integer of at least 1, or raise an error that names the `argument`."""
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{argument}={value}: must be a whole number ≥ 1.")
    return int(value)


def describe_watched_run(
    name: str, seed: int, config: object, every: int, dense: int | None, search: bool | None, budget: float | None
) -> Description:
    """Check these arguments of a Watcher, and return the run's description as it is stored in run.json."""
    run_name = _as_json_value("name", name)
    if not isinstance(run_name, str) or not run_name:
        raise UserError(f"name={name!r}: must be a non-empty string.")
    user_config = {} if config is None else _as_json_value("config", config)
    if not isinstance(user_config, dict):
        raise UserError(f"config={config!r}: must map the names of settings to their values.")
    seed = parse_int("seed", seed)
    if user_config.get("seed", seed) != seed:
        warnings.warn(f"The run is recorded with seed={seed}, not the seed in `config`. Pass seed= too.", stacklevel=1)
    full_config = user_config | {"seed": seed, "eval": _parse_schedule(every, dense, search, budget)}
    return describe(
        strategy=run_name, benchmark=OWN_LOOP, seed=seed, task_names=[], config=full_config, fingerprints={}
    )


def _parse_schedule(every: int, dense: int | None, search: bool | None, budget: float | None) -> dict[str, Any]:
    """Return the evaluation schedule, with the same keys and defaults as the `eval` settings of `mindgap train`."""
    if search not in (None, True, False):
        raise UserError(f"search={search!r}: must be True or False.")
    if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
        raise UserError(f"search_budget={budget!r}: must be a number above 0, or None for no limit.")
    search = dense is None if search is None else bool(search)
    if not search and budget != 1:
        raise UserError(f"search_budget={budget}: has no effect, because the search is off. Add search=True.")
    every = parse_int("every", every)
    dense = default_dense_steps(search) if dense is None else parse_int("dense", dense)
    if every < 1 or dense < 0:
        raise UserError("A Watcher needs every ≥ 1 and dense ≥ 0.")
    return {"every": every, "dense": dense, "search": search, "search_budget": _as_json_value("search_budget", budget)}


def _as_json_value(argument: str, value: object) -> Any:
    """Return `value` as it will be read back from run.json. Infinity and NaN, which JSON lacks, become strings."""
    try:
        return json.loads(to_json(value, fallback=_make_serializable), parse_constant=str)
    except PydanticSerializationError as error:
        raise UserError(f"{argument} cannot be stored: {error}") from None


def _make_serializable(value: Any) -> object:
    """Convert a value that pydantic cannot write as JSON to a simpler one, or raise ValueError."""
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
    # Its repr may contain a memory address. Configs would then differ, and reports would not pool a method's seeds.
    raise ValueError(f"it holds a {type(value).__name__}. Give a name or a number in its place.")
