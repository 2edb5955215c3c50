"""What the commands `check`, `compare` and `repair` share: the flags that set limits, and delivering a verdict."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from mindgap.cli.parser import CommandParser
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, Limits, limit_flag
from mindgap.store.verdict import write_verdict
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path
from mindgap.support.process import add_import_paths

LIMITS_HELP = (
    "Each limit is a number from 0 to 100, or `off`. A flag replaces only its own default. Among many small classes, "
    "some exceed any limit by chance. So a class fails only if a sign test also shows, at the 5% level for all classes "
    "together, that more of its examples turned wrong than right."
)
FILES_HELP = (
    "The verdict is written to `check.html`, to `check.json` for scripts, and to `check.md` for a pull-request comment."
)
UNDECIDED_HELP = (
    "UNDECIDED: nothing failed, but there is too little evidence to rule out a large accuracy drop. The verdict says "
    "what is missing."
)


def add_gate_flags(parser: CommandParser, limit_names: Iterable[str]) -> None:
    """Add a flag for each of the named limits, such as `max_drop`, and the flags that all three commands have."""
    for name in limit_names:
        parser.add_argument(limit_flag(name), metavar="X|off", help=_describe_limit(name))
    parser.add_argument(
        "--allow-undecided", action="store_true", help="Exit with 0 in place of 3 if the verdict is UNDECIDED."
    )
    parser.add_config_dir_flag()
    parser.add_trust_flag()


def _describe_limit(name: str) -> str:
    """Return the help of a limit's flag, which says what it limits and what its default is."""
    limit = LIMIT_DEFINITIONS[name]
    if name == "min_new":
        description = f"The lower limit on {limit.meaning}. By default, the new task only has to have been learned."
    else:
        default = f"{limit.default:g}" if limit.default else "off"
        description = f"The upper limit on {limit.meaning}. Default: {default}."
    return description.replace("%", "%%")  # argparse formats the help with `%`


def make_user_modules_importable(flags: argparse.Namespace) -> None:
    """Let a run's config find the user's modules, in `--config-dir` and in the current folder."""
    user_folders = [flags.config_dir] if flags.config_dir else []
    add_import_paths([*user_folders, absolute_path(".")])


def read_limits(flags: argparse.Namespace) -> Limits:
    """Return the limits that the user gave, by name. None stands for a limit that was switched off."""
    limits = {}
    for name in LIMIT_DEFINITIONS:
        text = getattr(flags, name, None)  # Not every command has every limit.
        if text is not None:
            limits[name] = _parse_limit(name, text)
    return limits


def _parse_limit(name: str, text: str) -> float | None:
    """Parse the value of a limit's flag: a number from 0 to 100, or "off", which gives None."""
    if text.lower() == "off":
        return None
    limit = parse_number(text)
    if limit is None or not 0 <= limit <= 100:
        raise UserError(f"{limit_flag(name)} {text}: must be a number from 0 to 100, or off.")
    return limit


def parse_number(text: str) -> float | None:
    """Return `text` as a float, or None if it is not a number."""
    try:
        return float(text)
    except ValueError:
        return None


def deliver_verdict(
    judgement: Judgement, allow_undecided: bool, out: Path, run: Path | None = None, limits: Limits | None = None
) -> int:
    """Print a verdict, write its files to `out`, and return the command's exit code.

    Args:
        judgement: The outcome of checking the limits.
        allow_undecided: Whether an undecided verdict counts as passed.
        out: The folder for check.html, check.json and check.md.
        run: The run that was judged, if any. It records the verdict, which `export` and `update` consult later.
        limits: The limits that the user set. The run records them too, for `repair`.
    """
    from mindgap.deploy.gate.pages import remove_pages, show_judgement, write_pages  # imports matplotlib

    judgement.allows_undecided = allow_undecided
    show_judgement(judgement)
    try:
        remove_pages(out)
        if run:
            _record_verdict(judgement, run, limits or {}, may_fail=out != run)
        write_pages(judgement, out)
    except OSError as error:  # The usual exit code for this is 1, which would read as a failed update.
        raise UserError(f"{out} cannot be written ({error.strerror}). Choose another folder with --out.") from error
    say(f"Details: {out / 'check.html'}")
    return judgement.exit_code


def _record_verdict(judgement: Judgement, run: Path, limits: Limits, may_fail: bool) -> None:
    """Write the verdict to a run's folder. `may_fail` ignores errors, so that --out can check a read-only run."""
    try:
        write_verdict(run, judgement.headline, passed=judgement.exit_code == 0, limits=limits)
    except OSError:
        if not may_fail:
            raise
