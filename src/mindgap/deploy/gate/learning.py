"""The test of whether an update learned its new task, which applies unless the user sets `--min-new`."""

import numpy as np

from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.wording import describe_counts
from mindgap.metrics.learning import LearningEvidence, why_not_learned
from mindgap.support.console import format_list

# A new class needs this many test examples before getting none of them right counts as a failure.
MIN_CLASS_EXAMPLES = 5


def find_learning_failure(evidence: Evidence) -> str | None:
    """Return a message that says how an update failed to learn its new task, or None if it learned it."""
    new_task = evidence.new_task
    has_paired_predictions = len(new_task.indices) > 0 and new_task.correct_before is not None
    progress = LearningEvidence(
        after=new_task.value,
        before=new_task.accuracy_before,
        earlier_tasks=[drop.accuracy_before or 0 for drop in evidence.task_drops],
        chance=_guessing_accuracy(evidence, new_task),
        interval=(new_task.interval.low, new_task.interval.high),
        stood_still=has_paired_predictions and new_task.turned_right == 0,
    )
    reason = why_not_learned(progress)
    if reason:
        counts = describe_counts(new_task, evidence)
        return f"The update did not learn the new task '{new_task.subject}' ({counts}): {reason}."

    unlearned_classes = [
        new_class.subject
        for new_class in evidence.new_classes
        if new_class.correct_after == 0 and new_class.total >= MIN_CLASS_EXAMPLES
    ]
    if unlearned_classes:
        return (
            f"The updated model gets every test example of these new classes wrong: {format_list(unlearned_classes)}."
        )
    return None


def _guessing_accuracy(evidence: Evidence, new_task: Statistic) -> float | None:
    """Return the accuracy that the predictions on the new task would have if they were shuffled.

    None means that the predictions were not recorded, or that the task has only one class.
    """
    predictions = evidence.predictions
    if not predictions:
        return None
    class_count = len(predictions.classes)
    label_counts = np.bincount(predictions.labels[new_task.indices], minlength=class_count)
    prediction_counts = np.bincount(predictions.after[new_task.indices], minlength=class_count)
    if np.count_nonzero(label_counts) <= 1:
        return None
    return float(100 * (label_counts @ prediction_counts) / new_task.total**2)
