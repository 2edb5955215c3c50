"""Which figures a report has, and their captions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from mindgap.metrics.glossary import in_words, terms
from mindgap.report.contents import Report, Subject
from mindgap.report.grouping import ComparisonGroup, RunGroup, sortable
from mindgap.report.papers.tables import omega_grid
from mindgap.report.plots.details import curves_figure, grid_cell, heat_maps, recovery_figure
from mindgap.report.plots.leading import drop_figure, timeline_figure, trade_off_figure
from mindgap.report.plots.measures import CAPTION, Run, measures_figure
from mindgap.report.plots.style import COLOURS, strategy_colour
from mindgap.report.ranking import featured, leaders
from mindgap.report.significance import baselines
from mindgap.store.summary import lows_of

CURVES_FOR_ALL_UP_TO, RECOVERY_FOR_ALL_UP_TO = 12, 40
ROWS_PER_FIGURE = 4
_CAPTIONS = {
    "timeline": "Top: each task's accuracy after each update, and their mean. Middle and bottom: what each update did "
    "to the earlier tasks. Crosses are other attempts; one on a panel's edge is off its scale.",
    "drop": "How far the hardest-hit earlier task is below its level just before the switch, at the worst switch. "
    "Lines are means over seeds, and any bands span the seeds. Seeds dip at different steps, so a line can be "
    "shallower than its worst drop.",
    "trade_off": f"Means ± 1 SD over seeds. Up and to the left is better. {in_words(terms('worst_drop', 'final_acc'))}",
    "curves": "Left: accuracy per task, as the mean over seeds in a band of ±1 SD. Right, on each row's own scale: how "
    "far each earlier task is below its level before a switch, at the switch where it is furthest.",
    "heat_map": "Means over completed runs. In both panels, lighter is better. "
    + in_words(terms("worst_drop", "final_acc")),
    "recovery": f"A mark for each seed, switch and earlier task. {in_words(terms('recovery_steps'))}",
}
_LOWS = (
    " Lines join the scheduled evaluations. Any dots are evaluations that the search asked for, and a cross is the "
    "bottom that it found in one seed."
)
_CHOSEN = " For each strategy and η, the setting that drops least within a point of the best final accuracy."


class Plot(NamedTuple):
    subject: Subject
    name: str
    caption: str
    figure: Figure


def figures(report: Report) -> Iterator[Plot]:
    for timeline in report.timelines:
        yield Plot(timeline, "timeline", _CAPTIONS["timeline"], timeline_figure(timeline))
    for block in report.blocks:
        for name, caption, figure in _of_block(block, report.baseline):
            if block.protocol["benchmark"].endswith("_sample"):
                figure.suptitle("SAMPLE of 5,000 digits", fontsize=8)
            yield Plot(block, name, caption, figure)


def _measured(settings: list[RunGroup]) -> dict[str, list[Run]]:
    lines: dict[str, list[Run]] = {
        s.label: [
            (run.summary, run.measures, s.readout) for run in s.complete if run.measures and "measures" in run.summary
        ]
        for s in settings
    }
    return {label: runs for label, runs in lines.items() if runs}


def _of_block(block: ComparisonGroup, baseline: str | None) -> Iterator[tuple[str, str, Figure]]:
    shown = featured(block, baseline)
    about_lows = _LOWS if any(lows_of(run.summary) for setting in block.settings for run in setting.runs) else ""
    if lines := _measured(shown if block.has_accuracy and shown else block.main[: len(COLOURS)]):
        colours = {setting.label: strategy_colour(setting.strategy) for setting in block.main}
        name = "measures" if block.is_own_loop else "loss"
        yield name, f"{CAPTION} Lines are means over seeds.", measures_figure(lines, colours=colours)
    if any(setting.curves() for setting in shown):
        yield "drop", _CAPTIONS["drop"] + about_lows, drop_figure(shown)
    settings = [setting for setting in block.settings if setting.complete]
    if switching := [setting for setting in settings if setting.by_seed("worst_drop")]:
        yield "trade_off", _CAPTIONS["trade_off"], trade_off_figure(switching, shown)
    for strategy in dict.fromkeys(setting.strategy for setting in omega_grid(block)):
        grid = [setting for setting in omega_grid(block) if setting.strategy == strategy]
        if len({s.values["omega"] for s in grid}) > 1 and len(grid) == len(set(map(grid_cell, grid))):
            others = [setting for setting in baselines(block, baseline) if setting not in grid]
            yield f"heat_map_{strategy}", _CAPTIONS["heat_map"], heat_maps(grid, others)
    best = leaders(block.main, lambda setting: (setting.strategy, str(setting.values.get("lr"))))
    chosen = [setting for setting in (settings if len(settings) <= CURVES_FOR_ALL_UP_TO else best) if setting.curves()]
    chosen.sort(key=lambda setting: sortable(setting.values.get("lr", 0)))
    caption = _CAPTIONS["curves"] + about_lows + _CHOSEN * (len(settings) > CURVES_FOR_ALL_UP_TO)
    pages = math.ceil(len(chosen) / ROWS_PER_FIGURE)
    for page in range(pages):
        rows = chosen[page * len(chosen) // pages : (page + 1) * len(chosen) // pages]
        yield f"curves_{page + 1}", caption, curves_figure(rows)
    if len(switching) > RECOVERY_FOR_ALL_UP_TO:
        yield "recovery", _CAPTIONS["recovery"] + _CHOSEN, recovery_figure([s for s in switching if s in best])
    elif switching:
        yield "recovery", _CAPTIONS["recovery"], recovery_figure(switching)
