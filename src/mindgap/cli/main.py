"""The `mindgap` command. Only the chosen sub-command is imported, so that none waits for another's libraries."""

import argparse
import errno
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from mindgap import __version__
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.process import keep_freed_memory

OUT_OF_TIME = 124  # as `timeout` has it
# Each is a module here, with `parser(**options)` and `run(options)`.
COMMANDS = {
    "train": "Run one experiment or, with -m, a sweep. Example: mindgap train strategy=lpr lr=0.5 omega=0.01",
    "inspect": "Show the tasks, classes, counts and examples that `train` would use with the same options.",
    "report": "Write tables, tests and figures from run and sweep folders, or from CSV files of accuracies.",
    "explain": "Write one page about a run's worst switch: what fell, which layers did it, and whether it had to.",
    "update": "Teach a finished run's model one new batch of data, in a new folder that stands on its own.",
    "check": "Say whether an update is fit to serve. Exit 0 if it passed, 1 if it failed, and 3 if that is undecided.",
    "compare": "Give the same verdict for any two models, or for two tables of their answers.",
    "repair": "Keep the largest part of an update that holds the limits, without training.",
    "export": "Write a run's model as ONNX, torch.export or safetensors, verified against the run's own answers.",
    "dashboard": "Create a saved W&B workspace for mindgap's runs.",
}


def parser_of(command: str) -> argparse.ArgumentParser:
    return import_module(f"mindgap.cli.{command}").parser(prog=f"mindgap {command}", description=COMMANDS[command])


def run_command(arguments: Sequence[str]) -> int:
    """Run a sub-command and return its exit code."""
    top = argparse.ArgumentParser(
        "mindgap",
        description="Measure, explain and close the stability gap.",
        epilog="\n".join(f"{name:11}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS)
    top.add_argument("--version", action="version", version=__version__)
    if list(arguments[:1]) == ["-sc"]:  # Hydra's completion script knows nothing of sub-commands
        arguments = ["train", *arguments]
        os.environ["COMP_LINE"] = os.environ.get("COMP_LINE", "").replace(" train ", " ", 1)
    command = top.parse_args(arguments[:1] or ["--help"]).command
    options = parser_of(command).parse_intermixed_args(arguments[1:])
    try:
        return import_module(f"mindgap.cli.{command}").run(options)
    except UserError as error:
        return _stop(f"Error: {error}", 2)
    except Interrupted as stop:
        return _stop(str(stop), 128 + stop.signal_number if stop.signal_number else OUT_OF_TIME)
    except KeyboardInterrupt:
        return _stop("Stopped. The same command does what is missing.", 130)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename:
            raise
        return _stop(f"Error: {error.strerror}: {error.filename or 'a write failed'}. Earlier results are intact.", 1)


def _stop(message: str, code: int) -> int:
    print(message, file=sys.stderr)
    return code


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"train", "update", "explain"} & set(arguments[:1]):
        keep_freed_memory()
    else:  # unwinding removes half-written files
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):  # a Windows console may lack ω, or the letters of a class's name
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run_command(arguments))
