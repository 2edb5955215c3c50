"""The probes' figures."""

from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure

from mindgap.data.timeline import Timeline
from mindgap.report.plots.style import (
    COLOURS,
    MARKERS,
    PAGE,
    for_print,
    legend_below,
    line_style,
    mark_switches,
    plain,
    save,
    tidy,
    whole_numbers,
)

CLOSE_UP_STEPS = 20
MOMENTS = {"before": "before task {}", "one_update": "one update into task {}", "end": "end of task {}"}


@for_print
def over_steps(series: dict[str, list[tuple[int, float]]], timeline: Timeline, label: str) -> Figure:
    """The whole run, beside a close-up of the first switch on its own scale."""
    figure = Figure(figsize=(PAGE, 2.6), layout="constrained")
    whole, close = figure.subplots(1, 2, width_ratios=[2.2, 1])
    switch = timeline.switches[0] if timeline.switches else 0  # leading tasks of 0 steps share theirs
    task, _, length = timeline.after(min(switch + 1, timeline.total))
    for index, points in enumerate(series.values()):
        steps, values = np.array(points).T
        style = line_style(index, len(series)) | {"marker": MARKERS[index % len(MARKERS)], "markersize": 2}
        # Each task has its own rows and reference, so the line breaks at a switch.
        breaks = np.searchsorted(steps, timeline.switches[1:], side="right")
        whole.plot(np.insert(steps, breaks, np.nan), np.insert(values, breaks, np.nan), **style)
        near = (switch <= steps) & (steps <= switch + min(CLOSE_UP_STEPS, length))
        close.plot(steps[near] - switch, values[near], **style)
    legend_below(figure, list(zip(whole.lines, series, strict=True)))
    mark_switches(whole, timeline.switches)
    close.xaxis.set_major_locator(whole_numbers(4))
    tidy(whole, xlabel="step", ylabel=plain(fill(label, 28)))
    tidy(close, xlabel=f"steps into task {task}")
    return figure


@for_print
def scatter_panels(panels: dict[tuple[int, str], tuple[np.ndarray, np.ndarray, float]]) -> Figure:
    """A row per switch and a column per moment. A class keeps its colour and marker along a row."""
    tasks = sorted({task for task, _ in panels})
    figure = Figure(figsize=(PAGE, 0.3 + 2.3 * len(tasks)), layout="constrained")
    for (task, moment), (points, labels, separation) in panels.items():
        axes = figure.add_subplot(len(tasks), 3, 3 * tasks.index(task) + list(MOMENTS).index(moment) + 1)
        for index, label in enumerate(np.unique(labels)):
            colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
            x, y = points[labels == label].T
            axes.scatter(x, y, s=6, color=colour, marker=marker, linewidths=0)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"{MOMENTS[moment].format(task)}\nnearest-neighbour accuracy {separation:.0f}%")
    return figure


@for_print
def finish(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(plain(title), wrap=True)
    save(figure, path)
