"""The five tables of the LPR thesis (Hage 2025), and a sixth on what its sparse evaluation misses.

The thesis compares a baseline, `joint`, with Layerwise Proximal Replay (LPR) over a grid of the learning rate η and
LPR's strength ω.
"""

import math
from collections import defaultdict

import pandas as pd

from mindgap.metrics.accuracy import gap_seen_at
from mindgap.metrics.glossary import look_up_terms
from mindgap.metrics.statistics import mean_and_spread
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.overview import GROUP_HEADING, identifying_columns
from mindgap.report.page import Table
from mindgap.report.papers.layout import Cell, append_published, build_table, estimate_metric
from mindgap.report.papers.published import follows_thesis_protocol, published_value
from mindgap.report.significance import closest_baseline, welch_test_against
from mindgap.report.table import (
    ReportTable,
    describe_spread,
    estimate_columns,
    format_estimate,
    format_number,
    format_p_value,
)

_SPARSE_EVALUATION_STEPS = (1, 5, 10)  # the steps after a switch at which the thesis's code evaluates LPR
_TABLE_3_LEARNING_RATE = 0.1


def thesis_tables(comparison: ComparisonGroup, spread: str) -> list[ReportTable]:
    """Return the thesis's tables for these runs, or none if no run group follows the thesis's protocol.

    Tables 1 to 5 need both `joint` and a strategy with an ω. The table on sparse evaluation needs `lpr_released`, which
    is the strategy that reproduces the thesis's code.
    """
    groups = comparison.main_groups
    if not any(follows_thesis_protocol(comparison, group) for group in groups):
        return []

    baselines = [group for group in groups if group.strategy == "joint" and group.has_numeric_settings("lr")]
    # `steady` has an ω too, but with another meaning.
    lpr_groups = [
        group
        for group in groups
        if group.has_numeric_settings("lr", "omega") and group.strategy not in ("joint", "steady")
    ]
    tables = []
    if baselines and lpr_groups:
        tables += _numbered_tables(comparison, baselines, lpr_groups, spread)
    if any(group.strategy == "lpr_released" for group in groups):
        tables.append(_sparse_evaluation_table(comparison, spread))
    return tables


def _numbered_tables(
    comparison: ComparisonGroup, baselines: list[RunGroup], lpr_groups: list[RunGroup], spread: str
) -> list[ReportTable]:
    """Return the thesis's Tables 1 to 5."""
    all_groups = baselines + lpr_groups
    baseline_gaps = _cells_by_learning_rate(comparison, baselines, "stability_gap")
    final_accuracies = _cells_by_learning_rate(comparison, all_groups, "final_acc")
    gaps = _cells_by_learning_rate(comparison, all_groups, "stability_gap")
    return [
        build_table("thesis_1", "Thesis, Table 1: the baseline's stability gap", baseline_gaps, spread),
        _best_omega_table(comparison, baselines, lpr_groups, spread),
        _task_end_accuracy_table(comparison, all_groups, spread),
        build_table("thesis_4", "Thesis, Table 4: final accuracy", final_accuracies, spread),
        build_table("thesis_5", "Thesis, Table 5: the stability gap", gaps, spread),
    ]


def _cells_by_learning_rate(comparison: ComparisonGroup, groups: list[RunGroup], metric: str) -> list[Cell]:
    """Return a cell for each run group, in a table that has a column for each learning rate."""
    return [
        Cell(_label_without_learning_rate(group), f"η = {group.settings['lr']}", comparison, group, metric)
        for group in sorted(groups, key=lambda group: group.settings["lr"])
    ]


def _label_without_learning_rate(group: RunGroup) -> str:
    """Return a row label, such as "lpr omega=0.01", for a table whose columns or title give the learning rate."""
    if group.custom_label:
        return group.custom_label
    return group.name_with({key: value for key, value in group.shown_settings.items() if key != "lr"})


def _task_end_accuracy_table(comparison: ComparisonGroup, groups: list[RunGroup], spread: str) -> ReportTable:
    """Return Table 3: each task's accuracy when training on it ended, at the learning rate nearest the thesis's."""

    def log_distance(learning_rate: float) -> float:
        return abs(math.log(learning_rate / _TABLE_3_LEARNING_RATE)) if learning_rate > 0 else math.inf

    learning_rate = min((group.settings["lr"] for group in groups), key=log_distance)
    task_count = len(comparison.protocol["steps"])
    cells = []
    for group in groups:
        if group.settings["lr"] == learning_rate:
            row_label = _label_without_learning_rate(group)
            for task in range(1, task_count + 1):
                cells.append(Cell(row_label, f"task {task}", comparison, group, f"task_end_acc_{task}"))
    title = f"Thesis, Table 3: each task's accuracy when training on it ended, at η = {learning_rate}"
    return build_table("thesis_3", title, cells, spread)


