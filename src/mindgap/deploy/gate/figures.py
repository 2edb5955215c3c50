"""The plots and thumbnails in `check.html`."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from mindgap.data.pixels import to_bytes
from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import limit_flag
from mindgap.deploy.gate.text_tables import old_and_new_results
from mindgap.deploy.gate.update_history import UpdateHistory
from mindgap.metrics.glossary import readout_label
from mindgap.metrics.history import LIVE, curves_from_history
from mindgap.report.page import Picture
from mindgap.report.plots import COLOURS, escape_math, line_style, style_panel
from mindgap.report.plots.measures import MEASURES_CAPTION, measures_figure
from mindgap.report.plots.style import as_png, integer_ticks, shorten_middle

THUMBNAIL_PIXELS = 96
MAX_HIGHLIGHTED_TASKS = 5
SERVED_STYLE: dict[str, Any] = {"marker": ".", "markersize": 4}
LIVE_STYLE: dict[str, Any] = {"alpha": 0.4, "linewidth": 0.8}


def accuracy_picture(evidence: Evidence, history: UpdateHistory) -> Picture:
    """Plot the earlier tasks' change in accuracy during the update, beside the new task's accuracy.

    If the run serves something other than the live network that it trains, such as an average of it, both are drawn.
    """
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    earlier_axes, new_axes = figure.subplots(1, 2, width_ratios=[3, 2])
    served = history.summary["readout"]
    for readout in dict.fromkeys([served, LIVE]):
        is_served = readout == served
        readout_curves = curves_from_history(history.history, readout)
        is_in_update = readout_curves.steps >= history.start_step
        steps = readout_curves.steps[is_in_update] - history.start_step
        accuracy = readout_curves.accuracy[is_in_update]  # of shape (evaluations, tasks)
        _plot_earlier_tasks(earlier_axes, evidence, steps, accuracy, is_served)

        if is_served and evidence.new_task.accuracy_before is not None:
            accuracy[0, -1] = evidence.new_task.accuracy_before  # The history need not have it before the update.
        style = SERVED_STYLE if is_served else LIVE_STYLE
        new_axes.plot(steps, accuracy[:, -1], color=COLOURS[-1], label="served" if is_served else "live", **style)

    earlier_axes.axhline(0, color="0.5", linewidth=0.7, zorder=0)
    style_panel(earlier_axes, title="Earlier tasks", xlabel="steps of the update", ylabel="change in accuracy (points)")
    style_panel(new_axes, title="New task", xlabel="steps of the update", ylabel="accuracy (%)")
    for axes in (earlier_axes, new_axes):
        axes.legend(fontsize=8, frameon=False)
        axes.xaxis.set_major_locator(integer_ticks(5))

    caption = "Accuracy during the update. Each dot is an evaluation of the served model, which makes the predictions."
    if served != LIVE:
        caption += " Faint lines show the live network, which is the one that the optimizer trains."
    if "repair" in history.summary:
        caption += " The last dot is the repaired model."
    return Picture(as_png(figure), caption)


def _plot_earlier_tasks(
    axes: Axes, evidence: Evidence, steps: np.ndarray, accuracy: np.ndarray, is_served: bool
) -> None:
    """Draw each earlier task's change in accuracy since the first of the `steps`.

    The tasks with the worst drops get a colour and a name. The others are grey, and drawn only for the served model.
    """
    worst_first = np.argsort([-drop.value for drop in evidence.worst_drops], kind="stable")
    highlighted = sorted(worst_first[:MAX_HIGHLIGHTED_TASKS].tolist())
    for index in range(len(evidence.earlier_tasks)):
        change = accuracy[:, index] - accuracy[0, index]
        if index in highlighted:
            style = line_style(highlighted.index(index))
            if is_served:
                # matplotlib leaves a label out of the legend if it starts with an underscore, hence the space.
                label = " " + escape_math(shorten_middle(evidence.task_names[index], 24))
                style = style | SERVED_STYLE | {"label": label}
            else:
                style = style | LIVE_STYLE | {"label": None}
            axes.plot(steps, change, **style)
        elif is_served:
            axes.plot(steps, change, color="0.8", linewidth=0.7, zorder=1)


def blends_picture(blends: list[Blend], best_blend: Blend | None) -> Picture:
    """Plot each limit's worst value and the new task's accuracy against the share of the update that is kept."""
    is_distilled = best_blend is not None and best_blend.is_distilled
    whole_update = blends[0]
    blends = [blend for blend in blends if blend.is_distilled == is_distilled]
    limit_results = blends[0].forgetting_results  # Every blend has the same limits, in the same order.
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    *limit_panels, new_task_panel = figure.subplots(1, len(limit_results) + 1, sharex=True, squeeze=False)[0]
    percentages = [100 * blend.share for blend in blends]
    for index, (axes, result) in enumerate(zip(limit_panels, limit_results, strict=True)):
        worst_values = [blend.forgetting_results[index].worst.value for blend in blends]
        axes.plot(percentages, worst_values, ".-", color=COLOURS[0])
        if is_distilled:
            axes.plot(100, whole_update.forgetting_results[index].worst.value, "x", color="0.3")
        axes.axhline(result.limit, color="0.3", linewidth=0.8, linestyle="--")
        style_panel(axes, title=limit_flag(result.name))
    new_task_panel.plot(percentages, [blend.evidence.new_task.value for blend in blends], ".-", color=COLOURS[-1])
    if is_distilled:
        new_task_panel.plot(100, whole_update.evidence.new_task.value, "x", color="0.3")
    style_panel(new_task_panel, title="New task (%)", xlim=(0, 105), xticks=[0, 50, 100])
    figure.supxlabel("share of the update that is kept (%)", fontsize=10)

    caption = "The results of models between the old weights (0%) and the updated ones (100%). Dashed lines are limits."
    if is_distilled:
        caption += " The dots are for the distilled update, and the crosses for the update as it was trained."
    if best_blend:
        for axes in (*limit_panels, new_task_panel):
            axes.axvline(100 * best_blend.share, color="#007a59", linewidth=3, alpha=0.3)
        caption += " The green band marks the largest share that passes."
    return Picture(as_png(figure), caption)


def checkpoints_picture(judgement: Judgement) -> Picture:
    """Plot the results on the old and the new data against the step of each checkpoint. Step 0 is the base model."""
    checkpoints = [checkpoint for checkpoint in judgement.checkpoints if checkpoint.step is not None]
    steps = np.array([checkpoint.step for checkpoint in checkpoints])
    has_passed = np.array([checkpoint.judgement.verdict == "PASSED" for checkpoint in checkpoints])
    results = [old_and_new_results(evidence) for each in checkpoints if (evidence := each.judgement.evidence)]

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    panels = figure.subplots(1, len(results[0]), squeeze=False)[0]
    chosen = judgement.chosen_checkpoint
    for axes, (heading, (base_value, _)) in zip(panels, results[0].items(), strict=True):
        values = np.array([result[heading][1] for result in results], float)
        axes.axhline(base_value or 0, color="0.5", linewidth=0.7, zorder=0)
        axes.plot([0, *steps], [base_value, *values], color=COLOURS[0])
        axes.plot(steps[has_passed], values[has_passed], "o", color="#007a59", markersize=5)
        axes.plot(steps[~has_passed], values[~has_passed], "x", color="#b3261e", markersize=5)
        if chosen and chosen.step is not None and judgement.verdict == "PASSED":
            axes.axvline(chosen.step, color="#007a59", linewidth=3, alpha=0.3)
        style_panel(axes, title=heading, xlabel="training step")
        axes.xaxis.set_major_locator(integer_ticks(5))
    caption = (
        "Each checkpoint is a dot if it passes, and a cross if it does not. The grey line is the base model, and a "
        "green band marks the checkpoint to ship. A drop between two checkpoints does not show."
    )
    return Picture(as_png(figure), caption)


def measures_picture(history: UpdateHistory) -> Picture:
    """Plot the measures other than accuracy over the run, with a line for each read-out."""
    summary = history.summary
    lines = {}
    for readout in summary["by_readout"]:
        label = readout_label(readout, summary["readout"])
        lines[label] = [(summary, list(history.measures), readout)]
    return Picture(as_png(measures_figure(lines)), MEASURES_CAPTION)


def thumbnail(example: np.ndarray) -> bytes | None:
    """Return a small PNG of an image of shape (C, H, W), or None if the example is not an image."""
    if example.ndim != 3:
        return None
    if example.dtype != np.uint8:
        low = min(0, example.min())
        high = max(1, example.max())
        example = to_bytes((example - low) / (high - low))
    has_colour = len(example) >= 3
    image = Image.fromarray(example[:3].transpose(1, 2, 0) if has_colour else example[0])
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()
