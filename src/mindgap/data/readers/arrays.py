"""`.npz` arrays of images or of feature vectors."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindgap.data.dataset import Dataset
from mindgap.data.keys import array_keys
from mindgap.data.labels import SPLITS, encode_classes, encode_tasks, used_splits
from mindgap.data.pixels import WHITE_16_BIT, check_brightness, is_16_bit, whole_as_bytes
from mindgap.support.console import notice
from mindgap.support.errors import UserError

MAX_BYTES = 16 * 2**30  # an archive cannot be mapped, so it has to fit in memory
_NAMES = {
    "inputs": ("x", "inputs", "images", "features", "data", "embeddings"),
    "labels": ("y", "labels", "label", "targets", "target"),
    "tasks": ("task", "tasks", "domain", "domains"),
    "splits": ("split", "splits"),
}
_ACCEPTED = "x and y, or x_train, y_train, x_test and y_test; optionally task, split and classes"


class _Numbers(Sequence[str]):
    """Each row's number in the file, such as 7, or test/7 where each split has its own arrays."""

    def __init__(self, numbers: np.ndarray, parts: np.ndarray, affixes: list[str]) -> None:
        self._numbers, self._parts, self._affixes = numbers, parts, affixes

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, row: int) -> str:  # type: ignore[override]
        return f"{self._affixes[self._parts[row]]}/{self._numbers[row]}".lstrip("/")


def load_arrays(path: Path, fewest_classes: int = 2, as_spelled: bool = False) -> Dataset:
    arrays = _read(path)
    affixes = [affix for affix in SPLITS if _find(arrays, "inputs", affix) is not None] or [""]
    parts = [_part(arrays, affix, path) for affix in affixes]
    if len({(part["inputs"].shape[1:], *part) for part in parts}) > 1:
        raise UserError(f"{path}: the splits differ in the shape of their rows, or in which arrays they have.")
    pool = {key: np.concatenate([part[key] for part in parts]) if affixes[1:] else parts[0][key] for key in parts[0]}
    pool["numbers"] = np.concatenate([np.arange(len(part["labels"])) for part in parts])
    pool["parts"] = np.repeat(np.arange(len(parts)), [len(part["labels"]) for part in parts])
    is_test = None
    if "splits" in pool:
        if unknown := {name for name in _texts(pool["splits"]) if name.lower() not in SPLITS}:
            raise UserError(f"{path}: the split {min(unknown)!r} is none of train, test and val.")
        splits = np.array([SPLITS[name.lower()] for name in _texts(pool["splits"])])
        used = np.isin(splits, list(used_splits(set(splits), path)))
        pool = pool if used.all() else {key: values[used] for key, values in pool.items()}
        is_test = splits[used] != "train" if len(set(splits)) > 1 else None
    named = arrays.get("classes")
    stated = [] if named is None else _texts(named)
    labels, classes = encode_classes(
        _label_names(pool["labels"], named, path), path, fewest_classes, as_spelled, stated
    )
    if len(classes) < len(stated) and (unused := set(stated) - set(classes)):
        notice(f"{path} has no rows of these classes, so they are left out: {', '.join(sorted(unused))}.")
    domains, tasks = encode_tasks(_texts(pool["tasks"]), path, as_spelled) if "tasks" in pool else (None, [])
    values, names = _channels_first(pool["inputs"], path), _Numbers(pool["numbers"], pool["parts"], affixes)
    return Dataset(
        _scaled(values, path), labels, classes, is_test, domains, tasks, names=names, keys=array_keys(values)
    )


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GiB, which is the limit")
        with np.load(path, allow_pickle=False) as arrays:
            return {name.lower(): np.asarray(arrays[name]) for name in arrays}
    except (zipfile.BadZipFile, ValueError, EOFError, zlib.error) as error:
        pickled = "it holds Python objects, which could run code. Save text with .astype(str)"
        raise UserError(f"{path} cannot be read: {pickled if 'allow_pickle' in str(error) else error}.") from error


def _find(arrays: dict[str, np.ndarray], role: str, affix: str) -> np.ndarray | None:
    names = [form.strip("_") for name in _NAMES[role] for form in (f"{name}_{affix}", f"{affix}_{name}")]
    return next((arrays[name] for name in names if name in arrays), None)


def _part(arrays: dict[str, np.ndarray], affix: str, path: Path) -> dict[str, np.ndarray]:
    part = {role: values for role in _NAMES if (values := _find(arrays, role, affix)) is not None and values.ndim}
    if not {"inputs", "labels"} <= set(part):
        raise UserError(f"{path} has the arrays {', '.join(arrays)}. Accepted: {_ACCEPTED}.")
    if len({len(values) for values in part.values()}) > 1:
        raise UserError(f"{path} has {' but '.join(f'{len(values)} {role}' for role, values in part.items())}.")
    if not len(part["labels"]):
        raise UserError(f"{path} has no {affix} rows.".replace("  ", " "))
    return part | ({"splits": np.full(len(part["labels"]), affix)} if affix else {})


def _texts(values: np.ndarray) -> list[str]:
    items = values.reshape(-1).tolist()
    whole = [int(item) if isinstance(item, float) and item.is_integer() else item for item in items]
    return [(item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)).strip() for item in whole]


def _label_names(labels: np.ndarray, classes: np.ndarray | None, path: Path) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.size != len(labels) or (
        labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all()
    ):
        raise UserError(f"{path}: each row needs one label, a whole number or a name.")
    if classes is None or labels.dtype.kind in "SU":
        return _texts(labels)
    if labels.min() < 0 or labels.max() >= classes.size:
        raise UserError(f"{path} names {classes.size} classes, so its labels have to be from 0 to {classes.size - 1}.")
    return _texts(classes.reshape(-1)[labels.astype(int)])


def _channels_first(inputs: np.ndarray, path: Path) -> np.ndarray:
    if inputs.dtype.kind not in "buif" or not 2 <= inputs.ndim <= 4:
        raise UserError(f"{path}: the inputs are {inputs.shape} of {inputs.dtype}, not rows of numbers or images.")
    if not (finite := np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)).all():
        raise UserError(f"{path}: row {finite.argmin()} of the inputs has a value that is not finite.")
    inputs = inputs[:, None] if inputs.ndim == 3 else inputs
    return inputs.transpose(0, 3, 1, 2) if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1] else inputs


def _scaled(inputs: np.ndarray, path: Path) -> np.ndarray:
    """Images of whole numbers as bytes, and all else as floats."""
    if inputs.ndim == 2:
        return inputs.astype(np.float32, copy=False)
    if is_16_bit(inputs):
        check_brightness(int(inputs.max()), WHITE_16_BIT, path)
    images = whole_as_bytes(inputs)
    return np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
