"""Writing the findings about one switch as `explain.html` and `explain.json`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mindgap.explanation.findings import Findings, PathPoint
from mindgap.explanation.gradients import Gradients
from mindgap.report import render
from mindgap.report.page import Heading, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.report.plots.accuracy import use_log_steps_axis
from mindgap.report.plots.style import (
    COLOURS,
    PAGE_WIDTH,
    add_legend_below,
    as_png,
    escape_math,
    shorten_middle,
    style_panel,
    with_print_style,
)
from mindgap.store.migrations import FORMAT
from mindgap.support.files import write_json

MAX_CLASSES_LISTED = 30
MAX_CLASSES_DRAWN = 12
SMALLEST_DEVIATION_SHOWN = 0.005  # in points: a smaller one would be printed as 0.00
OLD_TASK_STYLE: dict[str, Any] = {"color": COLOURS[0]}
NEW_TASK_STYLE: dict[str, Any] = {"color": COLOURS[1], "linestyle": "--"}


def write_pages(findings: Findings, title: str, out: Path) -> None:
    """Write `explain.json` and `explain.html` to the folder `out`. The `title` names the run."""
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "explain.json", _findings_to_json(findings))
    render.write(out / "explain.html", render.html("mindgap explain", _page(findings, title)))


def _findings_to_json(findings: Findings) -> dict[str, Any]:
    """Return the whole of `explain.json` as plain data."""
    content = {"format": FORMAT, **asdict(findings)}
    content["gradients"] = _series_to_json(findings.gradients, "step")
    content["path"] = _series_to_json(findings.path, "step")
    content["line"] = _series_to_json(findings.line, "share")
    content["recorded"] = [{"step": step, "old_accuracy": accuracy} for step, accuracy in findings.recorded.items()]
    return content | {"kind": findings.kind, "answer": findings.answer, "points": findings.points}


def _series_to_json(series: Mapping[Any, Gradients | PathPoint], key_name: str) -> list[dict[str, float | None]]:
    """Return an object for each entry, with its key under `key_name`. Values that are not finite become None."""
    objects = []
    for key, values in series.items():
        finite_values = {name: value if np.isfinite(value) else None for name, value in values._asdict().items()}
        objects.append({key_name: key, **finite_values})
    return objects


def _page(findings: Findings, title: str) -> Page:
    """Return the blocks of `explain.html`."""
    path_caption = (
        "Test loss and accuracy. The left panels follow the path that training took. The right panels follow the "
        "straight line from the weights at the switch to those at the end of the new task, on the same scales. The "
        f"earlier task is measured on all {findings.layers.rows} of its test examples."
    )
    class_caption = "The accuracy of the earlier tasks' classes, with the largest drop first."
    gradient_caption = (
        "The gradient of each step, before any preconditioner or optimizer changes it. It is split into what comes "
        "from the new task's examples and everything else: replayed examples, and any penalty or projection."
    )
    if findings.deviation >= SMALLEST_DEVIATION_SHOWN:
        agreement = f"within {findings.deviation:.2f} points of"
    else:
        agreement = "the same as"
    layer_tables = [] if findings.kind == "no gap" else [findings.layers.table()]
    return [
        Title("mindgap explain", f"{title}; switch {findings.switch.number}, read-out {findings.readout}"),
        Verdict("", findings.answer, findings.points),
        Heading("Is the drop a detour or a conflict?"),
        Picture(as_png(_path_figure(findings)), path_caption),
        Heading("Which classes dropped"),
        Picture(as_png(_class_figure(findings)), class_caption),
        _class_table(findings),
        *layer_tables,
        Heading("Where the gradient comes from"),
        Picture(as_png(_gradient_figure(findings)), gradient_caption),
        Paragraph(
            f"The run's training was repeated to make this page. The accuracies were {agreement} those that the run "
            "recorded."
        ),
    ]


def _class_table(findings: Findings) -> Table:
    """Return a table of the classes that dropped most, and of the classes that they are mistaken for."""
    rows = [
        {
            "Class": accuracy.name,
            "Task": str(accuracy.task),
            "Test examples": str(accuracy.rows),
            "Before (%)": f"{accuracy.before:.1f}",
            "Lowest point (%)": f"{accuracy.lowest:.1f}",
            "End (%)": f"{accuracy.end:.1f}",
            "Mistaken for": ", ".join(f"{name} ({count})" for name, count in accuracy.taken_for),
        }
        for accuracy in findings.classes[:MAX_CLASSES_LISTED]
    ]
    note = (
        "The last column counts the examples that were right before the switch and wrong at the lowest point "
        f"(step {findings.switch.lowest}), by the class that was predicted."
    )
    if len(findings.classes) > MAX_CLASSES_LISTED:
        note += f" explain.json has all {len(findings.classes)} classes."
    return Table("", rows, note, text_columns=["Mistaken for"])


@with_print_style
def _path_figure(findings: Findings) -> Figure:
    """Plot loss (top) and accuracy (bottom) along the path of training (left) and the straight line (right)."""
    switch = findings.switch
    figure = Figure(figsize=(PAGE_WIDTH, 3.6), layout="constrained")
    (path_loss, line_loss), (path_accuracy, line_accuracy) = figure.subplots(2, 2, sharex="col", sharey="row")
    steps_since_switch = [step - switch.start for step in findings.path]
    _plot_both_tasks(path_loss, path_accuracy, steps_since_switch, list(findings.path.values()))
    old_curve, new_curve = _plot_both_tasks(line_loss, line_accuracy, list(findings.line), list(findings.line.values()))

    path_loss.set(title="The path of training", ylabel="test loss (nats)", ylim=(0, None))
    line_loss.set(title="The straight line")
    path_accuracy.set(ylabel="accuracy (%)")
    line_accuracy.set(xlabel="share of the way from old to final weights")
    use_log_steps_axis(path_accuracy)

    def label(task: int) -> str:
        return f"task {task}: {shorten_middle(findings.task_names[task - 1], 30)}"

    add_legend_below(figure, [(old_curve, label(switch.task)), (new_curve, label(switch.number + 1))])
    return figure


def _plot_both_tasks(loss_axes: Axes, accuracy_axes: Axes, x: list[Any], points: list[PathPoint]) -> list[Line2D]:
    """Draw the old and the new task's loss and accuracy, and return their two accuracy curves for a legend."""
    old_loss, old_accuracy, new_loss, new_accuracy = np.array(points).T
    style: dict[str, Any] = {"marker": ".", "markersize": 3, "linewidth": 1.1}
    loss_axes.plot(x, old_loss, **style, **OLD_TASK_STYLE)
    loss_axes.plot(x, new_loss, **style, **NEW_TASK_STYLE)
    (old_curve,) = accuracy_axes.plot(x, old_accuracy, **style, **OLD_TASK_STYLE)
    (new_curve,) = accuracy_axes.plot(x, new_accuracy, **style, **NEW_TASK_STYLE)
    style_panel(loss_axes)
    style_panel(accuracy_axes)
    return [old_curve, new_curve]


