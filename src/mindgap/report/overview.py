"""The tables that every report has: each run, each run group, each task, and the runs that went wrong."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mindgap.metrics.drops import recovery_in_words
from mindgap.metrics.glossary import HIGHER_IS_BETTER, TERMS, Term
from mindgap.metrics.statistics import Estimate, mean_and_spread
from mindgap.report.confounds import describe_unequal_averaging
from mindgap.report.groups import ComparisonGroup, RunGroup, format_setting
from mindgap.report.page import EMPTY_CELL, Table
from mindgap.report.paper import paper_table
from mindgap.report.runs import FoundRun
from mindgap.report.table import ReportTable, describe_spread, estimate_columns, format_estimate, format_number
from mindgap.store.summary import origin_of_minima

# The metrics of the main table, in the order of its columns.
METRICS = (*HIGHER_IS_BETTER, "seconds")
GROUP_HEADING = "run group"
SEEDS_HEADING = "seeds"
ALL_RUNS_HEADING = "final accuracy, all runs"

_FAILURE_TERMS = (
    Term("collapsed", "the network predicted one class for nearly all examples, so it had no accuracy to lose"),
    Term("diverged", "a loss or an output became infinite or NaN"),
)
# The accuracy columns of the per-task table, by the names of their CSV columns.
_PER_TASK_TERMS = {
    "worst_drop": TERMS["worst_drop"],
    "task_end_acc": Term("accuracy at task end", "the task's accuracy when training on it ended, in percent"),
    "final_acc": Term("final accuracy", "the task's accuracy at the end of all training, in percent"),
}


def identifying_columns(comparison: ComparisonGroup, group: RunGroup) -> dict[str, Any]:
    """Return the first columns of a CSV row, which say what run group the row is about."""
    # "setting" is the stored name of the column that holds a run group's label.
    columns = {"benchmark": comparison.title, "setting": group.label, "strategy": group.strategy}
    columns |= {key: group.settings[key] for key in ("lr", "omega") if key in group.settings}
    for key, value in group.varied_settings.items():
        columns[key] = format_setting(value) if isinstance(value, list) else value
    columns["readout"] = group.readout
    return columns


def runs_frame(comparisons: list[ComparisonGroup], root: Path) -> pd.DataFrame:
    """Return the contents of `runs.csv`: a row for each run and read-out. Runs are named by their path from `root`."""
    rows = []
    for comparison in comparisons:
        for group in comparison.run_groups:
            for run in group.runs:
                rows.append(identifying_columns(comparison, group) | _run_columns(group, run, root))
    return pd.DataFrame(rows)


def _run_columns(group: RunGroup, run: FoundRun, root: Path) -> dict[str, Any]:
    """Return one run's seed, status and metrics. A metric that is a list gets numbered columns, counting from 1."""
    metrics = group.run_metrics(run)
    columns: dict[str, Any] = {
        "seed": run.summary["seed"],
        "status": run.status,
        "run": run.relative_name(root),
        "minima": origin_of_minima(run.summary),
    }
    columns |= {metric: metrics[metric] for metric in METRICS}
    for metric in ("task_end_acc", "gap_per_switch", "safe_after"):
        for number, value in enumerate(metrics[metric] or [], start=1):
            columns[f"{metric}_{number}"] = value
    return columns


def summary_table(comparison: ComparisonGroup, spread: str, chosen_metrics: Sequence[str] = ()) -> ReportTable:
    """Return the main table: a row for each run group, with each metric's mean and spread over the seeds.

    The CSV file has every metric. The page shows `chosen_metrics`, or else every metric that has a value.
    """
    shown_metrics = chosen_metrics or [metric for metric in METRICS if comparison.has_metric(metric)]
    has_failures = any(group.failure_count for group in comparison.run_groups)
    csv_rows = []
    text_rows = []
    for group in comparison.run_groups:
        estimates = {metric: group.estimate(metric, spread) for metric in METRICS}
        estimates["final_acc_all"] = mean_and_spread(group.final_accuracies_of_all_runs(), spread)
        counts = {"n": len(group.complete_runs)} | _count_failures(group)
        csv_rows.append(identifying_columns(comparison, group) | counts | estimate_columns(estimates, spread))
        text_rows.append(_summary_text_row(group, estimates, shown_metrics, has_failures))

    note = _summary_note(comparison, spread, has_failures)
    definitions = [_summary_term(metric) for metric in shown_metrics]
    text = Table(f"Results on {comparison.title}", text_rows, note, definitions)
    return ReportTable("summary", pd.DataFrame(csv_rows), text, paper=paper_table(comparison, spread, chosen_metrics))


def _count_failures(group: RunGroup) -> dict[str, int]:
    """Return how many of the group's runs collapsed, and how many diverged."""
    return {status: sum(run.status == status for run in group.runs) for status in ("collapsed", "diverged")}


def _summary_text_row(
    group: RunGroup, estimates: dict[str, Estimate], metrics: Sequence[str], with_all_runs_column: bool
) -> dict[str, str]:
    """Return a run group's formatted cells in the main table, by column heading."""
    seed_count = len(group.complete_runs)
    failures = [f"{count} {status}" for status, count in _count_failures(group).items() if count]
    seeds_cell = f"{seed_count} (and {', '.join(failures)})" if failures else str(seed_count)
    row = {GROUP_HEADING: group.label, SEEDS_HEADING: seeds_cell}
    for metric in metrics:
        cell = format_estimate(estimates[metric], seed_count)
        if metric == "stability_gap":
            cell += _format_gap_range(group)
        row[TERMS[metric].name] = cell
        if metric == "final_acc" and with_all_runs_column:
            row[ALL_RUNS_HEADING] = format_estimate(estimates["final_acc_all"], len(group.runs))
    return row


