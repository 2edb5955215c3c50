"""The main table in a form that is ready for the user's paper: it has few columns and a short caption."""

from collections.abc import Sequence

from mindgap.metrics.glossary import TERMS
from mindgap.report.confounds import describe_unequal_averaging
from mindgap.report.groups import ComparisonGroup
from mindgap.report.page import Table
from mindgap.report.table import describe_spread, format_estimate

_DEFAULT_METRICS = ("final_acc", "worst_drop", "min_acc", "wc_acc", "anytime_acc")


def paper_table(comparison: ComparisonGroup, spread: str, columns: Sequence[str]) -> Table:
    """Return the main table for `summary.tex`, with a row for each run group.

    Args:
        comparison: The run groups to show.
        spread: "sd" for the standard deviation over seeds, or "sem" for the standard error.
        columns: The metrics to show. If it is empty, the table has those default metrics that have a value.
    """
    metrics = columns or [metric for metric in _DEFAULT_METRICS if comparison.has_metric(metric)]
    seed_count = max(len(group.complete_runs) for group in comparison.run_groups)
    rows = []
    for group in comparison.run_groups:
        row = {"Method": group.label_with_failures}
        for metric in metrics:
            row[_column_heading(metric)] = format_estimate(group.estimate(metric, spread), seed_count)
        rows.append(row)

    if seed_count > 1:
        note = f"Each cell is the {describe_spread(spread)} over {seed_count} seeds."
    else:
        note = "The results are from one seed."
    sentences = [note, comparison.minima_in_words()]
    sentences += comparison.describe_shared_settings() + describe_unequal_averaging(comparison)
    definitions = [TERMS[metric] for metric in metrics]
    return Table(f"Results on {comparison.title}", rows, " ".join(sentences), definitions)


def _column_heading(metric: str) -> str:
    """Return a metric's name with a capital first letter, unless it has capitals already, as "min-ACC" does."""
    name = TERMS[metric].name
    return name.capitalize() if name.islower() else name
