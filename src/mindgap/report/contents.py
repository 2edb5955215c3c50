"""Collect a report's tables, notes and verdicts, before anything is written to a file."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mindgap.report.benchmarks import benchmarks_table
from mindgap.report.chains import Chain, ancestor_ids, find_chains
from mindgap.report.confounds import describe_confounds, describe_late_class_means
from mindgap.report.grouping import group_runs
from mindgap.report.groups import ComparisonGroup
from mindgap.report.labels import apply_custom_names
from mindgap.report.measures import measures_table
from mindgap.report.overview import METRICS, per_task_table, problems_table, runs_frame, summary_table
from mindgap.report.page import Verdict
from mindgap.report.papers.aar import aar_tables
from mindgap.report.papers.thesis import thesis_tables
from mindgap.report.runs import FoundRun, find_runs
from mindgap.report.significance import find_baselines, tests_table
from mindgap.report.table import ReportTable
from mindgap.report.timeline import ChainTimeline
from mindgap.report.timeline_text import judge_timeline, timeline_tables
from mindgap.report.tuning import describe_unequal_tuning, tuning_table
from mindgap.report.verdict import judge_comparison
from mindgap.store.summary import has_accuracy
from mindgap.support.console import count_of, format_list
from mindgap.support.errors import UserError

# Anything that gets its own verdict, tables and figures in a report.
Subject = ComparisonGroup | ChainTimeline

_MISSING_HISTORY_NOTE = "history.csv is missing, so the figures have no curves for this. Copy the file again."


class Report:
    """Everything that a report says about some runs, apart from its figures.

    Args:
        paths: Folders that hold runs, and CSV files of accuracies.
        baseline: The strategy or the label of the run group that the others are tested against. None picks one.
        spread: "sd" for the standard deviation over seeds, or "sem" for the standard error of the mean.
        switches: For CSV files, the last step of every task except the last one.
        columns: The metrics that the main table shows. If it is empty, the table shows all that have a value.
        names: New names for strategies or run groups, by their old names.
        paper_names: Whether to write names as papers do, such as "ER-ACE (η = 0.1)" for "ace lr=0.1".

    Attributes:
        comparison_groups: The runs, sorted into groups that can be compared.
        timelines: One timeline for each chain of updates. Their runs are in no comparison group.
        headline: A sentence that counts the runs by status.
        notes: Remarks for the reader, such as why some runs are reported separately.
        lacks_baseline: Whether `baseline` was given and no run matches it. The last note then says so.
        runs: The contents of `runs.csv`.
        tables: All other tables that have rows, in the order of the page.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        baseline: str | None = None,
        spread: str = "sd",
        switches: Sequence[int] | None = None,
        columns: Sequence[str] = (),
        names: Mapping[str, str] = {},
        paper_names: bool = False,
    ) -> None:
        _check_options(columns, spread)
        self.columns = list(dict.fromkeys(columns))
        self.baseline = baseline

        runs = find_runs(paths, switches)
        root = Path(os.path.commonpath([run.path.parent for run in runs]))
        self.headline = _count_runs_by_status(runs)

        chains = find_chains(runs)
        self.timelines = [ChainTimeline(chain, root) for chain in chains]
        chain_by_run = _runs_shown_only_in_timelines(chains)
        timeline_ids = {run.summary["id"] for run in chain_by_run}  # by id, to catch copies of their folders too
        other_runs = [run for run in runs if run.summary.get("id") not in timeline_ids]
        self.comparison_groups, grouping_notes = group_runs(other_runs)
        apply_custom_names(self.comparison_groups, names, paper_names)

        self.lacks_baseline = bool(baseline) and not any(
            find_baselines(comparison, baseline) for comparison in self.comparison_groups
        )
        self.notes = [*grouping_notes, *self._collect_notes(runs, root)]

        # runs.csv lists the updates too, each as a group of its own.
        update_groups = [_as_comparison_group(run, chain.title) for run, chain in chain_by_run.items()]
        self.runs = runs_frame([*self.comparison_groups, *update_groups], root)
        self.tables = [table for table in self._build_tables(runs, root, spread) if len(table.frame)]

    def _collect_notes(self, runs: list[FoundRun], root: Path) -> Iterator[str]:
        """Yield the notes on empty columns, hidden differences, single runs, timelines and a missing baseline."""
        for metric in self.columns:
            if not any(group.has_accuracy and group.has_metric(metric) for group in self.comparison_groups):
                yield _describe_empty_column(metric)
        for comparison in self.comparison_groups:
            yield from describe_confounds(comparison)
            yield from describe_unequal_tuning(comparison)
        yield from describe_late_class_means(self.comparison_groups)
        yield from _merge_run_notes(runs, root)
        for timeline in self.timelines:
            yield from timeline.notes
        if self.lacks_baseline:
            strategies = {group.strategy for comparison in self.comparison_groups for group in comparison.main_groups}
            yield (
                f"No run matches the baseline {self.baseline}, so there are no statistical tests. "
                f"The strategies found are: {', '.join(sorted(strategies)) or 'none'}."
            )

    def _build_tables(self, runs: list[FoundRun], root: Path, spread: str) -> Iterator[ReportTable]:
        """Yield the tables in the order of the page, including any that turn out to have no rows."""
        yield benchmarks_table(self.comparison_groups, spread, self.columns)
        yield tuning_table(self.comparison_groups)
        for timeline in self.timelines:
            yield from self._with_file_names(timeline, timeline_tables(timeline))
        for comparison in self.comparison_groups:
            tables = []
            if comparison.has_accuracy:
                tables.append(summary_table(comparison, spread, self.columns))
                tables.append(tests_table(comparison, self.baseline))
                tables.append(per_task_table(comparison, spread))
            tables.append(measures_table(comparison, spread))
            yield from self._with_file_names(comparison, tables)
        yield problems_table(runs, root)
        for comparison in self.comparison_groups:
            yield from self._with_file_names(comparison, thesis_tables(comparison, spread))
        yield from aar_tables(self.comparison_groups, spread)

    def _with_file_names(self, subject: Subject, tables: list[ReportTable]) -> list[ReportTable]:
        """Return the tables under names that do not clash with those of another subject."""
        return [replace(table, name=self.file_name(subject, table.name)) for table in tables]

    def file_name(self, subject: Subject, name: str) -> str:
        """Return the file name, without an extension, for one of a subject's tables or figures.

        If the report has several timelines or several comparison groups, the name gets a numbered prefix.
        """
        if isinstance(subject, ChainTimeline):
            return f"{self.timelines.index(subject) + 1}_{name}" if len(self.timelines) > 1 else name
        if len(self.comparison_groups) > 1:
            name = f"{self.comparison_groups.index(subject) + 1}_{subject.protocol['benchmark']}_{name}"
        return re.sub(r"[^\w-]", "_", name)

    def verdicts(self) -> dict[Subject, Verdict]:
        """Return the verdicts in the order of the page: timelines, then comparison groups with the most runs first."""

        def complete_run_count(comparison: ComparisonGroup) -> int:
            return sum(len(group.complete_runs) for group in comparison.main_groups)

        verdicts: dict[Subject, Verdict] = {timeline: judge_timeline(timeline) for timeline in self.timelines}
        for comparison in sorted(self.comparison_groups, key=complete_run_count, reverse=True):
            verdicts[comparison] = judge_comparison(comparison, self.baseline)
        return verdicts

    def frames(self) -> dict[str, pd.DataFrame]:
        """Return every table's numbers, by the name of its CSV file without the extension."""
        return {"runs": self.runs} | {table.name: table.frame for table in self.tables}


