"""Reading mini-ImageNet in its three usual layouts.

Its files usually put different classes into train, val and test, for few-shot learning. Continual learning needs all
the classes, so those splits are pooled, and a sixth of each class is held out for testing.
"""

from pathlib import Path

import numpy as np

from mindgap.data.cache import CacheContents, load_or_build_cache
from mindgap.data.dataset import Dataset
from mindgap.data.images import ImageSizing, build_image_dataset
from mindgap.data.labels import natural_sort_key
from mindgap.data.listing.examples import list_examples
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.lists import read_list
from mindgap.data.listing.tree import ImageEntry
from mindgap.store.inert_pickle import read_pickle
from mindgap.support.console import notice
from mindgap.support.errors import UserError

IMAGE_SIZE = 84
TEST_SHARE = 100 / 600
_FOLDER_NAMES = ("mini-imagenet", "mini_imagenet", "miniImageNet", "miniimagenet")
_ADVICE = (
    "Put one of these in mini-imagenet/ under data.root, or at data.path: (a) "
    "mini-imagenet-cache-{train,val,test}.pkl; (b) images/ with train.csv, val.csv and test.csv; (c) a folder for "
    "each class. mini-ImageNet has no dependable public download, so build it from ImageNet "
    "(https://www.image-net.org) with the class lists of Ravi and Larochelle (2017)."
)


def load_mini_imagenet(root: Path, path: Path | None, image_size: int | None) -> Dataset:
    """Read mini-ImageNet from `path`, or else from under `root`, as pickles, as CSV lists or as class folders."""
    base = path or root
    folder = next((base / name for name in _FOLDER_NAMES if (base / name).is_dir()), base)
    if any(folder.glob("mini-imagenet-cache-*.pkl")):
        if image_size not in (None, IMAGE_SIZE):
            raise UserError(
                f"data.image_size={image_size}: the pickles of mini-ImageNet can be read only at their own size, "
                f"{IMAGE_SIZE}. Leave the setting out."
            )
        return _load_pickles(root, folder).with_split(TEST_SHARE)

    if (folder / "images").is_dir() and any(folder.glob("*.csv")):
        entries = _read_csv_lists(folder)
    elif folder.is_dir() and folder != root:
        entries = list_examples(folder, {}, resplit=True)
    else:
        raise UserError(f"There is no mini-ImageNet in {base}. {_ADVICE}")

    splits = sorted({entry.split for entry in entries} - {""})
    if len(splits) > 1:
        notice(
            f"{folder}: {' and '.join(splits)} are pooled, and a sixth of each class is held out for testing, as in "
            "the papers. To keep your split, use benchmark=folder."
        )
    pooled_entries = [ImageEntry(entry.path, entry.label) for entry in entries]
    sizing = ImageSizing(image_size or IMAGE_SIZE, IMAGE_SIZE)
    return build_image_dataset(pooled_entries, folder, root, sizing).with_split(TEST_SHARE)


def _find_split_files(folder: Path, pattern: str) -> list[Path]:
    """Return the train, validation and test files, given a `pattern` for their names such as "{}.csv"."""
    validation = "validation" if (folder / pattern.format("validation")).exists() else "val"
    files = [folder / pattern.format(split) for split in ("train", validation, "test")]
    missing = [file.name for file in files if not file.is_file()]
    if missing:
        raise UserError(f"{folder} lacks {', '.join(missing)}. {_ADVICE}")
    return files


def _read_csv_lists(folder: Path) -> list[ImageEntry]:
    """Return the images in `images/` that train.csv, val.csv and test.csv name, with each list's name as the split."""
    finder = ImageFinder(folder / "images")
    entries = []
    for file in _find_split_files(folder, "{}.csv"):
        image_list = read_list(file, {}, finder, base=finder.root)
        entries += [entry._replace(split=file.stem) for entry in image_list.entries]
    return entries


def _load_pickles(root: Path, folder: Path) -> Dataset:
    """Read the three pickles as one data set that is sorted by class, through the cache under `root`."""
    files = _find_split_files(folder, "mini-imagenet-cache-{}.pkl")

    def unpickle_all() -> CacheContents:
        """Return all the images for the cache, with the number in each class as its metadata."""
        images_by_class: dict[str, list[np.ndarray]] = {}
        for file in files:
            for name, images in _read_images_by_class(file):
                images_by_class.setdefault(name, []).extend(images)
        counts = {name: len(images_by_class[name]) for name in sorted(images_by_class, key=natural_sort_key)}
        shape = (sum(counts.values()), 3, IMAGE_SIZE, IMAGE_SIZE)
        sorted_images = (image for name in counts for image in images_by_class[name])
        return CacheContents(shape, sorted_images, {"counts": counts})

    inputs, metadata = load_or_build_cache(root, folder, files, "pickles", unpickle_all)
    counts = metadata["counts"]
    labels = np.repeat(np.arange(len(counts)), list(counts.values()))
    return Dataset(inputs, labels, list(counts), inputs_digest=metadata["digest"])


def _read_images_by_class(file: Path) -> list[tuple[str, list[np.ndarray]]]:
    """Return the name of each class in one pickle, with its images as (C, H, W) bytes."""
    with file.open("rb") as stream:
        images, indices_by_class = read_pickle(stream, file, "image_data", "class_dict")
    labelled_indices = sorted(index for indices in indices_by_class.values() for index in indices)
    has_expected_images = images.dtype == np.uint8 and images.shape[1:] == (IMAGE_SIZE, IMAGE_SIZE, 3)
    if not has_expected_images or labelled_indices != list(range(len(images))):
        raise UserError(
            f"{file} is not in mini-ImageNet's format, which is 84 × 84 colour images as bytes with one label each. "
            f"It has {len(labelled_indices)} labels for an array of shape {images.shape}."
        )
    classes = []
    for key, indices in indices_by_class.items():
        name = key.decode() if isinstance(key, bytes) else str(key)
        classes.append((name, [images[index].transpose(2, 0, 1) for index in indices]))
    return classes
