"""Time `mindgap report` on 120 runs of the thesis sweep, with start-up and every figure. Fail at 10 seconds."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
RUN_COUNT = 120
MAX_SECONDS = 10


def unpack_runs(folder: Path) -> None:
    """Extract the first `RUN_COUNT` stored runs of the thesis sweep into the folder."""
    with tarfile.open(ROOT / "multirun" / "reference" / "thesis" / "runs.tar.xz") as archive:
        run_folders = sorted({PurePosixPath(name).parent for name in archive.getnames()})[:RUN_COUNT]
        for member in archive:
            if PurePosixPath(member.name).parent in run_folders:
                path = folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())


def time_report(checkout: Path, folder: Path) -> float:
    """Return the CPU seconds that this checkout of mindgap takes to report on the runs in the folder."""
    command = [sys.executable, "-m", "mindgap", "report", str(folder)]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "OMP_NUM_THREADS": "1"}
    before = os.times()
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    after = os.times()
    if f"{RUN_COUNT} runs: {RUN_COUNT} complete" not in output:
        sys.exit(f"The report does not cover {RUN_COUNT} complete runs:\n{output}")
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> int:
    """Print each checkout's median time, and return 1 if this checkout's is over the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, timed in turn with this one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    seconds_by_checkout = {checkout.resolve(): [] for checkout in (ROOT, options.against) if checkout}
    with tempfile.TemporaryDirectory() as scratch:
        unpack_runs(Path(scratch))
        for _ in range(options.repeats):
            for checkout, seconds in seconds_by_checkout.items():
                seconds.append(time_report(checkout, Path(scratch)))
    for checkout, seconds in seconds_by_checkout.items():
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{checkout}: {median(seconds):.1f} s of CPU for {RUN_COUNT} runs ({spread})")
    return int(median(seconds_by_checkout[ROOT]) >= MAX_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
