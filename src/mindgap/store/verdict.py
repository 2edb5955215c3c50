"""Read and write `verdict.json`, which records whether a run passed its last `mindgap check`.

The file stays in the run's folder even if the check's report was written elsewhere.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindgap.store.folder import RunFolder
from mindgap.store.migrations import FORMAT, check_format, verdict_file
from mindgap.support.errors import UserError
from mindgap.support.files import write_json


class LastCheck(NamedTuple):
    """The outcome of a run's last check, with the first line that it printed and the limits that the user set."""

    passed: bool
    headline: str
    limits: dict[str, float | None]


def write_verdict(run: Path, headline: str, passed: bool, limits: Mapping[str, float | None] = {}) -> None:
    """Record the outcome of a check in the run's folder, with the limits that the user set. None means "off"."""
    verdict = {"format": FORMAT, "passed": passed, "headline": headline, "user_limits": dict(limits)}
    write_json(run / "verdict.json", verdict)


def read_verdict(run: Path) -> LastCheck | None:
    """Return the outcome of the run's last check, or None if it was never checked."""
    path = verdict_file(run)
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        check_format(content, path)
        return LastCheck(bool(content["passed"]), str(content["headline"]), content.get("user_limits", {}))
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Check the run again.") from error


def reason_not_to_deploy(run: RunFolder) -> str | None:
    """Return a sentence on why the run's model should not be deployed, or None if no reason is known."""
    if run.require_summary()["status"] == "collapsed":
        return f"{run.path} collapsed."
    last_check = read_verdict(run.path)
    if last_check and not last_check.passed:
        return f"{run.path} did not pass its last check. {last_check.headline}"
    return None
