"""`mindgap compare`: decide whether one model may replace another."""

import argparse
import os

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.api import compare
from mindgap.deploy.gate.inputs.options import CLASS_METRICS, SCORE_METRICS
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.support.files import absolute_path

_EXAMPLES = (
    Example("Compare two tables of predictions, whatever made them.", "mindgap compare old.csv new.csv labels.csv"),
    Example(
        "Judge each country too, in tables that hold the labels.",
        "mindgap compare old.parquet new.parquet --label y --slice country",
    ),
    Example("Compare two regression models.", "mindgap compare old.csv new.csv labels.csv --max-measure-drop mae=0.1"),
    Example("Compare two language models' logs of lm-evaluation-harness.", "mindgap compare eval/base eval/tuned"),
    Example(
        "Choose among the checkpoints of a fine-tuned Hugging Face model.",
        "mindgap compare distilbert/distilgpt2 trainer-output --new-data new.jsonl",
    ),
    Example("Compare two runs on a folder of labelled images.", "mindgap compare runs/w0 runs/w3 held-out"),
)
_TABLES_HELP = (
    "Tables may be CSV, TSV, JSON Lines or Parquet, and are matched by id. A column that you do not name is used only "
    "if the table can be read in no other way. The verdict says which columns were used and which were ignored. If "
    "there is a `task` column, each task is judged by itself."
)
_MODELS_HELP = (
    "Data with their own split are scored on their test split, and examples that a run was trained on are left out. A "
    "checkpoint needs `model=`, and data that it has not seen. Beside a model, a table's ids are the examples' paths "
    "within DATA."
)
_COLUMN_FLAGS = {
    "--id": "The column by which examples are matched.",
    "--prediction": "The column of predictions. If the two models' columns differ, give both as `OLD,NEW`.",
    "--label": "The column of labels.",
    "--score": "The column of probabilities or other scores, named like `--prediction`. For a column for each class, "
    "give a pattern such as `'p_*'`.",
}
_EXIT_CODES = {
    0: "PASSED: every limit holds. For a Trainer's output folder, they hold for the checkpoint that the verdict names.",
    1: "FAILED: a limit does not hold, or the new model has collapsed to one prediction.",
    **gate.NO_VERDICT_CODES,
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap compare`."""
    details = (_TABLES_HELP, _MODELS_HELP, gate.HUGGING_FACE_HELP, gate.LIMITS_HELP, gate.FILES_HELP)
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=details, exit_codes=_EXIT_CODES)
    parser.add_argument(
        "old",
        metavar="OLD",
        help="The model in service: a table of its predictions, the folder of its lm-evaluation-harness logs, a "
        "run's folder, a checkpoint, or a Hugging Face model's folder or name.",
    )
    parser.add_argument(
        "new",
        metavar="NEW",
        help="The model that is to replace it, in any such form, or a Trainer's output folder with its checkpoints.",
    )
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="A table of labels, or for a model its old test data. Leave it out if OLD and NEW hold the labels, or "
        "to let a language model write its own.",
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
    gate.add_new_data_flag(parser)
    _add_table_flags(parser)
    limit_names = [name for name, limit in LIMIT_DEFINITIONS.items() if not limit.needs_update]
    gate.add_gate_flags(parser, [*limit_names, "min_new"])
    gate.add_measure_flag(
        parser,
        "The upper limit on a metric's change for the worse, in its own unit, such as `f1=0.01`. Repeat the flag for "
        "each metric. Default: `loss=0.1` for Hugging Face language models, and otherwise none.",
    )
    return parser


def _add_table_flags(parser: CommandParser) -> None:
    """Add the flags that say how tables are to be read, and what to measure on them."""
    for flag, description in _COLUMN_FLAGS.items():
        parser.add_argument(flag, metavar="COLUMN", help=description)
    parser.add_argument(
        "--slice",
        metavar="COLUMNS",
        action="append",
        default=[],
        help="Columns whose values are each judged as a class is, such as `country,device`.",
    )
    metrics = ", ".join(f"`{name}`" for name in (*CLASS_METRICS, *SCORE_METRICS))
    parser.add_argument(
        "--metric",
        metavar="NAMES",
        action="append",
        default=[],
        help=f"Further metrics, with commas between them: {metrics}. `mae` and `rmse` make the comparison a "
        "regression, and `exact_match` says that the predictions are free answers. For the harness's logs, it chooses "
        "the metric that counts as accuracy.",
    )
    parser.add_argument(
        "--separator", metavar="TEXT", help="The text between several labels in one cell, such as `';'`."
    )
    parser.add_argument(
        "--positive", metavar="CLASS", help="Which of two classes is the positive one. Default: 1, true or yes."
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="X",
        help="The score from which on a class is predicted. Default: the table's own predictions, or else 0.5.",
    )


def run(flags: argparse.Namespace) -> int:
    """Compare the two models or tables, print and write the verdict, and return its exit code."""
    data = flags.data
    overrides = flags.overrides
    if data and "=" in data and not os.path.exists(data):  # DATA was left out, so this is the first setting.
        overrides = [data, *overrides]
        data = None
    verdict = compare(
        flags.old,
        flags.new,
        data,
        overrides,
        new_data=flags.new_data,
        out=flags.out,
        id=flags.id,
        prediction=flags.prediction,
        label=flags.label,
        score=flags.score,
        slice=",".join(flags.slice),
        metric=",".join(flags.metric),
        separator=flags.separator,
        positive=flags.positive,
        threshold=flags.threshold,
        **gate.limit_arguments(flags),
        max_measure_drop=gate.measure_arguments(flags),
        allow_undecided=flags.allow_undecided,
        trust=flags.trust,
        config_dir=flags.config_dir,
    )
    return gate.print_verdict(verdict)
