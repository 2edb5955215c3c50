"""Running one process, and measuring its time, its imports and its peak memory.

A child's peak memory starts at its parent's, so this module must not import torch.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.call import SECONDS_PREFIX
from benchmarks.speed.sizes import sizes_at

ROOT = Path(__file__).resolve().parents[2]
BYTES_PER_UNIT_OF_PEAK_MEMORY = 1 if sys.platform == "darwin" else 1024
# With `-X importtime`, Python prints a line for each import. A name that is not indented was imported by no other.
OUTERMOST_IMPORT = re.compile(r"import time: +\d+ \| +(\d+) \| \S")
GATE_COMMANDS = ("check", "compare", "repair")
VERDICT = re.compile(r"^(PASSED|FAILED|UNDECIDED)\b", re.MULTILINE)


class Cost(NamedTuple):
    """What one process took."""

    seconds: float
    import_seconds: float
    megabytes: float


class Failed(Exception):
    """A measured process did not do its work."""


def measure(arguments: tuple[str, ...], folder: Path, scale: int) -> Cost:
    """Run Python with these arguments in the folder of inputs. An argument may name a size, as in `steps={steps}`."""
    shutil.rmtree(folder / "out", ignore_errors=True)  # mindgap would reuse a finished run
    command = [sys.executable, "-X", "importtime", *(argument.format(**sizes_at(scale)) for argument in arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "WANDB_MODE": "offline"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()

    gave_verdict = any(name in arguments for name in GATE_COMMANDS) and VERDICT.search(output)
    if status != 0 and not gave_verdict:
        messages = [line for line in output.splitlines() if not line.startswith("import time:")]
        raise Failed("\n".join([f"This failed: {' '.join(command)}", *messages[-20:]]))

    own_timing = re.search(f"^{SECONDS_PREFIX}(.+)", output, re.MULTILINE)
    return Cost(
        seconds=float(own_timing[1]) if own_timing else seconds,
        import_seconds=sum(map(int, OUTERMOST_IMPORT.findall(output))) / 1e6,
        megabytes=usage.ru_maxrss * BYTES_PER_UNIT_OF_PEAK_MEMORY / 1e6,
    )
