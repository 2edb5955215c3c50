"""The names of classes, tasks and splits, and the checks that they are what they claim to be."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

SPLITS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing"), "test")
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
NO_LABEL = ("unlabeled", "unlabelled", "unsorted", "unclassified", "nan", "n/a", "#n/a", "<na>", "null", "?")
_NO_LABEL = (
    r"(un(label+ed|sorted|classified|tagged|annotated|categori[sz]ed|assigned|sup(ervised)?)|"
    r"(no[nt]?|without|to(be)?)(label(s|l?ed)?|tag(s|ged)?|class(ified)?|annotat(ed?|ions?)|sort(ed)?))"
    r"(images?|imgs?|photos?|data)?"
)
_DOUBTFUL = r"unknown|undefined|unspecified|missing[ _-]labels?|n\.?a\.?|none|-+|tbd|todo|background_google"
# Between words, but not within a number, and not the sign of A-.
_SEPARATORS = r"(?<!\d)[\s_.,'’-]+(?=\w)|[\s_.,'’-]+(?=[^\W\d])|[_.,]+$"
_STRAY_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "backslashreplace") for byte in range(128, 256)}


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key under which task2 comes before task10."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", name))], name


def readable(name: str) -> str:
    """A file's name in a form that can be stored and shown. Its bytes that are no UTF-8 count as Windows-1252."""
    return name if name.isascii() else name.translate(_STRAY_BYTES).encode(errors="backslashreplace").decode()


def as_seen(name: str) -> str:
    """One spelling for names that look alike: plain single spaces, nothing invisible, and composed accents."""
    composed = unicodedata.normalize("NFC", readable(name))
    return " ".join(re.sub("[\0\xad\u200b\u200e\u200f\u2060\ufeff]", "", composed).split())


def without_point_zero(name: str) -> str:
    """pandas writes 1 as 1.0 in a column that has had a gap."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def bare(name: str) -> str:
    """The same for names that may mean one class, such as One and one_, or 1 and 1.0, in any width."""
    return re.sub(_SEPARATORS, "", without_point_zero(unicodedata.normalize("NFKC", name).casefold()))


def means_no_label(name: str) -> bool:
    return name.casefold() in NO_LABEL or bool(re.fullmatch(_NO_LABEL, re.sub(r"[\W_]+", "", name.casefold())))


def classes_file(source: Path) -> Path:
    """Where the user settles a doubt: each name on a line of this file is a class."""
    folder = source if source.is_dir() else source.parent
    return min(folder.glob("[cC]lasses.[tT][xX][tT]"), default=folder / "classes.txt")


def stated_classes(source: Path) -> set[str]:
    file = classes_file(source)
    return set(map(as_seen, read_text(file).split("\n"))) - {""} if file.is_file() else set()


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
    return {name: readable(name) for name in seen} if as_spelled and len(set(seen.values())) == len(seen) else seen


def encode_classes(
    labels: Sequence[str], source: Path, fewest: int, as_spelled: bool, stated: Collection[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Each label's number, and the classes. Names that the source has `stated` as classes are not doubted."""
    spelled = spellings(labels, as_spelled)
    classes = sorted(set(spelled.values()), key=natural)
    if len(classes) < fewest:
        raise UserError(f"{source} has only the class {classes[0]!r}. A classifier needs two or more.")
    if len(labels) >= 10 and len(classes) > 0.9 * len(labels):
        raise UserError(
            f"{source} has {len(classes)} labels for {len(labels)} rows, such as {classes[0]!r}. Those are no classes."
        )
    numbers = _encode(labels, spelled, classes, "class", source)
    if doubts := list(_doubts(classes)):
        certain = {*map(as_seen, stated), *stated_classes(source)}
        for name, doubt in (pair for pair in doubts if as_seen(pair[0]) not in certain):
            settle = f" If {name!r} is a class of its own, put its name on a line of {classes_file(source)}."
            raise UserError(f"{source}: {doubt}.{settle if name else ''}")
    return numbers, classes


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
        if (other := alike.setdefault(without_point_zero(name.casefold()), name)) != name:
            raise UserError(f"{source}: {other!r} and {name!r} may be one {what} or two. Spell them alike, or apart.")
    places = {name: index for index, name in enumerate(order)}
    return np.array([places[spelled[name]] for name in names], dtype=np.int64)


def _doubts(classes: list[str]) -> Iterator[tuple[str, str]]:
    """The names that may be no class, each with the reason and the remedy."""
    negative = [name for name in classes if re.fullmatch(r"-\d+(\.0+)?", name)]
    # -1 and -100 mark rows without a label, but -1 and 1 are two classes.
    is_mark = len(negative) == 1 and not {re.sub(r"\.0+$", "", name) for name in classes} <= {"-1", "1"}
    known, alike = set(classes), dict[str, str]()
    for name in classes:
        if not name or means_no_label(name) or (is_mark and name in negative):
            yield name, f"{name!r} marks rows without a label. Remove them"
        elif re.fullmatch(_DOUBTFUL, name.casefold()):
            yield name, f"{name!r} may mark rows without a label. If so, remove them"
        if (parts := re.split(r"\s*[\s,;|]\s*", name))[1:] and set(parts) <= known:
            yield name, f"{name!r} looks like several labels, and a row can have only one"
        if re.search(r"[^\W\d]", letters := bare(name)) and (other := alike.setdefault(letters, name)) != name:
            yield name, f"{other!r} and {name!r} may be one class. If so, spell them alike"
