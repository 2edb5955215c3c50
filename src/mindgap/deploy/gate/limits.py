"""The limits that an update has to meet, such as `--max-drop`, and the test of the evidence against them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG
from mindgap.deploy.gate.statistic import Statistic
from mindgap.support.errors import UserError

TOLERANCE = 1e-9  # A value that equals its limit meets it, however 100·k/n is rounded.

# The limits that the user set, by name, such as {"max_drop": 2}. None switches a limit off.
Limits = Mapping[str, float | None]


@dataclass(frozen=True)
class LimitDefinition:
    """What one limit applies to.

    Attributes:
        statistics: A function that returns the statistics that each have to meet the limit.
        meaning: What is limited, in words for `--help` and for tables.
        default: The limit's value if the user sets none, or None if it is off by default.
        needs_update: Whether it applies only to an update, and not to a comparison of any two models.
        needs_slices: Whether it applies only to a comparison of tables that have slices.
    """

    statistics: Callable[[Evidence], list[Statistic]]
    meaning: str
    default: float | None = None
    needs_update: bool = False
    needs_slices: bool = False


LIMIT_DEFINITIONS = {
    "max_drop": LimitDefinition(
        statistics=lambda evidence: evidence.task_drops,
        meaning="each earlier task's final drop in accuracy, in points",
        default=1,
    ),
    "max_class_drop": LimitDefinition(
        statistics=lambda evidence: [*evidence.class_drops, *evidence.precision_drops, *evidence.class_drops_from_best],
        meaning="each class's drop in accuracy and in precision, in points",
        default=5,
    ),
    "max_slice_drop": LimitDefinition(
        statistics=lambda evidence: evidence.slice_drops,
        meaning="each slice's drop in accuracy, in points",
        default=5,
        needs_slices=True,
    ),
    "max_flips": LimitDefinition(
        statistics=lambda evidence: evidence.flips,
        meaning="the percentage of old test examples that went from right to wrong",
        default=3,
    ),
    "max_total_drop": LimitDefinition(
        statistics=lambda evidence: evidence.drops_from_best,
        meaning="each earlier task's drop from its best accuracy so far, in points",
        default=3,
        needs_update=True,
    ),
    "max_dip": LimitDefinition(
        statistics=lambda evidence: evidence.worst_drops,
        meaning="each earlier task's worst drop in the served model's accuracy during the update, in points",
        needs_update=True,
    ),
    "min_new": LimitDefinition(
        statistics=lambda evidence: [evidence.new_task] if evidence.is_update and evidence.has_accuracy else [],
        meaning="the new task's accuracy, in percent",
        needs_update=True,
    ),
}


def limit_flag(name: str) -> str:
    """Return the command-line flag of a limit, such as `--max-drop` for `max_drop`."""
    return f"--{name.replace('_', '-')}"


def active_limits(user_limits: Limits) -> dict[str, float]:
    """Return every limit that is switched on, with the user's value or else its default."""
    limits = {name: user_limits.get(name, definition.default) for name, definition in LIMIT_DEFINITIONS.items()}
    return {name: limit for name, limit in limits.items() if limit is not None}


def to_command_line(user_limits: Limits) -> list[str]:
    """Return the command-line arguments that set these limits, such as `["--max-drop", "2"]`."""
    arguments = []
    for name, limit in user_limits.items():
        arguments += [limit_flag(name), "off" if limit is None else f"{limit:g}"]
    return arguments


@dataclass(frozen=True)
class LimitResult:
    """The result of testing one limit.

    Attributes:
        name: The limit's name, such as `max_drop`.
        limit: The limit's value.
        statistics: The statistics that each have to meet it, such as one for each task.
    """

    name: str
    limit: float
    statistics: list[Statistic]

    @property
    def limits_forgetting(self) -> bool:
        """Whether the limit protects the earlier tasks, as all do except the minimum for the new task."""
        return self.name != "min_new"

    @cached_property
    def failing(self) -> list[Statistic]:
        """The statistics that fail the limit, the worst first. Drops in accuracy from the old model come first."""
        return sorted(filter(self._fails, self.statistics), key=self._severity, reverse=True)

    @property
    def worst(self) -> Statistic:
        """The first of the failing statistics, or if none fails, the one that comes closest."""
        return self.failing[0] if self.failing else max(self.statistics, key=self._severity)

    @property
    def passed(self) -> bool:
        """Whether no statistic fails the limit."""
        return not self.failing

    @property
    def conclusive(self) -> bool:
        """Whether the confidence intervals agree with the result.

        A pass is conclusive if every interval is within the limit, and a failure if some interval is wholly beyond it.
        """
        ends_beyond_limit = [
            (self.is_violated_by(statistic.interval.low), self.is_violated_by(statistic.interval.high))
            for statistic in self.statistics
        ]
        if self.passed:
            return not any(low or high for low, high in ends_beyond_limit)
        return any(low and high for low, high in ends_beyond_limit)

    def is_violated_by(self, value: float) -> bool:
        """Return whether `value` is beyond the limit: above a maximum, or below a minimum."""
        return self._excess(value) > TOLERANCE

    def _excess(self, value: float) -> float:
        """Return how far `value` is beyond the limit. The result is negative if it is within the limit."""
        is_minimum = self.name.startswith("min")
        return self.limit - value if is_minimum else value - self.limit

    def _severity(self, statistic: Statistic) -> tuple[bool, bool, float]:
        """Return a key that sorts the statistics of one kind together, from the best value to the worst."""
        return not statistic.from_best, statistic.quantity == "accuracy", self._excess(statistic.value)

    def _fails(self, statistic: Statistic) -> bool:
        """Return whether the statistic is beyond the limit, and chance does not explain that."""
        return self.is_violated_by(statistic.value) and not statistic.by_chance


def apply_limits(evidence: Evidence, user_limits: Limits) -> list[LimitResult]:
    """Test the evidence against every active limit. A default limit that has nothing to measure is skipped.

    Raises:
        UserError: If the user set a limit that has nothing to measure.
    """
    results = []
    for name, limit in active_limits(user_limits).items():
        statistics = LIMIT_DEFINITIONS[name].statistics(evidence)
        if statistics:
            results.append(LimitResult(name, limit, statistics))
        elif name in user_limits:
            raise UserError(f"{limit_flag(name)} cannot be evaluated, because {_why_not_measurable(name, evidence)}")
    return results


def _why_not_measurable(name: str, evidence: Evidence) -> str:
    """Return the reason why a limit has nothing to measure, and a sentence with the remedy."""
    if not evidence.has_accuracy:
        return f"there are no classes and so no accuracy. Use {MEASURE_DROP_FLAG}."
    if LIMIT_DEFINITIONS[name].needs_slices:
        return "there are no slices. Name their columns with --slice."
    if LIMIT_DEFINITIONS[name].needs_update and not evidence.history:
        return "there are no --new-data." if name == "min_new" else "it applies only to mindgap's runs. Leave it out."
    if evidence.table is None:
        return f"this run did not record a prediction for each test example. Use {limit_flag(name)} off."
    return "the test examples have no classes that the old model knew. Leave it out."
