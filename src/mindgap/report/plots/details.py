"""Figures for looking things up: each setting's curves, η × ω heat maps, and recovery times."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import Normalize, SymLogNorm
from matplotlib.figure import Figure

from mindgap.metrics.drops import dips_of_tasks, recoveries
from mindgap.report.grouping import RunGroup
from mindgap.report.plots.accuracy import draw_accuracy, draw_dip, drop_axes
from mindgap.report.plots.style import (
    COLOURS,
    PAGE,
    for_print,
    legend_below,
    line_style,
    plain,
    shortened,
    task_key,
    tidy,
    whole_numbers,
)
from mindgap.report.significance import counterpart
from mindgap.report.table import number


@for_print
def curves_figure(settings: Sequence[RunGroup]) -> Figure:
    """A row for each setting: the whole run on a shared scale, and each task's drop on its own."""
    by_task = [[dips_of_tasks(curves) for curves in setting.curves()] for setting in settings]
    tasks, widths = settings[0].curves()[0].accuracy.shape[1], [2, 1] if by_task[0][0] else [1]
    figure = Figure(figsize=(PAGE, 0.3 + 1.35 * len(settings)), layout="constrained")
    grid = figure.subplots(len(settings), len(widths), squeeze=False, sharex="col", width_ratios=widths)
    for (whole, *close_ups), setting, seeds in zip(grid, settings, by_task, strict=True):
        if whole is not grid[0, 0]:
            whole.sharey(grid[0, 0])
        draw_accuracy(whole, setting.curves())
        whole.set_title(plain(f"{shortened(setting.label, 65)} (n={len(seeds)})"), loc="left", y=1)
        for axes in close_ups:
            for task in set(seeds[0]).intersection(*seeds):
                draw_dip(axes, [seed[task] for seed in seeds], **line_style(task - 1, tasks))
            drop_axes(axes)
    for axes in grid[:-1].flat:
        axes.set_xlabel("")
    names = settings[0].task_names() if all(s.task_names() == settings[0].task_names() for s in settings) else []
    if entries := task_key(figure, list(grid[:, -1]), tasks, names):
        legend_below(figure, entries)
    return figure


def grid_cell(setting: RunGroup) -> tuple[float, float]:
    return setting.values["lr"], setting.values["omega"]


@for_print
def heat_maps(grid: list[RunGroup], baselines: list[RunGroup]) -> Figure:
    """The baseline at each η is the first column. Lighter is better in both panels."""
    rates, omegas = (sorted(set(values)) for values in zip(*map(grid_cell, grid), strict=True))
    places = {}
    for setting in grid:
        lr = setting.values["lr"]
        if same_rate := [baseline for baseline in baselines if baseline.values.get("lr") == lr]:
            places[rates.index(lr), 0] = counterpart(setting, same_rate)
    headings = [plain(shortened(baselines[0].strategy, 9))] if places else []
    places |= {(rates.index(s.values["lr"]), len(headings) + omegas.index(s.values["omega"])): s for s in grid}
    headings += map(str, omegas)
    shape = (1, 2) if len(headings) <= 7 else (2, 1)
    figure = Figure(figsize=(PAGE, shape[0] * (0.7 + 0.38 * len(rates))), layout="constrained")
    looks = {
        "worst_drop": ("worst drop (points)", "cividis_r", SymLogNorm(1)),
        "final_acc": ("final accuracy (%)", "cividis", Normalize()),
    }
    for axes, (metric, (title, colours, norm)) in zip(figure.subplots(*shape), looks.items(), strict=True):
        means = np.full((len(rates), len(headings)), np.nan)
        means[tuple(zip(*places, strict=True))] = [setting.mean(metric) for setting in places.values()]
        image = axes.imshow(means, cmap=colours, norm=norm if np.isfinite(means).any() else None, aspect="auto")
        for (row, column), setting in places.items():
            mean = means[row, column]
            text = number(mean) + (f"\n{setting.failures} failed" if setting.failures else "")
            ink = "white" if not np.isnan(mean) and image.cmap(image.norm(mean))[1] < 0.52 else "black"
            axes.text(column, row, text, ha="center", va="center", color=ink, fontsize=7, in_layout=False)
        if len(headings) > len(omegas):
            axes.axvline(0.5, color="white", linewidth=3)
        axes.set_xticks(range(len(headings)), headings)
        axes.set_yticks(range(len(rates)), map(str, rates))
        axes.set(xlabel=plain(f"ω of {shortened(grid[0].strategy, 40)}"), ylabel="η", title=title)
    return figure


@for_print
def recovery_figure(settings: list[RunGroup]) -> Figure:
    figure = Figure(figsize=(PAGE, 0.6 + 0.16 * len(settings)), layout="constrained")
    axes = figure.add_subplot()
    for row, setting in enumerate(settings):
        metrics = [run.summary["by_readout"][setting.readout] for run in setting.complete]
        steps = [count for m in metrics for count in recoveries(m)]
        back = sorted({count for count in steps if count is not None})
        axes.plot(back, [row] * len(back), "|", color=COLOURS[0], markersize=7, alpha=0.7)
        if never := steps.count(None):
            text = f"{never} of {len(steps)} never"
            axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=7, color=COLOURS[1])
    axes.set_yticks(range(len(settings)), [plain(shortened(setting.label, 56)) for setting in settings])
    axes.xaxis.set_major_locator(whole_numbers(6))
    last = max(1, axes.dataLim.x1)
    tidy(axes, xlabel="steps until an earlier task is back within a point", xlim=(-0.03 * last, 1.03 * last))
    axes.set_ylim(len(settings) - 0.4, -0.6)
    return figure
