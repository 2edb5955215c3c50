"""CLRS: a folder of TIFFs per class, with or without its authors' lists."""

import os
import re
from collections import Counter
from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.images import Decoding, to_dataset
from mindgap.data.labels import natural
from mindgap.data.listing.tree import EXTENSIONS, Item, walk
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

SIZE, TEST_SHARE = 128, 150 / 600
_ADVICE = (
    "Accepted, at data.path or in CLRS/ under data.root: a folder of TIFFs per class, optionally with "
    "label/NC/run<r>/train_task<k>.txt and test.txt. It has no dependable public download: ask its authors, "
    "Li et al. (2020), CLRS: Continual Learning Benchmark for Remote Sensing Image Scene Classification."
)
# A line's image and its folder, whatever quotes and delimiters surround them.
_IMAGE = re.compile(rf"""(?:([^/"']*)/)?([^/"']+?(?:{"|".join(map(re.escape, EXTENSIONS))}))(?=$|[\s"',;|])""")


def load_clrs(root: Path, path: Path | None, size: int | None) -> Dataset:
    folder = path or next((root / name for name in ("CLRS", "clrs") if (root / name).is_dir()), None)
    folders = [place for place in walk(folder) if place.parts] if folder and folder.is_dir() else []
    items = [Item(image, place.parts[-1]) for place in folders for image in place.files(place.images)]
    if not folder or not items:
        raise UserError(f"There is no CLRS in {path or root}. {_ADVICE}")
    beside_classes = {Path(place.path).parent for place in folders if place.images}
    for place in folders:
        if (
            place.is_leaf
            and not place.images
            and Path(place.path).parent in beside_classes
            and place.parts[-1] != "label"
        ):
            raise UserError(f"{place.path} is an empty class: it has no images.")
    runs = [run for base in (folder, *beside_classes) for run in base.glob("label/NC/run*")]
    runs = runs or [run for base in Path(os.path.abspath(folder)).parents[:2] for run in base.glob("label/NC/run*")]
    if runs:
        run = min(runs, key=lambda run: natural(run.name))
        notice(f"The split of CLRS comes from the lists in {run}.")
        items = _listed(items, run)
    else:
        notice(f"There are no lists (label/NC/run1) with {folder}, so a quarter of each class is held out.")
    return to_dataset(items, folder, root, Decoding(size or SIZE, SIZE)).with_split(TEST_SHARE)


def _listed(items: list[Item], run: Path) -> list[Item]:
    """The first run's split, and its tasks for `benchmark.cut=given`."""
    names = [os.path.basename(item.path).lower() for item in items]
    counts = Counter(names)
    by_name = {(item.label.lower(), name): item for item, name in zip(items, names, strict=True)}
    by_name |= {("", name): item for item, name in zip(items, names, strict=True) if counts[name] == 1}

    def read(file: Path) -> list[Item]:
        found: dict[Item, None] = {}
        for number, line in enumerate(read_text(file).split("\n"), start=1):
            if match := _IMAGE.search(line.strip().lower().replace("\\", "/")):
                if (item := by_name.get((match[1], match[2])) or by_name.get(("", match[2]))) is None:
                    raise UserError(f"{file}, line {number}: there is no image {match[0]}, or there are several.")
                found[item] = None
            elif re.search(r"\w", line) and (found or "/" in line.replace("\\", "/")):  # a title or header may lead
                raise UserError(f"{file}, line {number}: {line.strip()!r} names no image.")
        if not found:
            raise UserError(f"{file} names no image.")
        return list(found)

    tasks = sorted(run.glob("train_task*.txt"))
    test = next((place / "test.txt" for place in (run, *run.parents[:2]) if (place / "test.txt").is_file()), None)
    if not tasks or test is None:
        raise UserError(f"{run} lacks train_task<k>.txt or test.txt.")
    train = [
        item._replace(split="train", task=file.stem.removeprefix("train_")) for file in tasks for item in read(file)
    ]
    task_of = {item.label: item.task for item in train}
    return train + [i._replace(split="test", task=task_of[i.label]) for i in read(test) if i.label in task_of]
