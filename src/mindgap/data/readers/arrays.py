"""Reading images or feature vectors from an `.npz` file.

The file has either one set of arrays (`x`, `y`), or a set for each split (`x_train`, `y_train`, `x_test`, `y_test`).
"""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from mindgap.data.dataset import Dataset
from mindgap.data.keys import array_keys
from mindgap.data.labels import SPLITS, encode_classes, encode_tasks, select_used_splits
from mindgap.data.pixels import WHITE_16_BIT, check_brightness, integer_images_to_bytes, is_16_bit
from mindgap.support.console import notice
from mindgap.support.errors import UserError

MAX_BYTES = 16 * 2**30  # An archive cannot be memory-mapped, so it has to fit in memory.
_MAX_CHANNELS = 4
# The names that the array of each role may have.
_NAMES_BY_ROLE = {
    "inputs": ("x", "inputs", "images", "features", "data", "embeddings"),
    "labels": ("y", "labels", "label", "targets", "target"),
    "tasks": ("task", "tasks", "domain", "domains"),
    "splits": ("split", "splits"),
}
Arrays = dict[str, np.ndarray]


class _ExampleNames(Sequence[str]):
    """Each example's name, made on demand: its index in the file, as "7", or as "test/7" if it is in `x_test`."""

    def __init__(self, indices_in_set: np.ndarray, set_numbers: np.ndarray, set_names: list[str]) -> None:
        self._indices_in_set = indices_in_set
        self._set_numbers = set_numbers
        self._set_names = set_names

    def __len__(self) -> int:
        return len(self._indices_in_set)

    def __getitem__(self, example: int) -> str:  # type: ignore[override]
        set_name = self._set_names[self._set_numbers[example]]
        index = self._indices_in_set[example]
        return f"{set_name}/{index}" if set_name else str(index)


def load_arrays(path: Path, min_classes: int = 2, keep_spelling: bool = False) -> Dataset:
    """Read an `.npz` file as a data set, with its split and its tasks if it has any.

    Args:
        path: The file.
        min_classes: The fewest classes that are acceptable.
        keep_spelling: Whether to keep unusual spaces and invisible characters in the names of classes and tasks.
    """
    arrays = _read_npz(path)
    # A file with x_train and x_test has the sets "train" and "test". One with a plain x has a single set, named "".
    set_names = [name for name in SPLITS if _find_array(arrays, "inputs", name) is not None] or [""]
    columns = _concatenate_sets([_collect_set(arrays, name, path) for name in set_names], path)
    is_test = None
    if "splits" in columns:
        columns, is_test = _apply_splits(columns, path)

    class_array = arrays.get("classes")
    declared_classes = [] if class_array is None else _to_strings(class_array)
    label_names = _name_labels(columns["labels"], class_array, path)
    labels, classes = encode_classes(label_names, path, min_classes, keep_spelling, declared_classes)
    empty_classes = sorted(set(declared_classes) - set(classes))
    if len(classes) < len(declared_classes) and empty_classes:
        notice(f"{path} has no examples of these classes, so they are left out: {', '.join(empty_classes)}.")

    task_numbers = None
    task_names: list[str] = []
    if "tasks" in columns:
        task_numbers, task_names = encode_tasks(_to_strings(columns["tasks"]), path, keep_spelling)

    _check_inputs(columns["inputs"], path)
    inputs = _to_channels_first(columns["inputs"])
    return Dataset(
        inputs=_to_stored_dtype(inputs, path),
        labels=labels,
        classes=classes,
        is_test=is_test,
        domains=task_numbers,
        domain_names=task_names,
        names=_ExampleNames(columns["indices_in_set"], columns["set_numbers"], set_names),
        keys=array_keys(inputs),
    )


def holds_feature_vectors(path: Path) -> bool:
    """Return whether a path is an `.npz` file whose examples are vectors. Only the header of one array is read.

    The result is False for anything that cannot be read, which `load_arrays` then reports.
    """
    input_names = [name for set_name in (*SPLITS, "") for name in _array_names("inputs", set_name)]
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.lower().removesuffix(".npy"): member for member in archive.namelist()}
            found = [members[name] for name in input_names if name in members]
            if not found:
                return False
            with archive.open(found[0]) as file:
                has_short_header = npy.read_magic(file) == (1, 0)
                shape, _, _ = npy.read_array_header_1_0(file) if has_short_header else npy.read_array_header_2_0(file)
    except (OSError, zipfile.BadZipFile, ValueError, EOFError, zlib.error):
        return False
    return len(shape) == 2


def _read_npz(path: Path) -> Arrays:
    """Return all arrays of an `.npz` file by their lower-case names. Pickled objects are refused."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
        if unpacked_bytes > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GiB, which is the limit")
        with np.load(path, allow_pickle=False) as arrays:
            return {name.lower(): np.asarray(arrays[name]) for name in arrays}
    except (zipfile.BadZipFile, ValueError, EOFError, zlib.error) as error:
        cause = str(error)
        if "allow_pickle" in cause:
            cause = "it holds Python objects, and loading those could run code. Save arrays of text with .astype(str)"
        raise UserError(f"{path} cannot be read: {cause}.") from error


def _find_array(arrays: Arrays, role: str, set_name: str) -> np.ndarray | None:
    """Return one set's array for a role, if there is one."""
    for name in _array_names(role, set_name):
        if name in arrays:
            return arrays[name]
    return None


def _array_names(role: str, set_name: str) -> list[str]:
    """Return the names that one set's array may have. The "inputs" of "train" may be x_train or train_images."""
    names = []
    for name in _NAMES_BY_ROLE[role]:
        names += [f"{name}_{set_name}", f"{set_name}_{name}"] if set_name else [name]
    return names


