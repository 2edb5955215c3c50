"""mini-ImageNet, in its three usual layouts. Where its files split the classes, they are pooled."""

from pathlib import Path

import numpy as np

from mindgap.data.cache import Built, cached
from mindgap.data.dataset import Dataset
from mindgap.data.images import Decoding, to_dataset
from mindgap.data.labels import natural
from mindgap.data.listing.examples import list_rows
from mindgap.data.listing.lists import read_list
from mindgap.data.listing.tree import Finder, Item
from mindgap.store.inert_pickle import read_pickle
from mindgap.support.console import notice
from mindgap.support.errors import UserError

SIZE, TEST_SHARE = 84, 100 / 600
_FOLDERS = ("mini-imagenet", "mini_imagenet", "miniImageNet", "miniimagenet")
_ADVICE = (
    "Accepted, at data.path or in mini-imagenet/ under data.root: (a) mini-imagenet-cache-{train,val,test}.pkl; "
    "(b) images/ with train.csv, val.csv and test.csv; (c) a folder per class. It has no dependable public download: "
    "build it from ImageNet (https://www.image-net.org) with the class lists of Ravi and Larochelle (2017)."
)


def load_mini_imagenet(root: Path, path: Path | None, size: int | None) -> Dataset:
    base = path or root
    folder = next((base / name for name in _FOLDERS if (base / name).is_dir()), base)
    if any(folder.glob("mini-imagenet-cache-*.pkl")):
        if size not in (None, SIZE):
            raise UserError(f"data.image_size={size}: the pickles of mini-ImageNet are read at their own size.")
        return _from_pickles(root, folder).with_split(TEST_SHARE)
    if (folder / "images").is_dir() and any(folder.glob("*.csv")):
        finder = Finder(folder / "images")
        items = [
            item._replace(split=file.stem)
            for file in _three(folder, "{}.csv")
            for item in read_list(file, {}, finder, finder.root).items
        ]
    elif folder.is_dir() and folder != root:
        items = list_rows(folder, {}, resplit=True)
    else:
        raise UserError(f"There is no mini-ImageNet in {base}. {_ADVICE}")
    if len(splits := sorted({item.split for item in items} - {""})) > 1:
        notice(
            f"{folder}: {' and '.join(splits)} are pooled, and a sixth of each class is held out, as in the papers. "
            "benchmark=folder keeps a split as it is."
        )
    items = [Item(item.path, item.label) for item in items]
    return to_dataset(items, folder, root, Decoding(size or SIZE, SIZE)).with_split(TEST_SHARE)


def _three(folder: Path, pattern: str) -> list[Path]:
    validation = "validation" if (folder / pattern.format("validation")).exists() else "val"
    files = [folder / pattern.format(name) for name in ("train", validation, "test")]
    if missing := [file.name for file in files if not file.is_file()]:
        raise UserError(f"{folder} lacks {', '.join(missing)}. {_ADVICE}")
    return files


def _from_pickles(root: Path, folder: Path) -> Dataset:
    files = _three(folder, "mini-imagenet-cache-{}.pkl")

    def build() -> Built:
        by_class: dict[str, list[np.ndarray]] = {}
        for file in files:
            with file.open("rb") as opened:
                images, class_rows = read_pickle(opened, file, "image_data", "class_dict")
            rows = sorted(row for members in class_rows.values() for row in members)
            if images.dtype != np.uint8 or images.shape[1:] != (SIZE, SIZE, 3) or rows != list(range(len(images))):
                raise UserError(
                    f"{file} has {len(rows)} labels for images of {images.shape}, not one for each 84 × 84."
                )
            for name, members in class_rows.items():
                key = name.decode() if isinstance(name, bytes) else str(name)
                by_class.setdefault(key, []).extend(images[row].transpose(2, 0, 1) for row in members)
        counts = {name: len(by_class[name]) for name in sorted(by_class, key=natural)}
        return (
            (sum(counts.values()), 3, SIZE, SIZE),
            (row for name in counts for row in by_class[name]),
            {"counts": counts},
        )

    inputs, facts = cached(root, folder, files, "pickles", build)
    labels = np.repeat(np.arange(len(facts["counts"])), list(facts["counts"].values()))
    return Dataset(inputs, labels, list(facts["counts"]), inputs_digest=facts["digest"])
