"""The two tables of the Adaptive Angular Replay (AAR) paper: worst-case accuracy and final accuracy."""

from mindgap.report.groups import ComparisonGroup
from mindgap.report.papers.layout import Cell, build_table
from mindgap.report.papers.published import AAR_STRATEGIES, follows_aar_protocol
from mindgap.report.table import ReportTable


def aar_tables(comparisons: list[ComparisonGroup], spread: str) -> list[ReportTable]:
    """Return the paper's tables, with a column for each comparison group that repeats one of its experiments.

    There are no tables if no comparison group does.
    """
    experiments = [comparison for comparison in comparisons if _repeats_an_experiment(comparison)]
    if not experiments:
        return []
    return [
        build_table("aar_1", "AAR paper, Table 1: worst-case accuracy", _list_cells(experiments, "wc_acc"), spread),
        build_table("aar_2", "AAR paper, Table 2: final accuracy", _list_cells(experiments, "final_acc"), spread),
    ]


def _repeats_an_experiment(comparison: ComparisonGroup) -> bool:
    """Return whether the runs have two or more of the paper's strategies, at least one of them on its protocol."""
    groups = comparison.main_groups
    paper_strategies = {group.strategy for group in groups if group.strategy in AAR_STRATEGIES}
    return len(paper_strategies) > 1 and any(follows_aar_protocol(comparison, group) for group in groups)


def _list_cells(comparisons: list[ComparisonGroup], metric: str) -> list[Cell]:
    """Return a cell for each run group of one of the paper's strategies, in the paper's order of strategies."""
    cells = []
    for strategy in AAR_STRATEGIES:
        for comparison in comparisons:
            for group in comparison.main_groups:
                if group.strategy == strategy:
                    cells.append(Cell(group.label, comparison.title, comparison, group, metric))
    return cells
