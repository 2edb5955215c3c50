"""The accuracy metrics of a run, computed from its curves. glossary.py has their exact definitions.

Accuracies are in percent, and drops in percentage points. A *switch* is the moment at which training moves from one
task to the next. A task's *drop* is its accuracy at the latest switch minus its accuracy now, so a rise is negative.
A metric that the history does not define is None, never 0.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from typing_extensions import TypedDict

from mindgap.metrics.history import Curves

GAP_WINDOW = 10  # The stability gap is measured over this many steps after a switch.
RECOVERED_WITHIN = 1 + 1e-9  # A drop of up to one point counts as recovered. The 1e-9 absorbs rounding.
COLLAPSED_SHARE = 0.95  # A network has collapsed if it predicts one class for this fraction of the examples,
COLLAPSED_VARIETY = 0.125  # and predicts the other classes at most this fraction as often as they occur.


class Metrics(TypedDict):
    """The metrics of one read-out, as summary.json stores them. In a run that diverged, all are None."""

    final_acc: float | None
    stability_gap: float | None
    worst_drop: float | None
    min_acc: float | None
    wc_acc: float | None
    anytime_acc: float | None
    avg_inc_acc: float | None
    forgetting: float | None
    bwt: float | None
    final_acc_per_task: list[float | None] | None
    task_end_acc: list[float | None] | None
    gap_per_switch: list[float | None] | None
    gap_per_task: list[list[float | None]] | None
    worst_drop_per_switch: list[float | None] | None
    recovery_steps: list[list[int | None]] | None
    not_recovered: list[list[bool]] | None
    safe_after: list[int | None] | None
    transient_drop: float | None
    negative_flips: float | None
    final_test_acc: float | None
    worst_drop_per_task: list[float | None] | None
    flips_per_switch: list[float | None] | None
    worst_fall: float | None
    wf10: float | None
    wf100: float | None
    wp10: float | None
    wp100: float | None


class SwitchDrops(NamedTuple):
    """The earlier tasks' drops at each evaluation between one switch and the end of the new task."""

    steps_since_switch: np.ndarray  # (evaluations,)
    drops: np.ndarray  # (evaluations, earlier tasks), with NaN where a task was not scored


def max_ignoring_nan(values: np.ndarray, axis: int | None = None) -> Any:
    """Return the maximum of the values that are not NaN, or NaN if there are none. Unlike `np.nanmax`, never warn."""
    return np.fmax.reduce(values, axis=axis, initial=np.nan)


