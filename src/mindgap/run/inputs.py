"""Read a run's data in the form that its model takes."""

from pathlib import Path
from typing import NamedTuple

from mindgap.config.settings import ComponentConfig, Settings
from mindgap.data.dataset import Dataset
from mindgap.data.resize_crop import ResizeCrop
from mindgap.data.sources import is_npz_file, load_dataset
from mindgap.support.process import data_root

_LIBRARY_BY_TARGET = {
    "mindgap.models.adopted.from_timm": "timm",
    "mindgap.models.adopted.from_torchvision": "torchvision",
}
# In pixels. Pretrained models want large images, but the built-in networks would be very slow on them.
_MAX_SIDE_FOR_BUILT_IN_NETWORKS = 64
_DEFAULT_MAX_SIDE = 224


def model_library(model: ComponentConfig) -> str | None:
    """Return "timm" or "torchvision" if the model's config builds it from that library, and otherwise None."""
    return _LIBRARY_BY_TARGET.get(model["_target_"])


def reads_image_files(settings: Settings) -> bool:
    """Return whether the data are the user's own image files, rather than arrays or a built-in benchmark."""
    path = settings.data.path
    return settings.benchmark.source == "folder" and path is not None and not is_npz_file(Path(path))


def crops_while_decoding(settings: Settings) -> bool:
    """Return whether image files get the model's final size and crop as they are decoded, and are not resized again."""
    resized_once = settings.model.get("crop_mode") != "stretch" and not settings.data.image_size
    return resized_once and reads_image_files(settings) and model_library(settings.model) is not None


def _resize_crop_for(settings: Settings) -> ResizeCrop | None:
    """Return how to resize and crop image files for a timm or torchvision model, or None for the default resizing."""
    library = model_library(settings.model)
    if not library or not reads_image_files(settings):
        return None
    from mindgap.models.libraries import library_preprocessing  # These import torch.
    from mindgap.models.preparation import resize_crop_for

    arguments = {key: value for key, value in settings.model.items() if key not in ("_target_", "name", "pretrained")}
    preprocessing = library_preprocessing(library, settings.model["name"], arguments)
    image_size = settings.data.image_size
    resize_crop = resize_crop_for(preprocessing, (image_size, image_size) if image_size else None)
    # `fill` has a value for each of the model's channels, and files can be decoded only as grey or as RGB.
    return resize_crop if resize_crop and len(resize_crop.fill) in (1, 3) else None


def _max_image_side(model: ComponentConfig) -> int:
    """Return the length in pixels above which images are scaled down for this model."""
    if model["_target_"].startswith("mindgap.models.networks."):
        return _MAX_SIDE_FOR_BUILT_IN_NETWORKS
    input_size = model.get("input_size") or _DEFAULT_MAX_SIDE
    return max(input_size) if isinstance(input_size, list) else input_size


class LoadedData(NamedTuple):
    """A data set, and the hash of its contents."""

    dataset: Dataset
    fingerprint: str


class DataReader:
    """Reads data sets and caches the latest, so that all the jobs of a sweep are planned from one reading."""

    def __init__(self) -> None:
        self._cache_key: object = None
        self._data_by_split: dict[str, LoadedData] = {}

    def read(self, settings: Settings, split: str) -> LoadedData:
        """Return the data set that the settings name, with its fingerprint.

        `split` says how test examples are chosen if the data have none: "stable", "shuffled" or "none".
        """
        data = settings.data
        source = settings.benchmark.source
        resize_crop = _resize_crop_for(settings)
        max_side = _max_image_side(settings.model)

        cache_key = (source, data, max_side, resize_crop)
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._data_by_split = {}
        if split not in self._data_by_split:
            dataset = load_dataset(
                source,
                data_root(data.root),
                Path(data.path) if data.path else None,
                image_size=data.image_size,
                largest_image=max_side,
                resize_crop=resize_crop,
                test_share=data.test_share,
                allow_sample=data.allow_sample,
                split=split,
                resplit=data.split is not None,
                columns=data.headings,
            )
            self._data_by_split[split] = LoadedData(dataset, dataset.fingerprint())
        return self._data_by_split[split]