def _check_options(columns: Sequence[str], spread: str) -> None:
    """Raise if a column is not a known metric, or if `spread` is neither "sd" nor "sem"."""
    for column in columns:
        if column not in METRICS:
            raise UserError(f"--columns {column}: there is no such metric. Choose from {', '.join(METRICS)}.")
    if spread not in ("sd", "sem"):
        raise UserError(f"spread={spread}: choose sd (standard deviation) or sem (standard error of the mean).")


def _count_runs_by_status(runs: list[FoundRun]) -> str:
    """Return a line such as "5 runs: 4 complete, 1 diverged."."""
    counts = Counter(run.status for run in runs)
    by_status = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{count_of(len(runs), 'run')}: {by_status}."


def _runs_shown_only_in_timelines(chains: list[Chain]) -> dict[FoundRun, Chain]:
    """Return the runs that belong in no comparison group, each with its chain.

    These are all updates. A chain's first run is among them only if it has no task switch of its own to show.
    """
    chain_by_run = {}
    for chain in chains:
        for run in chain.runs:
            has_switch = any(run.summary["steps"][1:])
            if ancestor_ids(run) or not has_switch:
                chain_by_run[run] = chain
    return chain_by_run


def _as_comparison_group(run: FoundRun, title: str) -> ComparisonGroup:
    """Return a comparison group that holds only this run."""
    comparisons, _ = group_runs([run])
    return replace(comparisons[0], title=title)


