"""Reading CLRS, a remote-sensing data set: a folder of TIFFs for each class, with or without its authors' lists."""

import os
import re
from collections import Counter
from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.images import ImageSizing, build_image_dataset
from mindgap.data.labels import natural_sort_key
from mindgap.data.listing.tree import IMAGE_SUFFIXES, Folder, ImageEntry, walk_folders
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

IMAGE_SIZE = 128
TEST_SHARE = 150 / 600
_RUN_FOLDERS = "label/NC/run*"  # NC is the authors' "new classes" scenario, which has several runs.
_ADVICE = (
    "Put a folder of TIFFs for each class in CLRS/ under data.root, or at data.path. The authors' lists, "
    "label/NC/run<r>/train_task<k>.txt and test.txt, are optional. CLRS has no dependable public download, so ask its "
    "authors: Li et al. (2020), CLRS: Continual Learning Benchmark for Remote Sensing Image Scene Classification."
)
# Finds the class folder and the file name in a line such as "clrs/airport/1.tif" 0, whatever its quotes and delimiters.
_ANY_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_IN_LINE = re.compile(rf"""(?:(?P<folder>[^/"']*)/)?(?P<file>[^/"']+?(?:{_ANY_SUFFIX}))(?=$|[\s"',;|])""")
# Images by (class folder, file name) in lower case. A file name that is unique is also under ("", file name).
_ImageIndex = dict[tuple[str, str], ImageEntry]


def load_clrs(root: Path, path: Path | None, image_size: int | None) -> Dataset:
    """Read CLRS from `path`, or else from `CLRS/` under `root`.

    The authors' lists give the split and the tasks. Without them, a quarter of each class is held out for testing.
    """
    base = path or next((root / name for name in ("CLRS", "clrs") if (root / name).is_dir()), None)
    subfolders = []
    if base and base.is_dir():
        subfolders = [folder for folder in walk_folders(base) if folder.parts]
    entries = [ImageEntry(image, folder.parts[-1]) for folder in subfolders for image in folder.image_paths()]
    if not base or not entries:
        raise UserError(f"There is no CLRS in {path or root}. {_ADVICE}")
    class_parents = {Path(folder.path).parent for folder in subfolders if folder.images}
    _check_no_empty_class(subfolders, class_parents)

    run = _find_first_run(base, class_parents)
    if run:
        notice(f"The split of CLRS comes from the lists in {run}.")
        entries = _apply_lists(entries, run)
    else:
        notice(f"{base} comes without its lists (label/NC/run1), so a quarter of each class is held out for testing.")
    sizing = ImageSizing(image_size or IMAGE_SIZE, IMAGE_SIZE)
    return build_image_dataset(entries, base, root, sizing).with_split(TEST_SHARE)


def _check_no_empty_class(folders: list[Folder], class_parents: set[Path]) -> None:
    """Raise if a folder beside the class folders has no images, unless it is `label/`, which is for the lists."""
    for folder in folders:
        is_beside_classes = Path(folder.path).parent in class_parents
        if is_beside_classes and folder.is_leaf and not folder.images and folder.parts[-1] != "label":
            raise UserError(f"{folder.path} is an empty class: it has no images. Add some, or remove the folder.")


def _find_first_run(base: Path, class_parents: set[Path]) -> Path | None:
    """Return the folder with the lists of the authors' first run, or None if there are no lists.

    `label/` is looked for in `base` and beside the class folders, and then up to two folders above `base`.
    """
    runs = [run for folder in (base, *class_parents) for run in folder.glob(_RUN_FOLDERS)]
    if not runs:
        runs = [run for folder in Path(os.path.abspath(base)).parents[:2] for run in folder.glob(_RUN_FOLDERS)]
    return min(runs, key=lambda run: natural_sort_key(run.name), default=None)


def _apply_lists(entries: list[ImageEntry], run: Path) -> list[ImageEntry]:
    """Return the images that a run's lists name, with their split, and their task for `benchmark.cut=given`."""
    train_lists = sorted(run.glob("train_task*.txt"))
    test_candidates = (folder / "test.txt" for folder in (run, *run.parents[:2]))
    test_list = next((file for file in test_candidates if file.is_file()), None)
    if not train_lists or test_list is None:
        raise UserError(f"{run} needs the lists train_task<k>.txt and test.txt, and at least one is missing.")

    index = _index_images(entries)
    train = []
    for file in train_lists:
        task = file.stem.removeprefix("train_")
        train += [entry._replace(split="train", task=task) for entry in _read_list(file, index)]
    # There is one test list for all tasks. A test image belongs to the task that trains on its class.
    task_of_class = {entry.label: entry.task for entry in train}
    test = [
        entry._replace(split="test", task=task_of_class[entry.label])
        for entry in _read_list(test_list, index)
        if entry.label in task_of_class
    ]
    return train + test


def _index_images(entries: list[ImageEntry]) -> _ImageIndex:
    """Index images by (class, file name) in lower case, and also by ("", file name) where that name is unique."""
    file_names = [os.path.basename(entry.path).lower() for entry in entries]
    counts = Counter(file_names)
    index = {}
    for entry, file_name in zip(entries, file_names, strict=True):
        index[entry.label.lower(), file_name] = entry
        if counts[file_name] == 1:
            index["", file_name] = entry
    return index


def _read_list(file: Path, index: _ImageIndex) -> list[ImageEntry]:
    """Return the images that one of the authors' lists names, each once and in its order."""
    entries = []
    for line_number, line in enumerate(read_text(file).split("\n"), start=1):
        text = line.strip().lower().replace("\\", "/")
        match = _IMAGE_IN_LINE.search(text)
        if match:
            entry = index.get((match["folder"], match["file"])) or index.get(("", match["file"]))
            if entry is None:
                raise UserError(f"{file}, line {line_number}: there is no image {match[0]}, or there are several.")
            entries.append(entry)
            continue
        may_be_title = not entries and "/" not in text
        if re.search(r"\w", line) and not may_be_title:
            raise UserError(f"{file}, line {line_number}: {line.strip()!r} names no image. Correct or remove the line.")
    if not entries:
        raise UserError(f"{file} names no image. It needs the path of an image on each line.")
    return list(dict.fromkeys(entries))
