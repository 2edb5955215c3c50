"""`mindgap compare`: decide whether one model may replace another."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path

if TYPE_CHECKING:
    from mindgap.deploy.gate.compare import ComparedModel

_EXAMPLES = (
    Example("Compare two runs on a folder of labelled images.", "mindgap compare runs/w0 runs/w3 held-out"),
    Example("Compare two tables of predictions, whatever made them.", "mindgap compare old.csv new.csv labels.csv"),
)
_INPUTS_HELP = (
    "Examples that a run was trained on are left out. A checkpoint needs `model=`, and data that it has not seen. "
    "Tables may be CSV, TSV or JSON lines, and are matched by id. Beside a model, a table's ids are the examples' "
    "paths within DATA. If DATA has a `task` column, each task is judged by itself."
)
_EXIT_CODES = {
    0: "PASSED: every limit holds.",
    1: "FAILED: a limit does not hold, or the new model has collapsed to one prediction.",
    3: gate.UNDECIDED_HELP,
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap compare`."""
    details = (_INPUTS_HELP, gate.LIMITS_HELP, gate.FILES_HELP)
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=details, exit_codes=_EXIT_CODES)
    parser.add_argument(
        "old",
        type=absolute_path,
        metavar="OLD",
        help="The model in service: a run's folder, a checkpoint, or a table with the columns `id` and `prediction`.",
    )
    parser.add_argument(
        "new", type=absolute_path, metavar="NEW", help="The model that is to replace it, in any such form."
    )
    parser.add_argument(
        "data",
        type=absolute_path,
        metavar="DATA",
        help="Labelled examples, in any form that `benchmark=folder` reads. For two tables, it is a table with the "
        "columns `id` and `label`.",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="Settings of the models and the data, as for `train`. `old.key=value` and `new.key=value` apply to only "
        "one model.",
    )
    parser.add_argument(
        "-o",
        "--out",
        type=absolute_path,
        metavar="DIR",
        default="comparison",
        help="Where to write the files. Default: `comparison`.",
    )
    gate.add_gate_flags(
        parser, [limit_name for limit_name, limit in LIMIT_DEFINITIONS.items() if not limit.needs_update]
    )
    return parser


def run(flags: argparse.Namespace) -> int:
    """Compare the two models or tables, print and write the verdict, and return its exit code."""
    from mindgap.deploy.gate.compare import compare
    from mindgap.deploy.gate.pages import refuse_to_overwrite_user_files
    from mindgap.deploy.gate.prediction_tables import is_table

    gate.make_user_modules_importable(flags)
    limits = gate.read_limits(flags)
    if flags.overrides and is_table(flags.old) and is_table(flags.new):
        raise UserError(f"{flags.overrides[0]}: settings are for models, but OLD and NEW are both tables. Remove it.")
    if (flags.out / "run.json").exists():
        raise UserError(f"--out {flags.out} is a run, whose own check this would replace. Choose another folder.")
    refuse_to_overwrite_user_files(flags.out)  # The verdict must not overwrite files that mindgap did not write.
    judgement = compare(flags.old, flags.new, flags.data, limits, partial(_predict_with_model, flags))
    return gate.deliver_verdict(judgement, flags.allow_undecided, flags.out)


def _predict_with_model(flags: argparse.Namespace, name: str, path: Path) -> "ComparedModel":
    """Load the run or checkpoint at `path`, and return its predictions on the data. `name` is "old" or "new".

    The imports are here so that comparing two tables needs neither Hydra nor torch.
    """
    from mindgap.config.command_line import read_command_line
    from mindgap.deploy.gate.compared_models import run_compared_model

    composer, overrides, _ = read_command_line(flags.overrides, config_dir=flags.config_dir)
    return run_compared_model(composer, overrides, flags.data, flags.trust, name, path)
