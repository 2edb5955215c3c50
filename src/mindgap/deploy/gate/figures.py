"""The pictures of a check's page."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mindgap.data.pixels import to_bytes
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.limits import flag
from mindgap.deploy.gate.measures import Measures
from mindgap.deploy.gate.predictions import UpdateHistory
from mindgap.metrics.glossary import role
from mindgap.metrics.history import LIVE, curves
from mindgap.report.page import Picture
from mindgap.report.plots import COLOURS, line_style, plain, tidy
from mindgap.report.plots.measures import CAPTION, measures_figure
from mindgap.report.plots.style import as_png, shortened, whole_numbers

if TYPE_CHECKING:
    from mindgap.deploy.gate.blends import Blend

THUMBNAIL_SIDE = 96
TASKS_NAMED = 5


def dip_picture(evidence: Evidence, course: UpdateHistory) -> Picture:
    """Beside each other: the earlier tasks' change since the update began, and the new task's accuracy."""
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    old, new = figure.subplots(1, 2, width_ratios=[3, 2])
    served, (learned,) = course.summary["readout"], evidence.new
    named = np.argsort([-dip.interval.value for dip in evidence.dips], kind="stable")[:TASKS_NAMED].tolist()
    for readout in dict.fromkeys([served, LIVE]):
        own = curves(course.history, readout)
        during = own.steps >= course.start
        steps, accuracy = own.steps[during] - course.start, own.accuracy[during]
        weight: dict[str, Any] = (
            {"marker": ".", "markersize": 4} if readout == served else {"alpha": 0.4, "linewidth": 0.8}
        )
        for task in range(len(evidence.earlier)):
            if task in named:
                label = plain(shortened(evidence.names[task], 24)) if readout == served else None
                style = line_style(sorted(named).index(task)) | {"label": label and f" {label}"} | weight
                old.plot(steps, accuracy[:, task] - accuracy[0, task], **style)
            elif readout == served:
                old.plot(steps, accuracy[:, task] - accuracy[0, task], color="0.8", linewidth=0.7, zorder=1)
        if readout == served and learned.before is not None:
            accuracy[0, -1] = 100 * learned.before / learned.rows
        new.plot(steps, accuracy[:, -1], color=COLOURS[-1], label="served" if readout == served else "live", **weight)
    old.axhline(0, color="0.5", linewidth=0.7, zorder=0)
    tidy(old, title="Earlier tasks", xlabel="steps of the update", ylabel="change in accuracy (points)")
    tidy(new, title="New task", xlabel="steps of the update", ylabel="accuracy (%)")
    for axes in (old, new):
        axes.legend(fontsize=8, frameon=False)
        axes.xaxis.set_major_locator(whole_numbers(5))
    caption = "Dots mark the steps at which the served model was scored. Faint lines, if any, are the live network."
    return Picture(as_png(figure), caption + " The last dot is the repaired model's." * ("repair" in course.summary))


def cost_picture(blends: "list[Blend]", best: "Blend | None") -> Picture:
    """A panel for each limit and one for the new task, against the share of the update."""
    losses = [outcome for outcome in blends[0].judgement.outcomes if outcome.name != "min_new"]
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    *panels, new = figure.subplots(1, len(losses) + 1, sharex=True, squeeze=False)[0]
    shares = [100 * blend.share for blend in blends]
    for place, (axes, outcome) in enumerate(zip(panels, losses, strict=True)):
        axes.plot(
            shares, [blend.judgement.outcomes[place].worst.interval.value for blend in blends], ".-", color=COLOURS[0]
        )
        axes.axhline(outcome.limit, color="0.3", linewidth=0.8, linestyle="--")
        tidy(axes, title=flag(outcome.name))
    new.plot(shares, [blend.evidence.new[0].interval.value for blend in blends], ".-", color=COLOURS[-1])
    tidy(new, title="New task (%)", xlim=(0, 105), xticks=[0, 50, 100])
    for axes in (*panels, new) if best else ():
        axes.axvline(100 * best.share, color="#007a59", linewidth=3, alpha=0.3)  # type: ignore[union-attr]
    figure.supxlabel("share of the update that is kept (%)", fontsize=10)
    return Picture(
        as_png(figure), "Dashed lines are the limits." + " The band is the share that repair takes." * bool(best)
    )


def measures_picture(measures: Measures) -> Picture:
    summary = measures.summary
    lines = {role(name, summary["readout"]): [(summary, measures.rows, name)] for name in summary["by_readout"]}
    return Picture(as_png(measures_figure(lines)), CAPTION)


def thumbnail(inputs: np.ndarray) -> bytes | None:
    """Of one (C, H, W) row. Feature vectors have none."""
    if inputs.ndim != 3:
        return None
    if inputs.dtype != np.uint8:
        low, high = min(0, inputs.min()), max(1, inputs.max())
        inputs = to_bytes((inputs - low) / (high - low))
    image, buffer = Image.fromarray(inputs[:3].transpose(1, 2, 0) if len(inputs) >= 3 else inputs[0]), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer, "png")
    return buffer.getvalue()
