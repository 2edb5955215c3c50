import pytest

from mindgap.data.sources import load_dataset


@pytest.fixture
def load(tmp_path):
    return lambda name, **options: load_dataset("folder", tmp_path / "root", tmp_path / name, **options)
