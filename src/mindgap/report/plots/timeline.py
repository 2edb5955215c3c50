"""A chain of updates in one figure."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mindgap.report.plots.style import (
    COLOURS,
    COLUMN,
    for_print,
    legend_below,
    line_style,
    plain,
    shortened,
    task_key,
    tidy,
)
from mindgap.report.timeline import Timeline

TICKS = 8


@for_print
def timeline_figure(timeline: Timeline) -> Figure:
    weeks, updates = timeline.chain.line, timeline.updates
    line, others = updates[updates["in_line"]], updates[~updates["in_line"]]
    figure = Figure(figsize=(COLUMN, 3.7), layout="constrained")
    accuracy, drops, flips = figure.subplots(3, sharex=True, height_ratios=[2, 1.2, 1])
    x, size = line["update"], 3 if len(weeks) <= 20 else 1.5
    tasks = max(len(week.accuracy) for week in weeks)
    by_week = np.array([[*week.accuracy, *[None] * (tasks - len(week.accuracy))] for week in weeks], float)
    for task, values in enumerate(by_week.T):
        accuracy.plot(x, values, marker="o", markersize=0.7 * size, **line_style(task, tasks))
    names = weeks[-1].run.summary["task_names"] if weeks[-1].run else []
    entries: list[tuple[Artist, str]] = task_key(figure, [accuracy], tasks, names)
    mean = accuracy.plot(x, line["mean_acc"], color="0.2", linewidth=2, marker="s", markersize=size)[0]
    entries += [(mean, "mean accuracy")]
    entries += [(drops.bar(x, line["worst_drop"], color="0.75"), "worst drop")]
    entries += [(drops.bar(x, line["lasting_loss"], color=COLOURS[1], width=0.5), "lasting loss")]
    if line["live_worst_drop"].notna().any():
        live = drops.plot(x, line["live_worst_drop"], "o", color="black", fillstyle="none", markersize=size + 0.5)
        entries += [(live[0], "worst drop, live")]
    flips.bar(x, line["negative_flips"], color="0.45")
    panels = {"mean_acc": "accuracy (%)", "worst_drop": "drop (points)", "negative_flips": "flips (%)"}
    deepest = max(1, drops.dataLim.y1)
    drops.set_ylim(1.1 * deepest, min(0, drops.dataLim.y0) - 0.08 * deepest)  # down for a drop, as in other figures
    flips.set_ylim(0, 1.1 * max(1, flips.dataLim.y1))
    for axes, (key, label) in zip((accuracy, drops, flips), panels.items(), strict=True):
        # One bad attempt should not flatten every week that was kept.
        at_most = others[key].clip(*sorted(axes.set_ylim(axes.get_ylim())))
        (crosses,) = axes.plot(others["update"], at_most, "kx", markersize=4, clip_on=False, in_layout=False)
        axes.yaxis.set_major_locator(MaxNLocator(4 if axes is accuracy else 3, steps=[1, 2, 5, 10]))
        tidy(axes, ylabel=label)
    entries += [(crosses, "another attempt")] if len(others) else []
    if len(unknown := x[line["worst_drop"].isna() & (x > 0)]):  # no bar would read as no drop
        for axes in (drops, flips):
            bars = axes.bar(
                unknown, 1, transform=axes.get_xaxis_transform(), hatch="////", color="none", ec="0.8", lw=0
            )
        entries += [(bars, "unknown")]
    ticks = weeks[:: -(1 + (len(weeks) - 1) // TICKS)]  # from the newest back
    labels = [plain(shortened(week.name, 14)) for week in ticks]
    slant = (
        {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if max(map(len, labels)) * len(labels) > 32 else {}
    )
    flips.set_xticks([week.number for week in ticks], labels, **slant)
    flips.set(xlabel="update", xlim=(-0.5, updates["update"].max() + 0.5))
    figure.align_ylabels([accuracy, drops, flips])
    legend_below(figure, entries)
    return figure
