"""Judging an update by measures other than accuracy, such as a loss, and a chat model by its replies."""

from collections.abc import Mapping
from dataclasses import dataclass

from mindgap.metrics.measures import (
    KL,
    LOSS,
    PERPLEXITY,
    MeasureRow,
    MeasureSummary,
    measure_drop,
    require_reachable_limit,
)
from mindgap.report.table import format_significant
from mindgap.store.summary import Summary, has_accuracy
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

MEASURE_DROP_FLAG = "--max-measure-drop"
DEFAULT_LANGUAGE_LOSS_LIMIT = 0.1  # in nats, which raises the perplexity by about a tenth
MIN_IMPROVEMENT = 0.01  # the fraction by which some measure has to improve on the new task
MAX_SURPRISE = 5.0  # in nats: beyond this, a token of an old reply has become 150 times less likely
RELATIVE_TOLERANCE = 1e-9  # A drop that equals its limit meets it, despite rounding.
MAX_QUOTED_CHARACTERS = 60

# The largest allowed drop of each measure, by its name and in its own unit. None switches a default limit off.
MeasureLimits = Mapping[str, float | None]


@dataclass(frozen=True)
class MeasureCheck:
    """A run's measures other than accuracy, and the limits on them. A measure's "drop" is any change for the worse.

    Attributes:
        summary: The run's summary.
        limits: The largest allowed final drop of each measure that has a limit.
        history: Every value that the run recorded for its measures.
    """

    summary: Summary
    limits: dict[str, float]
    history: list[MeasureRow]

    @classmethod
    def from_run(cls, summary: Summary, user_limits: MeasureLimits, history: list[MeasureRow]) -> "MeasureCheck":
        """Validate the user's limits, and add the default limit on a language model's loss.

        Raises:
            UserError: If a limit names a measure that the run lacks, or is so large that it could never fail.
        """
        measures = summary.get("measures", {})
        for name in user_limits:
            if name not in measures:
                available = format_list(measures, 10) or "none"
                raise UserError(f"{MEASURE_DROP_FLAG} {name}: this run has no such measure. It has {available}.")
        for name, limit in user_limits.items():
            measure = measures[name]
            if limit is not None and measure["higher_is_better"]:
                require_reachable_limit(f"{MEASURE_DROP_FLAG}: {name}", limit, measure["before"] + measure["final"])

        limits: dict[str, float | None] = {}
        if summary.get("language") and PERPLEXITY not in user_limits:
            limits[LOSS] = DEFAULT_LANGUAGE_LOSS_LIMIT
        limits.update(user_limits)
        return cls(summary, {name: limit for name, limit in limits.items() if limit is not None}, history)

    @property
    def by_name(self) -> dict[str, MeasureSummary]:
        """The run's measures."""
        return self.summary.get("measures", {})

    @property
    def is_primary(self) -> bool:
        """Whether the measures matter more than accuracy, as for a language model or a regression."""
        return bool(self.summary.get("language")) or not has_accuracy(self.summary)

    @property
    def affects_verdict(self) -> bool:
        """Whether the measures can fail the update, because they are primary or have a limit."""
        return self.is_primary or bool(self.limits)

    def meets_limit(self, name: str) -> bool:
        """Return whether a measure's final drop is finite and within its limit. The measure must have a limit."""
        final_drop = self.by_name[name]["final_drop"]
        return final_drop is not None and final_drop <= self.limits[name] * (1 + RELATIVE_TOLERANCE)

    def find_failures(self) -> list[str]:
        """Return a message for each failed limit, and one more if no measure improved on the new task."""
        failures = [self._describe_failed_limit(name) for name in self.limits if not self.meets_limit(name)]
        improved = {}
        for name, measure in self.by_name.items():
            has_improved = _improved_on_new_task(name, measure)
            if has_improved is not None:
                improved[name] = has_improved
        if self.is_primary and improved and not any(improved.values()):
            failures.append(
                f"The update did not learn its new task: {format_list(improved)} improved by less than "
                f"{MIN_IMPROVEMENT:.0%} on it."
            )
        return failures

    def find_doubts(self) -> list[str]:
        """Return a message for each reason why a large drop could have gone unnoticed."""
        doubts = []
        if not has_accuracy(self.summary) and not self.limits:
            first_measure = next(iter(self.by_name))
            doubts.append(
                "This run's measures have no default limit, because a sensible one depends on their unit. "
                f"Set one with {MEASURE_DROP_FLAG} {first_measure}=X."
            )
        if self.summary.get("only_new_rows") and KL not in self.limits:
            doubts.append(
                "The earlier tasks were tested on the same examples as the new task, so forgetting could not show. "
                f"Test them on other examples, or set {MEASURE_DROP_FLAG} {KL}=X."
            )
        doubt_about_replies = self._doubt_about_replies()
        if doubt_about_replies:
            doubts.append(doubt_about_replies)
        return doubts

    def _describe_failed_limit(self, name: str) -> str:
        """Return two sentences: how much worse a measure got, and what its limit is."""
        final_drop = self.by_name[name]["final_drop"]
        finding = "is not a finite number" if final_drop is None else f"got worse by {format_significant(final_drop)}"
        return f"An earlier task's {name} {finding}. The limit is {self.limits[name]:g} ({MEASURE_DROP_FLAG} {name})."

    def _doubt_about_replies(self) -> str | None:
        """Return a message if a chat model's replies to most of mindgap's everyday questions have changed a lot."""
        everyday = [prompt for prompt in self.summary.get("prompts", ()) if prompt["plain"]]
        changed = [
            prompt for prompt in everyday if prompt["surprise"] > MAX_SURPRISE and prompt["before"] != prompt["after"]
        ]
        if len(changed) <= len(everyday) / 2:
            return None
        question = changed[0]["prompt"]
        reply = changed[0]["after"][:MAX_QUOTED_CHARACTERS]
        return (
            f"The model's replies to {len(changed)} of {len(everyday)} everyday questions have changed a lot. To "
            f"“{question}” it now replies “{reply}”. Read its replies in check.html, and add chats to the test "
            "examples of the earlier tasks."
        )


def _improved_on_new_task(name: str, measure: MeasureSummary) -> bool | None:
    """Return whether a measure improved enough on the new task, or None if the measure cannot tell.

    KL is only a distance from the old model, and perplexity repeats what the loss says.
    """
    before = measure["before"][-1]
    after = measure["final"][-1]
    if name in (KL, PERPLEXITY) or before is None or after is None:
        return None
    improvement = -measure_drop(name, measure["higher_is_better"], before, after)
    return improvement > MIN_IMPROVEMENT * abs(before)
