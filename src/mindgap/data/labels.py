"""The names of classes, tasks and splits: normalising them, numbering them, and refusing suspicious ones."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

# The split that each accepted word stands for.
SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
}
# Names that mean that an example has no label.
NO_LABEL_NAMES = ("unlabeled", "unlabelled", "unsorted", "unclassified", "nan", "n/a", "#n/a", "<na>", "null", "?")
# More of those, once their separators are removed: no_label, to-be-sorted, UntaggedImages.
_NO_LABEL_PATTERN = (
    r"(un(label+ed|sorted|classified|tagged|annotated|categori[sz]ed|assigned|sup(ervised)?)|"
    r"(no[nt]?|without|to(be)?)(label(s|l?ed)?|tag(s|ged)?|class(ified)?|annotat(ed?|ions?)|sort(ed)?))"
    r"(images?|imgs?|photos?|data)?"
)
# Names that may mean "no label", but may also be a real class. BACKGROUND_Google is in Caltech-101.
_MAYBE_NO_LABEL_PATTERN = (
    r"unknown|undefined|unspecified|missing[ _-]labels?|n\.?a\.?|none|-+|tbd|todo|background_google"
)
# The separators in golden_retriever, but not the point in 1.5mm or the sign in A-.
_WORD_SEPARATORS = r"(?<!\d)[\s_.,'’-]+(?=\w)|[\s_.,'’-]+(?=[^\W\d])|[_.,]+$"
_INVISIBLE_CHARACTERS = "[\0\xad\u200b\u200e\u200f\u2060\ufeff]"
# Python represents a byte of a file name that is not valid UTF-8 as the code point 0xDC00 + byte.
_SURROGATES_TO_CP1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "backslashreplace") for byte in range(128, 256)}
# In this many examples or more, labels that are nearly all different are ids or captions, not classes.
_MIN_EXAMPLES_TO_SUSPECT_IDS = 10
_MAX_CLASSES_PER_EXAMPLE = 0.9


class ParsedName(NamedTuple):
    """The words of a file's or folder's name, with the word for a split taken out."""

    split: str  # "train", "val" or "test", or "" unless exactly one word names a split
    other_words: list[str]  # in lower case


def natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that ignores letter case and compares numbers by value, so that task2 comes before task10."""
    pieces = re.split(r"(\d+)", name)  # The pieces at odd positions are the numbers.
    return [int(piece) if position % 2 else piece.casefold() for position, piece in enumerate(pieces)], name


def printable_name(name: str) -> str:
    """Return a file name that can be printed and stored. Bytes that are not UTF-8 are read as Windows-1252."""
    if name.isascii():
        return name
    return name.translate(_SURROGATES_TO_CP1252).encode(errors="backslashreplace").decode()


def normalise_name(name: str) -> str:
    """Return one spelling for all names that look the same on screen.

    It has single ordinary spaces, no invisible characters, and composed accents (NFC).
    """
    composed = unicodedata.normalize("NFC", printable_name(name))
    return " ".join(re.sub(_INVISIBLE_CHARACTERS, "", composed).split())


def without_point_zero(name: str) -> str:
    """Turn "1.0" into "1". pandas writes whole numbers as floats in a column that has had a missing value."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def loose_name_key(name: str) -> str:
    """Return a key that is equal for names that may mean the same class, such as One and one_, or 1 and 1.0.

    It ignores letter case, separators between words, and the difference between full-width and ordinary characters.
    """
    folded = unicodedata.normalize("NFKC", name).casefold()
    if re.fullmatch(r"-?[\d.]+", folded) and not folded.endswith("."):  # The sign in -1 separates no words.
        return without_point_zero(folded)
    return re.sub(_WORD_SEPARATORS, "", without_point_zero(folded))


def means_no_label(name: str) -> bool:
    """Return whether a name such as "unlabeled", "n/a" or "to_be_sorted" says that its examples have no label."""
    without_separators = re.sub(r"[\W_]+", "", name.casefold())
    return name.casefold() in NO_LABEL_NAMES or bool(re.fullmatch(_NO_LABEL_PATTERN, without_separators))


def classes_file(source: Path) -> Path:
    """Return the path of `classes.txt` in the folder `source`, or beside the file `source`. It may not exist.

    The user confirms that a suspicious name is a real class by putting it on a line of that file.
    """
    folder = source if source.is_dir() else source.parent
    return min(folder.glob("[cC]lasses.[tT][xX][tT]"), default=folder / "classes.txt")


def read_confirmed_classes(source: Path) -> set[str]:
    """Return the names that the user has confirmed as classes in the data's `classes.txt`, if there is one."""
    file = classes_file(source)
    if not file.is_file():
        return set()
    return {normalise_name(line) for line in read_text(file).split("\n")} - {""}


def parse_name(name: str) -> ParsedName:
    """Cut a name into words, and find the one that names a split.

    "seg_train" gives ("train", ["seg"]), and "TestSet2" gives ("test", ["set", "2"]). "train_test" names two splits,
    and gives ("", ["train", "test"]).
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=set$)", " ", name)  # between the words of TestSet and of testset
    words = re.findall(r"[^\W\d_]+|\d+", spaced.lower())
    split_words = [word for word in words if word in SPLITS]
    if len(split_words) != 1:
        return ParsedName("", words)
    return ParsedName(SPLITS[split_words[0]], [word for word in words if word not in split_words])


def select_used_splits(splits: set[str], source: Path) -> set[str]:
    """Return which of the data's splits to use: all but "val" if there is "test" too. Raise if "train" is missing."""
    if splits and "train" not in splits:
        raise UserError(
            f"{source} has no training examples, only {' and '.join(sorted(splits))} examples. Add a train split."
        )
    if {"val", "test"} <= splits:
        notice(f"{source} has both test and validation examples. The validation examples are not used.")
        return splits - {"val"}
    return splits


