"""Read and write `verdict.json`, which records whether a run passed its last `mindgap check`.

The file stays in the run's folder even if the check's report was written elsewhere. It is empty if a check began
after a pass, and did not finish.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindgap.store.folder import RunFolder
from mindgap.store.migrations import FORMAT, check_format, verdict_file
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

UNFINISHED = "UNDECIDED: The check did not finish. Run it again."
_BYTES_HASHED_AT_ONCE = 2**24


class LastCheck(NamedTuple):
    """The outcome of a run's last check, with the limits that the user set and a hash of the model that it judged."""

    passed: bool
    headline: str
    limits: dict[str, float | None]
    model_hash: str | None = None


def write_verdict(run: Path, headline: str, passed: bool, limits: Mapping[str, float | None] = {}) -> None:
    """Record the outcome of a check in the run's folder, with the limits that the user set. None means "off"."""
    verdict = {
        "format": FORMAT,
        "passed": passed,
        "headline": headline,
        "user_limits": dict(limits),
        "model_sha256": _hash_model(run),
    }
    write_json(run / "verdict.json", verdict)


def withdraw_pass(run: Path) -> None:
    """Empty the run's `verdict.json` if it records a pass. This works on a full disk too."""
    try:
        last_check = read_verdict(run)
    except UserError:  # A damaged file is no pass.
        return
    if last_check and last_check.passed:
        (run / "verdict.json").write_bytes(b"")


def read_verdict(run: Path) -> LastCheck | None:
    """Return the outcome of the run's last check, or None if it was never checked."""
    path = verdict_file(run)
    if not path.exists():
        return None
    if path.stat().st_size == 0:
        return LastCheck(False, UNFINISHED, {})
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        check_format(content, path)
        limits = content.get("user_limits", {})
        return LastCheck(bool(content["passed"]), str(content["headline"]), limits, content.get("model_sha256"))
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Check the run again.") from error


def reason_not_to_deploy(run: RunFolder) -> str | None:
    """Return a sentence on why the run's model should not be deployed, or None if no reason is known."""
    if run.require_summary()["status"] == "collapsed":
        return f"{run.path} collapsed."
    last_check = read_verdict(run.path)
    if last_check and not last_check.passed:
        return f"{run.path} did not pass its last check. {last_check.headline}"
    if last_check and last_check.model_hash and last_check.model_hash != _hash_model(run.path):
        return f"The last check of {run.path} judged other weights than its model.pt holds now."
    return None


def _hash_model(run: Path) -> str | None:
    """Return the SHA-256 of the run's `model.pt`, or None if it has none, as a Watcher's run does not."""
    if not (run / "model.pt").exists():
        return None
    digest = hashlib.sha256()
    with (run / "model.pt").open("rb") as file:
        while chunk := file.read(_BYTES_HASHED_AT_ONCE):
            digest.update(chunk)
    return digest.hexdigest()
