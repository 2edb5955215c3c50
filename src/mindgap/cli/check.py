"""`mindgap check`: decide whether an update is fit to serve."""

import argparse

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.api import check
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Check an update against the default limits.", "mindgap check runs/w1"),
    Example("Set your own limits.", "mindgap check runs/w1 --max-drop 0.5 --max-flips off --min-new 70"),
)
_EXIT_CODES = {
    0: "PASSED: every limit holds.",
    1: "FAILED: a limit does not hold, the run collapsed or diverged, or the new task was not learned.",
    **gate.NO_VERDICT_CODES,
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap check`."""
    parser = CommandParser(
        name, summary, examples=_EXAMPLES, details=(gate.LIMITS_HELP, gate.FILES_HELP), exit_codes=_EXIT_CODES
    )
    parser.add_argument(
        "run",
        type=absolute_path,
        metavar="RUN",
        help="The folder of an update or a Watcher, or of an ordinary run, whose last task is then checked.",
    )
    parser.add_argument(
        "-o", "--out", type=absolute_path, metavar="DIR", help="Where to write the files. Default: RUN."
    )
    gate.add_gate_flags(parser, [name for name, limit in LIMIT_DEFINITIONS.items() if not limit.needs_slices])
    gate.add_measure_flag(
        parser,
        "The upper limit on each earlier task's final drop in a measure such as `loss`, in that measure's own "
        "unit. Repeat the flag for each measure. Default: `loss=0.1` for a language model, and otherwise none.",
    )
    parser.add_argument(
        "--no-explain",
        action="store_true",
        help="After a failure, do not run the model to find which layers caused it and what a blend could keep.",
    )
    return parser


def run(flags: argparse.Namespace) -> int:
    """Check a run against the limits, print and write the verdict, and return its exit code."""
    verdict = check(
        flags.run,
        flags.out,
        **gate.limit_arguments(flags),
        max_measure_drop=gate.measure_arguments(flags),
        allow_undecided=flags.allow_undecided,
        explain=not flags.no_explain,
        trust=flags.trust,
        config_dir=flags.config_dir,
    )
    return gate.print_verdict(verdict)
