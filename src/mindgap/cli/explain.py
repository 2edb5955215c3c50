"""`mindgap explain`: find out what caused the accuracy drop after one switch between tasks."""

import argparse

from mindgap.cli.parser import CommandParser, Example
from mindgap.support.console import say
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Explain the switch with the worst drop.", "mindgap explain outputs/er"),
    Example(
        "Explain the switch from task 1 to task 2, for the network as it was trained.",
        "mindgap explain outputs/er --switch 1 --readout head",
    ),
)
_DETAILS = (
    "The result is `explain.html`, with its numbers in `explain.json`. The command repeats the run's updates up to the "
    "end of the new task, so it takes about as long as they did. It needs the run's data and initial weights in their "
    "places, and cannot explain a Watcher's folder.",
)


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap explain`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS)
    parser.add_argument("run", type=absolute_path, metavar="RUN", help="The folder of a run or an update.")
    parser.add_argument(
        "--switch",
        type=int,
        metavar="K",
        help="Explain the switch from task K to the next. Default: the switch with the worst drop.",
    )
    parser.add_argument(
        "--readout",
        metavar="NAME",
        help="The read-out (way of predicting) to explain, such as `head` for the network as it was trained. Default: "
        "the one that makes the run's predictions.",
    )
    parser.add_argument(
        "-o", "--out", type=absolute_path, metavar="DIR", help="Where to write the files. Default: RUN."
    )
    parser.add_config_dir_flag()
    parser.add_trust_flag()
    return parser


def run(flags: argparse.Namespace) -> int:
    """Write the page that explains a switch, and print its findings."""
    from mindgap.explanation.api import explain

    findings = explain(
        flags.run, flags.switch, readout=flags.readout, out=flags.out, config_dir=flags.config_dir, trust=flags.trust
    )
    say(findings.answer)
    for point in findings.points:
        say(f"- {point}")
    say(f"\nPage: {(flags.out or flags.run) / 'explain.html'}")
    return 0
