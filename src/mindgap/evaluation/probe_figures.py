"""The probes' figures."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mindgap.data.timeline import Timeline
from mindgap.store.plots import CLOSE_UP_STEPS, COLOURS, MARKERS, line_style, mark_switches, plain, save, tidy

MOMENTS = {"before": "before task {}", "one_update": "one update into task {}", "end": "end of task {}"}


def over_steps(series: dict[str, list[tuple[int, float]]], timeline: Timeline, label: str) -> Figure:
    """The whole run, beside a close-up of the first switch."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    whole, close = figure.subplots(1, 2, width_ratios=[2.2, 1], sharey=True)
    for index, (name, points) in enumerate(series.items()):
        steps, values = np.array(points).T
        style = line_style(index, len(series)) | {"marker": MARKERS[index % len(MARKERS)], "markersize": 2.5}
        # Each task has its own rows and reference, so the line breaks at a switch.
        breaks = np.searchsorted(steps, timeline.ends[1:-1], side="right")
        whole.plot(np.insert(steps, breaks, np.nan), np.insert(values, breaks, np.nan), label=plain(name), **style)
        near = steps <= min(timeline.ends[0] + CLOSE_UP_STEPS, timeline.ends[1])
        close.plot(steps[near] - timeline.ends[0], values[near], **style)
    mark_switches(whole, timeline.ends[:-1])
    tidy(whole, xlabel="step", ylabel=label)
    tidy(close, xlabel="steps into task 2")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def scatter_panels(panels: dict[tuple[int, str], tuple[np.ndarray, np.ndarray, float]]) -> Figure:
    """A row per switch and a column per moment. A class keeps its colour and marker along a row."""
    tasks = sorted({task for task, _ in panels})
    figure = Figure(figsize=(9, 0.4 + 2.9 * len(tasks)), layout="constrained")
    for (task, moment), (points, labels, separation) in panels.items():
        axes = figure.add_subplot(len(tasks), 3, 3 * tasks.index(task) + list(MOMENTS).index(moment) + 1)
        for index, label in enumerate(np.unique(labels)):
            colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
            x, y = points[labels == label].T
            axes.scatter(x, y, s=9, color=colour, marker=marker, linewidths=0)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"{MOMENTS[moment].format(task)}\nnearest-neighbour accuracy {separation:.0f}%", fontsize=9)
    return figure


def finish(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(plain(title), fontsize=11)
    save(figure, path)
