"""`mindgap report`: compare runs in tables, tests and figures."""

import argparse
import gc
from pathlib import Path

from mindgap.cli.parser import CommandParser, Example
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Report on every run under outputs/.", "mindgap report outputs"),
    Example(
        "Make the tables for a paper from a sweep.",
        "mindgap report multirun/sweep --baseline joint --spread sem --out paper",
    ),
    Example("Report on accuracies that were logged elsewhere.", "mindgap report log.csv --switches 500,1000"),
)
_DETAILS = (
    "The result is `report.html`, one self-contained page, with its tables and figures as files beside it. Runs that "
    "differ only in their seed are pooled. Runs with other data, tasks or evaluation schedules get separate tables.",
)


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap report`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS)
    parser.add_argument(
        "paths",
        nargs="+",
        type=absolute_path,
        metavar="PATH",
        help="Any mix of run folders, folders that hold runs, and CSV files of accuracies.",
    )
    parser.add_argument(
        "-o",
        "--out",
        type=absolute_path,
        metavar="DIR",
        help="Where to write the report. Default: `report/` inside the first PATH, or beside it if that is a file.",
    )
    parser.add_argument(
        "--baseline",
        metavar="STRATEGY",
        help="The strategy that the others are tested against. Default: the first of joint, ncm, er and finetune that "
        "is among the runs.",
    )
    parser.add_argument(
        "--spread",
        choices=["sd", "sem"],
        default="sd",
        help="Show the standard deviation over seeds (sd) or the standard error of the mean (sem). Default: sd.",
    )
    parser.add_argument(
        "--switches",
        type=_parse_steps,
        metavar="STEPS",
        help="For CSV files without a `train_task` column: the last step of each task but the last, such as 500,1000.",
    )
    parser.add_argument(
        "--columns",
        type=_parse_names,
        default=(),
        metavar="METRICS",
        help="The metrics of the main table, in order, such as `final_acc,min_acc`.",
    )
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="Show the strategy or table row that is labelled OLD under the name NEW. You can repeat this flag.",
    )
    parser.add_argument(
        "--paper-names",
        action="store_true",
        help="Name the methods as papers do in all tables and figures, such as `ER-ACE (η = 0.1)` for `ace lr=0.1`.",
    )
    return parser


def _parse_names(text: str) -> list[str]:
    """Split a list of names at commas and spaces."""
    return text.replace(",", " ").split()


def _parse_steps(text: str) -> list[int]:
    """Parse a comma-separated list of steps, such as "500,1000"."""
    steps = [step.strip() for step in text.split(",")]
    if not all(step.isdecimal() for step in steps):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of steps, such as 500,1000")
    return [int(step) for step in steps]


def run(flags: argparse.Namespace) -> int:
    """Read the runs and CSV files, and write their report."""
    from mindgap.report.contents import Report
    from mindgap.report.write import write_report

    report = Report(
        flags.paths, flags.baseline, flags.spread, flags.switches, flags.columns, dict(flags.name), flags.paper_names
    )
    if report.lacks_baseline:
        raise UserError(f"--baseline: {report.notes[-1]}")
    gc.freeze()  # Drawing sets off many garbage collections, which need not search the loaded libraries and runs.
    write_report(report, flags.out or _default_out_folder(flags.paths[0]))
    return 0


def _default_out_folder(first_path: Path) -> Path:
    """Return `report/` inside a folder, or beside a file."""
    folder = first_path if first_path.is_dir() else first_path.parent
    return folder / "report"
