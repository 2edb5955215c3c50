"""`mindgap update`: teach the model of a finished run one new batch of data."""

import argparse

from mindgap.cli.parser import CommandParser, Example
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Teach last week's model this week's images.", "mindgap update runs/w0 arrivals/w1 --out runs/w1"),
    Example("Choose the number of steps yourself.", "mindgap update runs/w1 arrivals/w2 --out runs/w2 steps=100"),
)
_DETAILS = (
    "The model, its classes and its preprocessing come from RUN. So do the steps, the sizes of batches and memory, the "
    "seed and the evaluation schedule, unless you give them. The strategy is `steady`, unless you give one. A method's "
    "settings, such as `lr`, carry over only if you chose them for the same strategy or when you adopted the model.",
    "NEXT holds copies of your data: the test examples of every task so far, and a memory of training examples. "
    "Protect it as you protect the data. In return, you can delete older data and runs.",
)
_EXIT_CODES = {
    1: "The update diverged, so it left no model to go on from.",
    124: "The update reached `max_time`, and saved a checkpoint. The same command resumes it.",
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap update`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS, exit_codes=_EXIT_CODES)
    parser.add_argument(
        "run", type=absolute_path, metavar="RUN", help="The folder of a finished run or update. It is never changed."
    )
    parser.add_argument(
        "data",
        type=absolute_path,
        metavar="DATA",
        help="The new data, which become one task: a folder of images, a list or an .npz file. They may bring new "
        "classes.",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Settings that differ from those of RUN.")
    parser.add_argument(
        "-o", "--out", type=absolute_path, metavar="NEXT", required=True, help="A new folder for the update. Required."
    )
    parser.add_config_dir_flag()
    return parser


def run(flags: argparse.Namespace) -> int:
    """Train the update and print its results. The exit code is 1 if it diverged."""
    from mindgap.config.command_line import read_command_line
    from mindgap.deploy.update.api import run_update
    from mindgap.run.results import print_summary

    composer, overrides, _ = read_command_line(flags.overrides, config_dir=flags.config_dir)
    summary = run_update(composer, flags.run, flags.data, flags.out, overrides)
    print_summary(summary, flags.out)
    return 1 if summary["status"] == "diverged" else 0
