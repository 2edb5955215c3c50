"""Measures other than accuracy: what happens to the earlier tasks, beside what the new one gains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure

from mindgap.metrics.measures import KL, LOSS, PERPLEXITY, Measured, deepest_drops, measure_curves
from mindgap.report.plots.style import PAGE, for_print, legend_below, line_style, plain, shortened, tidy, whole_numbers
from mindgap.store.summary import Summary, has_accuracy, lows_of

MEASURES_SHOWN = 4
CAPTION = (
    "Left: how much worse the hardest-hit earlier task is than at the latest switch, in each measure's own unit. "
    "Right: the task in training."
)
Run = tuple[Summary, Sequence[Measured], str]  # with the read-out to draw
_UNITS = {LOSS: "loss (nats)", KL: "KL (nats)"}


@for_print
def measures_figure(lines: Mapping[str, Sequence[Run]], title: str = "", colours: Mapping[str, str] = {}) -> Figure:
    """A row for each measure, and a line for each label."""
    measures = {
        name: own for runs in lines.values() for summary, *_ in runs for name, own in summary["measures"].items()
    }
    names = [name for name in measures if name != PERPLEXITY][:MEASURES_SHOWN]  # the loss shows the same
    figure = Figure(figsize=(PAGE, 0.6 + 1.6 * len(names)), layout="constrained")
    if title:
        figure.suptitle(plain("\n".join(fill(line, 95) for line in title.splitlines())))
    grid, entries = figure.subplots(len(names), 2, sharex=True, squeeze=False), {}
    for (earlier, new), name in zip(grid, names, strict=True):
        higher = measures[name]["higher_is_better"]
        for index, (label, runs) in enumerate(lines.items()):
            courses = [_courses(run, name, higher) for run in runs if name in run[0]["measures"]]
            for axes, seeds in zip((earlier, new), zip(*courses, strict=True), strict=False):
                steps = np.unique(np.concatenate([steps for steps, _ in seeds]))
                mean = np.mean([np.interp(steps, x, y, left=np.nan) for x, y in seeds], axis=0) if len(steps) else steps
                style = line_style(index, len(lines)) | ({"color": colours[label]} if colours else {})
                marker = "o" if len(steps) < 3 else None
                entries[label] = axes.plot(steps, mean, marker=marker, markersize=3, **style)[0]
        earlier.axhline(0, color="0.4", linewidth=0.6, zorder=1)
        earlier.invert_yaxis()  # down for a drop, as in other figures
        unit = plain(shortened(_UNITS[name] if name == KL or (name == LOSS and _in_nats(lines)) else name, 22))
        tidy(earlier, ylabel=f"{unit},\nworse by")
        tidy(new, ylabel=unit)
    for axes, heading in zip(grid[0], ("Earlier tasks", "The task in training"), strict=True):
        axes.set_title(heading)
    for axes in grid[-1]:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(whole_numbers(6))
    if len(entries) > 1:
        legend_below(figure, [(line, label) for label, line in entries.items()])
    return figure


def _in_nats(lines: Mapping[str, Sequence[Run]]) -> bool:
    return all(has_accuracy(summary) for runs in lines.values() for summary, *_ in runs)


def _courses(run: Run, name: str, higher: bool) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Steps and values: of the drop, and of the task in training. Both start at the first switch if they can."""
    summary, rows, readout = run
    curves = replace(measure_curves(rows, readout, name), lows=lows_of(summary)).without_lows()
    steps, drops = deepest_drops(curves, name, higher)
    if len(steps):
        steps, drops = np.append(curves.steps[curves.ends[0]], steps), np.append(0, drops)
    training = curves.accuracy[np.arange(len(curves.steps)), curves.train_task - 1]
    if not curves.steps[0]:  # that look is of a task which the model knew
        before = summary["measures"][name]["before"][-1] if not any(summary["steps"][:-1]) else None
        training[0] = np.nan if before is None else before
    return (steps, drops), (curves.steps, training)
