"""The names of classes, tasks and splits, and the checks that they are what they claim to be."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mindgap.support.console import notice
from mindgap.support.errors import UserError

SPLITS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing"), "test")
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
NO_LABEL = ("unlabeled", "unlabelled", "unsorted", "unclassified", "nan", "n/a", "#n/a", "<na>", "null", "?")
_DOUBTFUL = r"unknown|na|none|-|background_google|(\d+\.)?clutter"


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key under which task2 comes before task10."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", name))], name


def as_seen(name: str) -> str:
    """One spelling for names that look alike: plain single spaces, nothing invisible, and composed accents."""
    return " ".join(re.sub("[\0\xad\u200b\u200e\u200f\u2060\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def split_in(name: str) -> tuple[str, list[str]]:
    """The split that one word of a name such as seg_train or TestSet tells, if any, and its other words."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?=set$)", " ", name).lower())
    told = [word for word in words if word in SPLITS]
    return (SPLITS[told[0]], [word for word in words if word not in told]) if len(told) == 1 else ("", words)


def used_splits(present: set[str], source: Path) -> set[str]:
    if present and "train" not in present:
        raise UserError(f"{source} has no training rows, only {' and '.join(sorted(present))}.")
    if {"val", "test"} <= present:
        notice(f"{source} has both test and validation rows. The validation rows are not used.")
        return present - {"val"}
    return present


def spellings(names: Iterable[str], as_spelled: bool) -> dict[str, str]:
    """Each name as it is seen, in the order of first use.

    Under `data.split=shuffled` names are taken `as_spelled`, letter for letter, unless two of them look alike."""
    seen = {name: as_seen(name) for name in dict.fromkeys(names)}
    return {name: name for name in seen} if as_spelled and len(set(seen.values())) == len(seen) else seen


def encode_classes(labels: Sequence[str], source: Path, fewest: int, as_spelled: bool) -> tuple[np.ndarray, list[str]]:
    """Each label's number, and the classes."""
    spelled = spellings(labels, as_spelled)
    classes = sorted(set(spelled.values()), key=natural)
    if len(classes) < fewest:
        raise UserError(f"{source} has only the class {classes[0]!r}. A classifier needs two or more.")
    _check_classes(classes, len(labels), source)
    return _encode(labels, spelled, classes, "class", source), classes


def task_order(names: Iterable[str]) -> list[str]:
    """By their numbers if all have one, and otherwise as they first appear."""
    distinct = list(dict.fromkeys(names))
    return sorted(distinct, key=natural) if all(re.search(r"\d", name) for name in distinct) else distinct


def encode_tasks(names: Sequence[str], source: Path, as_spelled: bool) -> tuple[np.ndarray, list[str]]:
    spelled = spellings(names, as_spelled)
    tasks = task_order(spelled.values())
    return _encode(names, spelled, tasks, "task", source), tasks


def _encode(names: Sequence[str], spelled: dict[str, str], order: list[str], what: str, source: Path) -> np.ndarray:
    alike: dict[str, str] = {}
    for name in order:
        if (other := alike.setdefault(re.sub(r"^(-?\d+)[.,]0+$", r"\1", name.casefold()), name)) != name:
            raise UserError(f"{source}: {other!r} and {name!r} may be one {what} or two. Spell them alike, or apart.")
    places = {name: index for index, name in enumerate(order)}
    return np.array([places[spelled[name]] for name in names], dtype=np.int64)


def _check_classes(classes: list[str], rows: int, source: Path) -> None:
    numbers = {re.sub(r"\.0+$", "", name) for name in classes}
    negative = [name for name in classes if re.fullmatch(r"-\d+(\.0+)?", name)]
    # -1 and -100 mark rows without a label, but -1 and 1 are two classes.
    marks = negative if len(negative) == 1 and numbers not in ({"-1", "1"}, {"-1", "0", "1"}, {"-1"}) else []
    for name in marks + [name for name in classes if name.casefold() in NO_LABEL or not name]:
        raise UserError(f"{source}: {name!r} marks rows without a label. Remove them, or give the class a name.")
    if rows >= 10 and len(classes) > 0.9 * rows:
        raise UserError(
            f"{source} has {len(classes)} labels for {rows} rows, such as {classes[0]!r}. Those are no classes."
        )
    known, bare = set(classes), dict[str, str]()
    for name in classes:
        letters = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())
        if re.search(r"\D", letters) and (other := bare.setdefault(letters, name)) != name:
            notice(f"{source}: {other!r} and {name!r} are read as two classes. If they are one, spell them alike.")
    for name in classes:
        parts = re.split(r"\s*[\s,;|]\s*", name)
        if re.fullmatch(_DOUBTFUL, name.casefold()) or (name in negative and "0" in numbers and len(negative) == 1):
            notice(f"{source}: {name!r} is read as a class. If it only holds what has no class, remove it.")
        elif len(parts) > 1 and set(parts) <= known:
            notice(f"{source}: {name!r} and its like are read as classes of their own. A row has only one label.")
            break
