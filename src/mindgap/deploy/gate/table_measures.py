"""scikit-learn's metrics on a table of evidence, with paired bootstrap intervals for their change."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from mindgap.data.dataset import group_indices
from mindgap.deploy.gate.inputs.options import CLASS_METRICS, REGRESSION_METRICS
from mindgap.deploy.gate.inputs.scores import add_up_to_one, are_probabilities
from mindgap.deploy.gate.measures import MeasureChange, MeasureLimits
from mindgap.deploy.gate.table import PairedLabelSets, PairedNumbers, PairedPredictions
from mindgap.metrics.statistics import t_interval
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator

RESAMPLES = 1000
# A metric that takes a call for each resample and class gets this many calls, but at least the minimum of resamples.
MAX_CALLS = 200
MIN_RESAMPLES = 40
MAX_RESAMPLED_EXAMPLES = 10_000  # The spread of such a resample of a larger table is scaled to the table's size.
MIN_BOOTSTRAP_EXAMPLES = 10
MAX_VALUES_AT_ONCE = 2**21
FALSE_ALARM_RATE = 0.05  # for all slices together
_LOWER_IS_BETTER = (*REGRESSION_METRICS, "log_loss")


class _Metric(NamedTuple):
    """A metric with its inputs, which have a row for each example.

    `compute` takes the `truth` and one model's outputs for several samples of examples, stacked along the first axis,
    and returns the metric of each sample. A call to scikit-learn costs far more than the arithmetic on a small sample.
    """

    name: str
    compute: Callable[[np.ndarray, np.ndarray], np.ndarray]
    truth: np.ndarray
    before: np.ndarray
    after: np.ndarray
    resamples: int = RESAMPLES


def measure_table(
    table: PairedPredictions | PairedNumbers,
    task_names: Sequence[str],
    names: Sequence[str],
    positive: int | None,
    limits: MeasureLimits,
) -> list[MeasureChange]:
    """Return each named metric on each task, and on each slice if the metric has a limit or is a regression's.

    `positive` is the positive class of a binary classifier. Without it, a metric is the mean over the classes.
    """
    import sklearn

    is_regression = isinstance(table, PairedNumbers)
    changes = []
    # The inputs are valid, and a metric that is undefined on some examples is recognised by its NaN.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            if isinstance(table, PairedNumbers):
                metric = _regression_metric(name, table)
            else:
                metric = _class_metric(name, table, positive)
            for indices in group_indices(table.tasks):
                change = _measure_change(metric, task_names[table.tasks[indices[0]] - 1], indices)
                changes.append(_with_interval(change, _standard_error(metric, change, indices)))
            if is_regression or limits.get(name) is not None:
                changes += _measure_slices(metric, table, limits.get(name))
    return [replace(change, needs_limit=is_regression) for change in changes]


def _measure_slices(
    metric: _Metric, table: PairedPredictions | PairedNumbers, limit: float | None
) -> list[MeasureChange]:
    """Return a metric on each slice where it is defined. A drop beyond the limit is tested against chance.

    The test is corrected for the number of slices, after Bonferroni.
    """
    slices = [
        (f"{heading}={column.values[column.codes[indices[0]]]}", indices)
        for heading, column in table.slices.items()
        for indices in group_indices(column.codes)
    ]
    changes = []
    for subject, indices in slices:
        change = replace(_measure_change(metric, subject, indices), role="slice", by_chance=True)
        if change.drop is None:
            continue
        if limit is not None and change.drop > limit and _can_bootstrap(table, indices):
            standard_error = _standard_error(metric, change, indices)
            needed = -stdtrit(len(indices) - 1, FALSE_ALARM_RATE / len(slices))
            is_significant = standard_error is not None and change.drop > needed * standard_error
            change = replace(_with_interval(change, standard_error), by_chance=not is_significant)
        changes.append(change)
    return changes


def _can_bootstrap(table: PairedPredictions | PairedNumbers, indices: np.ndarray) -> bool:
    """Return whether a slice has enough examples, beside those of its commonest class, for resamples to vary."""
    commonest_count = 0 if isinstance(table, PairedNumbers) else np.bincount(table.labels[indices]).max()
    return len(indices) - commonest_count >= MIN_BOOTSTRAP_EXAMPLES


def _measure_change(metric: _Metric, subject: str, indices: np.ndarray) -> MeasureChange:
    """Return a metric for both models on the examples at `indices`."""
    before, after = (float(value) if math.isfinite(value) else None for (value,) in _values_on(metric, indices[None]))
    return MeasureChange(metric.name, subject, metric.name not in _LOWER_IS_BETTER, before, after, total=len(indices))


def _values_on(metric: _Metric, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the old and the new model's metric on each sample, which is a row of the examples' indices."""
    truth = metric.truth[samples]
    return metric.compute(truth, metric.before[samples]), metric.compute(truth, metric.after[samples])


