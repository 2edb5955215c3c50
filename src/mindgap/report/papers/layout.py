"""Lay out results in the rows and columns of a paper's table, with the published values in brackets."""

from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd

from mindgap.metrics.glossary import look_up_terms
from mindgap.metrics.statistics import Estimate, mean_and_spread
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.overview import GROUP_HEADING, identifying_columns
from mindgap.report.page import Table
from mindgap.report.papers.published import published_value
from mindgap.report.table import ReportTable, describe_spread, format_estimate, format_number

_TASK_END_PREFIX = "task_end_acc_"


class Cell(NamedTuple):
    """One cell of a paper's table: where it goes, and which run group's metric it holds."""

    row_label: str
    column_heading: str
    comparison: ComparisonGroup
    group: RunGroup
    metric: str  # a metric's key, or a name such as "task_end_acc_2" for the second task's accuracy at its end


def build_table(name: str, title: str, cells: list[Cell], spread: str) -> ReportTable:
    """Return a paper's table. The page arranges the cells in a grid, and the CSV file `name` has a row for each."""
    estimates = [estimate_metric(cell.group, cell.metric, spread) for cell in cells]
    sample_size = max(value.n for value in estimates)
    csv_rows = []
    text_rows: dict[str, dict[str, str]] = defaultdict(dict)
    for cell, value in zip(cells, estimates, strict=True):
        numbers: dict[str, Any] = {"metric": cell.metric, "mean": value.mean, spread: value.spread, "n": value.n}
        text = format_estimate(value, sample_size)
        if cell.metric == "final_acc" and cell.group.failure_count:
            all_runs = mean_and_spread(cell.group.final_accuracies_of_all_runs(), spread)
            numbers |= {"mean_all": all_runs.mean, f"{spread}_all": all_runs.spread, "n_all": all_runs.n}
            text += f"; all runs {format_estimate(all_runs)}"
        published = published_value(cell.comparison, cell.group, cell.metric)
        csv_rows.append(identifying_columns(cell.comparison, cell.group) | numbers | {"published": published})
        text_rows[cell.row_label][GROUP_HEADING] = cell.row_label
        text_rows[cell.row_label][cell.column_heading] = append_published(text, published)

    frame = pd.DataFrame(csv_rows)
    metric = cells[0].metric
    definitions = look_up_terms("task_end_acc" if metric.startswith(_TASK_END_PREFIX) else metric)
    note = _table_note(cells, frame, spread, sample_size)
    return ReportTable(name, frame, Table(title, list(text_rows.values()), note, definitions))


def _table_note(cells: list[Cell], frame: pd.DataFrame, spread: str, sample_size: int) -> str:
    """Return the text under a paper's table that says how to read its cells."""
    sentences = []
    if len({cell.comparison for cell in cells}) == 1:
        sentences.append(f"The runs are on {cells[0].comparison.title}.")
    if cells[0].metric == "stability_gap":
        samples = f"n = {sample_size} gaps (one for each switch of each seed), in percentage points"
    else:
        samples = f"n = {sample_size} seeds, in percent"
    sentences.append(f"Each cell is the {describe_spread(spread)} over {samples}.")
    if "n_all" in frame:
        sentences.append("“All runs” also counts collapsed runs, and counts diverged runs at chance.")
    if frame["published"].notna().any():
        sentences.append("Published values are in square brackets.")
        ncm_groups = [cell.group for cell in cells if cell.group.readout == "ncm"]
        if any(group.settings.get("readouts.ncm.normalize") for group in ncm_groups):
            sentences.append("These runs of `ncm` normalise their features, and the published ones do not.")
    else:
        sentences.append("No value was published for these settings.")
    return " ".join(sentences)


def estimate_metric(group: RunGroup, metric: str, spread: str) -> Estimate:
    """Return a metric's mean and spread as the papers compute them: over seeds, and for the gap also over switches."""
    if metric.startswith(_TASK_END_PREFIX):
        task_index = int(metric.removeprefix(_TASK_END_PREFIX)) - 1
        return mean_and_spread(
            [group.run_metrics(run)["task_end_acc"][task_index] for run in group.complete_runs], spread
        )
    if metric == "stability_gap":
        return mean_and_spread(group.pooled_gaps(), spread)
    return group.estimate(metric, spread)


def append_published(text: str, published: float | None) -> str:
    """Return a cell's text, followed by the published value in square brackets if there is one."""
    return text if published is None else f"{text} [{format_number(published)}]"