def choose_spellings(names: Iterable[str], keep_spelling: bool) -> dict[str, str]:
    """Map each distinct name to the spelling to use for it, in order of first appearance.

    Normally, names lose their unusual spaces and invisible characters, so that names that look the same are the same.
    With `keep_spelling`, which `data.split=shuffled` sets, they stay as they are unless two of them look the same.
    """
    normalised = {name: normalise_name(name) for name in dict.fromkeys(names)}
    all_look_different = len(set(normalised.values())) == len(normalised)
    if keep_spelling and all_look_different:
        return {name: printable_name(name) for name in normalised}
    return normalised


def encode_classes(
    labels: Sequence[str], source: Path, min_classes: int, keep_spelling: bool, confirmed: Collection[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Number the classes, and raise if the labels do not look like classes.

    Args:
        labels: Each example's label.
        source: The data's path, for errors and for finding `classes.txt`.
        min_classes: The fewest classes that are acceptable.
        keep_spelling: Whether to keep unusual spaces and invisible characters in the names.
        confirmed: Names that are classes however suspicious they look, besides those in `classes.txt`.

    Returns:
        Each example's class number, and the sorted class names.
    """
    spellings = choose_spellings(labels, keep_spelling)
    classes = sorted(set(spellings.values()), key=natural_sort_key)
    if len(classes) < min_classes:
        raise UserError(f"{source} has only the class {classes[0]!r}. A classifier needs two or more.")
    if len(labels) >= _MIN_EXAMPLES_TO_SUSPECT_IDS and len(classes) > _MAX_CLASSES_PER_EXAMPLE * len(labels):
        raise UserError(
            f"{source} has {len(classes)} different labels for {len(labels)} examples, such as {classes[0]!r}. They "
            "look like ids rather than classes. Give the examples of each class the same label."
        )
    numbers = _number_names(labels, spellings, classes, "class", source)
    _check_suspicious_classes(classes, confirmed, source)
    return numbers, classes


def task_order(names: Iterable[str]) -> list[str]:
    """Return the distinct task names, in order of their numbers if all have one, or else of first appearance."""
    distinct = list(dict.fromkeys(names))
    if all(re.search(r"\d", name) for name in distinct):
        return sorted(distinct, key=natural_sort_key)
    return distinct


def encode_tasks(names: Sequence[str], source: Path, keep_spelling: bool) -> tuple[np.ndarray, list[str]]:
    """Given each example's task name, return each example's task number from 0, and the task names in order."""
    spellings = choose_spellings(names, keep_spelling)
    tasks = task_order(spellings.values())
    return _number_names(names, spellings, tasks, "task", source), tasks


def _number_names(
    names: Sequence[str], spellings: dict[str, str], vocabulary: list[str], kind: str, source: Path
) -> np.ndarray:
    """Return the position in `vocabulary` of each name's spelling.

    Raises if two entries differ only as Cat and cat do, or as 1 and 1.0. `kind` is "class" or "task", for that error.
    """
    first_spelling: dict[str, str] = {}
    for name in vocabulary:
        similar_name = first_spelling.setdefault(without_point_zero(name.casefold()), name)
        if similar_name != name:
            raise UserError(
                f"{source}: {similar_name!r} and {name!r} may be one {kind} or two. If they are one, spell them the "
                "same. If they are two, give them clearly different names."
            )
    numbers = {name: number for number, name in enumerate(vocabulary)}
    return np.array([numbers[spellings[name]] for name in names], dtype=np.int64)


def _check_suspicious_classes(classes: list[str], confirmed: Collection[str], source: Path) -> None:
    """Raise if a name may not be a class, unless it is in `confirmed` or in the data's `classes.txt`."""
    suspicions = list(_find_suspicious_classes(classes))
    if not suspicions:
        return
    all_confirmed = {*map(normalise_name, confirmed), *read_confirmed_classes(source)}
    for name, problem in suspicions:
        if normalise_name(name) not in all_confirmed:
            message = f"{source}: {problem}."
            if name:
                message += f" If {name!r} is a class of its own, put its name on a line of {classes_file(source)}."
            raise UserError(message)


def _find_suspicious_classes(classes: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each name that may not be a class, with a message that gives the reason and the remedy."""
    # A single negative number, such as -1 or -100, marks examples without a label. But -1 and 1 are two classes.
    negative_names = [name for name in classes if re.fullmatch(r"-\d+(\.0+)?", name)]
    is_plus_or_minus_one = {re.sub(r"\.0+$", "", name) for name in classes} <= {"-1", "1"}
    negative_marker = negative_names[0] if len(negative_names) == 1 and not is_plus_or_minus_one else None

    class_set = set(classes)
    first_spelling: dict[str, str] = {}
    for name in classes:
        if not name or means_no_label(name) or name == negative_marker:
            yield name, f"the label {name!r} marks examples without a class. Remove those examples"
        elif re.fullmatch(_MAYBE_NO_LABEL_PATTERN, name.casefold()):
            yield name, f"the label {name!r} may mark examples without a class. If so, remove those examples"

        # "cat dog" beside "cat" and "dog".
        words = re.split(r"\s*[\s,;|]\s*", name)
        if len(words) > 1 and set(words) <= class_set:
            yield name, f"{name!r} looks like several labels, but an example can have only one"

        # "golden retriever" beside "golden_retriever". Names without a letter are left alone.
        loose_name = loose_name_key(name)
        if re.search(r"[^\W\d]", loose_name):
            similar_name = first_spelling.setdefault(loose_name, name)
            if similar_name != name:
                yield name, f"{similar_name!r} and {name!r} may be one class. If so, spell them the same"
