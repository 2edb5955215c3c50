"""The test of whether an update learned its new task, which applies unless the user sets `--min-new`."""

import numpy as np

from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.wording import describe_counts
from mindgap.support.console import listed

# A new task that is within this many points of an earlier task may have left little to learn.
LARGE_SHORTFALL = 5
# An update has to close more than this fraction of the distance to the weakest earlier task.
MIN_FRACTION_CLOSED = 0.1
# A new class needs this many test examples before getting none of them right counts as a failure.
MIN_CLASS_EXAMPLES = 5


def find_learning_failure(evidence: Evidence) -> str | None:
    """Return a message that says how an update failed to learn its new task, or None if it learned it."""
    new_task = evidence.new_task
    reason = _why_task_was_not_learned(evidence)
    if reason:
        counts = describe_counts(new_task, evidence)
        return f"The update did not learn the new task '{new_task.subject}' ({counts}). {reason}"

    unlearned_classes = [
        new_class.subject
        for new_class in evidence.new_classes
        if new_class.correct_after == 0 and new_class.total >= MIN_CLASS_EXAMPLES
    ]
    if unlearned_classes:
        return f"The updated model gets every test example of these new classes wrong: {listed(unlearned_classes)}."
    return None


def _why_task_was_not_learned(evidence: Evidence) -> str | None:
    """Return a sentence with the sign that the new task as a whole was not learned, or None if there is no such sign.

    The earlier tasks' accuracies before the update are the yardstick. A new task counts as far below one of them only
    if its whole confidence interval is.
    """
    new_task = evidence.new_task
    earlier_accuracies = [drop.accuracy_before or 0 for drop in evidence.task_drops]
    strongest = max(earlier_accuracies)
    weakest = min(earlier_accuracies)

    has_paired_predictions = len(new_task.indices) > 0 and new_task.correct_before is not None
    none_turned_right = has_paired_predictions and new_task.turned_right == 0
    if none_turned_right and new_task.interval.high < strongest - LARGE_SHORTFALL:
        return "No example that was wrong before is right now."

    if new_task.interval.high < weakest - LARGE_SHORTFALL:
        before = new_task.accuracy_before
        if before is not None and new_task.value - before <= MIN_FRACTION_CLOSED * (weakest - before):
            return f"Its accuracy stays far below the {weakest:.0f}% of the weakest earlier task."
        if _may_be_guessing(evidence, new_task):
            return "That is no better than guessing."
    return None


def _may_be_guessing(evidence: Evidence, new_task: Statistic) -> bool:
    """Return whether the predictions on the new task would score about as well if they were shuffled."""
    predictions = evidence.predictions
    if not predictions:
        return False
    class_count = len(predictions.classes)
    label_counts = np.bincount(predictions.labels[new_task.indices], minlength=class_count)
    prediction_counts = np.bincount(predictions.after[new_task.indices], minlength=class_count)
    shuffled_accuracy = 100 * (label_counts @ prediction_counts) / new_task.total**2
    has_several_classes = np.count_nonzero(label_counts) > 1
    return bool(has_several_classes and new_task.interval.low <= shuffled_accuracy)
