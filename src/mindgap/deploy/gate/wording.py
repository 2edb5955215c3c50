"""The sentences that describe statistics and failed limits to the user."""

from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.limits import LimitResult, limit_flag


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
    sample_size = f"({statistic.total:,} {counted_things(evidence)})"
    if statistic.accuracy_before is None:
        return f"is {statistic.accuracy_after:.2f}% {sample_size}"
    return f"went from {statistic.accuracy_before:.2f}% to {statistic.accuracy_after:.2f}% {sample_size}"


def describe_subject(result: LimitResult) -> str:
    """Return what a limit's worst value was measured on, such as "class 'cat'" or "earlier tasks"."""
    subject = result.worst.subject
    if result.name == "max_flips":
        return subject
    if result.name == "max_class_drop":
        return f"class '{subject}'"
    return f"task '{subject}'"


def describe_failed_limit(result: LimitResult, evidence: Evidence) -> str:
    """Return two sentences about a failed limit: what was measured, and what the limit is."""
    if result.name == "min_new":
        requirement = f"The minimum is {result.limit:g}%"
    elif result.name == "max_flips":
        requirement = f"The limit is {result.limit:g}%"
    else:
        requirement = f"The limit is {result.limit:g} {'point' if result.limit == 1 else 'points'}"
    return f"{_describe_worst_statistic(result, evidence)} {requirement} ({limit_flag(result.name)})."


def _describe_worst_statistic(result: LimitResult, evidence: Evidence) -> str:
    """Return a sentence about the task or class that is furthest beyond a limit."""
    worst = result.worst
    counts = describe_counts(worst, evidence)
    match result.name:
        case "max_drop":
            return f"Accuracy on task '{worst.subject}' dropped by {worst.value:.2f} points ({counts})."
        case "max_class_drop":
            return f"Accuracy on class '{worst.subject}' dropped by {worst.value:.2f} points ({counts})."
        case "max_flips":
            return _describe_flips(worst, evidence)
        case "max_total_drop":
            best_accuracy = worst.accuracy_after + worst.value
            return (
                f"Accuracy on task '{worst.subject}' is {worst.value:.2f} points below its best "
                f"(it was {best_accuracy:.2f}% and is {worst.accuracy_after:.2f}%)."
            )
        case "max_dip":
            return (
                f"At step {worst.step} of the update, accuracy on task '{worst.subject}' had dropped by "
                f"{worst.value:.2f} points ({counts})."
            )
        case _:
            return f"Accuracy on the new task '{worst.subject}' is {worst.value:.2f}% ({counts})."


def _describe_flips(flips: Statistic, evidence: Evidence) -> str:
    """Return a sentence that says how many examples went from right to wrong."""
    count = f"{flips.turned_wrong:,} of {flips.total:,}"
    things = f"{counted_things(evidence)} ({flips.value:.2f}%)"
    if evidence.is_update:
        return f"{count} old {things} were right before the update and are wrong now."
    return f"{count} {things} are right with the old model and wrong with the new one."
