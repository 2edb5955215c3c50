"""Panels of accuracy over steps and of the drop after a switch, and a single run's figure, which is made of both.

Besides its scheduled evaluations, a run may search for the steps at which accuracy is lowest. Those extra evaluations
were chosen for being low, so they are drawn as separate marks and never pull a line down.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D

from mindgap.metrics.drops import DropCurve, align_drop_curves, drop_curves_by_switch
from mindgap.metrics.glossary import readout_label
from mindgap.metrics.history import Curves
from mindgap.report.plots.style import (
    COLOURS,
    PAGE_WIDTH,
    LegendEntry,
    add_legend_below,
    escape_math,
    integer_ticks,
    line_style,
    mark_switches,
    round_number_ticks,
    set_wrapped_title,
    shorten_middle,
    style_panel,
    task_legend_or_colour_bar,
    with_print_style,
)

_MAX_SWITCH_PANELS = 4
_TITLE_CHARACTERS_PER_ROW = 72  # shared among the panels of a row
_FAINT_LINE: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.4}  # for the stretches between evaluations


def draw_accuracy(axes: Axes, runs: Sequence[Curves]) -> None:
    """Draw each task's accuracy over the steps, as the mean over `runs` in a band of ±1 standard deviation.

    Lines join the scheduled evaluations. The evaluations that the search for minima added are dots.
    """
    runs = [run.stretched_to(runs[0]) for run in runs]
    scheduled_runs = [run.without_lows() for run in runs]
    all_steps = np.unique(np.concatenate([run.steps for run in scheduled_runs]))
    accuracies = np.stack([run.interpolate_at(all_steps) for run in scheduled_runs])  # (runs, steps, tasks)
    task_count = accuracies.shape[2]
    for task_index in range(task_count):
        known_in_all_runs = np.isfinite(accuracies[:, :, task_index]).all(axis=0)
        steps = all_steps[known_in_all_runs]
        values = accuracies[:, known_in_all_runs, task_index]
        mean = values.mean(axis=0)
        style = line_style(task_index, task_count)
        axes.plot(steps, mean, marker=marker_for_short_line(len(steps)), markersize=3, **style)
        for run in runs:
            from_search = np.isin(run.steps, run.lows)
            search_accuracies = run.accuracy[from_search, task_index]
            axes.scatter(run.steps[from_search], search_accuracies, s=2, color=style["color"], linewidths=0)
        if len(runs) > 1 and task_count <= len(COLOURS):
            deviation = values.std(axis=0, ddof=1)
            lower = np.clip(mean - deviation, 0, 100)
            upper = np.clip(mean + deviation, 0, 100)
            axes.fill_between(steps, lower, upper, color=style["color"], alpha=0.18, linewidth=0)

    first_run = runs[0]
    mark_switches(axes, first_run.steps[first_run.task_end_indices[:-1]])
    axes.xaxis.set_major_locator(integer_ticks(5))
    axes.yaxis.set_major_locator(round_number_ticks(5))
    axes.ticklabel_format(useOffset=False)
    style_panel(axes, xlabel="step", ylabel="accuracy (%)")


def marker_for_short_line(point_count: int) -> str | None:
    """Return a round marker for a line of one or two points, which would be hard to see without, and else None."""
    return "o" if point_count < 3 else None


def draw_drop(axes: Axes, curves_per_seed: Sequence[DropCurve], band: bool = False, **style: Any) -> Artist:
    """Draw the accuracy drop after a switch as the mean over seeds, and return the line.

    The full line joins only evaluations at consecutive steps. Any other evaluation is a marker, and a faint line leads
    across the steps in between, where the drop is unknown.

    A cross marks each seed's lowest point, if the search for minima found it between scheduled evaluations.

    Args:
        axes: The panel to draw in.
        curves_per_seed: Each seed's drop over the steps since the switch.
        band: Whether to show the range from the smallest to the largest drop among the seeds.
        **style: Keyword arguments for `Axes.plot`. They must include `color`.
    """
    steps_since_switch, drops = align_drop_curves(curves_per_seed)  # drops has the shape (seeds, steps)
    lowest_points = [curve.lowest_point for curve in curves_per_seed if curve.lowest_point]
    if lowest_points:
        steps, depths = zip(*lowest_points, strict=True)
        axes.scatter(steps, depths, s=10, marker="x", color=style["color"], linewidths=0.7, zorder=3)

    if any(skips_steps(curve) for curve in curves_per_seed):
        points = np.column_stack([steps_since_switch, drops.mean(axis=0)])
        axes.add_collection(LineCollection([points], color=style["color"], zorder=1.5, **_FAINT_LINE))

    # Where one seed was not evaluated, the mean is not a measurement either.
    is_measured = np.all([np.isin(steps_since_switch, curve.steps_since_switch) for curve in curves_per_seed], axis=0)
    measured_steps = steps_since_switch[is_measured].astype(float)
    breaks = np.flatnonzero(np.diff(measured_steps) > 1) + 1
    x = np.insert(measured_steps, breaks, np.nan)  # matplotlib breaks a line at a NaN
    y = np.insert(drops[:, is_measured], breaks, np.nan, axis=1)

    # Both ends of each unbroken stretch get a marker, and so does an evaluation that stands alone.
    is_break = np.pad(np.isnan(x), 1, constant_values=True)
    is_end = (is_break[:-2] | is_break[2:]) & (x > 0)
    if band and len(curves_per_seed) > 1:
        smallest = y.min(axis=0)
        largest = y.max(axis=0)
        axes.fill_between(x, smallest, largest, color=style["color"], alpha=0.15, linewidth=0)
        axes.vlines(x[is_end], smallest[is_end], largest[is_end], color=style["color"], alpha=0.2, linewidth=2)
    style = {"marker": ".", "markersize": 3, "markevery": is_end.tolist()} | style
    return axes.plot(x, y.mean(axis=0), **style)[0]


def skips_steps(curve: DropCurve) -> bool:
    """Return whether a drop curve has steps without a scheduled evaluation."""
    return bool((np.diff(curve.steps_since_switch) > 1).any())


def unevaluated_legend_entry() -> LegendEntry:
    """Return the legend entry for the faint lines that `draw_drop` draws between evaluations."""
    return Line2D([], [], color="0.2", **_FAINT_LINE), "between evaluations (not measured)"


def lowest_point_legend_entry() -> LegendEntry:
    """Return the legend entry for the crosses that mark the lowest points which the search for minima found."""
    cross = Line2D([], [], color="0.2", linestyle="none", marker="x", markersize=3)
    return cross, "lowest point of a run (found by search)"


def use_log_steps_axis(axes: Axes) -> None:
    """Give a panel that is already drawn a logarithmic axis of steps since the switch, because a drop is brief."""
    last_step = max(1, axes.dataLim.x1)
    axes.set_xscale("function", functions=(np.log1p, np.expm1))  # unlike a plain log scale, this can show step 0
    candidates = [0, 1, *(10**exponent for exponent in range(1, 8))]
    if last_step < 100:
        candidates += [3, 30]
    ticks = sorted(tick for tick in candidates if tick <= last_step)
    axes.set_xticks(ticks, [f"{tick // 1000}k" if tick >= 1000 else str(tick) for tick in ticks])
    axes.set(xlim=(0, last_step), xlabel="steps since the switch")


def format_drop_panel(axes: Axes) -> None:
    """Set the scales and labels of a panel whose drops are already drawn, so that a drop points downwards."""
    smallest_drop = min(0, axes.dataLim.y0)
    largest_drop = max(1, axes.dataLim.y1)  # at least a point, so that one test example cannot fill the panel
    use_log_steps_axis(axes)
    axes.yaxis.set_major_locator(round_number_ticks(5))
    axes.axhline(0, color="0.4", linewidth=0.6, zorder=1)
    margin = 0.06 * (largest_drop - smallest_drop)
    style_panel(axes, ylim=(largest_drop + margin, smallest_drop - margin), ylabel="accuracy drop\n(points)")


@with_print_style
def accuracy_figure(by_readout: Mapping[str, Curves], title: str, task_names: Sequence[str] = ()) -> Figure:
    """Plot one run: each task's accuracy on top, and the drop after the worst switches below.

    Args:
        by_readout: The accuracy curves of each read-out. The first is the served one, which makes the predictions.
        title: The figure's title. It may have several lines.
        task_names: The tasks' names, if they have any.
    """
    served_readout = next(iter(by_readout))
    # For each read-out, the drop of the hardest-hit earlier task after each switch, by the new task's number.
    drops_by_readout = {readout: drop_curves_by_switch(curves) for readout, curves in by_readout.items()}
    served_drops = drops_by_readout[served_readout]
    worst_first = sorted(served_drops, key=lambda task: -served_drops[task].depth)
    shown_tasks = sorted(worst_first[:_MAX_SWITCH_PANELS])

    figure = Figure(figsize=(PAGE_WIDTH, 4.3 if shown_tasks else 2.6), layout="constrained")
    set_wrapped_title(figure, title)
    grid = figure.add_gridspec(2, height_ratios=[4, 3]) if shown_tasks else figure.add_gridspec(1)
    accuracy_panels = _draw_accuracy_row(grid[0], by_readout)
    task_count = by_readout[served_readout].accuracy.shape[1]
    legend_entries = task_legend_or_colour_bar(figure, accuracy_panels, task_count, task_names)
    if shown_tasks:
        legend_entries += _draw_drop_row(grid[1], drops_by_readout, shown_tasks, task_names)
    if legend_entries:
        add_legend_below(figure, legend_entries)
    return figure


def _draw_accuracy_row(area: SubplotSpec, curves_by_readout: Mapping[str, Curves]) -> list[Axes]:
    """Draw a panel of accuracies for each read-out, the served one first, and return the panels."""
    served_readout = next(iter(curves_by_readout))
    panels = list(area.subgridspec(1, len(curves_by_readout)).subplots(sharey=True, squeeze=False)[0])
    for axes, (readout, curves) in zip(panels, curves_by_readout.items(), strict=True):
        draw_accuracy(axes, [curves])
        axes.set(title=readout_label(readout, served_readout) if len(panels) > 1 else "", ylabel="")
    panels[0].set_ylabel("accuracy (%)")
    return panels


def _draw_drop_row(
    area: SubplotSpec,
    drops_by_readout: Mapping[str, Mapping[int, DropCurve]],
    new_tasks: list[int],
    task_names: Sequence[str],
) -> list[LegendEntry]:
    """Draw a panel for the switch into each of `new_tasks`, with a line for each read-out. Return legend entries.

    The served read-out comes first in `drops_by_readout`.
    """
    served_readout = next(iter(drops_by_readout))
    panels = area.subgridspec(1, len(new_tasks)).subplots(squeeze=False)[0]
    line_by_readout = {}
    for axes, task in zip(panels, new_tasks, strict=True):
        for index, (readout, drops) in enumerate(drops_by_readout.items()):
            style = line_style(index)
            style["color"] = "black" if readout == served_readout else "0.45"
            line_by_readout[readout] = draw_drop(axes, [drops[task]], **style)
        format_drop_panel(axes)
        panel_title = f"into task {task}"
        if task <= len(task_names):
            panel_title += f"\n{shorten_middle(task_names[task - 1], _TITLE_CHARACTERS_PER_ROW // len(new_tasks))}"
        axes.set(title=escape_math(panel_title), ylabel="")

    axis_label = "drop of the hardest-hit\nearlier task (points)"
    if len(new_tasks) < len(drops_by_readout[served_readout]):
        axis_label += f"\nat the {len(new_tasks)} worst switches"
    panels[0].set_ylabel(axis_label)

    entries = []
    if len(line_by_readout) > 1:
        entries += [
            (line, f"drop, {readout_label(readout, served_readout)}") for readout, line in line_by_readout.items()
        ]
    if any(drops[task].lowest_point for drops in drops_by_readout.values() for task in new_tasks):
        entries.append(lowest_point_legend_entry())
    if any(skips_steps(drops_by_readout[served_readout][task]) for task in new_tasks):
        entries.append(unevaluated_legend_entry())
    return entries
