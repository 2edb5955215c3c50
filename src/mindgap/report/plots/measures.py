"""The figure for measures other than accuracy: what happens to the earlier tasks, beside what the new task gains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mindgap.metrics.history import Curves
from mindgap.metrics.measures import KL, LOSS, PERPLEXITY, MeasureRow, deepest_drops, measure_curves
from mindgap.report.plots.accuracy import marker_for_short_line
from mindgap.report.plots.style import (
    PAGE_WIDTH,
    add_legend_below,
    escape_math,
    integer_ticks,
    line_style,
    set_wrapped_title,
    shorten_middle,
    style_panel,
    with_print_style,
)
from mindgap.store.summary import Summary, has_accuracy, searched_steps_of

MEASURES_CAPTION = (
    "Left: how much worse the hardest-hit earlier task is than it was at the latest task switch, in each measure's "
    "own unit. Right: the measure on the task that is being trained."
)
# A run's summary, the rows of its `measures.csv`, and the name of the read-out to draw.
MeasuredRun = tuple[Summary, Sequence[MeasureRow], str]

_MAX_MEASURES = 4


class _Series(NamedTuple):
    """The points of one line."""

    steps: np.ndarray
    values: np.ndarray


@with_print_style
def measures_figure(
    lines: Mapping[str, Sequence[MeasuredRun]], title: str = "", colours: Mapping[str, str] = {}
) -> Figure:
    """Plot a row for each measure: the earlier tasks' drop on the left, and the current task's value on the right.

    Args:
        lines: The runs to average into each line, by the line's label.
        title: The figure's title, if it should have one.
        colours: Each line's colour, by its label. If it is empty, the lines take the palette's colours in order.
    """
    summaries = [summary for runs in lines.values() for summary, _, _ in runs]
    higher_is_better = {
        name: measure["higher_is_better"] for summary in summaries for name, measure in summary["measures"].items()
    }
    names = [name for name in higher_is_better if name != PERPLEXITY][:_MAX_MEASURES]  # the loss shows the same thing
    figure = Figure(figsize=(PAGE_WIDTH, 0.6 + 1.6 * len(names)), layout="constrained")
    if title:
        set_wrapped_title(figure, title)
    panels = figure.subplots(len(names), 2, sharex=True, squeeze=False)

    line_by_label = {}
    for (earlier_panel, current_panel), name in zip(panels, names, strict=True):
        for index, (label, runs) in enumerate(lines.items()):
            style = line_style(index, len(lines))
            if colours:
                style["color"] = colours[label]
            line = _draw_measure(earlier_panel, current_panel, runs, name, higher_is_better[name], style)
            if line is not None:
                line_by_label[label] = line
        earlier_panel.axhline(0, color="0.4", linewidth=0.6, zorder=1)
        earlier_panel.invert_yaxis()  # a drop points downwards, as in the other figures
        axis_label = _axis_label(name, summaries)
        style_panel(earlier_panel, ylabel=f"{axis_label},\nworse by")
        style_panel(current_panel, ylabel=axis_label)

    panels[0, 0].set_title("Earlier tasks")
    panels[0, 1].set_title("The task being trained")
    for axes in panels[-1]:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(integer_ticks(6))
    if len(line_by_label) > 1:
        add_legend_below(figure, [(line, label) for label, line in line_by_label.items()])
    return figure


def _axis_label(name: str, summaries: Sequence[Summary]) -> str:
    """Return a measure's name with its unit, if that is known. A loss is in nats only if the runs predict classes."""
    if name == KL:
        return "KL (nats)"
    if name == LOSS and all(has_accuracy(summary) for summary in summaries):
        return "loss (nats)"
    return escape_math(shorten_middle(name, 22))


def _draw_measure(
    earlier_panel: Axes,
    current_panel: Axes,
    runs: Sequence[MeasuredRun],
    name: str,
    higher_is_better: bool,
    style: dict[str, Any],
) -> Artist | None:
    """Draw the mean of one measure over the runs in both panels. Return a line, or None if no run has the measure."""
    drop_series = []
    value_series = []
    for summary, rows, readout in runs:
        if name in summary["measures"]:
            # The evaluations that the search for minima added were chosen for being bad, and would bias a mean.
            curves = replace(measure_curves(rows, readout, name), lows=searched_steps_of(summary)).without_lows()
            drop_series.append(_drop_of_earlier_tasks(curves, name, higher_is_better))
            value_series.append(_value_on_current_task(curves, summary, name))
    if not drop_series:
        return None
    _draw_mean(earlier_panel, drop_series, style)
    return _draw_mean(current_panel, value_series, style)


def _drop_of_earlier_tasks(curves: Curves, name: str, higher_is_better: bool) -> _Series:
    """Return the drop of the hardest-hit earlier task at each evaluation, starting from 0 at the first switch."""
    steps, drops = deepest_drops(curves, name, higher_is_better)
    if len(steps) == 0:
        return _Series(steps, drops)
    first_switch = curves.steps[curves.task_end_indices[0]]
    return _Series(np.append(first_switch, steps), np.append(0, drops))


def _value_on_current_task(curves: Curves, summary: Summary, name: str) -> _Series:
    """Return the measure at each evaluation, on the task that was being trained then."""
    # For a measure, the field `accuracy` holds its values, with the shape (evaluations, tasks).
    values = curves.accuracy[np.arange(len(curves.steps)), curves.train_task - 1]
    if curves.steps[0] == 0:
        # The evaluation at step 0 is of a task that the model knew already. If the last task is the only one that is
        # trained, its value before training is stored, and takes that place.
        only_last_task_is_trained = not any(summary["steps"][:-1])
        value_before = summary["measures"][name]["before"][-1] if only_last_task_is_trained else None
        values[0] = np.nan if value_before is None else value_before
    return _Series(curves.steps, values)


def _draw_mean(axes: Axes, series_per_run: list[_Series], style: dict[str, Any]) -> Artist:
    """Draw the mean of several runs, interpolating each at the steps of all, and return the line."""
    steps = np.unique(np.concatenate([series.steps for series in series_per_run]))
    mean = np.empty(0)
    if len(steps):
        interpolated = [np.interp(steps, series.steps, series.values, left=np.nan) for series in series_per_run]
        mean = np.mean(interpolated, axis=0)
    return axes.plot(steps, mean, marker=marker_for_short_line(len(steps)), markersize=3, **style)[0]
