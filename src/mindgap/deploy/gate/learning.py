"""The test of whether an update learned its new task."""

from dataclasses import replace

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.deploy.gate.wording import describe_counts
from mindgap.metrics.learning import LearningEvidence, why_not_learned
from mindgap.metrics.measures import KL, PERPLEXITY
from mindgap.support.console import format_list

# A new class needs this many test examples before getting none of them right counts as a failure.
MIN_CLASS_EXAMPLES = 5
MIN_IMPROVEMENT = 0.01  # the fraction by which some measure has to improve on the new task


def find_learning_failures(evidence: Evidence, has_own_minimum: bool) -> list[str]:
    """Return a message for each sign that an update did not learn its new task.

    `has_own_minimum` says that the user's `--min-new` takes the place of the test on accuracy.
    """
    failures = []
    # A fine-tuned language model is judged by its loss, since tokens are far easier to guess in one text than another.
    has_telling_accuracy = evidence.has_accuracy and not evidence.texts
    if has_telling_accuracy and not has_own_minimum and (failure := _failure_by_accuracy(evidence)):
        failures.append(failure)
    known_changes = [change for change in _changes_on_new_task(evidence) if change.drop is not None]
    if evidence.measures_come_first and known_changes and not any(map(_has_improved, known_changes)):
        names = format_list([change.name for change in known_changes])
        failures.append(
            f"The update did not learn its new task: {names} improved by less than {MIN_IMPROVEMENT:.0%} on it."
        )
    return failures


def is_learning_unknown(evidence: Evidence) -> bool:
    """Return whether only measures could show that the update learned, and they show it neither way.

    If the new task was not evaluated before the update, an improvement since its first evaluation will do.
    """
    if not evidence.history or not evidence.measures_come_first:
        return False
    history = evidence.history
    for change in _changes_on_new_task(evidence):
        if change.drop is not None:
            return False
        values = [
            row.value
            for row in history.measures
            if (row.name, row.readout, row.eval_task)
            == (change.name, history.summary["readout"], len(evidence.task_names))
        ]
        if values and _has_improved(replace(change, before=values[0])):
            return False
    return True


def _changes_on_new_task(evidence: Evidence) -> list[MeasureChange]:
    """Return the measures that can show learning. KL is only a distance, and perplexity repeats what the loss says."""
    changes = [change for change in evidence.measures if change.role == "new task"]
    return [change for change in changes if change.name not in (KL, PERPLEXITY)]


def _has_improved(change: MeasureChange) -> bool:
    return change.drop is not None and -change.drop > MIN_IMPROVEMENT * abs(change.before or 0)


def _failure_by_accuracy(evidence: Evidence) -> str | None:
    """Return a message that says how the accuracy shows that the new task was not learned, or None."""
    new_task = evidence.new_task
    has_paired_predictions = len(new_task.indices) > 0 and new_task.correct_before is not None
    before = new_task.accuracy_before
    if before is None and evidence.history and not evidence.measures_come_first:
        before = evidence.history.first_accuracy_on_new_task()
    progress = LearningEvidence(
        after=new_task.value,
        before=before,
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
