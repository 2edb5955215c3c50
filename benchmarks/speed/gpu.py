"""Run the device tests and the table of timings on a GPU, and end with a summary to paste into a bug report.

Any arguments go to the table, as those of `make bench` do.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.measure import ROOT

SUMMARY_FILE = ROOT / "outputs" / "gpu_summary.md"
DEVICE_TESTS = ("-m", "pytest", "-q", "--tb=short", "-rfE", "-m", "slow or not slow", "tests/devices/suite.py")
PRINT_DEVICE = ("-c", "from benchmarks.speed.clock import DEVICE; print(DEVICE.type)")


def run_python(arguments: tuple[str, ...], **variables: str) -> tuple[int, list[str]]:
    """Run Python with these environment variables, show its output as it comes, and return its exit code and lines."""
    environment = os.environ | variables | {"PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = []
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, text=True, **pipes) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return process.returncode, lines


def make_summary(test_code: int, test_lines: list[str], table_code: int, table_lines: list[str]) -> str:
    """Return the summary as Markdown, without the names of the user's folders."""
    failures = [line for line in test_lines if line.startswith(("FAILED ", "ERROR "))]
    sections = [
        "# mindgap on a GPU",
        f"## The device tests {'FAILED' if test_code else 'passed'}",
        "\n".join(["```text", *failures, *test_lines[-1:], "```"]),
        f"## The timings {'FAILED' if table_code else 'finished'}",
        "\n".join(table_lines),
    ]
    return "\n\n".join(sections).replace(str(ROOT), ".").replace(str(Path.home()), "~") + "\n"


def main(table_arguments: list[str]) -> int:
    """Return 0 if all went well, 1 if a test or a timing failed, and 2 if there is no GPU."""
    device = subprocess.check_output([sys.executable, *PRINT_DEVICE], cwd=ROOT, text=True).split()[-1]
    if device not in ("cuda", "mps"):
        print("Error: torch finds no CUDA or Apple GPU here, so nothing was tested.", file=sys.stderr)
        return 2

    # A wide terminal keeps pytest from cutting off the reason for each failure.
    test_code, test_lines = run_python(DEVICE_TESTS, MINDGAP_TEST_DEVICE=device, MINDGAP_OFFLINE="1", COLUMNS="250")
    table_code, table_lines = run_python(("-m", "benchmarks.speed", *table_arguments))
    summary = make_summary(test_code, test_lines, table_code, table_lines)
    SUMMARY_FILE.parent.mkdir(exist_ok=True)
    SUMMARY_FILE.write_text(summary, "utf-8")
    print(f"\nPaste what follows into a bug report. It is also in {SUMMARY_FILE}.\n\n{summary}")
    return int(bool(test_code or table_code))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
