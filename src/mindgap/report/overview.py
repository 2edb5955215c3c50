"""The tables that every report has: each run, each setting, and the runs that went wrong."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.grouping import Block, Setting
from mindgap.report.runs import Run
from mindgap.report.table import Table, cell, columns

HEADINGS = {
    "final_acc": "final accuracy",
    "stability_gap": "gap",
    "worst_drop": "worst drop",
    "wc_acc": "WC-ACC",
    "min_acc": "min-ACC",
    "anytime_acc": "anytime accuracy",
    "forgetting": "forgetting",
    "seconds": "training (s)",
}
HEADLINE = ("final_acc", "stability_gap", "worst_drop", "wc_acc")


def identity(block: Block, setting: Setting) -> dict[str, Any]:
    usual = {key: setting.values[key] for key in ("lr", "omega") if key in setting.values}
    names = {"benchmark": block.title, "setting": setting.label, "strategy": setting.strategy}
    return names | usual | setting.varied | {"readout": setting.readout}


def runs_frame(blocks: list[Block], root: Path) -> pd.DataFrame:
    rows = []
    for block, setting, run in ((b, s, run) for b in blocks for s in b.settings for run in s.runs):
        metrics = setting.metrics(run)
        row = identity(block, setting) | {"seed": run.summary["seed"], "status": run.status}
        row |= {name: metrics[name] for name in HEADINGS}
        for name in ("task_end_acc", "gap_per_switch", "safe_after"):
            row |= {f"{name}_{index}": value for index, value in enumerate(metrics[name] or [], start=1)}
        rows.append(row | {"run": _name(run, root)})
    return pd.DataFrame(rows)


def summary_table(block: Block, spread: str) -> Table:
    rows, text = [], []
    failures = any(len(setting.complete) < len(setting.runs) for setting in block.settings)
    for setting in block.settings:
        values = {name: setting.estimate(name, spread) for name in HEADINGS}
        with_failures, n = estimate(setting.final_with_failures(), spread), len(setting.complete)
        counts = {status: sum(run.status == status for run in setting.runs) for status in ("collapsed", "diverged")}
        row = identity(block, setting) | {"n": n} | counts
        for name, value in (values | {"final_acc_all": with_failures}).items():
            row |= columns(name, value, spread)
        rows.append(row)
        flags = "".join(f" +{count} {status}" for status, count in counts.items() if count)
        line = {"setting": setting.label, "n": f"{n}{flags}"} | {HEADINGS[k]: cell(v, n) for k, v in values.items()}
        text.append(line | ({"final, all runs": cell(with_failures, len(setting.runs))} if failures else {}))
    note = f"Percent; mean ± {spread.upper()} over the n seeds that completed."
    note += " “Final, all runs” also counts collapsed runs, and diverged ones at chance." if failures else ""
    return Table("summary", f"Results on {block.title}", note, pd.DataFrame(rows), pd.DataFrame(text))


def per_task_table(block: Block, spread: str) -> Table:
    rows, text = [], []
    for setting in block.settings:
        metrics = [setting.metrics(run) for run in setting.complete]
        for task in range(len(metrics[0]["task_end_acc"]) if metrics else 0):
            recoveries = [steps for m in metrics for steps in (m["recovery_steps"][task - 1] if task else [])]
            values = {
                "task_end_acc": _estimate([m["task_end_acc"][task] for m in metrics], spread),
                "gap": _estimate([m["gap_per_switch"][task - 1] for m in metrics if task], spread),
                "recovery_steps": _estimate(recoveries, spread),
            }
            row = identity(block, setting) | {"task": task + 1, "not_recovered": recoveries.count(None)}
            rows.append(row | {k: v for name, value in values.items() for k, v in columns(name, value, spread).items()})
            cells = zip(("accuracy at its end", "gap on entering", "recovery (steps)"), values.values(), strict=True)
            line = {"setting": setting.label, "task": str(task + 1)} | {name: cell(value) for name, value in cells}
            text.append(line | {"not recovered": f"{recoveries.count(None)} of {len(recoveries)}" if task else "–"})
    note = f"Mean ± {spread.upper()}. Recovery is over the seeds and earlier tasks that came back within the task."
    return Table("per_task", f"Task by task on {block.title}", note, pd.DataFrame(rows), pd.DataFrame(text))


def problems_table(runs: list[Run], root: Path) -> Table:
    rows = [(_name(run, root), run.status, run.detail) for run in runs if run.status != "complete"]
    frame = pd.DataFrame(rows, columns=["run", "status", "detail"])
    return Table(
        "problems", "Runs that did not complete", "They take no part in gaps, tests or rankings.", frame, frame
    )


def _estimate(values: list[float | None], spread: str) -> Estimate:
    return estimate([value for value in values if value is not None], spread)


def _name(run: Run, root: Path) -> str:
    return Path(os.path.relpath(run.path, root)).as_posix()
