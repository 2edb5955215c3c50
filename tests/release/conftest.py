import json
import shutil
import tarfile
from pathlib import Path

import pytest
from format2_cases import write_more_inputs
from format3_cases import write_format3_inputs


@pytest.fixture(scope="module")
def unpacked(request, tmp_path_factory):
    """What the release of the module's `FORMAT` left, and the inputs that it was given."""
    root = tmp_path_factory.mktemp("release")
    for path in Path(__file__).parent.glob(f"format{request.module.FORMAT}*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in (member for member in archive if member.isfile()):
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(archive.extractfile(member).read())
    write_more_inputs(root)
    if request.module.FORMAT == 3:
        write_format3_inputs(root)
    return root


@pytest.fixture(scope="module")
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture
def released(unpacked, tmp_path, no_figures):
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
