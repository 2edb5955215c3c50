"""Reading the evidence about a finished run's last task from its folder."""

from dataclasses import replace
from typing import Any

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.table import PairedPredictions
from mindgap.deploy.gate.update_history import UpdateHistory
from mindgap.metrics.measures import KL, MeasureRow, measure_curves
from mindgap.store.folder import RunFolder
from mindgap.store.migrations import wrote_predictions
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Shortfall, Summary, has_accuracy
from mindgap.support.errors import UserError


def read_run_evidence(folder: RunFolder, summary: Summary) -> Evidence:
    """Return all that a finished run has recorded about the models before and after its last task."""
    if not _has_update(summary):
        raise UserError(f"{folder.path} did not train on a task after an earlier one, so there is no update to check.")
    history = folder.history() if has_accuracy(summary) else []
    records = verified_predictions(folder, history) if history else []
    if not records and wrote_predictions(summary):
        raise UserError(f"{folder / 'predictions.csv'} is missing. Copy the whole run folder again.")
    measure_rows = folder.measures()
    task_names = summary["task_names"] or [f"#{index + 1}" for index in range(len(summary["steps"]))]
    return Evidence(
        task_names,
        PairedPredictions.from_records(records, summary.get("classes", ())) if records else None,
        UpdateHistory(summary, history, measure_rows),
        measures=_measure_changes(summary, task_names, measure_rows),
        failures=_failures_of_training(summary),
        replies=summary.get("prompts", ()),
        notes=summary.get("notes", ()),
    )


def shortfalls_at_end(folder: RunFolder, summary: Summary) -> dict[str, Any]:
    """Return how far a run's final model is below the best in its chain, as entries for the next update's description.

    Each update carries this on, so a check needs none of the earlier folders.
    """
    history = UpdateHistory(summary, folder.history())
    rows = folder.measures()
    return {
        "below_best": [history.points_below_best(task, history.end_step) for task in sorted(history.totals)],
        "classes_below_best": _class_shortfalls(folder, summary, history),
        "measures_below_best": {
            name: _measure_below_best(summary, rows, name, history.end_step) for name in summary.get("measures", {})
        },
    }


def _class_shortfalls(folder: RunFolder, summary: Summary, history: UpdateHistory) -> dict[str, dict[str, Shortfall]]:
    """Return the classes that end a run below their best accuracy or precision."""
    shortfalls: dict[str, dict[str, Shortfall]] = {"accuracy": {}, "precision": {}}
    records = verified_predictions(folder) if _has_update(summary) else []
    if not records:
        return shortfalls
    evidence = Evidence(summary["task_names"], PairedPredictions.from_records(records, ()), history)
    for drop in map(history.add_earlier_losses, (*evidence.class_drops, *evidence.precision_drops)):
        if drop.value > 0:
            shortfalls[drop.quantity][drop.subject] = Shortfall(
                points=drop.value, turned_wrong=drop.turned_wrong, turned_right=drop.turned_right
            )
    return shortfalls


def _has_update(summary: Summary) -> bool:
    """Return whether the run trained on a last task that followed at least one earlier task."""
    return len(summary["steps"]) > 1 and summary["steps"][-1] > 0


def _measure_changes(summary: Summary, task_names: list[str], rows: list[MeasureRow]) -> list[MeasureChange]:
    """Return each of the run's measures on each task."""
    changes = []
    for name, measure in summary.get("measures", {}).items():
        below_best = _measure_below_best(summary, rows, name, step=sum(summary["steps"][:-1]))
        values_by_task = zip(task_names, measure["before"], measure["final"], strict=False)
        for index, (subject, before, after) in enumerate(values_by_task):
            change = MeasureChange(name, subject, measure["higher_is_better"], before, after, role="new task")
            if index < len(task_names) - 1:
                change = replace(
                    change, role="task", below_best=below_best[index], needs_limit=not has_accuracy(summary)
                )
            changes.append(change)
    return changes


def _measure_below_best(summary: Summary, rows: list[MeasureRow], name: str, step: int) -> list[float]:
    """Return how far each task's measure at `step` is below its best at the ends of tasks, also in earlier updates."""
    below_best = [0.0] * len(summary["steps"])
    if name == KL or not rows:  # KL is a distance from the latest switch, so earlier values cannot be compared with it.
        return below_best
    curves = measure_curves(rows, summary["readout"], name)
    sign = 1 if summary["measures"][name]["higher_is_better"] else -1
    task_ends = np.cumsum(summary["steps"])
    from_earlier_updates = summary.get("measures_below_best", {}).get(name, [])
    for index in range(min(len(below_best), curves.accuracy.shape[1])):
        is_candidate = np.isin(curves.steps, task_ends[index:]) & (curves.steps <= step)
        values = sign * curves.accuracy[is_candidate, index]
        if len(values) == 0 or not np.isfinite(values[-1]):
            continue
        current = values[-1]
        if index < len(from_earlier_updates):
            values[0] += from_earlier_updates[index]
        below_best[index] = float(values[np.isfinite(values)].max() - current)
    return below_best


def _failures_of_training(summary: Summary) -> list[str]:
    """Return a message for each event during training that fails the update whatever the limits are."""
    failures = []
    if summary["status"] == "collapsed":
        failures.append(
            f"The run collapsed at step {summary['collapsed_at']}: it predicted one class for nearly all examples."
        )
    if "stopped" in summary:
        failures.append("The run was stopped early, because a drop exceeded its max_drop.")
    return failures