def _float_or_none(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def _mean_or_none(values: list[float | None]) -> float | None:
    """Return the mean, or None if there are no values or any of them is None."""
    if not values:
        return None
    return _float_or_none(np.mean(np.array(values, dtype=float)))


def _max_or_none(values: Sequence[float | None]) -> float | None:
    """Return the largest of the values that are not None, or None if there are none."""
    return max((value for value in values if value is not None), default=None)


def drops_after_switches(curves: Curves) -> Iterator[SwitchDrops]:
    """Yield, for each switch, how far each earlier task is below its accuracy at that switch during the new task."""
    for earlier_tasks, (switch_index, end_index) in enumerate(pairwise(curves.task_end_indices), start=1):
        during_new_task = slice(switch_index + 1, end_index + 1)
        steps_since_switch = curves.steps[during_new_task] - curves.steps[switch_index]
        with np.errstate(invalid="ignore"):  # A loss may be infinite at both steps, and its drop is then unknown.
            drops = curves.accuracy[switch_index, :earlier_tasks] - curves.accuracy[during_new_task, :earlier_tasks]
        yield SwitchDrops(steps_since_switch, drops)


def gap_per_task(curves: Curves) -> list[list[float | None]]:
    """Return the largest drop in the ten steps after a switch, indexed by [switch][earlier task].

    A switch has None for every task unless all ten steps were evaluated.
    """
    gaps: list[list[float | None]] = []
    for steps_since_switch, drops in drops_after_switches(curves):
        if (steps_since_switch <= GAP_WINDOW).sum() == GAP_WINDOW:
            gaps.append([_float_or_none(task_drops[:GAP_WINDOW].max()) for task_drops in drops.T])
        else:
            gaps.append([None] * drops.shape[1])
    return gaps


def gap_seen_at(curves: Curves, steps: Sequence[int]) -> list[float | None]:
    """Return, for each switch, task 1's largest drop at only these steps after it, or None if one was not evaluated.

    This is the gap that a sparser evaluation schedule would have reported.
    """
    gaps = []
    for steps_since_switch, drops in drops_after_switches(curves):
        first_task_drops = drops[np.isin(steps_since_switch, steps), 0]
        all_evaluated = len(first_task_drops) == len(steps)
        gaps.append(_float_or_none(first_task_drops.max()) if all_evaluated else None)
    return gaps


def worst_drop_per_switch(curves: Curves) -> list[float | None]:
    """Return, for each switch, the largest drop of any earlier task at any evaluation during the new task."""
    return [_float_or_none(max_ignoring_nan(switch.drops)) for switch in drops_after_switches(curves)]


def worst_drop_per_task(curves: Curves) -> list[float | None]:
    """Return each task's largest drop after any later switch. The last task has None."""
    worst = np.full(curves.accuracy.shape[1], np.nan)
    for earlier_tasks, switch in enumerate(drops_after_switches(curves), start=1):
        worst[:earlier_tasks] = np.fmax(worst[:earlier_tasks], max_ignoring_nan(switch.drops, axis=0))
    return [_float_or_none(drop) for drop in worst]


def transient_drop(curves: Curves) -> float | None:
    """Return the largest amount of a drop that is recovered by the new task's end, over all switches and tasks."""
    recovered_per_switch = []
    for steps_since_switch, drops in drops_after_switches(curves):
        # A single evaluation at the task's end cannot show a recovery, unless the task has only one step.
        if len(steps_since_switch) > 1 or 1 in steps_since_switch:
            positive_drops = drops.clip(min=0)
            recovered = positive_drops - positive_drops[-1]
            recovered_per_switch.append(_float_or_none(max_ignoring_nan(recovered)))
    return _max_or_none(recovered_per_switch)


def flip_rate(was_right: np.ndarray, is_right: np.ndarray) -> float:
    """Return the percentage of examples that were right and are now wrong: the negative flips of Yan et al. (2021)."""
    return 100 * float(np.mean(was_right & ~is_right))


def _could_have_seen_a_drop(steps_since_switch: np.ndarray) -> bool:
    """Return whether a task was evaluated early enough after a switch to rule out a passing drop.

    That takes an evaluation within ten steps, and a later one unless the new task has only one step.
    """
    if len(steps_since_switch) == 0 or steps_since_switch[0] > GAP_WINDOW:
        return False
    return len(steps_since_switch) > 1 or steps_since_switch[0] == 1


def _steps_until_recovered(steps_since_switch: np.ndarray, drops: np.ndarray) -> int | None:
    """Return the first evaluated step after a switch from which on a drop stays within one point.

    The result is 0 if the drop never exceeded a point. It is None if the drop still does at the last evaluation, or if
    the evaluations came too late to tell.
    """
    was_scored = ~np.isnan(drops)
    steps = steps_since_switch[was_scored]
    indices_while_down = np.flatnonzero(drops[was_scored] > RECOVERED_WITHIN)
    if len(indices_while_down) == 0:
        return 0 if _could_have_seen_a_drop(steps) else None
    recovered_index = indices_while_down[-1] + 1
    return int(steps[recovered_index]) if recovered_index < len(steps) else None


def recovery_steps(curves: Curves) -> list[list[int | None]]:
    """Return the updates until a task is back within a point and stays there, indexed by [switch][earlier task].

    0 means that it never dropped that far. None means that it is not back, or that the evaluations cannot tell.
    """
    return [
        [_steps_until_recovered(steps_since_switch, task_drops) for task_drops in drops.T]
        for steps_since_switch, drops in drops_after_switches(curves)
    ]


def _is_down_at_last_evaluation(drops: np.ndarray) -> bool:
    """Return whether the last drop that is not NaN exceeds one point."""
    known_drops = drops[~np.isnan(drops)]
    return len(known_drops) > 0 and bool(known_drops[-1] > RECOVERED_WITHIN)


def not_recovered(curves: Curves) -> list[list[bool]]:
    """Return whether a task is more than a point down when the new task ends, indexed by [switch][earlier task]."""
    return [
        [_is_down_at_last_evaluation(task_drops) for task_drops in switch.drops.T]
        for switch in drops_after_switches(curves)
    ]


def safe_after(curves: Curves) -> list[int | None]:
    """Return, for each switch, the updates until all earlier tasks are back within a point and stay there."""
    return [
        _steps_until_recovered(steps_since_switch, max_ignoring_nan(drops, axis=1))
        for steps_since_switch, drops in drops_after_switches(curves)
    ]


def min_acc(curves: Curves) -> float | None:
    """Return the mean, over all tasks but the last, of a task's lowest accuracy after its training ended."""
    minima = []
    for task_index, end_index in enumerate(curves.task_end_indices[:-1]):
        later_accuracies = curves.accuracy[end_index + 1 :, task_index]
        minima.append(_float_or_none(np.fmin.reduce(later_accuracies, initial=np.nan)))
    return _mean_or_none(minima)


def wc_acc(curves: Curves) -> float | None:
    """Return the worst-case accuracy: the mean of the earlier tasks' lowest accuracies and the last task's final."""
    mean_minimum = min_acc(curves)
    if mean_minimum is None:
        return None
    task_count = curves.accuracy.shape[1]
    last_task_accuracy = curves.accuracy[-1, -1]
    return _float_or_none(last_task_accuracy / task_count + (1 - 1 / task_count) * mean_minimum)


def anytime_acc(curves: Curves) -> float | None:
    """Return the mean accuracy on the tasks seen so far, averaged over training.

    Each scheduled evaluation is weighted by the number of steps since the one before.
    """
    scheduled = curves.without_lows()
    weights = np.diff(scheduled.steps, prepend=0)
    if not weights.any():
        return None
    return _float_or_none(np.average(np.nanmean(scheduled.accuracy, axis=1), weights=weights))


def forgetting(curves: Curves) -> float | None:
    """Return the mean, over all tasks but the last, of a task's best accuracy at any switch minus its final one."""
    accuracy_at_ends = curves.accuracy[curves.task_end_indices]  # (task that ended, task that was scored)
    forgotten = []
    for task_index in range(len(accuracy_at_ends) - 1):
        best = accuracy_at_ends[task_index:-1, task_index].max()
        forgotten.append(_float_or_none(best - accuracy_at_ends[-1, task_index]))
    return _mean_or_none(forgotten)


def avg_inc_acc(curves: Curves) -> float | None:
    """Return the average incremental accuracy: the mean, over task ends, of the mean accuracy on the tasks so far."""
    accuracy_at_ends = curves.accuracy[curves.task_end_indices]
    means = [_float_or_none(row[:count].mean()) for count, row in enumerate(accuracy_at_ends, start=1)]
    return _mean_or_none(means)


def backward_transfer(curves: Curves) -> float | None:
    """Return the mean, over all tasks but the last, of a task's final accuracy minus that at its own end."""
    accuracy_at_ends = curves.accuracy[curves.task_end_indices]
    changes = accuracy_at_ends[-1] - accuracy_at_ends.diagonal()
    return _mean_or_none([_float_or_none(change) for change in changes[:-1]])


def worst_fall(curves: Curves) -> float | None:
    """Return the most that any task is ever below its own earlier peak, regardless of switches."""
    if len(curves.steps) < 2:
        return None
    peaks_so_far = np.fmax.accumulate(curves.accuracy)
    return _float_or_none(max_ignoring_nan(peaks_so_far - curves.accuracy))


def windowed_change(curves: Curves, window: int, rises: bool = False) -> float | None:
    """Return the mean over tasks of a task's largest decrease in accuracy within `window` consecutive evaluations.

    This is the windowed forgetting (WF) of De Lange et al. (2023). With `rises`, it is the largest increase instead,
    which is their windowed plasticity (WP). The result is None unless every step was evaluated.
    """
    if len(curves.steps) < 2 or (np.diff(curves.steps, prepend=0) > 1).any():
        return None
    values = -curves.accuracy if rises else curves.accuracy
    peaks_in_window = values.copy()
    for lag in range(1, window):
        peaks_in_window[lag:] = np.fmax(peaks_in_window[lag:], values[:-lag])
    largest_per_task = np.fmax.reduce(peaks_in_window - values)
    return _mean_or_none([_float_or_none(change) for change in largest_per_task])


def all_metrics(
    curves: Curves, flips_per_switch: Sequence[float | None] = (), final_test_acc: float | None = None
) -> Metrics:
    """Return every metric of a finished run.

    Args:
        curves: The accuracies of one read-out.
        flips_per_switch: The percentage of negative flips after each switch, which needs each example's prediction.
        final_test_acc: The final accuracy on the test split, if the curves are from the validation split.
    """
    gaps = gap_per_task(curves)
    worst_drops = worst_drop_per_switch(curves)
    first_task_gaps = [switch_gaps[0] for switch_gaps in gaps]
    # A switch to a task of 0 steps is followed by no evaluation, and does not count towards the mean gap.
    is_trained = np.diff(curves.task_end_indices) != 0
    trained_gaps = [gap for gap, trained in zip(first_task_gaps, is_trained, strict=True) if trained]
    return {
        "worst_drop": _max_or_none(worst_drops),
        "final_acc": _float_or_none(curves.accuracy[-1].mean()),
        "stability_gap": _mean_or_none(trained_gaps),
        "transient_drop": transient_drop(curves),
        "negative_flips": _max_or_none(flips_per_switch),
        "final_test_acc": final_test_acc,
        "min_acc": min_acc(curves),
        "wc_acc": wc_acc(curves),
        "anytime_acc": anytime_acc(curves),
        "avg_inc_acc": avg_inc_acc(curves),
        "forgetting": forgetting(curves),
        "bwt": backward_transfer(curves),
        "final_acc_per_task": [_float_or_none(value) for value in curves.accuracy[-1]],
        "task_end_acc": [_float_or_none(value) for value in curves.accuracy[curves.task_end_indices].diagonal()],
        "gap_per_switch": first_task_gaps,
        "gap_per_task": gaps,
        "worst_drop_per_switch": worst_drops,
        "worst_drop_per_task": worst_drop_per_task(curves),
        "flips_per_switch": list(flips_per_switch) or [None] * len(worst_drops),
        "recovery_steps": recovery_steps(curves),
        "not_recovered": not_recovered(curves),
        "safe_after": safe_after(curves),
        "worst_fall": worst_fall(curves),
        "wf10": windowed_change(curves, 10),
        "wf100": windowed_change(curves, 100),
        "wp10": windowed_change(curves, 10, rises=True),
        "wp100": windowed_change(curves, 100, rises=True),
    }


def undefined_metrics() -> Metrics:
    """Return the metrics of a run that did not reach its end, which are all None."""
    return cast(Metrics, dict.fromkeys(Metrics.__annotations__))


def has_collapsed(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a network predicts one class for nearly all examples, although their labels vary far more.

    Where one class is rare, a good model also predicts the other nearly always.
    """
    predicted_share = _fraction_of_commonest(predictions)
    label_share = _fraction_of_commonest(labels)
    varies_far_less = 1 - predicted_share <= COLLAPSED_VARIETY * (1 - label_share)
    return predicted_share >= COLLAPSED_SHARE > label_share and varies_far_less


def _fraction_of_commonest(classes: np.ndarray) -> float:
    """Return the fraction of an array of class indices that its most frequent class makes up."""
    return float(np.bincount(classes).max() / len(classes))