def _collect_set(arrays: Arrays, set_name: str, path: Path) -> Arrays:
    """Return one split's arrays, keyed by "inputs", "labels", "tasks" and "splits", and check their lengths.

    `set_name` is the split, such as "train". It is empty for a file with a plain x and y.
    """
    by_role = {}
    for role in _NAMES_BY_ROLE:
        values = _find_array(arrays, role, set_name)
        if values is not None and values.ndim > 0:
            by_role[role] = values
    if "inputs" not in by_role or "labels" not in by_role:
        raise UserError(
            f"{path} has the arrays {', '.join(arrays)}. It needs inputs and labels, named x and y, or else x_train, "
            "y_train, x_test and y_test. It may also have task, split and classes."
        )
    if len({len(values) for values in by_role.values()}) > 1:
        lengths = " but ".join(f"{len(values)} {role}" for role, values in by_role.items())
        raise UserError(f"{path} has {lengths}. Each of these arrays needs one entry for each example.")
    example_count = len(by_role["labels"])
    if example_count == 0:
        raise UserError(f"{path} has no {set_name} examples." if set_name else f"{path} has no examples.")
    if set_name:
        by_role["splits"] = np.full(example_count, set_name)
    return by_role


def _concatenate_sets(sets: list[Arrays], path: Path) -> Arrays:
    """Join the sets into one array for each role. "set_numbers" and "indices_in_set" say where each example was."""
    structures = {(arrays["inputs"].shape[1:], tuple(arrays)) for arrays in sets}
    if len(structures) > 1:
        raise UserError(
            f"{path}: the splits differ in the shape of their inputs, or in which arrays they have. Give every split "
            "the same kinds of array, with inputs of the same shape."
        )
    if len(sets) == 1:
        columns = dict(sets[0])  # np.concatenate would copy the inputs.
    else:
        columns = {role: np.concatenate([arrays[role] for arrays in sets]) for role in sets[0]}
    sizes = [len(arrays["labels"]) for arrays in sets]
    columns["indices_in_set"] = np.concatenate([np.arange(size) for size in sizes])
    columns["set_numbers"] = np.repeat(np.arange(len(sets)), sizes)
    return columns


def _apply_splits(columns: Arrays, path: Path) -> tuple[Arrays, np.ndarray | None]:
    """Return the columns without any unused validation examples, and the mask of test examples among the rest.

    The mask is None if all the examples are for training.
    """
    split_names = _to_strings(columns["splits"])
    unknown_names = {name for name in split_names if name.lower() not in SPLITS}
    if unknown_names:
        raise UserError(f"{path}: {min(unknown_names)!r} is not a known split. Use train, test or val.")
    splits = np.array([SPLITS[name.lower()] for name in split_names])
    is_used = np.isin(splits, list(select_used_splits(set(splits), path)))
    if not is_used.all():
        columns = {role: values[is_used] for role, values in columns.items()}
    is_test = splits[is_used] != "train" if len(set(splits)) > 1 else None
    return columns, is_test


def _to_strings(values: np.ndarray) -> list[str]:
    """Return an array's values as a flat list of stripped strings, in which 3.0 is "3" and b"cat" is "cat"."""
    strings = []
    for value in values.reshape(-1).tolist():
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        strings.append(text.strip())
    return strings


def _name_labels(labels: np.ndarray, class_names: np.ndarray | None, path: Path) -> list[str]:
    """Return each example's class name. Labels may be names, one-hot vectors, or numbers that index `class_names`."""
    has_several_columns = labels.ndim == 2 and labels.shape[1] > 1
    if has_several_columns and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    has_fractions = labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all()
    if labels.size != len(labels) or has_fractions:
        raise UserError(f"{path}: each example needs exactly one label, which is a whole number or a name.")
    is_text = labels.dtype.kind in "SU"
    if class_names is None or is_text:
        return _to_strings(labels)
    if labels.min() < 0 or labels.max() >= class_names.size:
        raise UserError(
            f"{path} has {class_names.size} names in its array 'classes', so its labels must be from 0 to "
            f"{class_names.size - 1}."
        )
    return _to_strings(class_names.reshape(-1)[labels.astype(int)])


def _check_inputs(inputs: np.ndarray, path: Path) -> None:
    """Raise unless the inputs are feature vectors or images, made of finite numbers."""
    if inputs.dtype.kind not in "buif" or not 2 <= inputs.ndim <= 4:
        raise UserError(
            f"{path}: the inputs have the shape {inputs.shape} and the type {inputs.dtype}. They must be numbers, "
            "with one feature vector or one image for each example."
        )
    is_finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
    if not is_finite.all():
        raise UserError(
            f"{path}: example {is_finite.argmin()} of the inputs has a value that is not finite. Replace NaN and "
            "infinite values, or remove those examples."
        )


def _to_channels_first(inputs: np.ndarray) -> np.ndarray:
    """Return images of shape (N, H, W) or (N, H, W, C) as (N, C, H, W). Other inputs are returned as they are."""
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= _MAX_CHANNELS < inputs.shape[1]:
        return inputs.transpose(0, 3, 1, 2)
    return inputs


def _to_stored_dtype(inputs: np.ndarray, path: Path) -> np.ndarray:
    """Return 8-bit and 16-bit images as uint8, and other images and feature vectors as float32."""
    if inputs.ndim == 2:
        return inputs.astype(np.float32, copy=False)
    if is_16_bit(inputs):
        check_brightness(int(inputs.max()), WHITE_16_BIT, path)
    images = integer_images_to_bytes(inputs)
    return np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
