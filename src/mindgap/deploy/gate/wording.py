"""The sentences that describe statistics and failed limits to the user."""

from collections.abc import Sequence

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.limits import LimitResult, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.report.table import format_significant
from mindgap.support.console import format_list, shorten

MAX_REASONS_PER_LIMIT = 3  # Any further tasks, classes or slices that break a limit share one message.
MAX_NAME_LENGTH = 60
ALL_EXAMPLES = "the whole test set"
_GROUP_BY_LIMIT = {"max_class_drop": "class", "max_slice_drop": "slice"}


def quoted_list(names: Sequence[str], limit: int = 3) -> str:
    """Return a list of names in quotes, so that a name such as 5 cannot be mistaken for a count."""
    return format_list([f"'{shorten(name, MAX_NAME_LENGTH)}'" for name in names], limit)


def counted_things(evidence: Evidence) -> str:
    """Return the plural noun for what an accuracy counts: "test tokens" or "test examples"."""
    return "test tokens" if evidence.is_language_model else "test examples"


def describe_counts(statistic: Statistic, evidence: Evidence) -> str:
    """Return a phrase such as "from 95 to 87 correct of 100 test examples"."""
    counts = f"{statistic.correct_after:,} correct of {statistic.total:,} {counted_things(evidence)}"
    if statistic.correct_before is None:
        return counts
    return f"from {statistic.correct_before:,} to {counts}"


def describe_accuracy(statistic: Statistic, evidence: Evidence) -> str:
    """Return the end of a sentence about accuracy, such as "went from 95.00% to 87.00% (100 test examples)"."""
    in_texts = f" in {statistic.texts:,} texts" if statistic.texts and evidence.is_language_model else ""
    sample_size = f"({statistic.total:,} {counted_things(evidence)}{in_texts})"
    if statistic.accuracy_before is None:
        return f"is {statistic.accuracy_after:.2f}% {sample_size}"
    return f"went from {statistic.accuracy_before:.2f}% to {statistic.accuracy_after:.2f}% {sample_size}"


def describe_subject(limit_name: str, statistic: Statistic, evidence: Evidence) -> str:
    """Return what one of a limit's statistics was measured on, such as "class 'cat'" or "earlier tasks"."""
    if limit_name == "max_flips":
        return ALL_EXAMPLES if evidence.has_one_unnamed_task else statistic.subject
    return _describe_group(_GROUP_BY_LIMIT.get(limit_name, "task"), statistic.subject, evidence)


def task_name(name: str, evidence: Evidence) -> str:
    """Return how a table names a task."""
    return ALL_EXAMPLES if evidence.has_one_unnamed_task else name


def _describe_group(kind: str, name: str, evidence: Evidence) -> str:
    """Return the words for a "task", a "class" or a "slice"."""
    if kind == "task" and evidence.has_one_unnamed_task:
        return ALL_EXAMPLES
    return f"{kind} {quoted_list([name])}"


def describe_failed_limit(result: LimitResult, evidence: Evidence) -> list[str]:
    """Return a message for each task, class or slice that breaks a limit. There is none if the limit holds."""
    if result.name == "min_new":
        requirement = f"The minimum is {result.limit:g}%"
    elif result.name == "max_flips":
        requirement = f"The limit is {result.limit:g}%"
    else:
        requirement = f"The limit is {result.limit:g} {'point' if result.limit == 1 else 'points'}"
    flag = limit_flag(result.name)

    # A class can break its limit in several ways at once. The first says enough.
    first_by_subject: dict[str, Statistic] = {}
    for statistic in result.failing:
        first_by_subject.setdefault(statistic.subject, statistic)
    failing = list(first_by_subject.values())
    messages = [
        f"{_describe_statistic(result.name, statistic, evidence)} {requirement} ({flag})."
        for statistic in failing[:MAX_REASONS_PER_LIMIT]
    ]
    return messages + _describe_the_rest([statistic.subject for statistic in failing], flag)


def describe_failed_measures(failing: Sequence[MeasureChange], limit: float, evidence: Evidence) -> list[str]:
    """Return a message for each task or slice on which one measure breaks its limit."""
    if not failing:
        return []
    flag = f"{MEASURE_DROP_FLAG} {failing[0].name}"
    worst_first = sorted(failing, key=lambda change: (change.drop is not None, -(change.drop or 0) - change.below_best))
    messages = [
        f"{_describe_measure(change, evidence)} The limit is {limit:g} ({flag})."
        for change in worst_first[:MAX_REASONS_PER_LIMIT]
    ]
    return messages + _describe_the_rest([change.subject for change in worst_first], flag)


def _describe_the_rest(subjects: Sequence[str], flag: str) -> list[str]:
    """Return one message for the subjects that get none of their own, if there are any."""
    rest = subjects[MAX_REASONS_PER_LIMIT:]
    return [f"These also break {flag}: {quoted_list(rest, 10)}."] if rest else []


def _describe_measure(change: MeasureChange, evidence: Evidence) -> str:
    """Return a sentence on how much worse a measure got."""
    opening = f"On {_describe_group(change.role, change.subject, evidence)}, {change.name}"
    if change.drop is None:
        return f"{opening} is not a finite number any more."
    values = f"from {format_significant(change.before)} to {format_significant(change.after)}"
    if change.below_best:
        total_drop = format_significant(change.drop + change.below_best)
        return f"{opening} is worse than its best by {total_drop}. This update took it {values}."
    return f"{opening} got worse by {format_significant(change.drop)} ({values})."


def _describe_statistic(limit_name: str, statistic: Statistic, evidence: Evidence) -> str:
    """Return a sentence about a task, class or slice that is beyond a limit."""
    subject = describe_subject(limit_name, statistic, evidence)
    quantity = statistic.quantity.capitalize()
    counts = describe_counts(statistic, evidence)
    points = f"{statistic.value:.2f} points"
    if limit_name == "max_flips":
        return _describe_flips(statistic, evidence)
    if limit_name == "min_new":
        return f"Accuracy on the new {subject} is {statistic.value:.2f}% ({counts})."
    if limit_name == "max_dip":
        return f"At step {statistic.step} of the update, accuracy on {subject} had dropped by {points} ({counts})."
    if statistic.from_best:
        return (
            f"{quantity} on {subject} is {points} below its best "
            f"(it was {statistic.accuracy_before:.2f}% and is {statistic.accuracy_after:.2f}%)."
        )
    if statistic.quantity == "precision":
        counts = (
            f"from {statistic.correct_before:,} right of {statistic.total_before:,} predictions of it to "
            f"{statistic.correct_after:,} of {statistic.total:,}"
        )
    return f"{quantity} on {subject} dropped by {points} ({counts})."


def _describe_flips(flips: Statistic, evidence: Evidence) -> str:
    """Return a sentence that says how many examples went from right to wrong."""
    count = f"{flips.turned_wrong:,} of {flips.total:,}"
    things = f"{counted_things(evidence)} ({flips.value:.2f}%)"
    if evidence.is_update:
        return f"{count} old {things} were right before the update and are wrong now."
    return f"{count} {things} are right with the old model and wrong with the new one."
