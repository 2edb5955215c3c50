"""`mindgap check`: decide whether an update is fit to serve."""

import argparse
import math

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG
from mindgap.deploy.gate.runs import check
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Check an update against the default limits.", "mindgap check runs/w1"),
    Example("Set your own limits.", "mindgap check runs/w1 --max-drop 0.5 --max-flips off --min-new 70"),
)
_EXIT_CODES = {
    0: "PASSED: every limit holds.",
    1: "FAILED: a limit does not hold, the run collapsed or diverged, or the new task was not learned.",
    3: gate.UNDECIDED_HELP,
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
    gate.add_gate_flags(parser, LIMIT_DEFINITIONS)
    parser.add_argument(
        MEASURE_DROP_FLAG,
        metavar="NAME=X|off",
        action="append",
        default=[],
        help="The upper limit on each earlier task's final drop in a measure such as `loss`, in that measure's own "
        "unit. Repeat the flag for each measure. Default: `loss=0.1` for a language model, and otherwise none.",
    )
    parser.add_argument(
        "--no-explain",
        action="store_true",
        help="After a failure, do not run the model to find which layers caused it and what `repair` could keep.",
    )
    return parser


def run(flags: argparse.Namespace) -> int:
    """Check a run against the limits, print and write the verdict, and return its exit code."""
    from mindgap.deploy.gate.pages import refuse_to_overwrite_user_files  # imports matplotlib

    gate.make_user_modules_importable(flags)
    limits = gate.read_limits(flags)
    out = flags.out or flags.run
    refuse_to_overwrite_user_files(out)  # The verdict must not overwrite files that mindgap did not write.
    measure_limits = dict(_parse_measure_limit(text) for text in flags.max_measure_drop)
    explain_failure = not flags.no_explain
    judgement = check(flags.run, limits, explain_failure, flags.trust, measure_limits)
    return gate.deliver_verdict(judgement, flags.allow_undecided, out, flags.run, limits)


def _parse_measure_limit(text: str) -> tuple[str, float | None]:
    """Parse "mse=0.1" into the measure's name and its limit. "mse=off" gives the limit None."""
    name, _, value = text.rpartition("=")
    if name and value.lower() == "off":
        return name, None
    limit = gate.parse_number(value)
    if not name or limit is None or not 0 <= limit < math.inf:
        raise UserError(
            f"{MEASURE_DROP_FLAG} {text}: must be a measure with a number ≥ 0 or off, such as mse=0.1 or mse=off."
        )
    return name, limit
