"""The tables that every report has: each run, each setting, and the runs that went wrong."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mindgap.data.labels import readable
from mindgap.metrics.drops import recoveries, recovery_in_words
from mindgap.metrics.glossary import TERMS, Term, terms
from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.page import Table
from mindgap.report.paper import paper_table
from mindgap.report.runs import FoundRun
from mindgap.report.table import ReportTable, cell, columns, number
from mindgap.store.summary import origin_of_minima

METRICS = (
    *("worst_drop", "final_acc", "final_test_acc", "transient_drop", "worst_fall", "negative_flips"),
    *("stability_gap", "wc_acc", "min_acc", "anytime_acc", "forgetting", "wf10", "wf100", "wp10", "wp100", "seconds"),
)
_SECOND_READOUT = " A name in brackets is a second read-out of the same runs: [head] is the live network."
_GAP_WITH_RANGE = Term("gap", f"{TERMS['stability_gap'].meaning}; in parentheses, the range over switches and seeds")
_STATUSES = (
    Term("collapsed", "the network gave one answer for nearly all rows, so it had nothing to lose"),
    Term("diverged", "a loss or an output stopped being finite"),
)


def identity(block: ComparisonGroup, setting: RunGroup) -> dict[str, Any]:
    usual = {key: setting.values[key] for key in ("lr", "omega") if key in setting.values}
    names = {"benchmark": block.title, "setting": setting.label, "strategy": setting.strategy}
    return names | usual | setting.varied | {"readout": setting.readout}


def runs_frame(blocks: list[ComparisonGroup], root: Path) -> pd.DataFrame:
    rows = []
    for block, setting, run in ((b, s, run) for b in blocks for s in b.settings for run in s.runs):
        metrics = setting.metrics(run)
        row = identity(block, setting) | {"seed": run.summary["seed"], "status": run.status}
        row |= {"run": run_name(run, root), "minima": origin_of_minima(run.summary)}
        row |= {name: metrics[name] for name in METRICS}
        for name in ("task_end_acc", "gap_per_switch", "safe_after"):
            row |= {f"{name}_{index}": value for index, value in enumerate(metrics[name] or [], start=1)}
        rows.append(row)
    return pd.DataFrame(rows)


def summary_table(block: ComparisonGroup, spread: str, chosen: Sequence[str] = ()) -> ReportTable:
    rows, text = [], []
    failures = any(setting.failures for setting in block.settings)
    used = chosen or [name for name in METRICS if any(setting.by_seed(name) for setting in block.settings)]
    for setting in block.settings:
        values = {name: setting.estimate(name, spread) for name in METRICS}
        values["final_acc_all"], n = estimate(setting.final_with_failures(), spread), len(setting.complete)
        counts = {status: sum(run.status == status for run in setting.runs) for status in ("collapsed", "diverged")}
        rows.append(identity(block, setting) | {"n": n} | counts | _columns(values, spread))
        line = {"setting": setting.label, "n": str(n) + "".join(f" +{k} {status}" for status, k in counts.items() if k)}
        for name in used:
            line[TERMS[name].name] = cell(values[name], n) + (_gap_range(setting) if name == "stability_gap" else "")
            if name == "final_acc" and failures:
                line["final, all runs"] = cell(values["final_acc_all"], len(setting.runs))
        text.append(line)
    note = f"Mean ± {spread.upper()} over the n seeds that completed. {block.minima_in_words()}"
    note += " “Final, all runs” also counts collapsed runs, and diverged ones at chance." if failures else ""
    note += _SECOND_READOUT if len(block.main) < len(block.settings) else ""
    meanings = [_GAP_WITH_RANGE if name == "stability_gap" else TERMS[name] for name in used]
    table = Table(f"Results on {block.title}", text, note, meanings)
    return ReportTable("summary", pd.DataFrame(rows), table, paper=paper_table(block, spread, chosen))


def _gap_range(setting: RunGroup) -> str:
    """A mean near 0 can be made of a large rise and a large fall."""
    gaps = setting.pooled_gaps()
    return f" ({number(min(gaps))} to {number(max(gaps))})" if len(gaps) > 1 else ""


def per_task_table(block: ComparisonGroup, spread: str) -> ReportTable:
    """The page gives what later tasks did to each task. The file also has what each did to the earlier ones."""
    rows, text = [], []
    for setting in block.settings:
        metrics: list[Any] = [setting.metrics(run) for run in setting.complete]
        names = setting.task_names()
        for task in range(len(metrics[0]["task_end_acc"]) if metrics else 0):
            caused = [count for m in metrics for count in recoveries(m, switch=task - 1)]
            own = [count for m in metrics for count in recoveries(m, task)]
            samples = {
                "task_end_acc": [m["task_end_acc"][task] for m in metrics],
                "final_acc": [m["final_acc_per_task"][task] for m in metrics],
                "worst_drop": [m["worst_drop_per_task"][task] for m in metrics if m["worst_drop_per_task"]],
                "gap": [m["gap_per_switch"][task - 1] for m in metrics if task],
                "recovery_steps": caused,
            }
            values = {key: estimate([v for v in sample if v is not None], spread) for key, sample in samples.items()}
            name = names[task] if task < len(names) else None
            row = identity(block, setting) | {"task": task + 1, "task_name": name}
            rows.append(row | _columns(values, spread) | {"not_recovered": caused.count(None)})
            line = {"setting": setting.label, "task": f"{task + 1}: {name}" if name else str(task + 1)}
            for heading, key in (("worst drop", "worst_drop"), ("at its end", "task_end_acc"), ("final", "final_acc")):
                line[heading] = cell(values[key], len(metrics))
            text.append(line | {"recovery": recovery_in_words(own).replace("-", "–")})
    note = (
        f"What later tasks did to each task. Mean ± {spread.upper()} over seeds; recovery is over seeds and switches."
    )
    used = [*terms("worst_drop", "task_end_acc"), Term("final", "its accuracy at the end of training, in percent")]
    table = Table(f"Task by task on {block.title}", text, note, [*used, TERMS["recovery_steps"]], words=["task"])
    return ReportTable("per_task", pd.DataFrame(rows), table)


def problems_table(runs: list[FoundRun], root: Path) -> ReportTable:
    failed = [run for run in runs if run.status != "complete"]
    rows = [{"run": run_name(run, root), "status": run.status, "detail": run.detail} for run in failed]
    meanings = [meaning for meaning in _STATUSES if any(run.status == meaning.name for run in failed)]
    note = "They take no part in drops, tests or rankings."
    table = Table("Runs that did not complete", rows, note, meanings, words=["status", "detail"])
    return ReportTable("problems", pd.DataFrame(rows), table)


def _columns(values: dict[str, Estimate], spread: str) -> dict[str, Any]:
    return {key: value for name, own in values.items() for key, value in columns(name, own, spread).items()}


def run_name(run: FoundRun, root: Path) -> str:
    return readable(Path(os.path.relpath(run.path, root)).as_posix())
