"""The pictures of check.html, as data URLs."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mindgap.deploy.check.evidence import Evidence
from mindgap.metrics.history import LIVE
from mindgap.report.plots import COLOURS, line_style, plain, tidy
from mindgap.report.plots.fonts import cover_letters
from mindgap.report.plots.style import shortened, whole_numbers

THUMBNAIL_SIDE = 96
TASKS_NAMED = 5


def dip_picture(evidence: Evidence) -> str:
    """Beside each other: the earlier tasks' change since the update began, and the new task's accuracy."""
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    old, new = figure.subplots(1, 2, width_ratios=[3, 2])
    served = evidence.summary["readout"]
    named = np.argsort([-dip.interval.value for dip in evidence.dips], kind="stable")[:TASKS_NAMED].tolist()
    for readout in dict.fromkeys([served, LIVE]):
        curves = evidence.curves(readout)
        during = curves.steps >= evidence.start
        steps, accuracy = curves.steps[during] - evidence.start, curves.accuracy[during]
        weight: dict[str, Any] = (
            {"marker": ".", "markersize": 4} if readout == served else {"alpha": 0.4, "linewidth": 0.8}
        )
        for task in range(len(evidence.earlier)):
            if task in named:
                label = plain(shortened(evidence.names[task + 1], 24)) if readout == served else None
                style = line_style(sorted(named).index(task)) | {"label": label and f" {label}"} | weight
                old.plot(steps, accuracy[:, task] - accuracy[0, task], **style)
            elif readout == served:
                old.plot(steps, accuracy[:, task] - accuracy[0, task], color="0.8", linewidth=0.7, zorder=1)
        if readout == served and (first := evidence.counts[len(evidence.names)].get(evidence.start)) is not None:
            accuracy[0, -1] = 100 * first / evidence.totals[len(evidence.names)]
        new.plot(steps, accuracy[:, -1], color=COLOURS[-1], label="served" if readout == served else "live", **weight)
    old.axhline(0, color="0.5", linewidth=0.7, zorder=0)
    tidy(old, title="Earlier tasks", xlabel="steps of the update", ylabel="change in accuracy (points)")
    tidy(new, title="New task", xlabel="steps of the update", ylabel="accuracy (%)")
    for axes in (old, new):
        axes.legend(fontsize=8, frameon=False)
        axes.xaxis.set_major_locator(whole_numbers(5))
    cover_letters(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return _url(buffer)


def thumbnail(inputs: np.ndarray) -> str | None:
    """Of one (C, H, W) row. Feature vectors have none."""
    if inputs.ndim != 3:
        return None
    if inputs.dtype != np.uint8:
        low, high = min(0, inputs.min()), max(1, inputs.max())
        inputs = (255 * (inputs - low) / (high - low)).astype(np.uint8)
    image, buffer = Image.fromarray(inputs[:3].transpose(1, 2, 0) if len(inputs) >= 3 else inputs[0]), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer, "png")
    return _url(buffer)


def _url(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
