"""Turning a Watcher's results on its test sets into what a run folder stores."""

from collections.abc import Sequence

import numpy as np

from mindgap.loops.evaluation.results import DIGEST_LENGTH, TaskResult
from mindgap.metrics.statistics import clustered_standard_error
from mindgap.store.identity import digest
from mindgap.store.predictions import Prediction
from mindgap.store.record import EvaluationResult
from mindgap.store.summary import Description, Texts


def as_evaluation(step: int, results: Sequence[TaskResult]) -> EvaluationResult:
    """Combine the results of all tasks seen so far into the entry that a run's record keeps for this step."""
    labels = [result.labels for result in results]
    predicted = {readout: [result.predicted[readout] for result in results] for readout in results[0].predicted}
    measures = [result.measures for result in results]
    return EvaluationResult(step, len(results), labels, predicted, measures)


def resolve_class_names(user_names: list[str] | None, results: Sequence[TaskResult]) -> list[str]:
    """Return a name for each class that the model has in any of the results: the user's, or else its number."""
    class_count = max(result.classes for result in results)
    return user_names[:class_count] if user_names else [str(number) for number in range(class_count)]


def predictions_before_and_after(
    results: Sequence[TaskResult],
    at_switch: Sequence[TaskResult],
    has_same_examples: Sequence[bool],
    readout: str,
    class_names: Sequence[str],
) -> list[Prediction]:
    """Return the rows of predictions.csv: each test example's prediction before the last task and after it.

    Args:
        results: Each task's final result.
        at_switch: Each task's result before the last task. That of the last task itself may be missing.
        has_same_examples: For each of `at_switch`, whether the final result has the same examples in the same order.
            Where it does not, the prediction before is left empty.
        readout: The name of the network whose predictions are stored.
        class_names: A name for each class.
    """
    rows = []
    for index, result in enumerate(results):
        is_comparable = index < len(has_same_examples) and has_same_examples[index]
        predicted_before = at_switch[index].predicted[readout] if is_comparable else None
        rows += result.prediction_rows(index + 1, readout, predicted_before, class_names)
    return rows


def describe_texts(results: Sequence[TaskResult], at_switch: Sequence[TaskResult], readout: str) -> list[Texts]:
    """Return how many texts each test set has, and how uncertain its drop is if each text counts as one example.

    The tokens of one text rise and fall together, and a text that occurs twice says no more than it does once.
    """
    descriptions = []
    for index, result in enumerate(results):
        distinct_keys, text_of_token = np.unique(result.keys, return_inverse=True)
        drop_error = None
        if index < len(at_switch) and result.predicted and np.array_equal(result.keys, at_switch[index].keys):
            was_right = at_switch[index].predicted[readout] == result.labels
            is_right = result.predicted[readout] == result.labels
            points_lost = np.bincount(text_of_token, 100.0 * was_right - 100.0 * is_right)
            drop_error = clustered_standard_error(points_lost, np.bincount(text_of_token))
        descriptions.append(Texts(count=len(distinct_keys), drop_error=drop_error))
    return descriptions


def describe_final_results(description: Description, steps_by_task: list[int], results: Sequence[TaskResult]) -> None:
    """Add to a run's description what is known only at its end: the tasks that were reached, and their data."""
    fingerprints = [result.fingerprint for result in results]
    description["steps"] = steps_by_task
    description["task_names"] = description["task_names"][: len(results)]
    description["fingerprints"] = {"data": digest(fingerprints, DIGEST_LENGTH)}
    if results[0].language:
        description["language"] = True
        if len(results) > 1 and len(set(fingerprints)) == 1:  # the new task's test set stands in for the old data
            description["only_new_rows"] = True
