"""Conditions that differ between a block's settings, where no label says so."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from mindgap.report.grouping import Block, Setting
from mindgap.report.table import listed
from mindgap.store.identity import Flat, under

# No strategy sets these, so a reader takes them to be equal.
_CONDITIONS = (
    "model",
    "init_weights",
    "freeze",
    "batch_size",
    "replay_size",
    "memory",
    "memory_size",
    "repeats",
    "augment",
    "mask_unseen",
    "one_mean",
    "reset_optimizer",
    "precision",
)


def confounds(block: Block) -> Iterator[str]:
    for condition in _CONDITIONS:
        if any(_differ_unseen(*pair, condition) for pair in combinations(block.main, 2)):
            yield f"On {block.title}, the settings also differ in {condition}. {_who_has_what(block.main, condition)}"


def _part(values: Flat, condition: str) -> Flat:
    return {key: value for key, value in values.items() if under(key, (condition,))}


def _differ_unseen(one: Setting, other: Setting, condition: str) -> bool:
    differ = _part(one.values, condition) != _part(other.values, condition)
    return differ and not _part(one.shown | other.shown, condition)


def _who_has_what(settings: list[Setting], condition: str) -> str:
    parts = [_part(setting.values, condition) for setting in settings]
    keys = sorted({key for part in parts for key in part if any(other.get(key) != part[key] for other in parts)})
    labels = defaultdict(list)
    for setting, part in zip(settings, parts, strict=True):
        labels[" ".join(f"{key}={part.get(key, 'null')}" for key in keys)].append(setting.label)
    return " ".join(f"With {values}: {listed(names)}." for values, names in labels.items())