def _best_omega_table(
    comparison: ComparisonGroup, baselines: list[RunGroup], lpr_groups: list[RunGroup], spread: str
) -> ReportTable:
    """Return Table 2: for each strategy and learning rate, the ω with the smallest gap, and how much it saves."""
    rivals_by_row = defaultdict(list)
    for group in lpr_groups:
        if group.has_metric("stability_gap"):
            rivals_by_row[group.strategy_name, closest_baseline(group, baselines), group.settings["lr"]].append(group)

    csv_rows = []
    text_rows = []
    for (strategy, baseline, learning_rate), rivals in rivals_by_row.items():
        best = _choose_smallest_gap(rivals)
        gap = estimate_metric(best, "stability_gap", spread)
        published = published_value(comparison, best, "stability_gap")
        reduction = math.nan
        p_value = math.nan
        # The gap depends on η, and the table does not name its baseline, so only one at the same η will do.
        if baseline.settings["lr"] == learning_rate:
            reduction = estimate_metric(baseline, "stability_gap", spread).mean - gap.mean
            p_value = welch_test_against(best, baseline, "stability_gap")

        numbers = {"mean": gap.mean, spread: gap.spread, "n": gap.n, "reduction": reduction, "p_welch": p_value}
        csv_rows.append(identifying_columns(comparison, best) | numbers | {"published": published})
        text_row = {
            "strategy": strategy,
            "η": str(learning_rate),
            "best ω": str(best.settings["omega"]),
            "gap": append_published(format_estimate(gap), published),
            "reduction": format_number(reduction),
            "p-value": "worse" if reduction < 0 else format_p_value(p_value),
        }
        text_rows.append(text_row)

    note = (
        f"The runs are on {comparison.title}. η is the learning rate, and ω is the strength of LPR. The gap is the "
        f"{describe_spread(spread)} over n gaps (one for each switch of each seed), in percentage points. Published "
        "values for the same ω are in square brackets. The reduction is from the gap of joint at the same η. The "
        "p-value is from a one-tailed Welch's test."
    )
    text = Table("Thesis, Table 2: the best ω", text_rows, note, look_up_terms("stability_gap"))
    return ReportTable("thesis_2", pd.DataFrame(csv_rows), text)


def _choose_smallest_gap(groups: list[RunGroup]) -> RunGroup:
    """Return the run group with the smallest stability gap, among those with the smallest share of failed runs."""

    def rank(group: RunGroup) -> tuple[float, float]:
        complete_share = len(group.complete_runs) / len(group.runs)
        return -complete_share, group.mean("stability_gap")

    return min(groups, key=rank)


def _sparse_evaluation_table(comparison: ComparisonGroup, spread: str) -> ReportTable:
    """Return each run group's gap from all ten steps after a switch, beside its gap from only steps 1, 5 and 10."""
    csv_rows = []
    text_rows = []
    for group in comparison.main_groups:
        histories = group.curves()
        # If a history is missing, the two gaps would come from different runs.
        if not group.has_metric("stability_gap") or len(histories) < len(group.complete_runs):
            continue
        sparse_gaps = [gap for curves in histories for gap in gap_seen_at(curves, _SPARSE_EVALUATION_STEPS)]
        sparse = mean_and_spread([gap for gap in sparse_gaps if gap is not None], spread)
        full = mean_and_spread(group.pooled_gaps(), spread)
        missed = full.mean - sparse.mean
        published = published_value(comparison, group, "stability_gap")

        numbers = estimate_columns({"gap": full, "sparse_gap": sparse}, spread)
        csv_rows.append(identifying_columns(comparison, group) | numbers | {"hidden": missed, "published": published})
        text_row = {
            GROUP_HEADING: group.label,
            "gap over all ten steps": format_estimate(full),
            "gap at steps 1, 5 and 10": format_estimate(sparse),
            "difference": format_number(missed),
            "published": format_number(published),
        }
        text_rows.append(text_row)

    note = (
        f"The runs are on {comparison.title}. Both gaps come from the same runs, as the {describe_spread(spread)} over "
        "n gaps, in percentage points. The thesis evaluated LPR only at steps 1, 5 and 10 after a switch, and its "
        "baseline at all ten."
    )
    text = Table("The stability gap under sparse evaluation", text_rows, note, look_up_terms("stability_gap"))
    return ReportTable("thesis_sparse", pd.DataFrame(csv_rows), text)
