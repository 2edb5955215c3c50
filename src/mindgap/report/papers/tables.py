"""The thesis's five tables and the AAR paper's two, for whichever runs have the shape of those experiments."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from mindgap.metrics.accuracy import gap_seen_at
from mindgap.metrics.glossary import terms
from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.overview import identity
from mindgap.report.page import Table
from mindgap.report.papers.published import AAR_STRATEGIES, published
from mindgap.report.significance import counterpart, welch_p
from mindgap.report.table import ReportTable, cell, columns, number, p_value

THESIS_LOOKS = (1, 5, 10)  # the steps after a switch at which the thesis's code evaluates LPR


class Entry(NamedTuple):
    row: str
    column: str
    block: ComparisonGroup
    setting: RunGroup
    metric: str


def _best(settings: Iterable[RunGroup]) -> RunGroup | None:
    """The lowest gap among the settings with the smallest share of collapsed and diverged runs."""
    return min(
        (setting for setting in settings if setting.by_seed("stability_gap")),
        key=lambda s: (-len(s.complete) / len(s.runs), s.estimate("stability_gap").mean),
        default=None,
    )


def omega_grid(block: ComparisonGroup) -> list[RunGroup]:
    return [setting for setting in block.main if _has_numbers(setting, "lr", "omega")]


def _has_numbers(setting: RunGroup, *keys: str) -> bool:
    return all(isinstance(setting.values.get(key), int | float) for key in keys)


def shown_if_published(tables: list[ReportTable]) -> list[ReportTable]:
    """One paper's tables appear in the pages only if some setting follows its protocol."""
    follows = any(table.frame["published"].notna().any() for table in tables if len(table.frame))
    return [replace(table, shown=follows) for table in tables]


def thesis_tables(block: ComparisonGroup, spread: str) -> Iterator[ReportTable]:
    joint = [setting for setting in block.main if setting.strategy == "joint" and _has_numbers(setting, "lr")]
    grid = joint + [s for s in omega_grid(block) if s not in joint and s.strategy != "steady"]  # its ω is another
    if not joint or grid == joint:
        return

    def by_lr(settings: list[RunGroup], metric: str) -> list[Entry]:
        ordered = sorted(settings, key=lambda setting: setting.values["lr"])
        return [Entry(_without_lr(s), f"η = {s.values['lr']}", block, s, metric) for s in ordered]

    rate = min(
        (setting.values["lr"] for setting in grid), key=lambda lr: abs(math.log(lr / 0.1)) if lr > 0 else math.inf
    )
    tasks = range(1, len(block.protocol["steps"]) + 1)
    at_rate = [setting for setting in grid if setting.values["lr"] == rate]
    ends = [Entry(_without_lr(s), f"task {k}", block, s, f"task_end_acc_{k}") for s in at_rate for k in tasks]
    yield _pivot("thesis_1", "Thesis, Table 1: the baseline's gap", by_lr(joint, "stability_gap"), spread)
    yield _best_omega(block, joint, grid[len(joint) :], spread)
    yield _pivot("thesis_3", f"Thesis, Table 3: accuracy of each task at its end, η = {rate}", ends, spread)
    yield _pivot("thesis_4", "Thesis, Table 4: final accuracy", by_lr(grid, "final_acc"), spread)
    yield _pivot("thesis_5", "Thesis, Table 5: the gap", by_lr(grid, "stability_gap"), spread)


def aar_tables(blocks: list[ComparisonGroup], spread: str) -> Iterator[ReportTable]:
    """A column for each block that has two or more of the paper's strategies."""
    members = [
        (block, setting)
        for strategy in AAR_STRATEGIES
        for block in blocks
        if len({setting.strategy for setting in block.main} & set(AAR_STRATEGIES)) > 1
        for setting in block.main
        if setting.strategy == strategy
    ]
    for table, metric, words in ((1, "wc_acc", "worst-case accuracy"), (2, "final_acc", "final accuracy")):
        if entries := [Entry(setting.label, block.title, block, setting, metric) for block, setting in members]:
            yield _pivot(f"aar_{table}", f"AAR paper, Table {table}: {words}", entries, spread)


def _without_lr(setting: RunGroup) -> str:
    return " ".join([setting.strategy, *(f"{key}={value}" for key, value in setting.shown.items() if key != "lr")])


def _measure(setting: RunGroup, metric: str, spread: str) -> Estimate:
    if metric.startswith("task_end_acc_"):
        task = int(metric.rpartition("_")[2])
        return estimate([setting.metrics(run)["task_end_acc"][task - 1] for run in setting.complete], spread)
    return estimate(setting.pooled_gaps(), spread) if metric == "stability_gap" else setting.estimate(metric, spread)


def _beside(text: str, paper: float | None) -> str:
    return text if paper is None else f"{text} [{number(paper)}]"


