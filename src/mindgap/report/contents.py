"""What a report holds, before it is written anywhere."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mindgap.report.grouping import Block, group
from mindgap.report.overview import per_task_table, problems_table, runs_frame, summary_table
from mindgap.report.papers.sparse import sparse_table
from mindgap.report.papers.tables import aar_tables, thesis_tables
from mindgap.report.runs import find_runs
from mindgap.report.significance import baselines, tests_table
from mindgap.report.table import Table
from mindgap.support.errors import UserError


class Report:
    def __init__(self, paths: Sequence[Path], baseline: str | None = None, spread: str = "sd") -> None:
        if spread not in ("sd", "sem"):
            raise UserError(f"spread={spread}: must be sd or sem.")
        runs = find_runs(paths)
        root = Path(os.path.commonpath([run.path.parent for run in runs]))
        self.blocks, self.notes = group(runs)
        self.lacks_baseline = bool(baseline) and not any(baselines(block, baseline) for block in self.blocks)
        if self.lacks_baseline:
            present = ", ".join(sorted({setting.strategy for block in self.blocks for setting in block.main}))
            self.notes.append(f"There are no tests, because no run is of the baseline {baseline}. Found: {present}.")
        counts = Counter(run.status for run in runs)
        self.headline = f"{len(runs)} runs: {', '.join(f'{count} {status}' for status, count in counts.items())}."
        self.runs = runs_frame(self.blocks, root)
        tables = []
        for block in self.blocks:
            own = [summary_table(block, spread), *thesis_tables(block, spread)]
            try:
                own.append(sparse_table(block, spread))
            except (UserError, FileNotFoundError) as error:
                self.notes.append(f"The table of sparse evaluation on {block.title} is missing: {error}")
            own += [tests_table(block, baseline), per_task_table(block, spread)]
            tables += [replace(table, name=self.file_name(block, table.name)) for table in own]
        tables += [*aar_tables(self.blocks, spread), problems_table(runs, root)]
        self.tables: list[Table] = [table for table in tables if len(table.frame)]

    def file_name(self, block: Block, name: str) -> str:
        prefix = f"{self.blocks.index(block) + 1}_{block.protocol['benchmark']}_" if len(self.blocks) > 1 else ""
        return re.sub(r"[^\w-]", "_", prefix + name)

    def frames(self) -> dict[str, pd.DataFrame]:
        return {"runs": self.runs} | {table.name: table.frame for table in self.tables}


def report_tables(*paths: str | Path, baseline: str | None = None, spread: str = "sd") -> dict[str, pd.DataFrame]:
    """The tables of `mindgap report`, by the names of their CSV files: `runs`, `summary`, `tests` and so on."""
    if not paths:
        raise UserError("Name at least one folder of runs.")
    return Report([Path(path).expanduser() for path in paths], baseline, spread).frames()
