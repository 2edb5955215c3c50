"""The entry point of `mindgap`. It imports only the chosen sub-command, so that none waits for another's libraries."""

import argparse
import errno
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from mindgap import __version__
from mindgap.cli.parser import CommandParser, Example
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.process import keep_freed_memory, make_full_collections_rarer
from mindgap.support.termination import Terminated, raise_on_sigterm

# Each command is the module of the same name in this package.
COMMANDS = {
    "train": "Train one run, or with -m a sweep of runs, and measure its stability gap.",
    "tune": "Search each method's settings on validation examples, with the same budget, and compare the winners.",
    "inspect": "Show the tasks, classes and examples that `train` would use with the same settings.",
    "report": "Compare runs in tables, tests and figures. It also reads CSV files of accuracies.",
    "explain": "Explain the accuracy drop after a switch between tasks: which classes and layers caused it.",
    "update": "Teach the model of a finished run one new batch of data, and save it as a new run.",
    "check": "Decide whether an update is fit to serve: it must keep what the model knew, and learn the new data.",
    "compare": "Decide whether one model may replace another, from the models or from tables of their predictions.",
    "repair": "Undo the forgetting of an update or a fine-tuned Hugging Face model, and keep what it learned.",
    "export": "Write a run's model as ONNX, torch.export or safetensors, verified against the run's predictions.",
    "dashboard": "Save a Weights & Biases workspace with panels for mindgap's runs.",
}

EXIT_FILE_ERROR = 1
EXIT_BAD_INPUT = 2
EXIT_OUT_OF_TIME = 124  # as with the `timeout` command
EXIT_SIGNAL_BASE = 128  # By the shell's convention, a signal's number is added to this.
EXIT_CODES = {
    0: "The command succeeded.",
    EXIT_FILE_ERROR: "A file could not be read or written. Some commands also use 1 for a negative result.",
    EXIT_BAD_INPUT: "An argument, a setting or an input file is not valid. The message names the cause.",
    EXIT_SIGNAL_BASE + signal.SIGINT: "The command was stopped by Ctrl-C.",
    EXIT_SIGNAL_BASE + signal.SIGTERM: "The command was stopped by SIGTERM.",
}
ENVIRONMENT_VARIABLES = {
    "MINDGAP_DATA": "The default of `data.root`, which is the folder for data sets and decoded images.",
    "MINDGAP_OFFLINE": "Set it to 1, and mindgap downloads and uploads nothing. A logger that you name yourself is not "
    "affected.",
}

_EXAMPLES = (
    Example("See the stability gap on Rotated MNIST.", "mindgap train strategy=joint lr=0.5"),
    Example("Close it with Layerwise Proximal Replay.", "mindgap train strategy=lpr lr=0.5 omega=0.01"),
    Example("Compare the two runs.", "mindgap report outputs"),
)
_COMMANDS_THAT_TRAIN = ("train", "tune", "update", "explain", "repair")
_COMMANDS_WITH_A_VERDICT = ("check", "compare", "repair")
_OUT_OF_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def build_top_parser() -> CommandParser:
    """Return the parser of the first argument, which names the sub-command."""
    parser = CommandParser(
        "mindgap",
        "Measure, explain and close the stability gap: the brief drop in accuracy on old tasks when a new one starts.",
        examples=_EXAMPLES,
        exit_codes=EXIT_CODES,
    )
    parser.add_argument(
        "command", choices=COMMANDS, metavar="COMMAND", help="One of those below. Add --help to it for its own help."
    )
    parser.add_argument("--version", action="version", version=__version__, help="Show mindgap's version and exit.")
    parser.tables = {"Commands": COMMANDS, "Environment variables": ENVIRONMENT_VARIABLES}
    return parser


def build_command_parser(command: str) -> CommandParser:
    """Import a sub-command's module, and return the parser of its arguments."""
    return import_module(f"mindgap.cli.{command}").build_parser(f"mindgap {command}", COMMANDS[command])


def run_command(arguments: Sequence[str]) -> int:
    """Run the sub-command that a command line names, and return its exit code. `arguments` exclude `mindgap` itself."""
    if arguments and arguments[0] == "-sc":
        # Hydra's completion script knows nothing of sub-commands. It calls `mindgap -sc ...`, and expects the line
        # that is being completed to hold only overrides.
        arguments = ["train", *arguments]
        os.environ["COMP_LINE"] = os.environ.get("COMP_LINE", "").replace(" train ", " ", 1)
    command = build_top_parser().parse_args(arguments[:1] or ["--help"]).command
    if command not in _COMMANDS_WITH_A_VERDICT:
        flags = build_command_parser(command).parse_intermixed_args(arguments[1:])
        return _run_and_report_errors(command, flags, EXIT_FILE_ERROR)
    return _run_gate(command, arguments[1:])


def _run_gate(command: str, arguments: Sequence[str]) -> int:
    """Run a command whose exit codes 0 and 1 are verdicts, so that nothing else may end it with those."""
    flags = None
    try:
        flags = build_command_parser(command).parse_intermixed_args(arguments)
        return _run_and_report_errors(command, flags, EXIT_BAD_INPUT)
    except (Exception, SystemExit) as error:  # A user's model may call sys.exit, and so does rich on a closed pipe.
        if flags is None and isinstance(error, SystemExit):  # argparse has printed the help, or an error.
            raise
        if isinstance(error.__context__, BrokenPipeError):
            print("Error: the output was closed before the whole verdict was printed.", file=sys.stderr)
        else:
            traceback.print_exc()
            print("Error: the command crashed, so there is no verdict.", file=sys.stderr)
        return EXIT_BAD_INPUT


def _run_and_report_errors(command: str, flags: argparse.Namespace, file_error_code: int) -> int:
    """Run a sub-command and return its exit code. Expected failures print one line in place of a traceback."""
    try:
        return import_module(f"mindgap.cli.{command}").run(flags)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return EXIT_SIGNAL_BASE + interruption.signal_number if interruption.signal_number else EXIT_OUT_OF_TIME
    except (KeyboardInterrupt, Terminated) as stop:
        print("Stopped. Run the same command again to do what is left.", file=sys.stderr)
        return EXIT_SIGNAL_BASE + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE_ERRORS and not error.filename:
            raise
        subject = error.filename or "a write failed"
        print(f"Error: {error.strerror}: {subject}. Earlier results are intact.", file=sys.stderr)
        return file_error_code


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Set the process up, run a command line and exit with its code. None stands for `sys.argv`."""
    if arguments is None:
        arguments = sys.argv[1:]
    make_full_collections_rarer()
    if arguments and arguments[0] in _COMMANDS_THAT_TRAIN:
        keep_freed_memory()
    # A Windows console may lack ω, or the letters of a class's name.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    with raise_on_sigterm():
        sys.exit(run_command(arguments))
