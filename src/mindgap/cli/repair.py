"""`mindgap repair`: undo the forgetting of an update or of a fine-tuned Hugging Face model."""

import argparse

from mindgap.cli import gate
from mindgap.cli.parser import CommandParser, Example
from mindgap.deploy.api import REPAIR_METHODS, repair
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.support.files import absolute_path

# Changing the final weights cannot change the worst drop that happened during training.
_LIMIT_NAMES = [name for name, limit in LIMIT_DEFINITIONS.items() if name != "max_dip" and not limit.needs_slices]
_EXAMPLES = (
    Example("Repair an update that failed its check.", "mindgap repair runs/w1 --out runs/w1b"),
    Example("Repair it to a stricter limit.", "mindgap repair runs/w1 --out runs/w1c --max-flips 1"),
    Example(
        "Repair a fine-tuned language model, without any old data.",
        "mindgap repair distilbert/distilgpt2 tuned --new-data new.jsonl --out fixed",
    ),
    Example(
        "Repair a text classifier that has learned new classes.",
        "mindgap repair deployed tuned old.csv --new-data new.csv --out fixed",
    ),
)
_METHOD_HELP = (
    "The command looks for weights that predict as the old model does on old examples, and as the new model does on "
    "new ones. It blends those back towards the old model as far as the limits require. A model that already meets the "
    "limits is kept as it is."
)
_UPDATES_HELP = (
    "For an update, NEXT is an ordinary update that is already checked. A limit that you set for the update's last "
    "check still applies, unless you give it again."
)
_EXIT_CODES = {
    0: "PASSED: NEXT holds the repaired model.",
    1: "FAILED: no repair keeps the limits and still learns. Nothing is written.",
    **gate.NO_VERDICT_CODES,
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap repair`."""
    details = (_METHOD_HELP, _UPDATES_HELP, gate.HUGGING_FACE_HELP, gate.LIMITS_HELP)
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=details, exit_codes=_EXIT_CODES)
    parser.add_argument(
        "first", metavar="RUN|BASE", help="The folder of an update, or the Hugging Face model that was fine-tuned."
    )
    parser.add_argument("tuned", nargs="?", metavar="TUNED", help="The fine-tuned Hugging Face model.")
    parser.add_argument(
        "old_data",
        nargs="?",
        metavar="OLD_DATA",
        help="Examples of what BASE knows. Without them, a language model writes its own.",
    )
    parser.add_argument(
        "-o", "--out", type=absolute_path, metavar="NEXT", required=True, help="A new folder for the result. Required."
    )
    gate.add_new_data_flag(parser)
    parser.add_argument("--label", metavar="COLUMN", help="The column of a classifier's labels. Default: `label`.")
    parser.add_argument(
        "--method",
        choices=REPAIR_METHODS,
        default="distill",
        help="`blend` only blends the old and the new weights, and takes no gradient step. Default: `distill`.",
    )
    gate.add_gate_flags(parser, _LIMIT_NAMES)
    gate.add_measure_flag(parser, "The upper limit on the rise of a language model's loss. Default: `loss=0.1`.")
    return parser


def run(flags: argparse.Namespace) -> int:
    """Write the repaired model with its verdict, or only print the verdict if no repair passes."""
    base, model = (None, flags.first) if flags.tuned is None else (flags.first, flags.tuned)
    verdict = repair(
        model,
        flags.out,
        base=base,
        old_data=flags.old_data,
        new_data=flags.new_data,
        label=flags.label,
        method=flags.method,
        **gate.limit_arguments(flags),
        max_measure_drop=gate.measure_arguments(flags),
        allow_undecided=flags.allow_undecided,
        trust=flags.trust,
        config_dir=flags.config_dir,
    )
    return gate.print_verdict(verdict)
