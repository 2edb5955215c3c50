"""`mindgap repair`: keep the largest share of an update that passes the check."""

import argparse
from pathlib import Path

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, Limits, to_command_line
from mindgap.store.verdict import read_verdict
from mindgap.support.console import notice
from mindgap.support.files import absolute_path

# Blending the final weights cannot change the worst drop that happened during training.
_LIMIT_NAMES = [name for name in LIMIT_DEFINITIONS if name != "max_dip"]
_EXAMPLES = (
    Example("Repair an update that failed its check.", "mindgap repair runs/w1 --out runs/w1b"),
    Example("Repair it to a stricter limit.", "mindgap repair runs/w1 --out runs/w1c --max-flips 1"),
)
_METHOD_HELP = (
    "The command blends the weights from before and after the update. It takes the largest share of the update, to the "
    "nearest 5%, that keeps the limits and still learns the new task. The run's test examples choose that share, so "
    "the drops and the flips must stay one standard error within their limits. NEXT is an ordinary update that is "
    "already checked. A limit that you set for the last check of RUN still applies, unless you give it again."
)
_EXIT_CODES = {
    0: "PASSED: NEXT holds the repaired update.",
    1: "FAILED: no share keeps the limits and still learns. Nothing is written.",
    3: gate.UNDECIDED_HELP,
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap repair`."""
    details = (_METHOD_HELP, gate.LIMITS_HELP)
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=details, exit_codes=_EXIT_CODES)
    parser.add_argument("run", type=absolute_path, metavar="RUN", help="The folder of an update.")
    parser.add_argument(
        "-o", "--out", type=absolute_path, metavar="NEXT", required=True, help="A new folder for the result. Required."
    )
    gate.add_gate_flags(parser, _LIMIT_NAMES)
    return parser


def run(flags: argparse.Namespace) -> int:
    """Write the repaired update with its verdict, or only print the verdict if no share passes."""
    from mindgap.deploy.gate.pages import show_judgement
    from mindgap.deploy.gate.repair import repair  # imports torch

    gate.make_user_modules_importable(flags)
    limits = _add_limits_of_last_check(gate.read_limits(flags), flags.run)
    judgement = repair(flags.run, flags.out, limits, flags.trust)
    if judgement.failures:
        show_judgement(judgement)
        return judgement.exit_code
    return gate.deliver_verdict(judgement, flags.allow_undecided, out=flags.out, run=flags.out, limits=limits)


def _add_limits_of_last_check(given_limits: Limits, run: Path) -> Limits:
    """Return the given limits, and any others that the user set when they last checked the run.

    Otherwise a repair could pass while it still breaks the very limit that the check failed on.
    """
    last_check = read_verdict(run)
    checked_limits = last_check.limits if last_check else {}
    inherited = {
        name: limit for name, limit in checked_limits.items() if name in _LIMIT_NAMES and name not in given_limits
    }
    if inherited:
        notice(f"Using these limits from the last check of {run}: {' '.join(to_command_line(inherited))}.")
    return {**inherited, **given_limits}
