"""Panels of accuracy over steps and of the drop after a switch, and the figure of one run that is made of them."""

from collections.abc import Mapping, Sequence
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mindgap.metrics.drops import DropCurve, aligned, dips
from mindgap.metrics.glossary import role
from mindgap.metrics.history import Curves
from mindgap.report.plots.style import (
    COLOURS,
    PAGE,
    for_print,
    legend_below,
    line_style,
    mark_switches,
    plain,
    shortened,
    task_key,
    tidy,
    whole_numbers,
)

SWITCHES_SHOWN = 4
LIVE_LINE: dict[str, Any] = {"linestyle": (0, (1, 1.2)), "linewidth": 1.1}


def draw_accuracy(axes: Axes, runs: Sequence[Curves]) -> None:
    """Accuracy per task. Several runs give their mean, in a band of ±1 SD. The search's lows are dots."""
    scheduled = [run.without_lows() for run in runs]
    steps = np.unique(np.concatenate([run.steps for run in scheduled]))
    stack = np.stack([run.at(steps) for run in scheduled])
    for task in range(tasks := stack.shape[2]):
        known = np.isfinite(stack[:, :, task]).all(axis=0)
        x, values, style = steps[known], stack[:, known, task], line_style(task, tasks)
        axes.plot(x, mean := values.mean(axis=0), marker="o" if len(x) < 3 else None, markersize=3, **style)
        for run in runs:
            is_low = np.isin(run.steps, run.lows)
            axes.scatter(run.steps[is_low], run.accuracy[is_low, task], s=2, color=style["color"], linewidths=0)
        if len(runs) > 1 and tasks <= len(COLOURS):
            band = np.clip(mean + np.outer([-1, 1], values.std(axis=0, ddof=1)), 0, 100)
            axes.fill_between(x, *band, color=style["color"], alpha=0.18, linewidth=0)
    mark_switches(axes, runs[0].steps[runs[0].ends[:-1]])
    axes.xaxis.set_major_locator(whole_numbers(5))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(useOffset=False)
    tidy(axes, xlabel="step", ylabel="accuracy (%)")


def draw_dip(axes: Axes, seeds: Sequence[DropCurve], band: bool = False, **style: Any) -> Artist:
    """The mean over seeds, in a band from the least to the most. A cross is a bottom that the search found."""
    since, drops = aligned(seeds)
    if bottoms := [seed.bottom for seed in seeds if seed.bottom]:
        steps, depths = zip(*bottoms, strict=True)
        axes.scatter(steps, depths, s=10, marker="x", color=style["color"], linewidths=0.7, zorder=3)
    if band and len(seeds) > 1:
        axes.fill_between(since, drops.min(axis=0), drops.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(since, drops.mean(axis=0), **style)[0]


def search_key() -> tuple[Artist, str]:
    """The legend's entry for the crosses."""
    return Line2D([], [], color="0.2", linestyle="none", marker="x", markersize=3), "bottom found by the search"


def since_the_switch(axes: Axes) -> None:
    """Make a drawn panel logarithmic in time, since a dip is over so soon."""
    last = max(1, axes.dataLim.x1)
    axes.set_xscale("function", functions=(np.log1p, np.expm1))
    ticks = [tick for tick in (0, 1, *[3, 30] * int(last < 100), *10 ** np.arange(1, 8)) if tick <= last]
    axes.set_xticks(ticks, [f"{tick // 1000}k" if tick >= 1000 else str(tick) for tick in ticks])
    axes.set(xlim=(0, last), xlabel="steps since the switch")


def drop_axes(axes: Axes) -> None:
    """Scale a panel whose dips are drawn: down for a drop."""
    least, most = min(0, axes.dataLim.y0), max(1, axes.dataLim.y1)  # one test row should not fill the panel
    since_the_switch(axes)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.axhline(0, color="0.4", linewidth=0.6, zorder=1)
    margin = 0.06 * (most - least)
    tidy(axes, ylim=(most + margin, least - margin), ylabel="drop (points)")


@for_print
def accuracy_figure(by_readout: Mapping[str, Curves], title: str, task_names: Sequence[str] = ()) -> Figure:
    """One run: accuracy per task by each read-out, the served one first, and the drop at the worst switches."""
    served = next(iter(by_readout))
    by_task = {readout: dips(curves) for readout, curves in by_readout.items()}
    worst = sorted(by_task[served], key=lambda task: -by_task[served][task].depth)[:SWITCHES_SHOWN]
    figure = Figure(figsize=(PAGE, 4.3 if worst else 2.6), layout="constrained")
    figure.suptitle(plain("\n".join(fill(line, 95) for line in title.splitlines())))
    grid = figure.add_gridspec(2, height_ratios=[4, 3]) if worst else figure.add_gridspec(1)
    overviews = grid[0].subgridspec(1, len(by_readout)).subplots(sharey=True, squeeze=False)[0]
    for axes, (readout, curves) in zip(overviews, by_readout.items(), strict=True):
        draw_accuracy(axes, [curves])
        axes.set(title=role(readout, served) if len(by_readout) > 1 else "", ylabel="")
    overviews[0].set_ylabel("accuracy (%)")
    entries = task_key(figure, list(overviews), by_readout[served].accuracy.shape[1], task_names)
    if worst:
        panels = grid[1].subgridspec(1, len(worst)).subplots(squeeze=False)[0]
        for axes, task in zip(panels, sorted(worst), strict=True):
            lines = {}
            for index, (readout, own) in enumerate(by_task.items()):
                style = line_style(index) | {"color": "0.45" if index else "black"}
                lines[readout] = draw_dip(axes, [own[task]], band=False, **style)
            drop_axes(axes)
            letters = 72 // len(worst)
            name = f"\n{shortened(task_names[task - 1], letters)}" if task <= len(task_names) else ""
            axes.set(title=plain(f"into task {task}{name}"), ylabel="")
        some = f"\nat the {len(worst)} worst switches" if len(worst) < len(by_task[served]) else ""
        panels[0].set_ylabel(f"drop of the hardest-hit\nearlier task (points){some}")
        if len(lines) > 1:
            entries += [(line, f"drop, {role(readout, served)}") for readout, line in lines.items()]
    if any(by_switch[task].bottom for by_switch in by_task.values() for task in worst):
        entries += [search_key()]
    if entries:
        legend_below(figure, entries)
    return figure
