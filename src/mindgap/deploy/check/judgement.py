"""Checking one run: the limits, whether its update keeps them, and everything that the pages show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mindgap.deploy.check.evidence import Evidence, Quantity
from mindgap.deploy.check.findings import Explanation, advice
from mindgap.store.folder import RunFolder
from mindgap.store.kept import Kept, read_kept
from mindgap.store.migrations import switch_file
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError

TOLERANCE = 1e-9  # a figure that equals its limit keeps it, however 100·k/n rounds


@dataclass(frozen=True)
class Kind:
    figures: str  # the attribute of `Evidence` that has them
    meaning: str
    sentence: str
    default: float | None = None


KINDS = {
    "max_drop": Kind("drops", "each earlier task's final loss, in points", "task {} lost {} points", 1),
    "max_dip": Kind("dips", "each earlier task's worst drop during the update", "task {} dipped by {} points"),
    "max_class_drop": Kind("class_drops", "each class's final loss, in points", "class {} lost {} points", 5),
    "max_flips": Kind(
        "flips",
        "the percentage of earlier rows that went from right to wrong",
        "in the {}, {}% of rows turned wrong",
        3,
    ),
    "min_new": Kind("new", "the new task's accuracy, in percent", "the new task {} is at {}%"),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Outcome:
    name: str
    limit: float
    figures: list[Quantity]

    @property
    def worst(self) -> Quantity:
        return max(self.figures, key=lambda figure: self.excess(figure.interval.value))

    @property
    def passed(self) -> bool:
        return self.excess(self.worst.interval.value) <= TOLERANCE

    @property
    def conclusive(self) -> bool:
        """Whether the intervals say the same: all are within the limit, or one is wholly beyond it."""
        ends = [sorted(map(self.excess, (figure.interval.low, figure.interval.high))) for figure in self.figures]
        return all(worse <= TOLERANCE for _, worse in ends) or any(better > TOLERANCE for better, _ in ends)

    @property
    def verdict(self) -> str:
        return ("holds" if self.passed else "fails") + ("" if self.conclusive else "; too few rows to be sure")

    @property
    def reason(self) -> str:
        figure = self.worst
        finding = KINDS[self.name].sentence.format(figure.subject, f"{figure.interval.value:.2f}")
        return f"{finding} ({figure.detail}), against {flag(self.name)} {self.limit:g}"

    def excess(self, value: float) -> float:
        return self.limit - value if self.name.startswith("min") else value - self.limit


def judge(evidence: Evidence, limits: Mapping[str, float]) -> list[Outcome]:
    """Without any limit, the defaults apply as far as the folder has their data."""
    if not limits:
        usable = {name: kind for name, kind in KINDS.items() if getattr(evidence, kind.figures)}
        limits = {name: kind.default for name, kind in usable.items() if kind.default is not None}
    outcomes = [Outcome(name, limit, getattr(evidence, KINDS[name].figures)) for name, limit in limits.items()]
    for outcome in outcomes:
        if not outcome.figures:
            raise UserError(
                f"{flag(outcome.name)} cannot be evaluated: {evidence.folder.path} has no predictions.csv with each "
                "row's answers. --max-drop, --max-dip and --min-new need none."
            )
    return outcomes


def headline(outcomes: list[Outcome]) -> str:
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        return f"FAILED: {'; '.join(outcome.reason for outcome in failed)}."
    kept = "the limit holds" if len(outcomes) == 1 else "every limit holds"
    if unsure := [flag(outcome.name) for outcome in outcomes if not outcome.conclusive]:
        return f"PASSED: {kept}, but the test rows are too few to be sure of {', '.join(unsure)}."
    return f"PASSED: {kept}."


@dataclass
class Judgement:
    summary: Summary
    headline: str
    passed: bool
    evidence: Evidence | None = None  # a run that diverged has none
    kept: Kept | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    explanation: Explanation | None = None
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check(run: Path, limits: Mapping[str, float], explain: bool = True, trust: bool = False) -> Judgement:
    folder = RunFolder(run)
    summary = folder.finished()
    if summary["status"] == "diverged":
        return Judgement(summary, f"FAILED: the update diverged at step {summary['diverged_at']}.", passed=False)
    evidence = Evidence(folder, summary)
    outcomes = judge(evidence, limits)
    failed = [outcome for outcome in outcomes if not outcome.passed]
    judgement = Judgement(summary, headline(outcomes), not failed, evidence, read_kept(run), outcomes)
    judgement.notes += summary.get("notes", ())
    if not limits:
        defaults = " ".join(f"{flag(outcome.name)} {outcome.limit:g}" for outcome in outcomes)
        judgement.notes.append(f"No limit was given, so these apply: {defaults}.")
    if summary["status"] == "collapsed":
        judgement.notes.append(
            f"At step {summary['collapsed_at']}, the live network gave one answer for nearly all rows."
        )
    if explain and (losses := [outcome for outcome in failed if outcome.name != "min_new"]):
        _add_explanation(judgement, run, losses[0], trust)
    if failed:
        judgement.advice = advice(summary, [outcome.name for outcome in failed], judgement.explanation)
    return judgement


def _add_explanation(judgement: Judgement, run: Path, outcome: Outcome, trust: bool) -> None:
    """The verdict stands without it."""
    if not switch_file(run).exists():
        judgement.notes.append("There is no explanation: this folder lacks the earlier weights.")
        return
    from mindgap.deploy.check.explanation import explain  # imports torch
    from mindgap.deploy.rows import kept_rows

    try:
        judgement.kept = judgement.kept or kept_rows(RunFolder(run), judgement.summary)
        judgement.explanation = explain(
            run, judgement.kept, outcome.worst.subject, outcome.worst.members, outcome.name, trust
        )
    except UserError as error:
        judgement.notes.append(f"There is no explanation: {error}")
