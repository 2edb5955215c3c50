"""`mindgap export`: write a run's model as a file that can be served without mindgap."""

import argparse
from pathlib import Path

from mindgap.cli.parser import CommandParser, Example
from mindgap.support.console import say
from mindgap.support.files import absolute_path
from mindgap.support.process import add_import_paths

_EXAMPLES = (
    Example("Export for onnxruntime.", "mindgap export runs/w1 --out model.onnx"),
    Example("Export weights for the model's original class.", "mindgap export runs/w1 --out model.safetensors"),
)
_DETAILS = (
    "The file predicts as the run did, including any averaged weights, class means or cosine head. The command needs "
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
        "--force", action="store_true", help="Export even if the run collapsed, or did not pass its last check."
    )
    parser.add_config_dir_flag()
    parser.add_trust_flag()
    return parser


def run(flags: argparse.Namespace) -> int:
    """Export the model, and print what was written and verified."""
    from mindgap.deploy.export.api import export

    user_folders = [flags.config_dir] if flags.config_dir else []
    add_import_paths([*user_folders, Path.cwd()])
    message = export(flags.run, flags.out, trust=flags.trust, force=flags.force)
    say(message)
    return 0
