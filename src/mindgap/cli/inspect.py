"""`mindgap inspect`: show the data that a run would use, without training."""

import argparse
from pathlib import Path

from mindgap.cli.parser import CommandParser, Example
from mindgap.config.command_line import read_command_line
from mindgap.run.init_from import resolve_run_config
from mindgap.run.plan import Planner
from mindgap.run.preview import preview
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("See how your folder of images is cut into tasks.", "mindgap inspect benchmark=folder data.path=photos"),
    Example("See a built-in benchmark.", "mindgap inspect benchmark=split_mnist --out split_mnist.png"),
)


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap inspect`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Settings and options, as for `train`.")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        default="outputs/inspect.png",
        help="Where to save a picture of the stream and of some examples. Default: `outputs/inspect.png`.",
    )
    parser.add_config_dir_flag()
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="The name of your own primary config.")
    return parser


def run(flags: argparse.Namespace) -> int:
    """Plan the run that the overrides describe, print its tasks and classes, and save a picture of its examples."""
    composer, overrides, _ = read_command_line(
        flags.overrides, config_dir=flags.config_dir, config_name=flags.config_name
    )
    plan = Planner().plan(resolve_run_config(composer, overrides))
    preview(plan, absolute_path(flags.out))
    return 0
