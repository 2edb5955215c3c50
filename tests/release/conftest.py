import json
import tarfile
from pathlib import Path

import pytest
from release_cases import write_inputs

ARCHIVE = Path(__file__).with_name("format1.tar.xz")


@pytest.fixture(scope="session")
def stored():
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


@pytest.fixture(scope="session")
def expected(stored):
    return json.loads(stored["expected.json"])


@pytest.fixture
def released(stored, tmp_path, no_figures):
    """The current folder holds what the first release left, and the inputs that it was given."""
    for name, content in stored.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    write_inputs(tmp_path)
