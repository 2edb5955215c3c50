"""How the accuracy drop develops after each switch between tasks, in the form that figures and tables show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mindgap.metrics.accuracy import RECOVERED_WITHIN, Metrics, drops_after_switches, max_ignoring_nan
from mindgap.metrics.history import Curves

# A task with less than this fraction of the accuracy that it had when it was learned counts as forgotten.
_FORGOTTEN_BELOW = 0.5


class DropCurve(NamedTuple):
    """An accuracy drop over the steps after a switch.

    Attributes:
        steps_since_switch: The updates since the switch, starting at 0, for each scheduled evaluation.
        drop: The points below the accuracy at the switch, for each of those evaluations.
        lowest_point: The updates since the switch and the drop at the deepest point, if the search for minima found
            that point between the scheduled evaluations. Otherwise None.
    """

    steps_since_switch: np.ndarray
    drop: np.ndarray
    lowest_point: tuple[int, float] | None = None

    @property
    def depth(self) -> float:
        """The largest drop, whether it was seen at a scheduled evaluation or found by the search."""
        return self.lowest_point[1] if self.lowest_point else float(self.drop.max())


def _build_drop_curve(curves: Curves, switch: int, steps_since_switch: np.ndarray, drops: np.ndarray) -> DropCurve:
    """Separate the drops after a switch into the scheduled evaluations and the deepest point that the search found.

    `switch` counts from 1. `drops` has one value for each evaluation, and some of them may be NaN.
    """
    switch_step = curves.steps[curves.task_end_indices[switch - 1]]
    is_from_search = np.isin(steps_since_switch + switch_step, curves.lows)
    is_scheduled = ~np.isnan(drops) & ~is_from_search

    lowest_point = None
    deepest_index = np.nanargmax(drops)
    if is_from_search[deepest_index] and drops[deepest_index] > 0:
        lowest_point = (int(steps_since_switch[deepest_index]), float(drops[deepest_index]))
    return DropCurve(np.append(0, steps_since_switch[is_scheduled]), np.append(0, drops[is_scheduled]), lowest_point)


def drop_curves_by_switch(curves: Curves) -> dict[int, DropCurve]:
    """Return a curve for each switch, which follows whichever earlier task has dropped furthest at each step.

    The keys are the numbers of the new tasks, counted from 1. A new task of 0 steps has no curve.
    """
    curve_by_new_task = {}
    for switch, (steps_since_switch, drops) in enumerate(drops_after_switches(curves), start=1):
        largest_drops = max_ignoring_nan(drops, axis=1)
        if not np.isnan(largest_drops).all():
            curve_by_new_task[switch + 1] = _build_drop_curve(curves, switch, steps_since_switch, largest_drops)
    return curve_by_new_task


def drop_curves_by_task(curves: Curves) -> dict[int, DropCurve]:
    """Return each earlier task's drop curve after the switch that hurt it most. The keys count tasks from 1."""
    curve_by_task: dict[int, DropCurve] = {}
    for switch, (steps_since_switch, drops) in enumerate(drops_after_switches(curves), start=1):
        for task, task_drops in enumerate(drops.T, start=1):
            if np.isnan(task_drops).all():
                continue
            if task not in curve_by_task or np.nanmax(task_drops) > curve_by_task[task].depth:
                curve_by_task[task] = _build_drop_curve(curves, switch, steps_since_switch, task_drops)
    return curve_by_task


