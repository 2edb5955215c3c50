"""The argument parser of every command, whose help starts with examples and ends with the exit codes."""

import argparse
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mindgap.support.files import absolute_path

_MIN_HELP_WIDTH = 40
_MAX_HELP_WIDTH = 100


class Example(NamedTuple):
    """A command line, and what it does."""

    purpose: str
    command: str


class CommandParser(argparse.ArgumentParser):
    """A parser whose help shows examples, the flags, further details and the exit codes, in that order.

    Args:
        name: The command as it is typed, such as "mindgap check".
        summary: One sentence that says what the command does.
        examples: The examples that the help starts with.
        details: Paragraphs that follow the flags.
        exit_codes: What the command's exit codes mean, beyond those that all commands share.
        flags_from: A parser whose flags, including `--help`, this one takes over.
    """

    def __init__(
        self,
        name: str,
        summary: str,
        *,
        examples: Sequence[Example],
        details: Sequence[str] = (),
        exit_codes: Mapping[int, str] | None = None,
        flags_from: argparse.ArgumentParser | None = None,
    ) -> None:
        super().__init__(name, description=summary, parents=[flags_from] if flags_from else [], add_help=False)
        self.examples = examples
        self.details = details
        self.exit_codes = exit_codes or {}
        self.tables: dict[str, Mapping[str, str]] = {}  # further lists of names and their meanings, by title
        if flags_from is None:
            self.add_argument("-h", "--help", action="help", help="Show this help and exit.")

    def add_config_dir_flag(self) -> None:
        """Add `--config-dir`."""
        self.add_argument(
            "-cd", "--config-dir", type=absolute_path, metavar="DIR", help="A folder with your own configs and modules."
        )

    def add_trust_flag(self) -> None:
        """Add `--trust`."""
        self.add_argument(
            "--trust",
            action="store_true",
            help="Run whatever code a run's config or a Hugging Face model names. You need this if a function of yours "
            "builds the model.",
        )

    def format_help(self) -> str:
        """Return the text that `--help` prints."""
        width = min(max(shutil.get_terminal_size().columns - 2, _MIN_HELP_WIDTH), _MAX_HELP_WIDTH)
        examples = [f"  # {example.purpose}\n  {example.command}" for example in self.examples]
        sections = ["Examples:\n" + "\n\n".join(examples), super().format_help().rstrip()]
        sections += [textwrap.fill(paragraph, width, break_on_hyphens=False) for paragraph in self.details]
        sections += [_format_table(title, table, width) for title, table in self.tables.items()]
        if self.exit_codes:
            meanings = {str(code): meaning for code, meaning in self.exit_codes.items()}
            sections.append(_format_table("Exit codes", meanings, width))
        return "\n\n".join(sections) + "\n"


def _format_table(title: str, meanings: Mapping[str, str], width: int) -> str:
    """Return a titled list with the names in one column, and their meanings wrapped beside them."""
    name_width = max(len(name) for name in meanings)
    lines = [f"{title}:"]
    for name, meaning in meanings.items():
        label = f"  {name:{name_width}}  "
        lines.append(textwrap.fill(meaning, width, initial_indent=label, subsequent_indent=" " * len(label)))
    return "\n".join(lines)
