"""A report's tables and sentences on measures other than accuracy, such as the loss, and on a model's replies."""

from collections.abc import Sequence

import pandas as pd

from mindgap.metrics.measures import KL, PERPLEXITY
from mindgap.metrics.statistics import Estimate, mean_and_spread
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.measure_words import MEASURE_HEADINGS, MEASURES_NOTE, measure_numbers, replies_table
from mindgap.report.overview import GROUP_HEADING, identifying_columns
from mindgap.report.page import Table
from mindgap.report.table import ReportTable, describe_spread, estimate_columns, format_significant


def _estimate_measures(group: RunGroup, spread: str = "sd") -> dict[str, dict[str, Estimate]]:
    """Return the mean and spread over seeds of each measure's numbers, as in `result["loss"]["worst_drop"]`."""
    numbers_by_measure: dict[str, list[dict[str, float | None]]] = {}
    for run in group.complete_runs:
        for name, measure in run.summary.get("measures", {}).items():
            numbers_by_measure.setdefault(name, []).append(measure_numbers(measure))

    estimates: dict[str, dict[str, Estimate]] = {}
    for name, numbers_per_run in numbers_by_measure.items():
        estimates[name] = {}
        for key in MEASURE_HEADINGS:
            values = [numbers[key] for numbers in numbers_per_run]
            estimates[name][key] = mean_and_spread([value for value in values if value is not None], spread)
    return estimates


def measures_table(comparison: ComparisonGroup, spread: str) -> ReportTable:
    """Return a table with a row for each run group and measure. The pages show it only for a Watcher's runs."""
    csv_rows = []
    text_rows = []
    for group in comparison.main_groups:
        for name, estimates in _estimate_measures(group, spread).items():
            numbers = estimate_columns(estimates, spread)
            csv_rows.append(identifying_columns(comparison, group) | {"measure": name} | numbers)
            cells = {MEASURE_HEADINGS[key]: _format_measure(value) for key, value in estimates.items()}
            text_rows.append({GROUP_HEADING: group.label, "measure": name} | cells)
    note = f"{MEASURES_NOTE} Each cell is the {describe_spread(spread)} over the seeds whose runs completed."
    text = Table(f"Measures on {comparison.title}", text_rows, note, text_columns=["measure"])
    return ReportTable("measures", pd.DataFrame(csv_rows), text, shown=comparison.is_own_loop)


def _format_measure(value: Estimate) -> str:
    """Return "mean ± spread" with four significant digits, since a measure can have any scale."""
    if value.n > 1:
        return f"{format_significant(value.mean)} ± {format_significant(value.spread)}"
    return format_significant(value.mean)


def describe_first_measures(groups: Sequence[RunGroup]) -> list[str]:
    """Return a sentence for each run group on its first measure other than KL and perplexity, if it has one."""
    sentences = []
    for group in groups:
        estimates_by_measure = _estimate_measures(group)
        names = [name for name in estimates_by_measure if name not in (KL, PERPLEXITY)]
        if names:
            sentences.append(_describe_measure(group.label, names[0], estimates_by_measure[names[0]]))
    return sentences


def _describe_measure(label: str, name: str, estimates: dict[str, Estimate]) -> str:
    """Say how the measure `name` changed on the last task and on the earlier ones, for the run group `label`."""
    means = {key: format_significant(value.mean) for key, value in estimates.items()}
    if estimates["new_before"].n:
        text = f"With {label}, the {name} on the last task goes from {means['new_before']} to {means['new_after']}."
    else:
        text = f"With {label}, the {name} on the last task ends at {means['new_after']}."
    if estimates["worst_drop"].n:
        text += (
            f" On earlier tasks, it gets worse by up to {means['worst_drop']} during training, "
            f"and is worse by {means['final_drop']} at the end."
        )
    return text


def reply_tables(comparison: ComparisonGroup) -> list[Table]:
    """Return a table of a language model's replies for each run group that recorded some, from its first seed."""
    tables = []
    for group in comparison.main_groups:
        prompts = group.runs[0].summary.get("prompts")
        if prompts:
            tables.append(replies_table(prompts, f"Replies before and after training with {group.label}"))
    return tables