def _format_gap_range(group: RunGroup) -> str:
    """Return " (smallest to largest)" for the group's stability gaps, or an empty string if there is only one.

    The range matters because a mean near 0 can be made of a large rise and a large drop.
    """
    gaps = group.pooled_gaps()
    if len(gaps) < 2:
        return ""
    return f" ({format_number(min(gaps))} to {format_number(max(gaps))})"


def _summary_note(comparison: ComparisonGroup, spread: str, has_failures: bool) -> str:
    """Return the text under the main table that says how to read it."""
    sentences = [
        "A run group is a set of runs that differ only in their seed.",
        f"Each cell is the {describe_spread(spread)} over the seeds whose runs completed.",
        comparison.minima_in_words(),
        *comparison.describe_shared_settings(),
        *describe_unequal_averaging(comparison),
    ]
    if has_failures:
        sentences.append("The column for all runs also counts collapsed runs, and counts diverged runs at chance.")
    if len(comparison.main_groups) < len(comparison.run_groups):
        sentences.append(
            "A name in square brackets marks the same runs, scored with another read-out (way of predicting). "
            "[head] is the live network, the one being trained, and [ema] is a moving average of its weights."
        )
    return " ".join(sentences)


def _summary_term(metric: str) -> Term:
    """Return a metric's definition for the main table, where the stability gap also shows its range."""
    term = TERMS[metric]
    if metric == "stability_gap":
        return Term(term.name, f"{term.meaning}. Its range over all switches and seeds is in parentheses")
    return term


def per_task_table(comparison: ComparisonGroup, spread: str) -> ReportTable:
    """Return a table with a row for each run group and task.

    The page shows what later tasks did to the row's task. The CSV file also has what training on the row's task did to
    the earlier ones, in the columns `gap`, `recovery_steps` and `not_recovered`.
    """
    csv_rows = []
    text_rows = []
    for group in comparison.run_groups:
        if not group.complete_runs:
            continue
        task_names = group.task_names()
        task_count = len(group.run_metrics(group.complete_runs[0])["task_end_acc"])
        for task_index in range(task_count):
            task_name = task_names[task_index] if task_index < len(task_names) else None
            estimates = _task_estimates(group, task_index, spread)

            csv_row = identifying_columns(comparison, group) | {"task": task_index + 1, "task_name": task_name}
            csv_row |= estimate_columns(estimates, spread)
            csv_row["not_recovered"] = group.recovery_times(switch_index=task_index - 1).count(None)
            csv_rows.append(csv_row)
            text_rows.append(_per_task_text_row(group, task_index, task_name, estimates))

    note = (
        f"Each row shows what training on later tasks did to one task, as the {describe_spread(spread)} over seeds. "
        "The recovery column covers every later switch of every seed, and gives the slowest recovery. It counts no "
        "recovery for a task that was already forgotten at the switch."
    )
    definitions = [*_PER_TASK_TERMS.values(), TERMS["recovery_steps"]]
    text = Table(f"Results for each task on {comparison.title}", text_rows, note, definitions, text_columns=["task"])
    return ReportTable("per_task", pd.DataFrame(csv_rows), text)


def _task_estimates(group: RunGroup, task_index: int, spread: str) -> dict[str, Estimate]:
    """Return one task's metrics over the seeds, by the names of their CSV columns. The first task has index 0."""
    all_metrics = [group.run_metrics(run) for run in group.complete_runs]
    switch_index = task_index - 1  # the switch that starts this task, which the first task does not have
    samples = {
        "task_end_acc": [metrics["task_end_acc"][task_index] for metrics in all_metrics],
        "final_acc": [metrics["final_acc_per_task"][task_index] for metrics in all_metrics],
        "worst_drop": [
            metrics["worst_drop_per_task"][task_index] for metrics in all_metrics if metrics["worst_drop_per_task"]
        ],
        "gap": [metrics["gap_per_switch"][switch_index] for metrics in all_metrics] if task_index > 0 else [],
        "recovery_steps": group.recovery_times(switch_index=switch_index),
    }
    return {
        name: mean_and_spread([value for value in values if value is not None], spread)
        for name, values in samples.items()
    }


def _per_task_text_row(
    group: RunGroup, task_index: int, task_name: str | None, estimates: dict[str, Estimate]
) -> dict[str, str]:
    """Return one task's formatted cells in the per-task table, by column heading."""
    task_number = task_index + 1
    row = {GROUP_HEADING: group.label, "task": f"{task_number}: {task_name}" if task_name else str(task_number)}
    for key, term in _PER_TASK_TERMS.items():
        row[term.name] = format_estimate(estimates[key], len(group.complete_runs))
    recovery_times = group.recovery_times(task_index)
    row[TERMS["recovery_steps"].name] = recovery_in_words(recovery_times) if recovery_times else EMPTY_CELL
    return row


def problems_table(runs: list[FoundRun], root: Path) -> ReportTable:
    """Return a table of the runs that did not complete, named by their path from `root`, with the reason for each."""
    failed_runs = [run for run in runs if run.status != "complete"]
    rows = [{"run": run.relative_name(root), "status": run.status, "detail": run.detail} for run in failed_runs]
    statuses = {run.status for run in failed_runs}
    definitions = [term for term in _FAILURE_TERMS if term.name in statuses]
    note = "These runs are left out of the accuracy drops, the statistical tests and the rankings."
    text = Table("Runs that did not complete", rows, note, definitions, text_columns=["status", "detail"])
    return ReportTable("problems", pd.DataFrame(rows), text)
