"""The tables that every report has: each run, each setting, and the runs that went wrong."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mindgap.metrics.dips import recoveries, recovery_in_words
from mindgap.metrics.glossary import TERMS, Term, terms
from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.grouping import Block, Setting
from mindgap.report.runs import Run
from mindgap.report.table import Table, cell, columns, joined, number

_RELEASED = ("final_acc", "stability_gap", "worst_drop", "wc_acc", "min_acc", "anytime_acc", "forgetting", "seconds")
_NEWER = ("transient_drop", "negative_flips", "final_test_acc")
_IN_PAGES = ("worst_drop", "final_acc", "final_test_acc", *_NEWER[:2], "stability_gap", *_RELEASED[3:])
_SECOND_READOUT = " A name in brackets is a second read-out of the same runs: [head] is the live network."
_GAP_WITH_RANGE = Term("gap", f"{TERMS['stability_gap'].meaning}; in parentheses, the range over switches and seeds")
_STATUSES = (
    Term("collapsed", "the network gave one answer for nearly all rows, so it had nothing to lose"),
    Term("diverged", "a loss or an output stopped being finite"),
)


def identity(block: Block, setting: Setting) -> dict[str, Any]:
    usual = {key: setting.values[key] for key in ("lr", "omega") if key in setting.values}
    names = {"benchmark": block.title, "setting": setting.label, "strategy": setting.strategy}
    return names | usual | setting.varied | {"readout": setting.readout}


def runs_frame(blocks: list[Block], root: Path) -> pd.DataFrame:
    rows, newer = [], []
    for block, setting, run in ((b, s, run) for b in blocks for s in b.settings for run in s.runs):
        metrics = setting.metrics(run)
        row = identity(block, setting) | {"seed": run.summary["seed"], "status": run.status}
        row |= {name: metrics[name] for name in _RELEASED}
        for name in ("task_end_acc", "gap_per_switch", "safe_after"):
            row |= {f"{name}_{index}": value for index, value in enumerate(metrics[name] or [], start=1)}
        rows.append(row | {"run": run_name(run, root)})
        newer.append({name: metrics[name] for name in _NEWER})
    return joined(rows, newer)


def summary_table(block: Block, spread: str) -> Table:
    rows, newer, text = [], [], []
    failures = any(setting.failures for setting in block.settings)
    used = [name for name in _IN_PAGES if any(setting.by_seed(name) for setting in block.settings)]
    for setting in block.settings:
        values = {name: setting.estimate(name, spread) for name in _IN_PAGES}
        values["final_acc_all"], n = estimate(setting.final_with_failures(), spread), len(setting.complete)
        counts = {status: sum(run.status == status for run in setting.runs) for status in ("collapsed", "diverged")}
        numbers = _columns(values, (*_RELEASED, "final_acc_all"), spread)
        rows.append(identity(block, setting) | {"n": n} | counts | numbers)
        newer.append(_columns(values, _NEWER, spread))
        line = {"setting": setting.label, "n": str(n) + "".join(f" +{k} {status}" for status, k in counts.items() if k)}
        for name in used:
            line[TERMS[name].name] = cell(values[name], n) + (_gap_range(setting) if name == "stability_gap" else "")
            if name == "final_acc" and failures:
                line["final, all runs"] = cell(values["final_acc_all"], len(setting.runs))
        text.append(line)
    note = f"Mean ± {spread.upper()} over the n seeds that completed."
    note += " “Final, all runs” also counts collapsed runs, and diverged ones at chance." if failures else ""
    note += _SECOND_READOUT if len(block.main) < len(block.settings) else ""
    meanings = [_GAP_WITH_RANGE if name == "stability_gap" else TERMS[name] for name in used]
    return Table("summary", f"Results on {block.title}", note, joined(rows, newer), pd.DataFrame(text), meanings)


def _gap_range(setting: Setting) -> str:
    """A mean near 0 can be made of a large rise and a large fall."""
    gaps = setting.pooled_gaps()
    return f" ({number(min(gaps))} to {number(max(gaps))})" if len(gaps) > 1 else ""


def per_task_table(block: Block, spread: str) -> Table:
    """The page gives what later tasks did to each task. The file also has what each did to the earlier ones."""
    rows, newer, text = [], [], []
    for setting in block.settings:
        metrics: list[Any] = [setting.metrics(run) for run in setting.complete]
        names, steps = setting.task_names(), block.protocol["steps"]
        for task in range(len(metrics[0]["task_end_acc"]) if metrics else 0):
            caused = [count for m in metrics if task and steps[task] for count in m["recovery_steps"][task - 1]]
            own = [count for m in metrics for count in recoveries(m, task)]
            samples = {
                "task_end_acc": [m["task_end_acc"][task] for m in metrics],
                "gap": [m["gap_per_switch"][task - 1] for m in metrics if task],
                "recovery_steps": caused,
                "final_acc": [m["final_acc_per_task"][task] for m in metrics],
                "worst_drop": [m["worst_drop_per_task"][task] for m in metrics if m["worst_drop_per_task"]],
            }
            values = {key: estimate([v for v in sample if v is not None], spread) for key, sample in samples.items()}
            name = names[task] if task < len(names) else None
            row = identity(block, setting) | {"task": task + 1, "not_recovered": caused.count(None)}
            rows.append(row | _columns(values, ("task_end_acc", "gap", "recovery_steps"), spread))
            newer.append({"task_name": name} | _columns(values, ("worst_drop", "final_acc"), spread))
            line = {"setting": setting.label, "task": f"{task + 1}: {name}" if name else str(task + 1)}
            for heading, key in (("worst drop", "worst_drop"), ("at its end", "task_end_acc"), ("final", "final_acc")):
                line[heading] = cell(values[key], len(metrics))
            text.append(line | {"recovery": recovery_in_words(own).replace("-", "–")})
    note = (
        f"What later tasks did to each task. Mean ± {spread.upper()} over seeds; recovery is over seeds and switches."
    )
    used = [*terms("worst_drop", "task_end_acc"), Term("final", "its accuracy at the end of training, in percent")]
    frames = joined(rows, newer), pd.DataFrame(text)
    return Table("per_task", f"Task by task on {block.title}", note, *frames, [*used, TERMS["recovery_steps"]])


def problems_table(runs: list[Run], root: Path) -> Table:
    rows = [(run_name(run, root), run.status, run.detail) for run in runs if run.status != "complete"]
    frame = pd.DataFrame(rows, columns=["run", "status", "detail"])
    meanings = [meaning for meaning in _STATUSES if meaning.name in set(frame["status"])]
    note = "They take no part in drops, tests or rankings."
    return Table("problems", "Runs that did not complete", note, frame, frame, meanings)


def _columns(values: dict[str, Estimate], names: Sequence[str], spread: str) -> dict[str, Any]:
    return {key: value for name in names for key, value in columns(name, values[name], spread).items()}


def run_name(run: Run, root: Path) -> str:
    return Path(os.path.relpath(run.path, root)).as_posix()
