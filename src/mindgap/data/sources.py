"""The entry point for reading data: it picks the reader for a built-in data set or for the user's own files."""

from collections.abc import Mapping
from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.download import Unavailable
from mindgap.data.images import ImageSizing, build_image_dataset
from mindgap.data.listing.examples import list_examples
from mindgap.data.listing.folders import ACCEPTED_LAYOUTS
from mindgap.data.listing.lists import TABLE_SUFFIXES
from mindgap.data.readers.arrays import load_arrays
from mindgap.data.readers.cifar import CIFAR10, CIFAR100, load_cifar
from mindgap.data.readers.clrs import load_clrs
from mindgap.data.readers.mini_imagenet import load_mini_imagenet
from mindgap.data.readers.mnist import load_fashion_mnist, load_mnist, load_mnist_sample
from mindgap.data.readers.tiny_imagenet import load_tiny_imagenet
from mindgap.data.resize_crop import ResizeCrop
from mindgap.support.console import notice
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA, UserError

SOURCES = ("mnist", "fashion_mnist", "cifar10", "cifar100", "mini_imagenet", "tiny_imagenet", "clrs", "folder")
_ACCEPTED_PATHS = (
    f"a folder of images ({ACCEPTED_LAYOUTS}), a list of image paths and labels ({', '.join(TABLE_SUFFIXES)}), "
    "or an .npz file"
)


def load_dataset(
    source: str,
    root: Path,
    path: Path | None = None,
    *,
    image_size: int | None = None,
    largest_image: int = 64,
    test_share: float = 0.2,
    allow_sample: bool = True,
    split: str = "stable",
    resplit: bool = False,
    columns: Mapping[str, str] | None = None,
    shape: tuple[int, ...] | None = None,
    resize_crop: ResizeCrop | None = None,
) -> Dataset:
    """Read a built-in data set, or the user's own data if `source` is "folder".

    Apart from `image_size` and `allow_sample`, the keyword arguments apply only to the user's own data.

    Args:
        source: One of `SOURCES`.
        root: The folder for downloads and caches, in which built-in data sets are looked for (`data.root`).
        path: Where the data are (`data.path`). The user's own data may be a folder, a list or an `.npz` file.
        image_size: The side of the square to decode image files to. If None, it is chosen automatically.
        largest_image: The largest side that is chosen automatically.
        test_share: The share of the examples to hold out for testing, if the data have no split.
        allow_sample: Whether 5,000 sample digits may stand in for MNIST if it cannot be downloaded.
        split: How to hold out test examples: "stable" by each example's content, or "shuffled" for an exact share of
            each class. "none" holds out nothing, and leaves `is_test` as None unless the data have their own split.
        resplit: Whether the user asked for a new split, so that files that describe a split are ignored.
        columns: The heading of the column for "path", "label", "task" or "split" in a list (`data.columns`).
        shape: The input shape of the existing model that the data are for. Image files are decoded to it, and a
            single class is enough.
        resize_crop: How the model wants image files scaled and cropped.
    """
    if path is not None and not path.exists():
        raise UserError(f"data.path: {path} does not exist.")
    if source == "folder":
        sizing = ImageSizing(image_size, largest_image, tuple(shape) if shape else None, resize_crop)
        dataset = _load_user_data(root, path, sizing, columns or {}, split, resplit)
        return dataset if split == "none" else dataset.with_split(test_share, split)
    if source == "mini_imagenet":
        return load_mini_imagenet(root, path, image_size)
    if source == "tiny_imagenet":
        return load_tiny_imagenet(root, path, image_size)
    if source == "clrs":
        return load_clrs(root, path, image_size)
    if image_size is not None:
        raise UserError(f"data.image_size applies only to image files, and {source} is stored as arrays. Leave it out.")
    if source in ("cifar10", "cifar100"):
        return load_cifar(CIFAR10 if source == "cifar10" else CIFAR100, root, path)
    if source == "fashion_mnist":
        return load_fashion_mnist(root, path)
    try:
        return load_mnist(root, path)
    except Unavailable as error:
        if not allow_sample:
            raise UserError(
                f"{error} This experiment needs the full set, so the sample is refused (data.allow_sample=false)."
            ) from error
        return load_mnist_sample(str(error))


def is_npz_file(path: Path) -> bool:
    """Return whether a path is an `.npz` file, as opposed to a folder or a list of images."""
    return path.is_file() and path.suffix.lower() == ".npz"


def _load_user_data(
    root: Path, path: Path | None, sizing: ImageSizing, columns: Mapping[str, str], split_method: str, resplit: bool
) -> Dataset:
    """Read the user's folder of images, list of images or `.npz` file, with whatever split it came with."""
    if path is None:
        raise UserError(f"benchmark=folder needs data.path. Set it to {_ACCEPTED_PATHS}.")
    # The shuffled split depends on the examples' order, which depends on the exact spelling of their classes.
    keep_spelling = split_method == "shuffled"

    if is_npz_file(path):
        if sizing.square_side is not None:
            raise UserError("data.image_size applies only to image files, and arrays keep their size. Leave it out.")
        if columns:
            notice(f"data.columns applies only to lists of images, so it is not used for {path}.")
        min_classes = 1 if sizing.model_shape else 2
        return load_arrays(path, min_classes, keep_spelling)

    if not path.is_dir() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"data.path: {path} is not {_ACCEPTED_PATHS}. {ADVICE_FOR_TEXT_DATA}")
    if sizing.model_shape and len(sizing.model_shape) != 3:
        raise UserError(f"{path} gives images, but the model takes feature vectors. Give it an .npz file.")
    entries = list_examples(path, columns, resplit=resplit)
    if split_method == "none" and not any(entry.split == "train" for entry in entries):  # All are test examples.
        entries = [entry._replace(split="") for entry in entries]
    return build_image_dataset(entries, path, root, sizing, keep_spelling)