def _standard_error(metric: _Metric, change: MeasureChange, indices: np.ndarray) -> float | None:
    """Return the standard error of a change by a paired bootstrap, or None if the metric is too often undefined."""
    if change.drop is None or len(indices) < 2:
        return None
    size = min(len(indices), MAX_RESAMPLED_EXAMPLES)
    resamples = min(metric.resamples, MAX_VALUES_AT_ONCE // size)
    samples = generator(0, "bootstrap").choice(indices, (resamples, size))
    batches = np.array_split(samples, math.ceil(samples.size * metric.before[0].size / MAX_VALUES_AT_ONCE))
    differences = np.concatenate([np.subtract(*_values_on(metric, batch)) for batch in batches if len(batch)])
    differences = differences[np.isfinite(differences)]
    if len(differences) < resamples / 2:
        return None
    return float(differences.std(ddof=1)) * math.sqrt(size / (len(indices) - 1))


def _with_interval(change: MeasureChange, standard_error: float | None) -> MeasureChange:
    if standard_error is None or change.drop is None or change.total is None:
        return change
    return replace(change, interval=t_interval(change.drop, standard_error, change.total))


def _regression_metric(name: str, table: PairedNumbers) -> _Metric:
    from sklearn.metrics import mean_absolute_error, root_mean_squared_error

    error = mean_absolute_error if name == "mae" else root_mean_squared_error

    def compute(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return error(truth.T, predicted.T, multioutput="raw_values")  # Each sample counts as one output.

    return _Metric(name, compute, table.labels, table.before, table.after)


def _class_metric(name: str, table: PairedPredictions, positive: int | None) -> _Metric:
    if name in CLASS_METRICS:
        return _prediction_metric(name, table, positive)
    return _log_loss(table) if name == "log_loss" else _ranking_metric(name, table, positive)


def _prediction_metric(name: str, table: PairedPredictions, positive: int | None) -> _Metric:
    """Return precision, recall or F1. A class that is never predicted has a precision of 0."""
    from sklearn.metrics import precision_recall_fscore_support

    position = CLASS_METRICS.index(name)
    class_count = len(table.classes)

    def on_label_sets(truth: np.ndarray, predicted: np.ndarray) -> float:
        if class_count == 1:  # scikit-learn takes a single column for two classes.
            return precision_recall_fscore_support(truth, predicted, average="binary", zero_division=0)[position]
        return precision_recall_fscore_support(truth, predicted, average="macro", zero_division=0)[position]

    def on_classes(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        # Each sample gets its own class numbers, so that one call scores them all.
        offsets = class_count * np.arange(len(truth))[:, None]
        truth, predicted = (truth + offsets).ravel(), (predicted + offsets).ravel()
        numbers = np.arange(class_count * len(offsets))
        results = precision_recall_fscore_support(truth, predicted, labels=numbers, zero_division=0)
        by_class = results[position].reshape(-1, class_count)
        support = results[-1].reshape(-1, class_count)
        if positive is not None:
            return np.where(support[:, positive] > 0, by_class[:, positive], np.nan)
        is_predicted = np.bincount(predicted, minlength=len(numbers)).reshape(-1, class_count) > 0
        return by_class.mean(axis=1, where=(support > 0) | is_predicted)

    if isinstance(table, PairedLabelSets):
        truth, before, after = (_indicators(table, codes) for codes in (table.labels, table.before, table.after))
        return _Metric(name, _one_by_one(on_label_sets), truth, before, after, _resamples_for(class_count))
    return _Metric(name, on_classes, table.labels, table.before, table.after)


def _one_by_one(compute: Callable[[np.ndarray, np.ndarray], float]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Turn a metric of one sample into a metric of several."""
    return lambda truth, outputs: np.array(list(map(compute, truth, outputs)), float)


def _ranking_metric(name: str, table: PairedPredictions, positive: int | None) -> _Metric:
    """Return AUROC or average precision, of each class against the rest."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    score = roc_auc_score if name == "auroc" else average_precision_score
    scores = table.scores
    assert scores

    def compute(truth: np.ndarray, values: np.ndarray) -> float:
        has_both_outcomes = truth.any(axis=0) & ~truth.all(axis=0)
        by_class = [score(truth[:, column], values[:, column]) for column in np.flatnonzero(has_both_outcomes)]
        return float(np.mean(by_class)) if by_class else math.nan

    columns = [column for column, index in enumerate(scores.classes) if positive in (None, index)]
    truth = _indicators(table, table.labels)[:, np.array(scores.classes)[columns]]
    return _Metric(
        name,
        _one_by_one(compute),
        truth,
        scores.before[:, columns],
        scores.after[:, columns],
        _resamples_for(len(columns)),
    )


def _log_loss(table: PairedPredictions) -> _Metric:
    """Return the cross-entropy in nats. With several labels an example, it is the mean of each label's binary one."""
    from sklearn.metrics import log_loss

    scores = table.scores
    assert scores
    truth = _indicators(table, table.labels)[:, scores.classes]
    is_one_distribution = len(scores.classes) > 1 and not isinstance(table, PairedLabelSets)
    is_unnormalised = is_one_distribution and not (add_up_to_one(scores.before) and add_up_to_one(scores.after))
    if is_unnormalised or not are_probabilities(scores):
        raise UserError("--metric log_loss needs probabilities, which lie between 0 and 1 and add up to 1.")

    def compute(is_member: np.ndarray, probabilities: np.ndarray) -> float:
        if is_one_distribution:  # Only the true class's probability counts.
            probabilities = probabilities[is_member]
            is_member = is_member[is_member]
        return log_loss(is_member.ravel(), probabilities.ravel(), labels=[False, True])

    return _Metric(
        "log_loss", _one_by_one(compute), truth, scores.before, scores.after, _resamples_for(len(scores.classes))
    )


def _indicators(table: PairedPredictions, codes: np.ndarray) -> np.ndarray:
    """Return a boolean matrix of shape (examples, classes) for one of the table's columns of codes."""
    if not isinstance(table, PairedLabelSets):
        return codes[:, None] == np.arange(len(table.classes))
    by_set = np.zeros((len(table.label_sets), len(table.classes)), bool)
    for row, label_set in zip(by_set, table.label_sets, strict=True):
        row[list(label_set)] = True
    return by_set[codes]


def _resamples_for(class_count: int) -> int:
    """Return fewer resamples for a metric whose cost grows with the number of classes."""
    return max(MIN_RESAMPLES, MAX_CALLS // class_count)
