"""Times `mindgap report` on 120 runs of the thesis sweep, start-up and every figure included. The limit is 10 s."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
RUNS, LIMIT = 120, 10


def unpack(folder: Path) -> None:
    with tarfile.open(ROOT / "multirun" / "reference" / "thesis" / "runs.tar.xz") as archive:
        runs = sorted({PurePosixPath(name).parent for name in archive.getnames()})[:RUNS]
        for member in (member for member in archive if PurePosixPath(member.name).parent in runs):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())


def cpu_seconds(checkout: Path, folder: Path) -> float:
    command, before = [sys.executable, "-m", "mindgap", "report", str(folder)], os.times()
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    if f"{RUNS} runs: {RUNS} complete" not in output:
        sys.exit(f"The report is not of {RUNS} complete runs:\n{output}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, timed in turn with this one")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    times = {checkout.resolve(): [] for checkout in (ROOT, flags.against) if checkout}
    with tempfile.TemporaryDirectory() as scratch:
        unpack(Path(scratch))
        for _ in range(flags.repeats):
            for checkout, own in times.items():
                own.append(cpu_seconds(checkout, Path(scratch)))
    for checkout, own in times.items():
        print(f"{checkout}: {median(own):.1f} s of CPU for {RUNS} runs ({min(own):.1f} to {max(own):.1f})")
    sys.exit(int(median(times[ROOT]) >= LIMIT))
