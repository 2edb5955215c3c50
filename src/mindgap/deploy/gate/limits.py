"""The limits, and whether some evidence keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass

from mindgap.deploy.gate.evidence import Evidence, Quantity
from mindgap.support.errors import UserError

TOLERANCE = 1e-9  # a figure that equals its limit keeps it, however 100·k/n rounds
Limits = Mapping[str, float | None]  # those that the user gave. None is off.


@dataclass(frozen=True)
class Kind:
    figures: str  # the attribute of `Evidence` that has them
    meaning: str
    sentence: str
    default: float | None = None
    needs_update: bool = False


KINDS = {
    "max_drop": Kind("drops", "each earlier task's final loss, in points", "task {} lost {} points", 1),
    "max_class_drop": Kind("class_drops", "each class's final loss, in points", "class {} lost {} points", 5),
    "max_flips": Kind(
        "flips", "the percentage of earlier rows that went from right to wrong", "in {}, {}% of rows turned wrong", 3
    ),
    "max_total_drop": Kind(
        "total_drops",
        "each earlier task's loss from its best, in points",
        "task {} is {} points below its best",
        3,
        True,
    ),
    "max_dip": Kind(
        "dips", "each earlier task's worst drop during the update", "task {} dipped by {} points", needs_update=True
    ),
    "min_new": Kind("new", "the new task's accuracy, in percent", "the new task {} is at {}%", needs_update=True),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def in_force(given: Limits) -> dict[str, float]:
    limits = {name: given.get(name, kind.default) for name, kind in KINDS.items()}
    return {name: limit for name, limit in limits.items() if limit is not None}


def as_flags(given: Limits) -> str:
    return "".join(f" {flag(name)} {'off' if limit is None else f'{limit:g}'}" for name, limit in given.items())


@dataclass(frozen=True)
class Outcome:
    name: str
    limit: float
    figures: list[Quantity]

    @property
    def worst(self) -> Quantity:
        return max(self.figures, key=lambda figure: (self._fails(figure), self.excess(figure.interval.value)))

    @property
    def passed(self) -> bool:
        return not self._fails(self.worst)

    @property
    def conclusive(self) -> bool:
        """Whether the intervals say the same: all are within the limit, or one is wholly beyond it."""
        ends = [sorted(map(self.excess, (figure.interval.low, figure.interval.high))) for figure in self.figures]
        if self.passed:
            return all(worse <= TOLERANCE for _, worse in ends)
        return any(better > TOLERANCE for better, _ in ends)

    @property
    def verdict(self) -> str:
        if self.passed and self.excess(self.worst.interval.value) > TOLERANCE:
            return "holds; chance explains it"
        return "holds" if self.passed else "fails"

    @property
    def reason(self) -> str:
        figure = self.worst
        finding = KINDS[self.name].sentence.format(figure.subject, f"{figure.interval.value:.2f}")
        return f"{finding} ({figure.counts}), against {flag(self.name)} {self.limit:g}"

    def excess(self, value: float) -> float:
        return self.limit - value if self.name.startswith("min") else value - self.limit

    def _fails(self, figure: Quantity) -> bool:
        return self.excess(figure.interval.value) > TOLERANCE and not figure.by_chance


def outcomes_of(evidence: Evidence, given: Limits) -> list[Outcome]:
    """Of the limits in force. A default one that has no figures is left out."""
    outcomes = [Outcome(name, limit, getattr(evidence, KINDS[name].figures)) for name, limit in in_force(given).items()]
    for name in (outcome.name for outcome in outcomes if not outcome.figures and outcome.name in given):
        raise UserError(f"{flag(name)} cannot be evaluated: this run did not record each row's answers.")
    return [outcome for outcome in outcomes if outcome.figures]
