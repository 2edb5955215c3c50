import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

AVAILABLE = {
    "": hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    "cuda": torch.cuda.is_available(),
    "mps": torch.backends.mps.is_available(),
}


@pytest.mark.parametrize("device", AVAILABLE, ids=lambda name: name or "stand-in")
@pytest.mark.parametrize("part", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_suite_passes(device, part):
    if not AVAILABLE[device]:
        pytest.skip(f"needs {device or 'a torch with Python backends'}")
    suite = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", part, str(Path(__file__).with_name("suite.py"))]
    result = subprocess.run(suite, capture_output=True, text=True, env=os.environ | {"MINDGAP_TEST_DEVICE": device})
    assert result.returncode == 0, result.stdout + result.stderr
