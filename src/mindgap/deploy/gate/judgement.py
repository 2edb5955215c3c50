"""From evidence to a verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from mindgap.deploy.gate.evidence import Evidence, Quantity
from mindgap.deploy.gate.limits import KINDS, Limits, Outcome, flag, in_force, outcomes_of
from mindgap.deploy.gate.measures import Measures
from mindgap.metrics.statistics import paired_loss, unpaired_loss
from mindgap.support.console import listed

if TYPE_CHECKING:
    from mindgap.deploy.gate.blends import Blend
    from mindgap.run.interpolation import Explanation

LARGE = 5  # points: of a loss that must not hide, and of a shortfall that an update has to work on
LEARNED_SHARE = 0.1  # of that shortfall
FEWEST_ROWS = 5  # of a new class, for none being right to mean that it was not learned


@dataclass
class Judgement:
    failures: list[str]
    doubts: list[str] = field(default_factory=list)  # where a large loss could hide, and which rows to add
    evidence: Evidence | None = None  # none if the run diverged, or its targets are no classes
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allows_undecided: bool = False
    inputs: Callable[[int], np.ndarray] | None = None  # a row's, by its place in the answers
    explanation: "Explanation | None" = None
    blends: "list[Blend]" = field(default_factory=list)
    best: "Blend | None" = None  # the one that `repair` takes
    remedy: str = ""
    measures: Measures | None = None

    @property
    def verdict(self) -> str:
        return "FAILED" if self.failures else "UNDECIDED" if self.doubts else "PASSED"

    @property
    def exit_code(self) -> int:
        return 1 if self.failures else 3 if self.doubts and not self.allows_undecided else 0

    @property
    def headline(self) -> str:
        if self.failures:
            return f"FAILED: {'; '.join(self.failures)}."
        if self.doubts:
            return f"UNDECIDED: no limit fails, but a large loss could hide. {' '.join(self.doubts)}"
        return "PASSED: every limit holds."


def judge(evidence: Evidence, limits: Limits) -> Judgement:
    outcomes = outcomes_of(evidence, limits)
    failures = [outcome.reason for outcome in outcomes if not outcome.passed]
    if evidence.new and "min_new" not in limits:
        failures += _unlearned(evidence)
    return Judgement(failures, list(_doubts(evidence, in_force(limits))), evidence, outcomes)


def _unlearned(evidence: Evidence) -> Iterator[str]:
    """A new task that is about as good as the weakest earlier one may have left little to learn."""
    (new,) = evidence.new
    levels = [100 * (drop.before or 0) / drop.rows for drop in evidence.drops]
    weakest = min(levels)
    if new.interval.high < max(levels) - LARGE and len(new.members) and new.after + new.lost == new.before:
        yield f"the update did not learn {new.subject} ({new.counts}, and none turned right)"
        return
    if new.interval.high < weakest - LARGE:
        before = None if new.before is None else 100 * new.before / new.rows
        if before is not None and new.interval.value - before <= LEARNED_SHARE * (weakest - before):
            yield f"the update did not learn {new.subject} ({new.counts}, against {weakest:.0f}% on earlier tasks)"
            return
        if _may_be_guessing(evidence, new):
            yield f"the update did not learn {new.subject} ({new.counts}, which is no better than guessing)"
            return
    if never := [own.subject for own in evidence.new_classes if not own.after and own.rows >= FEWEST_ROWS]:
        yield f"the update gets no row right of the new classes {listed(never)}"


def _may_be_guessing(evidence: Evidence, new: Quantity) -> bool:
    """Whether the same answers would do about as well in any other order."""
    if not (answers := evidence.answers):
        return False
    labels, given = (
        np.bincount(c[new.members], minlength=len(answers.classes)) for c in (answers.labels, answers.after)
    )
    return bool(np.count_nonzero(labels) > 1 and new.interval.low <= 100 * (labels @ given) / new.rows**2)


def _doubts(evidence: Evidence, limits: dict[str, float]) -> Iterator[str]:
    has_classes = not (evidence.course and evidence.course.summary.get("language"))  # a vocabulary is none
    if uncovered := evidence.uncovered:
        yield f"No test row covers {listed(uncovered, 10)}, which the model answers. Add 20 test rows or more of each."
    halved = [own for own in evidence.class_drops if own.by_chance and own.interval.value > 50]
    if names := [own.subject for own in halved if own.interval.value > limits.get("max_class_drop", 100)]:
        yield f"{listed(names, 10)} lost most of too few rows to tell from chance. Give each 20 test rows or more."
    if "max_drop" in limits:
        large = limits["max_drop"] + LARGE
        if few := [
            drop for drop in evidence.drops if drop.interval.value <= limits["max_drop"] and drop.interval.high > large
        ]:
            more = listed([f"{_rows_needed(drop, large) - drop.rows:,} to {drop.subject}" for drop in few])
            unit = "rows" if has_classes else "tokens"
            yield f"The {unit} are too few to rule out a loss of {large:g} points. Add test {unit}: about {more}."
    if (
        not evidence.answers
        and has_classes
        and (unknown := [flag(name) for name in limits if not getattr(evidence, KINDS[name].figures)])
    ):
        switches = " ".join(f"{name} off" for name in unknown)
        yield f"This run did not record each row's answers. To judge it by its tasks alone, add {switches}."


def _rows_needed(drop: Quantity, large: float) -> int:
    """If further rows fare as these did."""
    before = drop.before or 0
    for rows in (int(drop.rows * 1.1**step) + step for step in count(1)):
        lost, gained, then, now = (
            rows * n / drop.rows for n in (drop.lost, drop.lost - before + drop.after, before, drop.after)
        )
        interval = (
            paired_loss(lost, gained, rows) if len(drop.members) else unpaired_loss(round(then), round(now), rows)
        )
        if interval.high <= large:
            break
    return rows