def align_drop_curves(drop_curves: Sequence[DropCurve]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate several drop curves linearly onto the same steps.

    Returns:
        Every step at which any curve was evaluated, and the drops there with the shape (curves, steps). A curve is NaN
        after its last evaluation.
    """
    steps = np.unique(np.concatenate([curve.steps_since_switch for curve in drop_curves]))
    drops = np.array([np.interp(steps, curve.steps_since_switch, curve.drop, right=np.nan) for curve in drop_curves])
    return steps, drops


def worst_drop_curve(curves: Curves) -> DropCurve | None:
    """Return the largest drop over all switches at each step after a switch, or None if there was no switch.

    If any task dropped at all, the curve's depth equals the metric `worst_drop`. Switches can be evaluated at different
    steps. A step is left out if the largest drop there is not measured, but only interpolated.
    """
    switch_curves = list(drop_curves_by_switch(curves).values())
    if not switch_curves:
        return None
    steps, drops = align_drop_curves(switch_curves)
    deepest_curve = max(switch_curves, key=lambda curve: curve.depth)
    largest_drops = np.nanmax(drops, axis=0)
    was_evaluated = np.array([np.isin(steps, curve.steps_since_switch) for curve in switch_curves])
    is_measured = (was_evaluated & (drops == largest_drops)).any(axis=0)
    return DropCurve(steps[is_measured], largest_drops[is_measured], deepest_curve.lowest_point)


def list_recovery_times(
    metrics: Metrics, task: int | None = None, switch: int | None = None, curves: Curves | None = None
) -> list[int | None]:
    """List the steps that earlier tasks needed to recover after switches, with None where one did not recover.

    A case in which the evaluations were too sparse to tell is left out. So is the "recovery" of a task that was already
    forgotten at the switch: the metric `recovery_steps` is 0 for a task that stays at 0%, which is no success.

    Args:
        metrics: The metrics of one run.
        task: If given, list only this task's recoveries. It counts from 0.
        switch: If given, list only the recoveries after this switch. It counts from 0.
        curves: The run's accuracies. Without them, a forgotten task is recognised only from its first and its final
            accuracy.
    """
    cases: list[int | None] = []
    for switch_index, steps_per_task in enumerate(metrics["recovery_steps"] or []):
        for task_index, steps in enumerate(steps_per_task):
            is_wanted = switch in (None, switch_index) and task in (None, task_index)
            if not is_wanted:
                continue
            if steps is None:
                if _did_not_recover(metrics, switch_index, task_index):
                    cases.append(None)
            elif not _was_forgotten(metrics, curves, switch_index, task_index):
                cases.append(steps)
    return cases


def _was_forgotten(metrics: Metrics, curves: Curves | None, switch: int, task: int) -> bool:
    """Return whether a task had lost most of its accuracy before a switch, or had too little to drop by a point."""
    when_learned = (metrics["task_end_acc"] or [])[task]
    at_switch = _accuracy_at_switch(metrics, curves, switch, task)
    if at_switch is None:
        return False
    return at_switch <= RECOVERED_WITHIN or at_switch < _FORGOTTEN_BELOW * (when_learned or 0)


def _accuracy_at_switch(metrics: Metrics, curves: Curves | None, switch: int, task: int) -> float | None:
    """Return a task's accuracy at a switch, or an estimate of it if there are no curves. None if it is unknown."""
    if curves is not None:
        return float(curves.accuracy[curves.task_end_indices[switch], task])
    if switch == task:
        return (metrics["task_end_acc"] or [])[task]
    # A task that ends every later task within a point of where it began cannot have been far above its final accuracy.
    stays_down_later = any(flags[task] for flags in (metrics["not_recovered"] or [])[switch:])
    return None if stays_down_later else (metrics["final_acc_per_task"] or [])[task]


def _did_not_recover(metrics: Metrics, switch: int, task: int) -> bool:
    """Return whether a task without a recovery time stayed down, rather than being evaluated too rarely to tell."""
    if metrics["not_recovered"]:
        return metrics["not_recovered"][switch][task]
    # An old run whose history is gone lacks that metric, so the size of the drop has to decide.
    worst_drops = metrics["worst_drop_per_switch"] or []
    return (worst_drops[switch] or 0) > RECOVERED_WITHIN


def recovery_in_words(cases: Sequence[int | None]) -> str:
    """Summarise recovery times for a table cell. Each case is a number of steps, or None if the task stayed down.

    Failures to recover are reported in place of any time, because a summary of the other cases would hide them.
    """
    if not cases:
        return "-"
    recovery_times = [steps for steps in cases if steps is not None]
    failures = len(cases) - len(recovery_times)
    if failures and len(cases) == 1:
        return "did not recover"
    if failures:
        return f"did not recover after {failures} of {len(cases)} switches"

    slowest = max(recovery_times)
    if slowest == 0:
        return "stayed within 1 point"
    return "within 1 step" if slowest == 1 else f"within {slowest} steps"


def missed_minimum_warning(curves: Curves, setting: str = "eval.dense") -> str | None:
    """Return a warning if the evaluation schedule has probably missed the bottom of a drop, and otherwise None.

    The sign of that is a drop that is deepest at the last of the step-by-step evaluations after a switch. `setting` is
    the name under which the user can ask for more of those.
    """
    for new_task, (steps_since_switch, drops) in enumerate(drops_after_switches(curves), start=2):
        evaluation_count = len(steps_since_switch)
        dense_steps = int((steps_since_switch == np.arange(1, evaluation_count + 1)).sum())
        if not 0 < dense_steps < evaluation_count:
            continue
        largest_drops = np.nan_to_num(drops, nan=-np.inf).max(axis=1)
        if largest_drops.argmax() == dense_steps - 1 and largest_drops.max() > RECOVERED_WITHIN:
            steps_to_next = steps_since_switch[dense_steps] - dense_steps
            return (
                f"The drop may be deeper than reported. During task {new_task}, accuracy was still going down at step "
                f"{dense_steps}, and the next evaluation is {steps_to_next} steps later. Raise {setting}."
            )
    return None
