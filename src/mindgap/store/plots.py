"""The figure style, and the figure of accuracy over steps. Lines differ by dashes or markers as well as colour."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mindgap.metrics.history import Curves
from mindgap.support.files import replacing

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
MARKERS = "os^DvPX*"
CLOSE_UP_STEPS = 20
CLOSE_UP_COLUMNS = 5


def line_style(index: int, count: int = 0) -> dict[str, Any]:
    colour = COLOURS[index % len(COLOURS)] if count <= len(COLOURS) else colormaps["viridis"](index / count)
    return {"color": colour, "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.3}


def plain(text: str) -> str:
    """The user's text, safe from being read as mathematics."""
    return text.replace("$", r"\$")


def tidy(axes: Axes, **labels: Any) -> None:
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def mark_switches(axes: Axes, steps: Sequence[int] | np.ndarray) -> None:
    for step in steps:
        axes.axvline(step, color="0.6", linewidth=0.7, zorder=0)


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)


def draw_overview(axes: Axes, runs: Sequence[Curves], task_names: Sequence[str] = ()) -> None:
    """Accuracy per task. Several runs give their mean, in a band of ±1 SD."""
    first = runs[0]
    _draw(axes, runs, np.arange(len(first.steps)), first.accuracy.shape[1], 0, task_names)
    mark_switches(axes, first.steps[first.ends[:-1]])
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    tidy(axes, xlabel="step", ylabel="accuracy (%)")


def draw_close_up(axes: Axes, runs: Sequence[Curves], switch: int) -> None:
    """The earlier tasks just after a switch, which counts from 0."""
    steps, end = runs[0].steps, runs[0].ends[switch]
    last = max(end + 1, min(runs[0].ends[switch + 1], np.searchsorted(steps, steps[end] + CLOSE_UP_STEPS, "right") - 1))
    _draw(axes, runs, np.arange(end, last + 1), switch + 1, steps[end])
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    tidy(axes, xlabel=f"steps into task {switch + 2}")


def _draw(
    axes: Axes, runs: Sequence[Curves], looks: np.ndarray, tasks: int, origin: int, names: Sequence[str] = ()
) -> None:
    stack = np.stack([run.accuracy[looks] for run in runs])
    for task in range(tasks):
        known = np.isfinite(stack[:, :, task]).all(axis=0)
        x, values = runs[0].steps[looks][known] - origin, stack[:, known, task]
        style, mean = line_style(task, stack.shape[2]), values.mean(axis=0)
        name = f": {names[task]}" if task < len(names) and len(names[task]) <= 20 else ""
        marker = MARKERS[task % len(MARKERS)] if len(looks) <= CLOSE_UP_STEPS + 1 or len(x) < 3 else None
        axes.plot(x, mean, label=plain(f"task {task + 1}{name}"), marker=marker, markersize=3, **style)
        if len(runs) > 1:
            band = np.clip(mean + np.outer([-1, 1], values.std(axis=0, ddof=1)), 0, 100)
            axes.fill_between(x, *band, color=style["color"], alpha=0.18, linewidth=0)


def accuracy_figure(curves: Curves, title: str, task_names: Sequence[str] = ()) -> Figure:
    """One run's accuracy per task, with a close-up of each switch."""
    tasks = curves.accuracy.shape[1]
    columns = min(CLOSE_UP_COLUMNS, max(1, tasks - 1))
    rows = -(-max(0, tasks - 1) // columns)
    figure = Figure(figsize=(10, 3.8 + 2.1 * rows), layout="constrained")
    grid = figure.add_gridspec(1 + rows, columns, height_ratios=[1.8] + [1] * rows)
    overview = figure.add_subplot(grid[0, :])
    draw_overview(overview, [curves], task_names)
    figure.suptitle(plain(title), fontsize=11, wrap=True)
    if tasks:
        overview.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-tasks // 10), fontsize=8, frameon=False)
    for switch in range(tasks - 1):
        axes = figure.add_subplot(grid[1 + switch // columns, switch % columns])
        draw_close_up(axes, [curves], switch)
        axes.set_ylabel("" if switch % columns else "earlier tasks (%)")
    return figure
