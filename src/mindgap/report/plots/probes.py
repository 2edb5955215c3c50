"""Figures for the probes, which record what happens inside the network during a run."""

from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure

from mindgap.data.timeline import Timeline
from mindgap.report.plots.style import (
    COLOURS,
    MARKERS,
    PAGE_WIDTH,
    add_legend_below,
    escape_math,
    integer_ticks,
    line_style,
    mark_switches,
    save,
    style_panel,
    with_print_style,
)

_CLOSE_UP_STEPS = 20
# The moments around a switch at which features are recorded, with their panels' titles, in the order of the columns.
_MOMENT_TITLES = {"before": "before task {}", "one_update": "one update into task {}", "end": "end of task {}"}


@with_print_style
def probe_series_figure(series: dict[str, list[tuple[int, float]]], timeline: Timeline, label: str) -> Figure:
    """Plot a probe's values over the whole run, beside a close-up of the first switch on its own scale.

    Args:
        series: The (step, value) points of each line, by its name in the legend.
        timeline: The run's tasks and the steps at which they switch.
        label: The label of the vertical axis.
    """
    figure = Figure(figsize=(PAGE_WIDTH, 2.6), layout="constrained")
    whole_run, close_up = figure.subplots(1, 2, width_ratios=[2.2, 1])
    first_switch = timeline.switches[0] if timeline.switches else 0
    # The task after the first switch need not be task 2, because leading tasks of 0 steps share one switch.
    new_task, _, task_length = timeline.after(min(first_switch + 1, timeline.total))
    close_up_end = first_switch + min(_CLOSE_UP_STEPS, task_length)

    for index, points in enumerate(series.values()):
        steps, values = np.array(points).T
        style = line_style(index, len(series)) | {"marker": MARKERS[index % len(MARKERS)], "markersize": 2}
        # Each task has its own examples and reference values, so a NaN breaks the line at each later switch.
        breaks = np.searchsorted(steps, timeline.switches[1:], side="right")
        whole_run.plot(np.insert(steps, breaks, np.nan), np.insert(values, breaks, np.nan), **style)
        in_close_up = (first_switch <= steps) & (steps <= close_up_end)
        close_up.plot(steps[in_close_up] - first_switch, values[in_close_up], **style)

    add_legend_below(figure, list(zip(whole_run.lines, series, strict=True)))
    mark_switches(whole_run, timeline.switches)
    close_up.xaxis.set_major_locator(integer_ticks(4))
    style_panel(whole_run, xlabel="step", ylabel=escape_math(fill(label, 28)))
    style_panel(close_up, xlabel=f"steps into task {new_task}")
    return figure


@with_print_style
def feature_scatter_figure(panels: dict[tuple[int, str], tuple[np.ndarray, np.ndarray, float]]) -> Figure:
    """Plot features in two dimensions, with a row for each switch and a column for each moment around it.

    A class keeps its colour and marker along a row.

    Args:
        panels: By the new task's number and the moment ("before", "one_update" or "end"): the points, with shape
            (examples, 2); their class labels; and the nearest-neighbour accuracy in percent.
    """
    tasks = sorted({task for task, _ in panels})
    moments = list(_MOMENT_TITLES)
    figure = Figure(figsize=(PAGE_WIDTH, 0.3 + 2.3 * len(tasks)), layout="constrained")
    for (task, moment), (points, labels, neighbour_accuracy) in panels.items():
        position = len(moments) * tasks.index(task) + moments.index(moment) + 1
        axes = figure.add_subplot(len(tasks), len(moments), position)
        for index, label in enumerate(np.unique(labels)):
            x, y = points[labels == label].T
            colour = COLOURS[index % len(COLOURS)]
            axes.scatter(x, y, s=6, color=colour, marker=MARKERS[index % len(MARKERS)], linewidths=0)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"{_MOMENT_TITLES[moment].format(task)}\nnearest-neighbour accuracy {neighbour_accuracy:.0f}%")
    return figure


@with_print_style
def save_with_title(figure: Figure, title: str, path: Path) -> None:
    """Give a probe's figure its title, and save it to `path`."""
    figure.suptitle(escape_math(title), wrap=True)
    save(figure, path)
