"""`mindgap report`."""

import argparse
import gc
from typing import Any

from mindgap.support.errors import UserError
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("paths", nargs="+", type=absolute, metavar="DIR")
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", help="default: report/ in the first DIR")
    flags.add_argument("--baseline", help="the strategy that the tests compare with; default: joint, else ncm, else er")
    flags.add_argument("--spread", choices=["sd", "sem"], default="sd", help="the spread over seeds")
    flags.add_argument(
        "--switches", type=_steps, metavar="500,1000", help="for CSV files: the last step of each task but the last"
    )
    flags.add_argument(
        "--columns", type=_names, default=(), metavar="final_acc,min_acc", help="the main table's metrics, in order"
    )
    flags.add_argument(
        "--name", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="rename a setting or a strategy"
    )
    return flags


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _steps(text: str) -> list[int]:
    steps = [step.strip() for step in text.split(",")]
    if not all(step.isdecimal() for step in steps):
        raise argparse.ArgumentTypeError(f"'{text}' is no list of steps, such as 500,1000")
    return list(map(int, steps))


def run(flags: argparse.Namespace) -> int:
    from mindgap.report.contents import Report
    from mindgap.report.write import write_report

    contents = Report(flags.paths, flags.baseline, flags.spread, flags.switches, flags.columns, dict(flags.name))
    first = flags.paths[0]
    if contents.lacks_baseline:
        raise UserError(f"--baseline: {contents.notes[-1]}")
    gc.freeze()  # drawing sets off many collections, and none need search the libraries and runs that are loaded
    write_report(contents, flags.out or (first if first.is_dir() else first.parent) / "report")
    return 0
