"""The report's figures. Margins are set by hand, because automatic layout would triple the time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mindgap.report.grouping import Block, Setting
from mindgap.report.papers.tables import best, omega_grid
from mindgap.store.plots import COLOURS, MARKERS, draw_close_up, draw_overview, plain, tidy

CURVES_FOR_ALL_UP_TO = 12
ROWS_PER_FIGURE = 4


def figures(block: Block) -> Iterator[tuple[str, str, Figure]]:
    """Each figure's file name, caption and drawing."""
    settings = [setting for setting in block.settings if setting.complete]
    chosen = settings if len(settings) <= CURVES_FOR_ALL_UP_TO else _best_of_each(block)
    chosen = sorted((s for s in chosen if s.complete), key=lambda setting: setting.values.get("lr", 0))
    caption = "Accuracy per task: the mean over seeds in a band of ±1 SD, with close-ups of the switches."
    caption += " For each strategy and η, the setting with the lowest gap." if len(chosen) < len(settings) else ""
    pages = math.ceil(len(chosen) / ROWS_PER_FIGURE)
    for page in range(pages):
        rows = chosen[page * len(chosen) // pages : (page + 1) * len(chosen) // pages]
        yield f"curves_{page + 1}", caption, curves_figure(rows, block.title)
    for strategy in dict.fromkeys(setting.strategy for setting in omega_grid(block)):
        grid = [setting for setting in omega_grid(block) if setting.strategy == strategy]
        if len({s.values["omega"] for s in grid}) > 1 and len(grid) == len({_cell(s) for s in grid}):
            yield f"heat_map_{strategy}", "Means over completed runs.", _heat_maps(grid, f"{strategy} on {block.title}")
    if switching := [setting for setting in settings if setting.by_seed("worst_drop")]:
        yield "trade_off", "Means ± 1 SD over seeds. Up and to the left is better.", _trade_off(switching, block.title)
        yield "recovery", "A mark for each seed, switch and earlier task.", _recovery(switching, block.title)


def _best_of_each(block: Block) -> list[Setting]:
    alike = defaultdict(list)
    for setting in block.main:
        alike[setting.strategy, setting.values.get("lr")].append(setting)
    return [best(members) or members[0] for members in alike.values()]


def curves_figure(settings: Sequence[Setting], title: str) -> Figure:
    """A row for each setting, on the same scales: the whole run, then up to three switches."""
    runs = [[run.curves(setting.readout) for run in setting.complete] for setting in settings]
    switches = sorted(
        {round(index) for index in np.linspace(0, len(runs[0][0].ends) - 2, 3) if len(runs[0][0].ends) > 1}
    )
    legend_rows = -(-len(runs[0][0].ends) // 8)
    head = 0.75 + 0.2 * legend_rows
    height = 2.1 * len(settings) + head
    figure = Figure(figsize=(11, height))
    margins = {"left": 0.06, "right": 0.985, "bottom": 0.5 / height, "top": 1 - head / height}
    grid = figure.subplots(
        len(settings),
        1 + len(switches),
        squeeze=False,
        sharex="col",
        sharey=True,
        width_ratios=[3] + [1] * len(switches),
        gridspec_kw={**margins, "hspace": 0.28, "wspace": 0.08},
    )
    for (whole, *close_ups), setting, curves in zip(grid, settings, runs, strict=True):
        names = [run.summary.get("task_names", []) for run in setting.complete]
        draw_overview(whole, curves, names[0] if all(other == names[0] for other in names) else [])
        whole.set_title(plain(f"{setting.label}  (n={len(curves)})"), loc="left", fontsize=10, y=1)
        for axes, switch in zip(close_ups, switches, strict=True):
            draw_close_up(axes, curves, switch)
        for axes in (whole, *close_ups):
            axes.label_outer()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper center", ncols=8, frameon=False, fontsize=9,
                  bbox_to_anchor=(0.5, 1 - 0.25 / height))  # fmt: skip
    figure.suptitle(plain(title), y=1 - 0.08 / height, fontsize=11)
    return figure


def _cell(setting: Setting) -> tuple[float, float]:
    return setting.values["lr"], setting.values["omega"]


def _heat_maps(grid: list[Setting], title: str) -> Figure:
    rates, omegas = (sorted(set(values)) for values in zip(*map(_cell, grid), strict=True))
    figure = Figure(figsize=(11, 1.5 + 0.6 * len(rates)))
    height = figure.get_figheight()
    panels = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.55 / height})
    figure.subplots_adjust(top=1 - 0.7 / height)
    for axes, metric, name in zip(panels, ("stability_gap", "final_acc"), ("gap", "final accuracy"), strict=True):
        means = np.full((len(rates), len(omegas)), np.nan)
        places = [(rates.index(lr), omegas.index(omega)) for lr, omega in map(_cell, grid)]
        means[tuple(zip(*places, strict=True))] = [setting.estimate(metric).mean for setting in grid]
        image = axes.imshow(means, cmap="cividis", aspect="auto")
        for setting, (row, column) in zip(grid, places, strict=True):
            mean, failed = means[row, column], len(setting.runs) - len(setting.complete)
            text = ("–" if np.isnan(mean) else f"{mean:.2f}") + (f"\n{failed} failed" if failed else "")
            dark = not np.isnan(mean) and image.norm(mean) < 0.55
            axes.text(column, row, text, ha="center", va="center", color="white" if dark else "black", fontsize=9)
        axes.set_xticks(range(len(omegas)), map(str, omegas))
        axes.set_yticks(range(len(rates)), map(str, rates))
        axes.set(xlabel="ω", ylabel="η", title=f"{name} (%)")
    figure.suptitle(plain(title), fontsize=11)
    return figure


