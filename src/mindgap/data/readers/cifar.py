"""CIFAR-100, unpacked or still in its archive."""

import io
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from mindgap.data.dataset import Dataset, pooled
from mindgap.data.download import Unavailable, download, require_network
from mindgap.store.inert_pickle import read_pickle
from mindgap.support.errors import UserError

FOLDER, ARCHIVE, FILES = "cifar-100-python", "cifar-100-python.tar.gz", ("train", "test", "meta")


def load_cifar100(root: Path, path: Path | None) -> Dataset:
    source = _locate(path or root) or _download(root, path)
    files = (
        _unpack(source) if source.is_file() else {n: (source / n).read_bytes() for n in FILES if (source / n).exists()}
    )
    if missing := [name for name in FILES if name not in files]:
        raise UserError(f"{source} lacks {', '.join(missing)}.")
    (names,) = read_pickle(io.BytesIO(files["meta"]), source / "meta", "fine_label_names")
    classes = [name.decode() if isinstance(name, bytes) else name for name in names]
    return pooled([_read(files.pop(split), source / split, len(classes)) for split in FILES[:2]], classes, source)


def _locate(base: Path) -> Path | None:
    for folder in (base / FOLDER, base):
        if any((folder / name).is_file() for name in FILES):
            return folder
    return next((archive for archive in (base / ARCHIVE, base) if archive.is_file()), None)


def _download(root: Path, path: Path | None) -> Path:
    advice = (
        f"Accepted: {FOLDER}/ with train, test and meta, or {ARCHIVE}, in data.root or at data.path. "
        "Get it from https://www.cs.toronto.edu/~kriz/cifar.html."
    )
    if path:
        raise UserError(f"data.path: no CIFAR-100 at {path}. {advice}")
    try:
        require_network()
        from torchvision.datasets import CIFAR100

        download([CIFAR100.url], CIFAR100.tgz_md5, root / ARCHIVE)
    except Unavailable as error:
        raise UserError(f"CIFAR-100 is not in {root} and could not be downloaded ({error}). {advice}") from error
    return root / ARCHIVE


def _unpack(archive: Path) -> dict[str, bytes]:
    """The three files, read into memory. Nothing is extracted to disk."""
    files = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts:
                    raise UserError(f"{archive} is refused: its entry {member.name} points outside it.")
                if name.name in FILES and member.isfile() and (file := tar.extractfile(member)):
                    files[name.name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise UserError(f"{archive} is damaged: {str(error).splitlines()[0]}") from error
    return files


def _read(content: bytes, name: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = map(np.asarray, read_pickle(io.BytesIO(content), name, "data", "fine_labels"))
    if images.dtype != np.uint8 or images.shape != (len(labels), 3072):
        raise UserError(f"{name} has {len(labels)} labels, but its images are {images.shape} of {images.dtype}.")
    if not len(labels) or labels.min() < 0 or labels.max() >= classes:
        raise UserError(f"{name} needs labels from 0 to {classes - 1}.")
    return images.reshape(-1, 3, 32, 32), labels
