"""What `check`, `compare` and `repair` share: their limits, and how a verdict is delivered."""

import argparse
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import KINDS, Limits, flag
from mindgap.store.verdict import write_verdict
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.files import absolute
from mindgap.support.process import add_import_paths


def add_gate_flags(flags: argparse.ArgumentParser, limits: Iterable[str]) -> None:
    for name in limits:
        default = f"; default: {KINDS[name].default:g}" if KINDS[name].default else ""
        flags.add_argument(flag(name), metavar="X|off", help=KINDS[name].meaning + default)
    flags.add_argument("--allow-undecided", action="store_true", help="exit with 0 where a large loss could hide")
    flags.add_argument("-cd", "--config-dir", type=absolute, metavar="DIR", help="where your own model's module lies")
    flags.add_argument("--trust", action="store_true", help="run whatever code a run's config names")


def read_gate_flags(flags: argparse.Namespace) -> Limits:
    add_import_paths([*filter(None, [flags.config_dir]), absolute(".")])
    return {name: _limit(name, text) for name in KINDS if (text := getattr(flags, name, None)) is not None}


def _limit(name: str, text: str) -> float | None:
    if text.lower() == "off":
        return None
    with suppress(ValueError):
        if 0 <= (limit := float(text)) <= 100:
            return limit
    raise UserError(f"{flag(name)} {text}: must be a number from 0 to 100, or off.")


def deliver(judgement: Judgement, flags: argparse.Namespace, out: Path, run: Path | None = None) -> int:
    """Show the verdict and write its pages. The `run` that it is of remembers it."""
    from mindgap.deploy.gate.pages import remove_pages, show, write_pages  # imports matplotlib

    judgement.allows_undecided = flags.allow_undecided
    show(judgement)
    try:
        remove_pages(out)
        if run:
            with suppress(*[OSError] * (out != run)):  # --out is also for runs that cannot be written to
                write_verdict(run, judgement.headline, passed=not judgement.exit_code)
        write_pages(judgement, out)
    except OSError as error:  # exit 1 would read as a failed update
        raise UserError(f"{out} cannot be written ({error.strerror}). Choose --out.") from error
    say(f"Details: {out / 'check.html'}")
    return judgement.exit_code
