"""The page about one switch."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mindgap.explanation.findings import NOTHING_ELSE, Findings
from mindgap.report import render
from mindgap.report.page import Heading, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.report.plots.accuracy import since_the_switch
from mindgap.report.plots.style import COLOURS, PAGE, as_png, for_print, legend_below, plain, shortened, tidy
from mindgap.store.migrations import FORMAT
from mindgap.support.files import write_json

CLASSES_LISTED, CLASSES_DRAWN = 30, 12
OLD: dict[str, Any] = {"color": COLOURS[0]}
NEW: dict[str, Any] = {"color": COLOURS[1], "linestyle": "--"}


def write_pages(findings: Findings, title: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    content = asdict(findings) | {"kind": findings.kind, "answer": findings.answer, "points": findings.points}
    for key in ("gradients", "path", "line"):
        at = "share" if key == "line" else "step"
        content[key] = [{at: place} | _finite(own._asdict()) for place, own in getattr(findings, key).items()]
    write_json(out / "explain.json", {"format": FORMAT, **content})
    render.write(out / "explain.html", render.html("mindgap explain", _page(findings, title)))


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    return {key: value if np.isfinite(value) else None for key, value in values.items()}


def _page(findings: Findings, title: str) -> Page:
    path = (
        f"Left: along the path that training took. Right: along the straight line between its two ends. Both are on "
        f"{findings.layers.rows} held-out rows of the earlier task, and on the same scales."
    )
    gradients = (
        "Of each update, before any preconditioner or optimizer. Incoming rows are the new task's; the rest comes "
        "from replayed rows, and from parts such as a penalty or a projection."
    )
    check = f"within {findings.deviation:.2f} points of" if findings.deviation >= 0.005 else "the same as"
    return [
        Title("mindgap explain", f"{title}; switch {findings.switch.number}, read-out {findings.readout}"),
        Verdict("", findings.answer, findings.points),
        Heading("A detour, or a conflict?"),
        Picture(as_png(_path_figure(findings)), path),
        Heading("Which classes fell"),
        Picture(as_png(_class_figure(findings)), "Each class's accuracy, the furthest fall first."),
        _class_table(findings),
        *([findings.layers.table()] if findings.kind != "no gap" else []),
        Heading("The gradients"),
        Picture(as_png(_gradient_figure(findings)), gradients),
        Paragraph(
            f"The run's updates were repeated for this page. The accuracies were {check} those that it recorded."
        ),
    ]


def _class_table(findings: Findings) -> Table:
    rows = [
        {"Class": own.name, "Task": str(own.task), "Rows": str(own.rows)}
        | {"Before (%)": f"{own.before:.1f}", "Lowest point (%)": f"{own.lowest:.1f}", "End (%)": f"{own.end:.1f}"}
        | {"Taken for": ", ".join(f"{name} ({count})" for name, count in own.taken_for)}
        for own in findings.classes[:CLASSES_LISTED]
    ]
    note = f"The last column counts the rows that were right before, and wrong at step {findings.switch.lowest}."
    note += f" explain.json has all {len(findings.classes)} classes." * (len(findings.classes) > CLASSES_LISTED)
    return Table("", rows, note, words=["Taken for"])


@for_print
def _path_figure(findings: Findings) -> Figure:
    figure, switch = Figure(figsize=(PAGE, 3.6), layout="constrained"), findings.switch
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    sides: Any = (np.subtract(list(findings.path), switch.start), findings.path), (list(findings.line), findings.line)
    for (losses, accuracies), (x, standings) in zip(grid.T, sides, strict=True):
        old_loss, old_accuracy, new_loss, new_accuracy = np.array(list(standings.values())).T
        for axes, old, new in ((losses, old_loss, new_loss), (accuracies, old_accuracy, new_accuracy)):
            lines = [
                axes.plot(x, own, marker=".", markersize=3, linewidth=1.1, **style)[0]
                for own, style in ((old, OLD), (new, NEW))
            ]
            tidy(axes)
    grid[0, 0].set(title="The path of training", ylabel="test loss (nats)", ylim=(0, None))
    grid[0, 1].set(title="The straight line")
    grid[1, 0].set(ylabel="accuracy (%)")
    grid[1, 1].set(xlabel="share of the way from before to after")
    since_the_switch(grid[1, 0])
    names = [
        f"task {task}: {shortened(findings.task_names[task - 1], 30)}" for task in (switch.task, switch.number + 1)
    ]
    legend_below(figure, list(zip(lines, names, strict=True)))
    return figure


@for_print
def _class_figure(findings: Findings) -> Figure:
    shown = findings.classes[:CLASSES_DRAWN]
    figure = Figure(figsize=(PAGE, 0.6 + 0.17 * len(shown)), layout="constrained")
    axes, places = figure.add_subplot(), range(len(shown))
    before, lowest, end = np.array([(own.before, own.lowest, own.end) for own in shown]).T
    axes.hlines(places, lowest, before, color="0.8", linewidth=3, zorder=1)
    entries = [
        (axes.plot(before, places, "o", color="black", markersize=4, clip_on=False)[0], "before"),
        (axes.plot(lowest, places, "<", color=COLOURS[3], markersize=5, clip_on=False)[0], "at the lowest point"),
        (
            axes.plot(end, places, "|", color=COLOURS[2], markersize=9, markeredgewidth=2, clip_on=False)[0],
            "at the end",
        ),
    ]
    axes.set_yticks(places, [plain(f"{shortened(own.name, 24)}, task {own.task}") for own in shown])
    tidy(axes, xlabel="accuracy (%)", xlim=(-2, 102), ylim=(len(shown) - 0.4, -0.6))
    legend_below(figure, entries)
    return figure


@for_print
def _gradient_figure(findings: Findings) -> Figure:
    figure = Figure(figsize=(PAGE, 2), layout="constrained")
    panels: list[Axes] = list(figure.subplots(1, 1 + findings.has_rest, squeeze=False)[0])
    since = np.subtract(list(findings.gradients), findings.switch.start)
    style: dict[str, Any] = {"marker": ".", "markersize": 3}
    incoming, rest, cosine = np.array(list(findings.gradients.values())).T
    entries = [(panels[0].plot(since, incoming, **NEW, **style)[0], "incoming rows")]
    tidy(panels[0], ylabel="gradient norm")
    if findings.has_rest:
        entries.append((panels[0].plot(since, rest, **OLD, **style)[0], "replayed rows and other terms"))
        panels[1].plot(
            since, np.where(rest > NOTHING_ELSE * incoming, cosine, np.nan), color="black", linewidth=1, **style
        )
        tidy(panels[1], ylabel="cosine between the two", ylim=(-1.05, 1.05))
    panels[0].set_ylim(0, None)
    for axes in panels:
        since_the_switch(axes)
    legend_below(figure, entries)
    return figure
