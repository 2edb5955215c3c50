"""Finding and reading a data set by the name of its source."""

from collections.abc import Mapping
from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.download import Unavailable
from mindgap.data.readers.arrays import load_arrays
from mindgap.data.readers.cifar import load_cifar100
from mindgap.data.readers.clrs import load_clrs
from mindgap.data.readers.folders import LAYOUTS, list_folder
from mindgap.data.readers.items import to_dataset
from mindgap.data.readers.mini_imagenet import load_mini_imagenet
from mindgap.data.readers.mnist import load_mnist, load_sample
from mindgap.data.readers.tables import list_table
from mindgap.support.errors import UserError

SOURCES = ("mnist", "cifar100", "mini_imagenet", "clrs", "folder")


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
    columns: Mapping[str, str] | None = None,
    shape: tuple[int, ...] | None = None,
) -> Dataset:
    """`shape` is that of an existing model's inputs: users' image files are decoded to it, and one class is enough."""
    if path is not None and not path.exists():
        raise UserError(f"data.path: {path} does not exist.")
    if source == "folder":
        return _load_own(root, path, image_size, largest_image, shape).with_split(test_share)
    if source in ("mini_imagenet", "clrs"):
        return (load_clrs if source == "clrs" else load_mini_imagenet)(root, path, image_size)
    if image_size is not None:
        raise UserError(f"data.image_size: applies to image files, and {source} is stored as arrays.")
    if source == "cifar100":
        return load_cifar100(root, path)
    try:
        return load_mnist(root, path)
    except Unavailable as error:
        if not allow_sample:
            raise UserError(f"{error} This experiment needs the full set, so the sample is refused.") from error
        return load_sample(str(error))


def _load_own(root: Path, path: Path | None, size: int | None, largest: int, shape: tuple[int, ...] | None) -> Dataset:
    accepted = f"a folder ({LAYOUTS}), a .csv or .tsv list of path and label, or an .npz file"
    if path is None:
        raise UserError(f"benchmark=folder needs data.path: {accepted}.")
    if shape and len(shape) != 3 and path.suffix.lower() != ".npz":
        raise UserError(f"{path} gives images, but the model takes feature vectors. Give it an .npz file.")
    if path.is_dir():
        return to_dataset(list_folder(path), path, root, size, largest, shape)
    if path.suffix.lower() == ".npz":
        if size is not None:
            raise UserError("data.image_size: applies to image files. Arrays are used at their own size.")
        return load_arrays(path, 1 if shape else 2)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return to_dataset(list_table(path), path, root, size, largest, shape)
    raise UserError(f"data.path: {path} is not {accepted}.")
