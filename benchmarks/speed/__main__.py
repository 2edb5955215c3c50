"""Time every command and public function on a small input and on one ten times as large, each beside a reference.

Every measurement has a process of its own. Nothing else should run on the machine meanwhile.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measure import ROOT, Cost, Failed, measure
from benchmarks.speed.rows import ROWS, Row, function

SCALES = (1, 10)
LEGEND = (
    "Start-up is the time of the imports. It is part of the time of a command or function, but not of the rows from "
    "`steady` on, which time only a loop. The first rows of `check` leave out the explanation."
)
COLUMN_WIDTHS = {
    "Entry point": 36,
    "Input": 18,
    "Time (s)": 8,
    "Start-up (s)": 12,
    "Memory (MB)": 11,
    "Reference": 31,
    "Its time (s)": 12,
    "Ratio": 5,
}


def print_line(cells: list[str]) -> None:
    """Print one line of a Markdown table."""
    padded = [cell.ljust(width) for cell, width in zip(cells, COLUMN_WIDTHS.values(), strict=True)]
    print(f"| {' | '.join(padded)} |", flush=True)


def fastest(arguments: tuple[str, ...], folder: Path, scale: int, repeats: int) -> Cost:
    """Return the cost of the quickest of several runs. Other work on the machine can only make a run slower."""
    return min((measure(arguments, folder, scale) for _ in range(repeats)), key=lambda cost: cost.seconds)


def time_row(row: Row, folder: Path, scale: int, repeats: int) -> list[str]:
    """Measure one row and its reference, and return the cells of its line."""
    labels = [row.name, f"{row.size * scale:,} {row.unit}" if row.size else ""]
    try:
        ours = fastest(row.ours, folder, scale, repeats)
        reference = fastest(row.reference.arguments, folder, scale, repeats)
    except Failed as error:
        print(error, file=sys.stderr)
        return [*labels, "FAILED", "", "", row.reference.name, "", ""]
    costs = [f"{ours.seconds:.2f}", f"{ours.import_seconds:.2f}", f"{ours.megabytes:.0f}"]
    return [*labels, *costs, row.reference.name, f"{reference.seconds:.2f}", f"{ours.seconds / reference.seconds:.2f}"]


def main() -> int:
    """Print the table, and return 1 if any row failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help="time only the rows whose names contain one of these texts")
    parser.add_argument("--scale", type=int, choices=SCALES, help="time only the small input, or only the large one")
    parser.add_argument("--repeats", type=int, default=1, help="report the quickest of this many runs")
    parser.add_argument("--csv", type=Path, help="write the table to this file too")
    options = parser.parse_args()
    rows = [row for row in ROWS if not options.names or any(name in row.name for name in options.names)]
    if not rows:
        parser.error(f"No row has such a name. They are: {', '.join(row.name for row in ROWS)}.")

    subprocess.run([sys.executable, "-m", "benchmarks.speed.machine"], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {scale: Path(scratch, str(scale)) for scale in SCALES if options.scale in (None, scale)}
        for scale, folder in folders.items():
            folder.mkdir()
            measure(function("inputs.write_all"), folder, scale)

        print(f"\n{LEGEND}\n")
        print_line(list(COLUMN_WIDTHS))
        print_line(["-" * width for width in COLUMN_WIDTHS.values()])
        lines = []
        for row in rows:
            for scale, folder in folders.items():
                lines.append(time_row(row, folder, scale, options.repeats))
                print_line(lines[-1])
                if not row.size:
                    break

    if options.csv:
        with options.csv.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([list(COLUMN_WIDTHS), *lines])
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
