"""The name of a run that puts other data through a built-in benchmark, as with KMNIST in `data.path`."""

import re
from collections.abc import Mapping
from typing import Any

_BUILT_IN_BENCHMARK = re.compile(
    r"(?P<cut>split_|rotated_)?(mnist|fashion_mnist|cifar100?|mini_imagenet|tiny_imagenet|clrs)(?P<protocol>_\w+)?"
)
# Several data sets have exactly MNIST's size, so only their hashes identify them.
MNIST_FINGERPRINT = "fd1bfdaf8d4bdf38"
_FINGERPRINTS = {"mnist": MNIST_FINGERPRINT, "fashion_mnist": "91e83151da631f82"}
# Copies of these differ in their order or their compression, so they are recognised by their numbers of examples.
_EXAMPLE_COUNTS = {
    "cifar10": 60_000,
    "cifar100": 60_000,
    "mini_imagenet": 60_000,
    "tiny_imagenet": 110_000,
    "clrs": 15_000,
}
# Folders that only belong to a data set's layout, in lower case and without punctuation.
_LAYOUT_FOLDERS = (
    "",
    "raw",
    "mnist",
    "cifar10",
    "cifar10python",
    "cifar10batchespy",
    "cifar100",
    "cifar100python",
    "miniimagenet",
    "tinyimagenet",
    "tinyimagenet200",
    "clrs",
)
_FILE_SUFFIX = re.compile(r"\.(tar\.gz|tgz|npz|csv|tsv|txt|jsonl)$", re.IGNORECASE)


def name_after_data(run: Mapping[str, Any], path: str | None) -> str:
    """Return a run's benchmark with the name of the data at `path` in it, such as "split_FashionMNIST".

    The name is unchanged if there is no path, if the benchmark is not a built-in one, or if the path holds the
    benchmark's own data set. Such runs are thus still pooled with others, and compared with published results.
    """
    built_in = _BUILT_IN_BENCHMARK.fullmatch(run["benchmark"])
    if not path or not built_in or _has_original_data(run):
        return run["benchmark"]
    name = f"{built_in['cut'] or ''}{_data_name(path)}{built_in['protocol'] or ''}"
    # Reports give these names a meaning of their own.
    is_reserved = name.endswith("_sample") or name in ("own_loop", "folder")
    return f"{name}_data" if is_reserved else name


def _has_original_data(run: Mapping[str, Any]) -> bool:
    """Return whether the run's data are the built-in data set that its `benchmark.source` names."""
    source = run["config"]["benchmark"]["source"]
    if source in _FINGERPRINTS:
        return run["fingerprints"]["data"] == _FINGERPRINTS[source]
    return source in _EXAMPLE_COUNTS and run.get("rows") == _EXAMPLE_COUNTS[source]


def _data_name(path: str) -> str:
    """Return the last name in a path that tells the data apart, such as "KMNIST" for "/data/KMNIST/raw"."""
    # The run may be from another operating system, so both kinds of slash count.
    for name in reversed(re.split(r"[/\\]", _FILE_SUFFIX.sub("", path))):
        if re.sub(r"[\W_]", "", name).lower() not in _LAYOUT_FOLDERS:
            return re.sub(r"[^\w.-]", "-", name)  # Reports put it into the names of their files.
    return "other_data"
