"""What the commands `check`, `compare` and `repair` share: the flags that set limits, and printing a verdict."""

import argparse
from collections.abc import Iterable

from mindgap.cli.parser import CommandParser
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG
from mindgap.deploy.verdict import Verdict
from mindgap.support.console import say
from mindgap.support.errors import UserError

LIMITS_HELP = (
    "Each limit is a number from 0 to 100, or `off`. A flag replaces only its own default. Among many small classes, "
    "some exceed any limit by chance. So a class fails only if a sign test also shows, at the 5% level for all classes "
    "together, that more of its examples turned wrong than right."
)
HUGGING_FACE_HELP = (
    "A Hugging Face model is a causal language model or a text classifier, with full weights or as a peft adapter. Its "
    "data are tables with a column `text` or `messages`, or with `prompt` and `completion`. A classifier's have `text` "
    "and `label`."
)
FILES_HELP = (
    "The verdict is written to `check.html`, to `check.json` for scripts, and to `check.md` for a pull-request comment."
)
NO_VERDICT_CODES = {
    2: "There is no verdict: an input is not valid, a file cannot be written, or the command crashed.",
    3: "UNDECIDED: nothing failed, but there is too little evidence to rule out a large drop. The verdict says what is "
    "missing.",
}


def add_gate_flags(parser: CommandParser, limit_names: Iterable[str]) -> None:
    """Add a flag for each of the named limits, such as `max_drop`, and the flags that all three commands have."""
    for name in limit_names:
        parser.add_argument(limit_flag(name), metavar="X|off", help=_describe_limit(name))
    parser.add_argument(
        "--allow-undecided", action="store_true", help="Exit with 0 in place of 3 if the verdict is UNDECIDED."
    )
    parser.add_config_dir_flag()
    parser.add_trust_flag()


def add_measure_flag(parser: CommandParser, description: str) -> None:
    """Add the flag for the limits on measures other than accuracy."""
    parser.add_argument(MEASURE_DROP_FLAG, metavar="NAME=X|off", action="append", default=[], help=description)


def add_new_data_flag(parser: CommandParser) -> None:
    """Add the flag for the examples of a Hugging Face model's new task."""
    parser.add_argument(
        "--new-data", metavar="FILE", help="For Hugging Face models, examples of what the new one was fine-tuned on."
    )


def _describe_limit(name: str) -> str:
    """Return the help of a limit's flag, which says what it limits and what its default is."""
    limit = LIMIT_DEFINITIONS[name]
    if name == "min_new":
        description = f"The lower limit on {limit.meaning}. By default, the new task only has to have been learned."
    else:
        default = f"{limit.default:g}" if limit.default else "off"
        description = f"The upper limit on {limit.meaning}. Default: {default}."
    return description.replace("%", "%%")  # argparse formats the help with `%`


def limit_arguments(flags: argparse.Namespace) -> dict[str, str | None]:
    """Return the value of each limit's flag that the command has, by the limit's name."""
    return {name: value for name, value in vars(flags).items() if name in LIMIT_DEFINITIONS}


def measure_arguments(flags: argparse.Namespace) -> dict[str, str]:
    """Return the limits on measures by name. The flag may be repeated, or hold several: "f1=0.01,auroc=0.02"."""
    limits = {}
    for text in flags.max_measure_drop:
        for item in text.split(",") if text.count("=") > 1 else [text]:
            name, _, value = item.strip().rpartition("=")
            if not name:
                raise UserError(f"{MEASURE_DROP_FLAG} {text}: must be a measure with a number or off, such as mse=0.1.")
            limits[name] = value
    return limits


def print_verdict(verdict: Verdict) -> int:
    """Print a verdict and where its pages are, and return the command's exit code."""
    verdict.show()
    if verdict.folder:
        say(f"Details: {verdict.folder / 'check.html'}")
    return verdict.exit_code