def _pivot(name: str, title: str, entries: list[Entry], spread: str) -> ReportTable:
    values = [_measure(entry.setting, entry.metric, spread) for entry in entries]
    usual_n = max(value.n for value in values)
    rows = []
    text: dict[str, dict[str, str]] = defaultdict(dict)
    for (row, column, block, setting, metric), value in zip(entries, values, strict=True):
        paper, shown = published(block, setting, metric), cell(value, usual_n)
        numbers: dict[str, Any] = {"metric": metric, "mean": value.mean, spread: value.spread, "n": value.n}
        if metric == "final_acc" and len(setting.complete) < len(setting.runs):
            everything = estimate(setting.final_with_failures(), spread)
            numbers |= {"mean_all": everything.mean, f"{spread}_all": everything.spread, "n_all": everything.n}
            shown += f"; all {cell(everything)}"
        rows.append(identity(block, setting) | numbers | {"published": paper})
        text[row] |= {"setting": row, column: _beside(shown, paper)}
    frame = pd.DataFrame(rows)
    over = "gaps (every switch of every seed)" if entries[0].metric == "stability_gap" else "seeds"
    note = f"{entries[0].block.title}. " if len({entry.block for entry in entries}) == 1 else ""
    note += f"Percent; mean ± {spread.upper()} over n = {usual_n} {over}."
    note += " “All” also counts collapsed runs, and diverged ones at chance." if "n_all" in frame else ""
    note += " In brackets: published." if frame["published"].notna().any() else " No published value has this protocol."
    used = terms(entries[0].metric.rstrip("_0123456789"))
    return ReportTable(name, frame, Table(title, list(text.values()), note, used))


def _best_omega(
    block: ComparisonGroup, joint: list[RunGroup], preconditioned: list[RunGroup], spread: str
) -> ReportTable:
    candidates = defaultdict(list)
    for setting in preconditioned:
        candidates[setting.strategy, counterpart(setting, joint), setting.values["lr"]].append(setting)
    rows, text = [], []
    for (_, baseline, lr), settings in candidates.items():
        if (winner := _best(settings)) is None:
            continue
        gap, paper = _measure(winner, "stability_gap", spread), published(block, winner, "stability_gap")
        reduction = p = math.nan
        if baseline.values["lr"] == lr:  # the table does not name its baseline, and the gap depends on η
            reduction = _measure(baseline, "stability_gap", spread).mean - gap.mean
            p = welch_p(winner, baseline, "stability_gap")
        numbers = {"mean": gap.mean, spread: gap.spread, "n": gap.n, "reduction": reduction, "p_welch": p}
        rows.append(identity(block, winner) | numbers | {"published": paper})
        line = {"strategy": winner.strategy, "η": str(lr), "best ω": str(winner.values["omega"])}
        line |= {"gap": _beside(cell(gap), paper), "reduction": number(reduction)}
        text.append(line | {"Welch p": "worse" if reduction < 0 else p_value(p)})
    note = f"{block.title}. Percent; mean ± {spread.upper()} over n gaps. In brackets: published, for the same ω."
    note += " The reduction is from joint's gap at the same η, and p is one-tailed."
    table = Table("Thesis, Table 2: the best ω", text, note, terms("stability_gap"))
    return ReportTable("thesis_2", pd.DataFrame(rows), table)


def sparse_table(block: ComparisonGroup, spread: str) -> ReportTable:
    """How much of the gap goes unseen at `THESIS_LOOKS`. Empty without `lpr_released`, which reproduces the thesis."""
    rows, text = [], []
    reproduces = any(setting.strategy == "lpr_released" for setting in block.main)
    for setting in (setting for setting in block.main if reproduces and setting.by_seed("stability_gap")):
        if len(setting.curves()) < len(setting.complete):  # the two gaps would be of different runs
            continue
        seen = [gap for curves in setting.curves() for gap in gap_seen_at(curves, THESIS_LOOKS)]
        full, sparse = estimate(setting.pooled_gaps(), spread), estimate([g for g in seen if g is not None], spread)
        hidden, paper = full.mean - sparse.mean, published(block, setting, "stability_gap")
        numbers = columns("gap", full, spread) | columns("sparse_gap", sparse, spread)
        rows.append(identity(block, setting) | numbers | {"hidden": hidden, "published": paper})
        line = {"setting": setting.label, "all ten steps": cell(full), "steps 1, 5 and 10": cell(sparse)}
        text.append(line | {"hidden": number(hidden), "published": number(paper)})
    note = (
        f"{block.title}. Percent; mean ± {spread.upper()} over n gaps, from the same histories. The published gaps of "
        "LPR come from steps 1, 5 and 10 after a switch, and those of the baseline from all ten."
    )
    table = Table("The gap under sparse evaluation", text, note, terms("stability_gap"))
    return ReportTable("thesis_sparse", pd.DataFrame(rows), table)