def _trade_off(settings: list[Setting], title: str) -> Figure:
    """A strategy keeps its colour, and each setting has a number, since markers run out."""
    figure = Figure(figsize=(11, max(4.5, 0.19 * len(settings) + 0.6)))
    axes = figure.add_axes((0.07, 0.12, 0.58, 0.8))
    strategies = list(dict.fromkeys(setting.strategy for setting in settings))
    for index, setting in enumerate(settings):
        drop, final = setting.estimate("worst_drop"), setting.estimate("final_acc")
        colour = COLOURS[strategies.index(setting.strategy) % len(COLOURS)]
        spreads = {"xerr": np.nan_to_num(drop.spread), "yerr": np.nan_to_num(final.spread)}
        axes.errorbar(drop.mean, final.mean, **spreads, color=colour, elinewidth=0.6, linestyle="none")
        label = plain(fill(f"{index + 1}: {setting.label}", 58))
        axes.plot(drop.mean, final.mean, MARKERS[index % len(MARKERS)], color=colour, label=label)
        axes.annotate(str(index + 1), (drop.mean, final.mean), (4, 3), textcoords="offset points", fontsize=8)
    drops = [setting.estimate("worst_drop").mean for setting in settings]
    if max(drops) > 10 * max(1, min(drops)):
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.ticklabel_format(axis="y", useOffset=False)
    tidy(axes, xlabel="worst drop (points)", ylabel="final accuracy (%)", title=plain(title))
    figure.legend(loc="center left", bbox_to_anchor=(0.66, 0.5), frameon=False, fontsize=8)
    return figure


def _recovery(settings: list[Setting], title: str) -> Figure:
    height = 1.1 + 0.24 * len(settings)
    figure = Figure(figsize=(11, height))
    axes: Axes = figure.add_axes((0.34, 0.55 / height, 0.52, 1 - 0.95 / height))
    for row, setting in enumerate(settings):
        steps = [s for run in setting.complete for switch in setting.metrics(run)["recovery_steps"] for s in switch]
        back = [count for count in steps if count is not None]
        axes.plot(back, [row] * len(back), "|", color=COLOURS[0], markersize=9, alpha=0.6)
        if never := len(steps) - len(back):
            text = f"{never} of {len(steps)} never"
            axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_yticks(range(len(settings)), [plain(setting.label) for setting in settings], fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, xlabel="steps until an earlier task is back within one point", title=plain(title))
    axes.set_ylim(len(settings) - 0.4, -0.6)
    return figure
