"""Finding and reading a data set by the name of its source."""

from collections.abc import Mapping
from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.download import Unavailable
from mindgap.data.images import Decoding, to_dataset
from mindgap.data.listing.examples import list_rows
from mindgap.data.listing.folders import LAYOUTS
from mindgap.data.listing.lists import TABLES
from mindgap.data.readers.arrays import load_arrays
from mindgap.data.readers.cifar import load_cifar100
from mindgap.data.readers.clrs import load_clrs
from mindgap.data.readers.mini_imagenet import load_mini_imagenet
from mindgap.data.readers.mnist import load_mnist, load_sample
from mindgap.data.resize_crop import ResizeCrop
from mindgap.support.console import notice
from mindgap.support.errors import OTHER_DATA, UserError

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
    resplit: bool = False,
    columns: Mapping[str, str] | None = None,
    shape: tuple[int, ...] | None = None,
    framing: ResizeCrop | None = None,
) -> Dataset:
    """`shape` is that of an existing model's inputs: users' image files are decoded to it, and one class is enough.
    `framing` is how a model wants such files scaled and cropped.

    With `split="none"`, own data get no sides. With `resplit`, the user has asked for a new split, in place of
    one that lies beside their data."""
    if path is not None and not path.exists():
        raise UserError(f"data.path: {path} does not exist.")
    if source == "folder":
        decoding = Decoding(image_size, largest_image, tuple(shape) if shape else None, framing)
        dataset = _load_own(root, path, decoding, columns or {}, split, resplit)
        return dataset if split == "none" else dataset.with_split(test_share, split)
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


def holds_arrays(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


def _load_own(
    root: Path, path: Path | None, decoding: Decoding, columns: Mapping[str, str], split: str, resplit: bool
) -> Dataset:
    accepted = f"a folder ({LAYOUTS}), a list of paths and labels ({', '.join(TABLES)}), or an .npz file"
    if path is None:
        raise UserError(f"benchmark=folder needs data.path: {accepted}.")
    as_spelled = split == "shuffled"  # this split orders the rows by their names, letter for letter
    if holds_arrays(path):
        if decoding.side is not None:
            raise UserError("data.image_size: applies to image files. Arrays are used at their own size.")
        if columns:
            notice(f"data.columns applies to lists, so it is not used for {path}.")
        return load_arrays(path, 1 if decoding.shape else 2, as_spelled)
    if not path.is_dir() and path.suffix.lower() not in TABLES:
        raise UserError(f"data.path: {path} is not {accepted}. {OTHER_DATA}")
    if decoding.shape and len(decoding.shape) != 3:
        raise UserError(f"{path} gives images, but the model takes feature vectors. Give it an .npz file.")
    items = list_rows(path, columns, resplit or split == "none")
    return to_dataset(
        [item._replace(split="") for item in items] if split == "none" else items, path, root, decoding, as_spelled
    )
