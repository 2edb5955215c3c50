"""The figure of a chain of updates: accuracies, drops and flips after each update."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mindgap.report.chains import ChainNode
from mindgap.report.plots.style import (
    COLOURS,
    COLUMN_WIDTH,
    LegendEntry,
    add_legend_below,
    escape_math,
    line_style,
    round_number_ticks,
    shorten_middle,
    style_panel,
    task_legend_or_colour_bar,
    with_print_style,
)
from mindgap.report.timeline import ChainTimeline

_MAX_UPDATES_WITH_LARGE_MARKERS = 20
_MAX_TICKS = 8
_MAX_UPRIGHT_CHARACTERS = 32  # tick labels that need more room in total are slanted


@with_print_style
def timeline_figure(timeline: ChainTimeline) -> Figure:
    """Plot three panels over a chain's updates: each task's accuracy, the accuracy drops, and the flips.

    Flips are the earlier tasks' test examples that an update turned from right to wrong.
    """
    nodes = timeline.chain.main_line
    updates = timeline.main_line
    figure = Figure(figsize=(COLUMN_WIDTH, 3.7), layout="constrained")
    accuracy_panel, drop_panel, flips_panel = figure.subplots(3, sharex=True, height_ratios=[2, 1.2, 1])
    marker_size = 3 if len(nodes) <= _MAX_UPDATES_WITH_LARGE_MARKERS else 1.5

    legend_entries = _draw_accuracies(figure, accuracy_panel, nodes, updates, marker_size)
    legend_entries += _draw_drops(drop_panel, updates, marker_size)
    flips_panel.bar(updates["update"], updates["negative_flips"], color="0.45")
    flips_panel.set_ylim(0, 1.1 * max(1, flips_panel.dataLim.y1))

    panels = (
        (accuracy_panel, "mean_acc", "accuracy (%)"),
        (drop_panel, "worst_drop", "drop (points)"),
        (flips_panel, "negative_flips", "flips (%)"),
    )
    for axes, metric, axis_label in panels:
        crosses = _draw_abandoned_attempts(axes, timeline.abandoned_attempts, metric)
        axes.yaxis.set_major_locator(round_number_ticks(4 if axes is accuracy_panel else 3))
        style_panel(axes, ylabel=axis_label)
    if len(timeline.abandoned_attempts):
        legend_entries.append((crosses, "another attempt"))
    legend_entries += _hatch_unknown_updates([drop_panel, flips_panel], updates)

    _label_updates(flips_panel, nodes)
    flips_panel.set(xlabel="update", xlim=(-0.5, timeline.updates["update"].max() + 0.5))
    figure.align_ylabels([accuracy_panel, drop_panel, flips_panel])
    add_legend_below(figure, legend_entries)
    return figure


def _draw_accuracies(
    figure: Figure, axes: Axes, nodes: list[ChainNode], updates: pd.DataFrame, marker_size: float
) -> list[LegendEntry]:
    """Draw each task's accuracy after each update, and their mean. Return the legend entries."""
    task_count = max(len(node.accuracies) for node in nodes)
    accuracies = np.full((len(nodes), task_count), np.nan)  # a task is NaN until an update adds it
    for row, node in enumerate(nodes):
        accuracies[row, : len(node.accuracies)] = np.array(node.accuracies, float)
    for task_index in range(task_count):
        style = line_style(task_index, task_count)
        axes.plot(updates["update"], accuracies[:, task_index], marker="o", markersize=0.7 * marker_size, **style)

    newest_run = nodes[-1].run
    task_names = newest_run.summary["task_names"] if newest_run else []
    task_entries = task_legend_or_colour_bar(figure, [axes], task_count, task_names)
    (mean_line,) = axes.plot(
        updates["update"], updates["mean_acc"], color="0.2", linewidth=2, marker="s", markersize=marker_size
    )
    return [*task_entries, (mean_line, "mean accuracy")]


def _draw_drops(axes: Axes, updates: pd.DataFrame, marker_size: float) -> list[LegendEntry]:
    """Draw each update's worst and lasting drop as bars that point downwards. Return the legend entries."""
    numbers = updates["update"]
    entries: list[tuple[Any, str]] = [
        (axes.bar(numbers, updates["worst_drop"], color="0.75"), "worst drop"),
        (axes.bar(numbers, updates["lasting_loss"], color=COLOURS[1], width=0.5), "lasting drop"),
    ]
    if updates["live_worst_drop"].notna().any():
        (circles,) = axes.plot(
            numbers, updates["live_worst_drop"], "o", color="black", fillstyle="none", markersize=marker_size + 0.5
        )
        entries.append((circles, "worst drop, live"))
    largest_drop = max(1, axes.dataLim.y1)
    axes.set_ylim(1.1 * largest_drop, min(0, axes.dataLim.y0) - 0.08 * largest_drop)
    return entries


def _draw_abandoned_attempts(axes: Axes, attempts: pd.DataFrame, metric: str) -> Artist:
    """Draw a cross at each abandoned attempt's value of a metric, and return the crosses for the legend.

    The panel keeps its scale, because one bad attempt should not flatten the updates that were kept. A value that is
    off the scale is drawn on the panel's edge.
    """
    limits = axes.get_ylim()
    axes.set_ylim(limits)  # turns autoscaling off
    values = attempts[metric].clip(min(limits), max(limits))
    return axes.plot(attempts["update"], values, "kx", markersize=4, clip_on=False, in_layout=False)[0]


def _hatch_unknown_updates(panels: list[Axes], updates: pd.DataFrame) -> list[LegendEntry]:
    """Hatch the updates whose drop is unknown, since a missing bar would read as no drop. Return any legend entry."""
    is_unknown = updates["worst_drop"].isna() & (updates["update"] > 0)
    numbers = updates.loc[is_unknown, "update"]
    if numbers.empty:
        return []
    style: dict[str, Any] = {"hatch": "////", "color": "none", "edgecolor": "0.8", "linewidth": 0}
    bars: list[Any] = [axes.bar(numbers, 1, transform=axes.get_xaxis_transform(), **style) for axes in panels]
    return [(bars[0], "unknown")]


def _label_updates(axes: Axes, nodes: list[ChainNode]) -> None:
    """Put the names of a few evenly spaced updates on the horizontal axis, always including the newest."""
    stride = math.ceil(len(nodes) / _MAX_TICKS)
    labelled_nodes = nodes[::-stride]
    labels = [escape_math(shorten_middle(node.name, 14)) for node in labelled_nodes]
    text_style: dict[str, Any] = {}
    if max(map(len, labels)) * len(labels) > _MAX_UPRIGHT_CHARACTERS:
        text_style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks([node.number for node in labelled_nodes], labels, **text_style)
