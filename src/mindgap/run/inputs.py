"""Reading a run's data in the form that its model takes."""

from pathlib import Path

from mindgap.config.settings import Settings
from mindgap.data.dataset import Dataset
from mindgap.data.sources import load_dataset
from mindgap.support.process import data_root


class DataReader:
    """Keeps the latest data set, so that a sweep's jobs are planned from one reading."""

    def __init__(self) -> None:
        self._key: object = None

    def read(self, settings: Settings, split: str) -> tuple[Dataset, str]:
        """With its fingerprint."""
        data, source = settings.data, settings.benchmark.source
        # Pretrained models want large images. The built-in networks would be very slow on them.
        built_in = settings.model["_target_"].startswith("mindgap.models.networks.")
        largest = 64 if built_in else settings.model.get("input_size") or 224
        if self._key != (key := (source, data, largest)):
            self._key, self._by_split = key, dict[str, tuple[Dataset, str]]()
        if split not in self._by_split:
            dataset = load_dataset(
                source,
                data_root(data.root),
                Path(data.path) if data.path else None,
                image_size=data.image_size,
                largest_image=largest,
                test_share=data.test_share,
                allow_sample=data.allow_sample,
                split=split,
                resplit=data.split is not None,
                columns={role: str(heading) for role, heading in (data.columns or {}).items()},
            )
            self._by_split[split] = dataset, dataset.fingerprint()
        return self._by_split[split]
