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
from mindgap.report.plots.style import (
    PAGE_WIDTH,
    add_legend_below,
    escape_math,
    integer_ticks,
    line_style,
    mark_switches,
    set_wrapped_title,
    shorten_middle,
    style_panel,
    with_print_style,
)
from mindgap.store.summary import Summary, has_accuracy, searched_steps_of

MEASURES_CAPTION = (
    "Left: how much worse the hardest-hit earlier task is than it was at the latest task switch, in each measure's "
    "own unit. Right: the measure on the task that is being trained. The lines break at each switch, because the left "
    "panel starts again from 0 there, and the right panel moves to another task."
)
# A run's summary, the rows of its `measures.csv`, and the name of the read-out to draw.
MeasuredRun = tuple[Summary, Sequence[MeasureRow], str]

_MAX_MEASURES = 4
_MAX_MARKED_POINTS = 150  # more markers would hide their line


class _Series(NamedTuple):
    """The points of one line during the training of one task."""

    steps: np.ndarray
    values: np.ndarray


@with_print_style
def measures_figure(
    lines: Mapping[str, Sequence[MeasuredRun]], title: str = "", styles: Mapping[str, dict[str, Any]] = {}
) -> Figure:
    """Plot a row for each measure: the earlier tasks' drop on the left, and the current task's value on the right.

    Args:
        lines: The runs to average into each line, by the line's label.
        title: The figure's title, if it should have one.
        styles: Each line's colour, dashes and marker, by its label. By default, the lines take the palette in order.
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
            style = line_style(index, len(lines)) | {"marker": "o"} | styles.get(label, {})
            line = _draw_measure(earlier_panel, current_panel, runs, name, higher_is_better[name], style)
            if line is not None:
                line_by_label[label] = line
        for axes in (earlier_panel, current_panel):
            mark_switches(axes, np.cumsum(summaries[0].get("steps", []))[:-1])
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


def _drop_of_earlier_tasks(curves: Curves, name: str, higher_is_better: bool) -> dict[int, _Series]:
    """Return the drop of the hardest-hit earlier task, by the task being trained. Each starts from 0 at its switch."""
    steps, drops = deepest_drops(curves, name, higher_is_better)
    tasks = curves.train_task[np.searchsorted(curves.steps, steps)]
    series_by_task = {}
    for task, series in _split_by_task(steps, drops, tasks).items():
        switch_step = curves.steps[curves.task_end_indices[task - 2]]  # the end of the task before; tasks count from 1
        series_by_task[task] = _Series(np.append(switch_step, series.steps), np.append(0, series.values))
    return series_by_task


def _value_on_current_task(curves: Curves, summary: Summary, name: str) -> dict[int, _Series]:
    """Return the measure at each evaluation on the task that was being trained then, by that task's number."""
    # For a measure, the field `accuracy` holds its values, with the shape (evaluations, tasks).
    values = curves.accuracy[np.arange(len(curves.steps)), curves.train_task - 1]
    tasks = curves.train_task.copy()
    if curves.steps[0] == 0:
        # The evaluation at step 0 is of a task that the model knew already. If the last task is the only one that is
        # trained, its value before training is stored, and takes that place.
        only_last_task_is_trained = not any(summary["steps"][:-1])
        value_before = summary["measures"][name]["before"][-1] if only_last_task_is_trained else None
        values[0] = np.nan if value_before is None else value_before
        if only_last_task_is_trained:
            tasks[0] = tasks[-1]
    return _split_by_task(curves.steps, values, tasks)


def _split_by_task(steps: np.ndarray, values: np.ndarray, tasks: np.ndarray) -> dict[int, _Series]:
    """Return a series for each task in `tasks`, which says what task was being trained at each step."""
    return {int(task): _Series(steps[tasks == task], values[tasks == task]) for task in np.unique(tasks)}


def _draw_mean(axes: Axes, runs: list[dict[int, _Series]], style: dict[str, Any]) -> Artist:
    """Draw the mean of several runs as one line that breaks between tasks, and return the line.

    Each run has a series for each task. Within a task, every run is interpolated at the steps of all.
    """
    x: list[float] = []
    y: list[float] = []
    is_end_of_task: list[bool] = []
    for task in sorted(set(runs[0]).intersection(*runs)):
        all_series = [_stretch_to(run[task], runs[0][task]) for run in runs]
        steps = np.unique(np.concatenate([series.steps for series in all_series]))
        interpolated = [np.interp(steps, series.steps, series.values, left=np.nan) for series in all_series]
        x += [*steps, np.nan]  # matplotlib breaks a line at a NaN
        y += [*np.mean(interpolated, axis=0), np.nan]
        is_end_of_task += [*(steps == steps[-1]), False]
    # Markers show where the evaluations are. A task with a single evaluation would be invisible without one.
    marked_points = None if len(x) <= _MAX_MARKED_POINTS else is_end_of_task[:-1]
    return axes.plot(x[:-1], y[:-1], markersize=2, markevery=marked_points, **style)[0]


def _stretch_to(series: _Series, other: _Series) -> _Series:
    """Return a task's series over the steps of `other`, if it ends elsewhere. Under `epochs`, seeds differ in that."""
    if series.steps[-1] == other.steps[-1]:
        return series
    return _Series(np.interp(series.steps, series.steps[[0, -1]], other.steps[[0, -1]]), series.values)
