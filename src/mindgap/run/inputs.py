"""Reading a run's data in the form that its model takes."""

from pathlib import Path

from mindgap.config.settings import Node, Settings
from mindgap.data.dataset import Dataset
from mindgap.data.resize_crop import ResizeCrop
from mindgap.data.sources import holds_arrays, load_dataset
from mindgap.support.process import data_root

_LIBRARIES = {f"mindgap.models.adopted.from_{name}": name for name in ("timm", "torchvision")}


def library_of(model: Node) -> str | None:
    return _LIBRARIES.get(model["_target_"])


def reads_image_files(settings: Settings) -> bool:
    """The user's own. The papers' data sets are rows of the size that their protocol gives."""
    path = settings.data.path
    return settings.benchmark.source == "folder" and path is not None and not holds_arrays(Path(path))


def frames_files(settings: Settings) -> bool:
    """Whether the rows are scaled and cropped for the model as their files are decoded, and never again."""
    once = settings.model.get("crop_mode") != "stretch" and not settings.data.image_size
    return once and reads_image_files(settings) and library_of(settings.model) is not None


def _framing(settings: Settings) -> ResizeCrop | None:
    if not (library := library_of(settings.model)) or not reads_image_files(settings):
        return None
    from mindgap.models.libraries import library_preprocessing  # imports torch
    from mindgap.models.preparation import framing_of

    own = {key: value for key, value in settings.model.items() if key not in ("_target_", "name", "pretrained")}
    side = settings.data.image_size
    framing = framing_of(library_preprocessing(library, settings.model["name"], own), (side, side) if side else None)
    return framing if framing and len(framing.fill) in (1, 3) else None


class DataReader:
    """Keeps the latest data set, so that a sweep's jobs are planned from one reading."""

    def __init__(self) -> None:
        self._key: object = None

    def read(self, settings: Settings, split: str) -> tuple[Dataset, str]:
        """With its fingerprint."""
        data, source = settings.data, settings.benchmark.source
        # Pretrained models want large images. The built-in networks would be very slow on them.
        built_in = settings.model["_target_"].startswith("mindgap.models.networks.")
        side, framing = settings.model.get("input_size") or 224, _framing(settings)
        largest = 64 if built_in else max(side) if isinstance(side, list) else side
        if self._key != (key := (source, data, largest, framing)):
            self._key, self._by_split = key, dict[str, tuple[Dataset, str]]()
        if split not in self._by_split:
            dataset = load_dataset(
                source,
                data_root(data.root),
                Path(data.path) if data.path else None,
                image_size=data.image_size,
                largest_image=largest,
                framing=framing,
                test_share=data.test_share,
                allow_sample=data.allow_sample,
                split=split,
                resplit=data.split is not None,
                columns=data.headings,
            )
            self._by_split[split] = dataset, dataset.fingerprint()
        return self._by_split[split]
