"""What a run's last check said, wherever its pages went."""

import json
from pathlib import Path
from typing import NamedTuple

from mindgap.store.folder import RunFolder
from mindgap.store.migrations import FORMAT, check_format, verdict_file
from mindgap.support.errors import UserError
from mindgap.support.files import write_json


class LastCheck(NamedTuple):
    passed: bool
    headline: str


def write_verdict(run: Path, headline: str, passed: bool) -> None:
    write_json(run / "verdict.json", {"format": FORMAT, "passed": passed, "headline": headline})


def read_verdict(run: Path) -> LastCheck | None:
    if not (path := verdict_file(run)).exists():
        return None
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        check_format(content, path)
        return LastCheck(bool(content["passed"]), str(content["headline"]))
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Check the run again.") from error


def objection_to(run: RunFolder) -> str | None:
    """Why the run's model should not be served, if that is known."""
    if run.finished()["status"] == "collapsed":
        return f"{run.path} collapsed."
    last = read_verdict(run.path)
    return f"{run.path} did not pass its last check. {last.headline}" if last and not last.passed else None
