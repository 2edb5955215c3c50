"""Reading CIFAR-10 and CIFAR-100 in their Python format, either unpacked or still in their archives."""

import io
import math
import tarfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from mindgap.data.dataset import Dataset, join_train_and_test
from mindgap.data.download import Unavailable, download, require_network
from mindgap.store.inert_pickle import read_pickle
from mindgap.support.errors import UserError

_IMAGE_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class CifarLayout:
    """The names of a CIFAR data set's files, and of the entries in them."""

    name: str
    folder: str
    archive: str
    train_files: tuple[str, ...]
    test_file: str
    meta_file: str
    labels_key: str
    class_names_key: str

    @property
    def files(self) -> tuple[str, ...]:
        """The names of all the files that are read."""
        return (*self.train_files, self.test_file, self.meta_file)

    @property
    def advice(self) -> str:
        """Sentences that say how to get the data set."""
        return (
            f"Get {self.archive} from https://www.cs.toronto.edu/~kriz/cifar.html. Put it, or the folder "
            f"{self.folder}/ with the files {', '.join(self.files)}, in data.root, or point data.path at it."
        )


CIFAR10 = CifarLayout(
    name="CIFAR-10",
    folder="cifar-10-batches-py",
    archive="cifar-10-python.tar.gz",
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    meta_file="batches.meta",
    labels_key="labels",
    class_names_key="label_names",
)
CIFAR100 = CifarLayout(
    name="CIFAR-100",
    folder="cifar-100-python",
    archive="cifar-100-python.tar.gz",
    train_files=("train",),
    test_file="test",
    meta_file="meta",
    labels_key="fine_labels",
    class_names_key="fine_label_names",
)


def load_cifar(layout: CifarLayout, root: Path, path: Path | None) -> Dataset:
    """Read a data set from `path`. Without a path, read it from `root`, and download it there if it is missing."""
    source = _find_folder_or_archive(layout, path or root)
    if source is None:
        if path:
            raise UserError(f"data.path: there is no {layout.name} at {path}. {layout.advice}")
        source = _download_archive(layout, root)

    if source.is_file():
        contents = _read_archive(source, layout.files)
    else:
        contents = {name: (source / name).read_bytes() for name in layout.files if (source / name).exists()}
    missing = [name for name in layout.files if name not in contents]
    if missing:
        raise UserError(f"{source} lacks these files of {layout.name}: {', '.join(missing)}. {layout.advice}")

    (names,) = read_pickle(io.BytesIO(contents[layout.meta_file]), source / layout.meta_file, layout.class_names_key)
    classes = [name.decode() if isinstance(name, bytes) else name for name in names]

    def read_split(*files: str) -> tuple[np.ndarray, np.ndarray]:
        # pop() frees each file's bytes as soon as they are parsed.
        batches = [_parse_batch(layout, contents.pop(name), source / name, len(classes)) for name in files]
        return np.concatenate([images for images, _ in batches]), np.concatenate([labels for _, labels in batches])

    return join_train_and_test(read_split(*layout.train_files), read_split(layout.test_file), classes, source)


def _find_folder_or_archive(layout: CifarLayout, base: Path) -> Path | None:
    """Return the unpacked folder, or else the archive, or else None. Either may be in `base`, or be `base` itself."""
    for folder in (base / layout.folder, base):
        if any((folder / name).is_file() for name in layout.files):
            return folder
    for archive in (base / layout.archive, base):
        if archive.is_file():
            return archive
    return None


def _download_archive(layout: CifarLayout, root: Path) -> Path:
    """Download the archive into `root`, and return its path."""
    try:
        require_network()  # before the slow import
        from torchvision import datasets

        listing = datasets.CIFAR10 if layout is CIFAR10 else datasets.CIFAR100
        download([listing.url], listing.tgz_md5, root / layout.archive)
    except Unavailable as error:
        raise UserError(
            f"{layout.name} is not in {root} and could not be downloaded ({error}). {layout.advice}"
        ) from error
    return root / layout.archive


def _read_archive(archive: Path, names: Collection[str]) -> dict[str, bytes]:
    """Return the contents of the archive's files that have these names. Nothing is extracted to disk."""
    contents = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                member_path = PurePosixPath(member.name)
                if member_path.is_absolute() or ".." in member_path.parts:
                    raise UserError(f"{archive} is unsafe to read: its entry {member.name} points outside it.")
                if member_path.name in names and member.isfile():
                    file = tar.extractfile(member)
                    if file:
                        contents[member_path.name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(".:")
        raise UserError(f"{archive} is damaged: {cause}. Replace it with a new copy.") from error
    return contents


def _parse_batch(layout: CifarLayout, content: bytes, path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the images (N, 3, 32, 32) and the labels in the pickle `content`. `path` names it in errors."""
    images, labels = map(np.asarray, read_pickle(io.BytesIO(content), path, "data", layout.labels_key))
    expected_shape = (len(labels), math.prod(_IMAGE_SHAPE))
    if images.dtype != np.uint8 or images.shape != expected_shape:
        raise UserError(
            f"{path} is not in {layout.name}'s format. It has {len(labels)} labels, so its images should be uint8 of "
            f"shape {expected_shape}, but they are {images.dtype} of shape {images.shape}."
        )
    if len(labels) == 0 or labels.min() < 0 or labels.max() >= class_count:
        raise UserError(f"{path} is not in {layout.name}'s format: it needs labels from 0 to {class_count - 1}.")
    return images.reshape(-1, *_IMAGE_SHAPE), labels