def _describe_empty_column(metric: str) -> str:
    """Return the note for a metric that the user asked for and that no run has."""
    note = f"No run has the metric {metric}, so its column is empty."
    if metric.startswith(("wf", "wp")):  # windowed forgetting and plasticity
        note += " It needs an evaluation at every step (eval.every=1)."
    return note


def _merge_run_notes(runs: list[FoundRun], root: Path) -> Iterator[str]:
    """Yield each note that the runs carry once, after the names of the runs that have it."""
    run_names_by_note = defaultdict(list)
    for run in runs:
        for note in run.summary.get("notes", ()):
            run_names_by_note[note].append(run.relative_name(root))
        if run.status in ("complete", "collapsed") and not run.curves and has_accuracy(run.summary):
            run_names_by_note[_MISSING_HISTORY_NOTE].append(run.relative_name(root))
    for note, run_names in run_names_by_note.items():
        if len(run_names) == len(runs) and len(runs) > 1:
            yield f"Every run: {note}"
        else:
            yield f"{format_list(run_names)}: {note}"


def report_tables(
    *paths: str | Path, baseline: str | None = None, spread: str = "sd", switches: Sequence[int] | None = None
) -> dict[str, pd.DataFrame]:
    """Return the tables of `mindgap report` as pandas data frames, without writing any file.

    Runs that differ only in their seed are pooled into a *run group*, whose label is in the column `setting`. Runs
    with other data, tasks or evaluation schedules are never pooled or compared. They get tables of their own, whose
    names have a numbered prefix, as in `1_split_mnist_summary`.

    | Table | Has a row for each |
    |---|---|
    | `runs` | Run and read-out, with its metrics |
    | `summary` | Run group, with each metric's mean, spread and count: `final_acc`, `final_acc_sd`, `final_acc_n` |
    | `benchmarks` | Method, benchmark and metric, if a method has run on several benchmarks. `rank` marks the best. |
    | `tuning` | Run group whose settings `mindgap tune` chose, with the search space and the budget |
    | `per_task` | Run group and task |
    | `tests` | Run group and tested metric, against the baseline |
    | `measures` | Run group and measure other than accuracy, such as the test loss |
    | `problems` | Run that failed, diverged, collapsed, is unfinished or has a damaged file |
    | `timeline`, `timeline_tasks` | Model in a chain made by `mindgap update`, and each task of each such model |
    | `thesis_1` to `thesis_5`, `thesis_sparse`, `aar_1`, `aar_2` | Cell of a paper's table, for runs of its protocol |

    Args:
        *paths: Run folders, folders with runs anywhere below them, or CSV files of accuracies in a layout that
            `metrics_from_csv` reads. Each CSV file counts as one run.
        baseline: The strategy, or the label of a run group such as `"lpr lr=0.5"`, that the others are tested against.
            The default is the first of `joint`, `ncm`, `er` and `finetune` that is present. Each run group is tested
            against the baseline with its learning rate, or else the one most like it. If no run matches, there is no
            `tests` table.
        spread: `"sd"` for the standard deviation over seeds, or `"sem"` for the standard error of the mean. It is also
            the suffix of those columns.
        switches: For the CSV files among `paths`, the last step of every task except the last one.

    Returns:
        The tables, by the names of their CSV files without the extension. Apart from `runs`, a table without rows is
        left out. Read columns by name, because their order can change.

    Raises:
        UserError: If there is no path, a path does not exist or holds no runs, a CSV file cannot be read, `spread` is
            unknown, or `switches` is given without a CSV file.

    Example:
        ```python
        import mindgap

        for seed in (0, 1):
            mindgap.train(["strategy=er", "tasks=2", "steps=5", "logger=none", f"seed={seed}"])

        tables = mindgap.report_tables("outputs")
        print(tables["summary"][["setting", "n", "worst_drop", "final_acc", "final_acc_sd"]])
        ```
    """
    if not paths:
        raise UserError("report_tables needs at least one folder of runs or CSV file.")
    return Report([Path(path).expanduser() for path in paths], baseline, spread, switches).frames()
