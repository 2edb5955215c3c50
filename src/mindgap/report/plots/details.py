"""Figures at the end of a report: each run group's curves, heat maps over η and ω, and recovery times."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, SymLogNorm
from matplotlib.figure import Figure

from mindgap.metrics.drops import DropCurve, drop_curves_by_task
from mindgap.report.groups import RunGroup
from mindgap.report.plots.accuracy import draw_accuracy, draw_drop, format_drop_panel
from mindgap.report.plots.style import (
    COLOURS,
    PAGE_WIDTH,
    add_legend_below,
    escape_math,
    integer_ticks,
    line_style,
    shorten_middle,
    style_panel,
    task_legend_or_colour_bar,
    with_print_style,
)
from mindgap.report.significance import closest_baseline
from mindgap.report.table import format_number
from mindgap.support.console import count_of

_MAX_COLUMNS_SIDE_BY_SIDE = 7  # wider heat maps go one above the other
_DARK_CELL_GREEN = 0.52  # a cell with less green than this is dark enough to need white text


@with_print_style
def curves_figure(groups: Sequence[RunGroup]) -> Figure:
    """Plot a row for each run group: every task's accuracy on the left, and its drop at its worst switch on the right.

    The left panels share a scale, and each right panel has its own. Runs without a switch have no right panel.
    """
    drops_per_group = [[drop_curves_by_task(curves) for curves in group.curves()] for group in groups]
    has_switch = bool(drops_per_group[0][0])
    task_count = groups[0].curves()[0].accuracy.shape[1]
    width_ratios = [2, 1] if has_switch else [1]
    figure = Figure(figsize=(PAGE_WIDTH, 0.3 + 1.35 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), len(width_ratios), squeeze=False, sharex="col", width_ratios=width_ratios)

    for row, (group, drops_per_seed) in enumerate(zip(groups, drops_per_group, strict=True)):
        accuracy_panel = panels[row, 0]
        if row > 0:
            accuracy_panel.sharey(panels[0, 0])
        draw_accuracy(accuracy_panel, group.curves())
        title = f"{shorten_middle(group.label, 60)} ({count_of(len(drops_per_seed), 'seed')})"
        accuracy_panel.set_title(escape_math(title), loc="left", y=1)
        if has_switch:
            _draw_drop_of_each_task(panels[row, 1], drops_per_seed, task_count)
    for axes in panels[:-1].flat:
        axes.set_xlabel("")

    task_names = groups[0].task_names()
    if any(group.task_names() != task_names for group in groups):
        task_names = []
    legend_entries = task_legend_or_colour_bar(figure, list(panels[:, -1]), task_count, task_names)
    if legend_entries:
        add_legend_below(figure, legend_entries)
    return figure


def _draw_drop_of_each_task(axes: Axes, drops_per_seed: list[dict[int, DropCurve]], task_count: int) -> None:
    """Draw a line for each task that has a drop curve in every seed. Each seed's curves are by the task's number."""
    tasks_in_every_seed = set(drops_per_seed[0]).intersection(*drops_per_seed)
    for task in sorted(tasks_in_every_seed):
        draw_drop(axes, [drops[task] for drops in drops_per_seed], **line_style(task - 1, task_count))
    format_drop_panel(axes)


@with_print_style
def heat_map_figure(groups: list[RunGroup], baselines: list[RunGroup]) -> Figure:
    """Plot the worst drop and the final accuracy over a grid of the learning rate η and the strength ω.

    Lighter is better in both panels.

    Args:
        groups: One strategy's run groups, each at a different η and ω.
        baselines: Run groups to compare with. Those at an η of the grid make up a first column.
    """
    learning_rates = sorted({group.settings["lr"] for group in groups})
    omegas = sorted({group.settings["omega"] for group in groups})

    group_by_cell = {}  # by row and column
    for group in groups:
        same_rate = [baseline for baseline in baselines if baseline.settings.get("lr") == group.settings["lr"]]
        if same_rate:
            group_by_cell[learning_rates.index(group.settings["lr"]), 0] = closest_baseline(group, same_rate)
    has_baseline_column = bool(group_by_cell)
    first_omega_column = 1 if has_baseline_column else 0
    for group in groups:
        row = learning_rates.index(group.settings["lr"])
        column = first_omega_column + omegas.index(group.settings["omega"])
        group_by_cell[row, column] = group

    column_labels = [str(omega) for omega in omegas]
    if has_baseline_column:
        column_labels.insert(0, escape_math(shorten_middle(baselines[0].strategy_name, 9)))
    panel_rows, panel_columns = (1, 2) if len(column_labels) <= _MAX_COLUMNS_SIDE_BY_SIDE else (2, 1)
    figure = Figure(figsize=(PAGE_WIDTH, panel_rows * (0.7 + 0.38 * len(learning_rates))), layout="constrained")
    drop_panel, accuracy_panel = figure.subplots(panel_rows, panel_columns)

    shape = (len(learning_rates), len(column_labels))
    _draw_heat_map(drop_panel, group_by_cell, shape, "worst_drop", "cividis_r", SymLogNorm(1))
    _draw_heat_map(accuracy_panel, group_by_cell, shape, "final_acc", "cividis", Normalize())
    for axes, title in ((drop_panel, "worst drop (points)"), (accuracy_panel, "final accuracy (%)")):
        if has_baseline_column:
            axes.axvline(0.5, color="white", linewidth=3)
        axes.set_xticks(range(len(column_labels)), column_labels)
        axes.set_yticks(range(len(learning_rates)), [str(rate) for rate in learning_rates])
        axes.set(
            xlabel=escape_math(f"ω of {shorten_middle(groups[0].strategy_name, 40)}"),
            ylabel="learning rate η",
            title=title,
        )
    return figure


def _draw_heat_map(
    axes: Axes,
    group_by_cell: dict[tuple[int, int], RunGroup],
    shape: tuple[int, int],
    metric: str,
    colour_map: str,
    colour_scale: Normalize,
) -> None:
    """Colour each (row, column) cell by its run group's mean, and write the mean and any failed runs in it."""
    means = np.full(shape, np.nan)
    for (row, column), group in group_by_cell.items():
        means[row, column] = group.mean(metric)
    image = axes.imshow(means, cmap=colour_map, norm=colour_scale if np.isfinite(means).any() else None, aspect="auto")

    for (row, column), group in group_by_cell.items():
        mean = means[row, column]
        text = format_number(mean)
        if group.failure_count:
            text += f"\n{group.failure_count} failed"
        is_dark = not np.isnan(mean) and image.cmap(image.norm(mean))[1] < _DARK_CELL_GREEN
        text_colour = "white" if is_dark else "black"
        axes.text(column, row, text, ha="center", va="center", color=text_colour, fontsize=7, in_layout=False)


@with_print_style
def recovery_figure(groups: list[RunGroup]) -> Figure:
    """Plot a row for each run group, with a mark at each recovery time and a count of the cases without one."""
    figure = Figure(figsize=(PAGE_WIDTH, 0.6 + 0.16 * len(groups)), layout="constrained")
    axes = figure.add_subplot()
    for row, group in enumerate(groups):
        times = group.recovery_times()
        distinct_times = sorted({time for time in times if time is not None})
        axes.plot(distinct_times, np.full(len(distinct_times), row), "|", color=COLOURS[0], markersize=7, alpha=0.7)
        if None in times:
            text = f"no recovery in {times.count(None)} of {count_of(len(times), 'case')}"
            axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=7, color=COLOURS[1])

    axes.set_yticks(range(len(groups)), [escape_math(shorten_middle(group.label, 44)) for group in groups])
    axes.xaxis.set_major_locator(integer_ticks(6))
    longest_time = max(1, axes.dataLim.x1)
    style_panel(axes, xlabel="steps until an earlier task recovers", xlim=(-0.03 * longest_time, 1.03 * longest_time))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    return figure
