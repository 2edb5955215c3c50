"""`mindgap export`: write a run's model as a file that can be served without mindgap."""

import argparse

from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.api import export
from mindgap.support.console import say
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Export for onnxruntime.", "mindgap export runs/w1 --out model.onnx"),
    Example("Export weights for the model's original class.", "mindgap export runs/w1 --out model.safetensors"),
)
_DETAILS = (
    "The file predicts as the run did, including any averaged weights, class means or cosine head. An update "
    "that was never checked gets the default check first. The command needs "
    "mindgap's `export` extra.",
)


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap export`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS)
    parser.add_argument("run", type=absolute_path, metavar="RUN", help="The folder of a finished run or update.")
    parser.add_argument(
        "-o",
        "--out",
        type=absolute_path,
        metavar="FILE",
        required=True,
        help="The file to write. Its suffix chooses the format: `.onnx`, `.pt2` for torch.export, or `.safetensors`. "
        "Required.",
    )
    parser.add_argument(
        "--force", action="store_true", help="Export even if the run collapsed, or does not pass its check."
    )
    parser.add_config_dir_flag()
    parser.add_trust_flag()
    return parser


def run(flags: argparse.Namespace) -> int:
    """Export the model, and print what was written and verified."""
    say(export(flags.run, flags.out, force=flags.force, trust=flags.trust, config_dir=flags.config_dir))
    return 0
