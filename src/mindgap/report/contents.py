"""What a report holds, before it is written anywhere."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mindgap.report.chains import find_chains, lineage
from mindgap.report.grouping import ComparisonGroup, confounds, group, rename
from mindgap.report.measures import measures_table
from mindgap.report.overview import METRICS, per_task_table, problems_table, run_name, runs_frame, summary_table
from mindgap.report.page import Verdict
from mindgap.report.papers.tables import aar_tables, shown_if_published, sparse_table, thesis_tables
from mindgap.report.runs import FoundRun, find_runs
from mindgap.report.significance import baselines, tests_table
from mindgap.report.table import ReportTable, counted
from mindgap.report.timeline import ChainTimeline
from mindgap.report.verdict import verdict
from mindgap.store.summary import has_accuracy
from mindgap.support.console import listed
from mindgap.support.errors import UserError

Subject = ComparisonGroup | ChainTimeline  # what has a verdict and figures of its own


class Report:
    def __init__(
        self,
        paths: Sequence[Path],
        baseline: str | None = None,
        spread: str = "sd",
        switches: Sequence[int] | None = None,
        columns: Sequence[str] = (),
        names: Mapping[str, str] = {},
    ) -> None:
        if unknown := [name for name in columns if name not in METRICS]:
            raise UserError(f"--columns {unknown[0]}: must be among {', '.join(METRICS)}.")
        self.columns = list(dict.fromkeys(columns))
        if spread not in ("sd", "sem"):
            raise UserError(f"spread={spread}: must be sd or sem.")
        runs, self.baseline = find_runs(paths, switches), baseline
        root = Path(os.path.commonpath([run.path.parent for run in runs]))
        chains = find_chains(runs)
        self.timelines = [ChainTimeline(chain, root) for chain in chains]
        # A chain's first run stays among the others if it has a switch of its own to show.
        chained = {run: chain for chain in chains for run in chain.runs if lineage(run) or not _has_switch(run)}
        ids = {run.summary["id"] for run in chained}
        self.blocks, self.notes = group(run for run in runs if run.summary.get("id") not in ids)
        rename(self.blocks, names)
        settings = [setting for block in self.blocks if block.has_accuracy for setting in block.settings]
        for name in (name for name in self.columns if not any(setting.by_seed(name) for setting in settings)):
            self.notes.append(
                f"No run has {name}, so its column is empty."
                + " It needs eval.every=1." * name.startswith(("wf", "wp"))
            )
        self.notes += [note for block in self.blocks for note in confounds(block)]
        self.notes += [*_notes_of(runs, root), *(note for timeline in self.timelines for note in timeline.notes)]
        self.lacks_baseline = bool(baseline) and not any(baselines(block, baseline) for block in self.blocks)
        if self.lacks_baseline:
            present = ", ".join(sorted({s.strategy for block in self.blocks for s in block.main})) or "none"
            self.notes.append(f"There are no tests, because no run is of the baseline {baseline}. Found: {present}.")
        counts = Counter(run.status for run in runs)
        self.headline = f"{counted(len(runs), 'run')}: {', '.join(f'{n} {status}' for status, n in counts.items())}."
        updates = [replace(group([run])[0][0], title=chain.title) for run, chain in chained.items()]
        self.runs = runs_frame([*self.blocks, *updates], root)
        self.tables = [table for table in self._tables(runs, root, spread) if len(table.frame)]

    def _tables(self, runs: list[FoundRun], root: Path, spread: str) -> Iterator[ReportTable]:
        for timeline in self.timelines:
            yield from self._named(timeline, timeline.tables())
        for block in self.blocks:
            if block.has_accuracy:
                own = [
                    summary_table(block, spread, self.columns),
                    tests_table(block, self.baseline),
                    per_task_table(block, spread),
                ]
                yield from self._named(block, own)
            yield from self._named(block, [measures_table(block, spread)])
        yield problems_table(runs, root)
        for block in self.blocks:
            yield from self._named(
                block, shown_if_published([*thesis_tables(block, spread), sparse_table(block, spread)])
            )
        yield from shown_if_published(list(aar_tables(self.blocks, spread)))

    def _named(self, subject: Subject, tables: list[ReportTable]) -> list[ReportTable]:
        return [replace(table, name=self.file_name(subject, table.name)) for table in tables]

    def file_name(self, subject: Subject, name: str) -> str:
        if isinstance(subject, ChainTimeline):
            return f"{self.timelines.index(subject) + 1}_{name}" if len(self.timelines) > 1 else name
        prefix = f"{self.blocks.index(subject) + 1}_{subject.protocol['benchmark']}_" if len(self.blocks) > 1 else ""
        return re.sub(r"[^\w-]", "_", prefix + name)

    def verdicts(self) -> dict[Subject, Verdict]:
        """In the order of the page: timelines, then the blocks with the most runs."""
        blocks = sorted(self.blocks, key=lambda block: -sum(len(setting.complete) for setting in block.main))
        found: dict[Subject, Verdict] = {timeline: timeline.verdict() for timeline in self.timelines}
        return found | {block: verdict(block, self.baseline) for block in blocks}

    def frames(self) -> dict[str, pd.DataFrame]:
        return {"runs": self.runs} | {table.name: table.frame for table in self.tables}


def _has_switch(run: FoundRun) -> bool:
    return any(run.summary["steps"][1:])


def _notes_of(runs: list[FoundRun], root: Path) -> Iterator[str]:
    """Each of the runs' own notes once, with the runs that have it."""
    by_note = defaultdict(list)
    for run in runs:
        for note in run.summary.get("notes", ()):
            by_note[note].append(run_name(run, root))
        if run.status in ("complete", "collapsed") and not run.curves and has_accuracy(run.summary):
            by_note["history.csv is missing, so figures leave this out. Copy it again."].append(run_name(run, root))
    for note, names in by_note.items():
        yield f"{'Every run' if len(names) == len(runs) > 1 else listed(names)}: {note}"


def report_tables(
    *paths: str | Path, baseline: str | None = None, spread: str = "sd", switches: Sequence[int] | None = None
) -> dict[str, pd.DataFrame]:
    """The tables of `mindgap report`, by the names of their CSV files: `runs`, `summary`, `tests` and so on.

    For CSV files among `paths`, `switches` has the last step of each task but the last."""
    if not paths:
        raise UserError("Name at least one folder of runs.")
    return Report([Path(path).expanduser() for path in paths], baseline, spread, switches).frames()
