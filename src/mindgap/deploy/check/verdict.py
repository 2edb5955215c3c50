"""Checking one run: from its folder and the limits to everything that the pages show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mindgap.deploy.check.evidence import Evidence
from mindgap.deploy.check.findings import Explanation, advice
from mindgap.deploy.check.limits import Outcome, flag, headline, judge
from mindgap.store.folder import RunFolder
from mindgap.store.kept import KEPT, WEIGHTS, Kept, read_kept
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


@dataclass
class Verdict:
    summary: Summary
    headline: str
    passed: bool
    evidence: Evidence | None = None  # a run that diverged has none
    kept: Kept | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    explanation: Explanation | None = None
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check(run: Path, limits: Mapping[str, float], explain: bool = True, trust: bool = False) -> Verdict:
    folder = RunFolder(run)
    summary = folder.finished()
    if summary["status"] == "diverged":
        return Verdict(summary, f"FAILED: the update diverged at step {summary['diverged_at']}.", passed=False)
    evidence = Evidence(folder, summary)
    outcomes = judge(evidence, limits)
    failed = [outcome for outcome in outcomes if not outcome.passed]
    verdict = Verdict(summary, headline(outcomes), not failed, evidence, read_kept(run), outcomes)
    verdict.notes += summary.get("notes", ())
    if not limits:
        defaults = " ".join(f"{flag(outcome.name)} {outcome.limit:g}" for outcome in outcomes)
        verdict.notes.append(f"No limit was given, so these apply: {defaults}.")
    if summary["status"] == "collapsed":
        verdict.notes.append(
            f"At step {summary['collapsed_at']}, the live network gave one answer for nearly all rows."
        )
    if explain and (losses := [outcome for outcome in failed if outcome.name != "min_new"]):
        _add_explanation(verdict, run, losses[0], trust)
    if failed:
        verdict.advice = advice(summary, [outcome.name for outcome in failed], verdict.explanation)
    return verdict


def _add_explanation(verdict: Verdict, run: Path, outcome: Outcome, trust: bool) -> None:
    """The verdict stands without it."""
    if verdict.kept is None or not (run / KEPT / WEIGHTS).exists():
        verdict.notes.append("There is no explanation: this folder lacks the earlier weights and the test rows.")
        return
    from mindgap.deploy.check.explanation import explain  # imports torch

    try:
        verdict.explanation = explain(
            run, verdict.kept, outcome.worst.subject, outcome.worst.members, outcome.name, trust
        )
    except UserError as error:
        verdict.notes.append(f"There is no explanation: {error}")
