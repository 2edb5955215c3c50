"""Recognising and reading the files that may describe a split, such as train.txt, test_list.csv or splits.json."""

import re
from pathlib import Path

from mindgap.data.labels import SPLITS, parse_name
from mindgap.data.listing.errors import BrokenSplit, NotAnImageList
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.lists import TABLE_SUFFIXES, ImageList, read_list
from mindgap.data.listing.tree import ImageEntry
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_sheet, read_text

# Found in the name of a file that may describe a split: test.txt, but also train_log.csv, and not latest.txt.
SPLIT_HINT = r"(?<![a-z])(train|test|val|dev|eval|hold_?out|held_?out|setid|folds?(?![a-z]))|split|partition"
# Words in a file's name that do not say what its images show, as in train_image_ids.txt.
_GENERIC_WORD = (
    r"lists?|sets?|ids?|idx|index|indices|images?|imgs?|files?|(file)?names|paths|data|labels?|annos|annotations?|"
    r"train|val|trainval"
)
# Words that only name or number a split, as in holdout.txt and testlist01.txt.
_SPLIT_WORD = (
    r"(train(ing|val)?|test(ing)?|val(id|idation)?|dev|eval|(hold|held)(out)?|out|setid|folds?)(list|ids)?|\d+"
)
# The files of CUB and NABirds. The first has lines such as "7 1", and the second "7 cat/a.jpg".
_CUB_SPLIT_FILE = "train_test_split.txt"
_CUB_INDEX_FILE = "images.txt"
_CUB_FLAGS = {"1": "train", "0": "test"} | SPLITS


def has_split_hint(file: Path) -> bool:
    """Return whether a file's name suggests a split, as those of test.txt, folds.csv and train_log.csv all do."""
    return bool(re.search(SPLIT_HINT, file.stem.lower()))


def is_surely_split_file(file: Path) -> bool:
    """Return whether a file's name can only mean a split: test_list.mat and splits.json, but not train_log.csv."""
    if re.search("split|partition", file.stem.lower()):
        return True
    return has_split_hint(file) and all(re.fullmatch(_SPLIT_WORD, word) for word in topic_words(file))


def split_in_file_name(file: Path) -> str:
    """Return the split that a file is named for: "train", "val", "test", "trainval" for both of those, or ""."""
    if re.search(r"train[\W_]?val(?!.*split)", file.stem.lower()):  # but train_val_split.csv tells the two apart
        return "trainval"
    return parse_name(file.stem).split


def topic_words(file: Path) -> list[str]:
    """Return the words of a file's name that are neither its split nor generic: ["real"] for real_train_list.txt."""
    return [word for word in parse_name(file.stem).other_words if not re.fullmatch(_GENERIC_WORD, word)]


def read_split_files(files: list[Path], finder: ImageFinder) -> tuple[list[ImageList], dict[Path, UserError]]:
    """Read files as lists of images without labels. Return those that could be read, and the error for each other."""
    image_lists = []
    errors: dict[Path, UserError] = {}
    for file in files:
        try:
            if file.name.lower() == _CUB_SPLIT_FILE and file.with_name(_CUB_INDEX_FILE).is_file():
                image_lists.append(_read_cub_split(file, finder))
            elif file.suffix.lower() in TABLE_SUFFIXES:
                image_lists.append(read_list(file, {}, finder, file.parent, with_labels=False))
            else:
                errors[file] = NotAnImageList(f"{file} is in a format that mindgap does not read.")
        except UserError as error:
            errors[file] = error
    return image_lists, errors


def _read_cub_split(file: Path, finder: ImageFinder) -> ImageList:
    """Read a split in CUB's format: each line has an id from images.txt, and 1 for training or 0 for testing."""
    index_file = file.with_name(_CUB_INDEX_FILE)
    path_by_id = {}
    for line in read_text(index_file).split("\n"):
        fields = line.strip().split(maxsplit=1)
        if len(fields) == 2:
            path_by_id[fields[0]] = fields[1]

    expected = f"an id from {index_file}, and then 1 for training or 0 for testing"
    sheet = read_sheet(file, is_header=lambda cells: False, is_key=lambda cell: cell in path_by_id)
    if sheet is None or len(sheet.headings) != 2:
        raise BrokenSplit(f"Each line of {file} needs {expected}.")
    split_by_id: dict[str, str] = {}
    for line_number, image_id, flag in sheet.cells.itertuples():
        split = _CUB_FLAGS.get(flag.lower())
        if image_id not in path_by_id or split is None or split_by_id.get(image_id, split) != split:
            raise BrokenSplit(str(sheet.error(line_number, f"it needs {expected}. An id can be in only one split")))
        split_by_id[image_id] = split

    references = [path_by_id[image_id] for image_id in split_by_id]
    paths = finder.locate_all(str(file.parent), references, "", index_file).paths
    entries = [ImageEntry(path, "", split) for path, split in zip(paths, split_by_id.values(), strict=True) if path]
    if not entries:
        raise NotAnImageList(f"None of the images in {index_file} exists.")
    return ImageList(file, entries, notes=[], headings=sheet.headings, label_headings=[])
