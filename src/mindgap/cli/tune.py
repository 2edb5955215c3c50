"""`mindgap tune`: search each method's settings with the same budget, and compare the winners."""

import argparse
from importlib.util import find_spec

from mindgap.cli.parser import CommandParser, Example
from mindgap.config.command_line import read_command_line
from mindgap.support.errors import UserError

_EXAMPLES = (
    Example(
        "Tune two methods, and test each winner with three seeds.",
        "mindgap tune strategy=er,aar benchmark=split_mnist tune.trials=20 seed=0,1,2",
    ),
    Example(
        "Tune for the final accuracy, over your own range of learning rates.",
        "mindgap tune strategy=er,ace benchmark=split_mnist tune.metric=final_acc 'lr=tag(log,interval(0.01,0.3))'",
    ),
)
_DETAILS = (
    "The trials are scored on validation examples, with a seed of their own. Only the winners are run on the test "
    "examples. The folder, the launchers and resuming are those of a sweep. It needs `pip install 'mindgap[tune]'`.",
)
_EXIT_CODES = {
    0: "Every method was tuned and tested.",
    1: "A method had no complete trial, or a winner's run failed.",
    130: "The command reached `max_time`, or was stopped by Ctrl-C.",
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap tune`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS, exit_codes=_EXIT_CODES)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="Settings and options, as for a sweep. Each point of the grid is tuned by itself, except that `seed` "
        "lists the seeds of the winners. A single value fixes a setting, and a range such as `interval(0,1)` is "
        "searched.",
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="Accepted as for `train`. It has no effect.")
    parser.add_config_dir_flag()
    return parser


def run(flags: argparse.Namespace) -> int:
    """Tune the methods that the overrides name, and write the report on the winners."""
    if not find_spec("optuna"):
        raise UserError("Tuning needs Optuna. Run: pip install 'mindgap[tune]'")
    from mindgap.run.tuning.command import tune

    composer, overrides, _ = read_command_line(flags.overrides, multirun=True, config_dir=flags.config_dir)
    return tune(composer, overrides)
