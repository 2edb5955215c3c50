"""CLRS: a folder of TIFFs per class, with or without its authors' lists."""

from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.readers.folders import image_folders
from mindgap.data.readers.items import Item, natural, to_dataset
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

SIZE, TEST_SHARE = 128, 150 / 600
_ADVICE = (
    "Accepted, at data.path or in CLRS/ under data.root: a folder of TIFFs per class, optionally with "
    "label/NC/run<r>/train_task<k>.txt and test.txt. It has no dependable public download: ask its authors, "
    "Li et al. (2020), CLRS: Continual Learning Benchmark for Remote Sensing Image Scene Classification."
)


def load_clrs(root: Path, path: Path | None, size: int | None) -> Dataset:
    folder = path or next((root / name for name in ("CLRS", "clrs") if (root / name).is_dir()), None)
    folders = image_folders(folder) if folder else {}
    items = [Item(image, place.name) for place, images in folders.items() for image in images if place != folder]
    if not folder or not items:
        raise UserError(f"There is no CLRS in {path or root}. {_ADVICE}")
    beside_classes = {item.path.parents[1] for item in items}
    for place in (
        p for p, images in folders.items() if not images and p.parent in beside_classes and p.name != "label"
    ):
        raise UserError(f"{place} is an empty class: it has no images.")
    runs = [run for base in (folder, *beside_classes) for run in base.glob("label/NC/run*")]
    if runs:
        items = _listed(items, min(runs, key=lambda run: natural(run.name)))
    return to_dataset(items, folder, root, size or SIZE, SIZE).with_split(TEST_SHARE)


def _listed(items: list[Item], run: Path) -> list[Item]:
    """The first run's split, and its tasks for `benchmark.cut=given`."""
    by_name = {name: item for item in items for name in (item.path.name, f"{item.label}/{item.path.name}")}

    def read(file: Path) -> list[Item]:
        found = []
        for number, line in enumerate(read_text(file).splitlines(), start=1):
            if line.strip():
                parts = line.strip().rsplit(maxsplit=1)[0].replace("\\", "/").split("/")
                if (item := by_name.get("/".join(parts[-2:])) or by_name.get(parts[-1])) is None:
                    raise UserError(f"{file}, line {number}: there is no image {'/'.join(parts)}.")
                found.append(item)
        return found

    tasks = sorted(run.glob("train_task*.txt"))
    test = next((place / "test.txt" for place in (run, *run.parents[:2]) if (place / "test.txt").is_file()), None)
    if not tasks or test is None:
        raise UserError(f"{run} lacks train_task<k>.txt or test.txt.")
    train = [
        item._replace(split="train", task=file.stem.removeprefix("train_")) for file in tasks for item in read(file)
    ]
    task_of = {item.label: item.task for item in train}
    return train + [i._replace(split="test", task=task_of[i.label]) for i in read(test) if i.label in task_of]