@with_print_style
def _class_figure(findings: Findings) -> Figure:
    """Plot each class's accuracy before the switch, at the lowest point and at the end, with a row for each class."""
    classes = findings.classes[:MAX_CLASSES_DRAWN]
    figure = Figure(figsize=(PAGE_WIDTH, 0.6 + 0.17 * len(classes)), layout="constrained")
    axes = figure.add_subplot()
    rows = range(len(classes))
    before = [accuracy.before for accuracy in classes]
    lowest = [accuracy.lowest for accuracy in classes]
    end = [accuracy.end for accuracy in classes]

    axes.hlines(rows, lowest, before, color="0.8", linewidth=3, zorder=1)
    (before_marks,) = axes.plot(before, rows, "o", color="black", markersize=4, clip_on=False)
    (lowest_marks,) = axes.plot(lowest, rows, "<", color=COLOURS[3], markersize=5, clip_on=False)
    (end_marks,) = axes.plot(end, rows, "|", color=COLOURS[2], markersize=9, markeredgewidth=2, clip_on=False)
    axes.set_yticks(
        rows, [escape_math(f"{shorten_middle(accuracy.name, 24)}, task {accuracy.task}") for accuracy in classes]
    )
    style_panel(axes, xlabel="accuracy (%)", xlim=(-2, 102), ylim=(len(classes) - 0.4, -0.6))
    add_legend_below(
        figure, [(before_marks, "before"), (lowest_marks, "at the lowest point"), (end_marks, "at the end")]
    )
    return figure


@with_print_style
def _gradient_figure(findings: Findings) -> Figure:
    """Plot the norm of the new task's gradient and, if anything else contributes, that norm and their cosine."""
    figure = Figure(figsize=(PAGE_WIDTH, 2), layout="constrained")
    panel_count = 2 if findings.has_other_gradients else 1
    panels: list[Axes] = list(figure.subplots(1, panel_count, squeeze=False)[0])
    steps_since_switch = [step - findings.switch.start for step in findings.gradients]
    gradients = list(findings.gradients.values())
    style: dict[str, Any] = {"marker": ".", "markersize": 3}

    norm_axes = panels[0]
    incoming_norms = [gradient.incoming for gradient in gradients]
    (incoming_curve,) = norm_axes.plot(steps_since_switch, incoming_norms, **NEW_TASK_STYLE, **style)
    legend_entries = [(incoming_curve, "the new task's examples")]
    style_panel(norm_axes, ylabel="gradient norm")
    if findings.has_other_gradients:
        rest_norms = [gradient.rest for gradient in gradients]
        (rest_curve,) = norm_axes.plot(steps_since_switch, rest_norms, **OLD_TASK_STYLE, **style)
        legend_entries.append((rest_curve, "replay and everything else"))
        cosine_axes = panels[1]
        cosines = [gradient.cosine if gradient.has_rest else np.nan for gradient in gradients]
        cosine_axes.plot(steps_since_switch, cosines, color="black", linewidth=1, **style)
        style_panel(cosine_axes, ylabel="cosine between the two", ylim=(-1.05, 1.05))
    norm_axes.set_ylim(0, None)
    for axes in panels:
        use_log_steps_axis(axes)
    add_legend_below(figure, legend_entries)
    return figure
