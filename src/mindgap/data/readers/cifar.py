"""Reading CIFAR-100 in its Python format, either unpacked or still in its archive."""

import io
import math
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from mindgap.data.dataset import Dataset, join_train_and_test
from mindgap.data.download import Unavailable, download, require_network
from mindgap.store.inert_pickle import read_pickle
from mindgap.support.errors import UserError

FOLDER = "cifar-100-python"
ARCHIVE = "cifar-100-python.tar.gz"
FILES = ("train", "test", "meta")
_IMAGE_SHAPE = (3, 32, 32)
_ADVICE = (
    f"Get {ARCHIVE} from https://www.cs.toronto.edu/~kriz/cifar.html. Put it, or the folder {FOLDER}/ with the files "
    "train, test and meta, in data.root, or point data.path at it."
)


def load_cifar100(root: Path, path: Path | None) -> Dataset:
    """Read CIFAR-100 from `path`. Without a path, read it from `root`, and download it there if it is missing."""
    source = _find_folder_or_archive(path or root)
    if source is None:
        if path:
            raise UserError(f"data.path: there is no CIFAR-100 at {path}. {_ADVICE}")
        source = _download_archive(root)

    if source.is_file():
        contents = _read_archive(source)
    else:
        contents = {name: (source / name).read_bytes() for name in FILES if (source / name).exists()}
    missing = [name for name in FILES if name not in contents]
    if missing:
        raise UserError(f"{source} lacks these files of CIFAR-100: {', '.join(missing)}. {_ADVICE}")

    (names,) = read_pickle(io.BytesIO(contents["meta"]), source / "meta", "fine_label_names")
    classes = [name.decode() if isinstance(name, bytes) else name for name in names]
    # pop() frees each file's bytes as soon as they are parsed.
    train = _parse_split(contents.pop("train"), source / "train", len(classes))
    test = _parse_split(contents.pop("test"), source / "test", len(classes))
    return join_train_and_test(train, test, classes, source)


def _find_folder_or_archive(base: Path) -> Path | None:
    """Return the unpacked folder, or else the archive, or else None. Either may be in `base`, or be `base` itself."""
    for folder in (base / FOLDER, base):
        if any((folder / name).is_file() for name in FILES):
            return folder
    for archive in (base / ARCHIVE, base):
        if archive.is_file():
            return archive
    return None


def _download_archive(root: Path) -> Path:
    """Download the archive into `root`, and return its path."""
    try:
        require_network()  # before the slow import
        from torchvision.datasets import CIFAR100

        download([CIFAR100.url], CIFAR100.tgz_md5, root / ARCHIVE)
    except Unavailable as error:
        raise UserError(f"CIFAR-100 is not in {root} and could not be downloaded ({error}). {_ADVICE}") from error
    return root / ARCHIVE


def _read_archive(archive: Path) -> dict[str, bytes]:
    """Return the contents of the archive's files train, test and meta, by name. Nothing is extracted to disk."""
    contents = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                member_path = PurePosixPath(member.name)
                if member_path.is_absolute() or ".." in member_path.parts:
                    raise UserError(f"{archive} is unsafe to read: its entry {member.name} points outside it.")
                if member_path.name in FILES and member.isfile():
                    file = tar.extractfile(member)
                    if file:
                        contents[member_path.name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(".:")
        raise UserError(f"{archive} is damaged: {cause}. Replace it with a new copy.") from error
    return contents


def _parse_split(content: bytes, path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the images (N, 3, 32, 32) and the labels in the pickle `content`. `path` names it in errors."""
    images, labels = map(np.asarray, read_pickle(io.BytesIO(content), path, "data", "fine_labels"))
    expected_shape = (len(labels), math.prod(_IMAGE_SHAPE))
    if images.dtype != np.uint8 or images.shape != expected_shape:
        raise UserError(
            f"{path} is not in CIFAR-100's format. It has {len(labels)} labels, so its images should be uint8 of "
            f"shape {expected_shape}, but they are {images.dtype} of shape {images.shape}."
        )
    if len(labels) == 0 or labels.min() < 0 or labels.max() >= class_count:
        raise UserError(f"{path} is not in CIFAR-100's format: it needs labels from 0 to {class_count - 1}.")
    return images.reshape(-1, *_IMAGE_SHAPE), labels
