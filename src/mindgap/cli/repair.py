"""`mindgap repair`: keep the largest share of an update that passes the check."""

import argparse

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.api import repair
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.support.files import absolute_path

# Blending the final weights cannot change the worst drop that happened during training.
_LIMIT_NAMES = [name for name, limit in LIMIT_DEFINITIONS.items() if name != "max_dip" and not limit.needs_slices]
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
    **gate.NO_VERDICT_CODES,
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
    verdict = repair(
        flags.run,
        flags.out,
        **gate.limit_arguments(flags),
        allow_undecided=flags.allow_undecided,
        trust=flags.trust,
        config_dir=flags.config_dir,
    )
    return gate.print_verdict(verdict)
