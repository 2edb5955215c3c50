"""The figures that give the answer: the drop and what a small one costs, with one colour a strategy; and a timeline."""

from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mindgap.metrics.drops import DropCurve, deepest
from mindgap.metrics.history import LIVE
from mindgap.report.grouping import RunGroup
from mindgap.report.plots.accuracy import LIVE_LINE, draw_dip, drop_axes, search_key
from mindgap.report.plots.style import (
    COLOURS,
    COLUMN,
    MARKERS,
    PAGE,
    for_print,
    legend_below,
    line_style,
    plain,
    shortened,
    strategy_colour,
    task_key,
    tidy,
)
from mindgap.report.timeline import ChainTimeline

CLOSE_UP_RATIO = 5  # a dip this many times smaller than the deepest looks flat beside it
BANDS_UP_TO = 5  # settings; more bands would hide the lines
TICKS = 8
SOLID_OR_DASHED = ("-", "--", "-.")  # dots are for live networks


@for_print
def drop_figure(settings: list[RunGroup], wide: bool = False) -> Figure:
    """All settings overlaid, each live network beside what it serves. Small dips also get a close-up."""
    lines: list[tuple[str, list[DropCurve], dict[str, Any]]] = []
    for index, setting in enumerate(settings):
        colour, alike = strategy_colour(setting.strategy), sum(s.strategy == setting.strategy for s in settings[:index])
        served = {
            "color": colour,
            "linestyle": SOLID_OR_DASHED[alike % len(SOLID_OR_DASHED)],
            "linewidth": 1.3,
            "band": len(settings) <= BANDS_UP_TO,
            "marker": MARKERS[index],
        }
        served |= {"markersize": 3, "markevery": (0.03 * index, 0.2)}
        lines.append((_label(setting), _dips(setting, setting.readout), served))
        if _has_own_live(setting, settings):
            lines.append((f"{setting.label}, live", _dips(setting, LIVE), {"color": colour, **LIVE_LINE}))
    lines = [line for line in lines if line[1]]
    depths = [fmean(seed.depth for seed in seeds) for _, seeds, _ in lines]
    small = [line for line, depth in zip(lines, depths, strict=True) if max(1, depth) * CLOSE_UP_RATIO < max(depths)]
    size = (PAGE, 2.3) if wide else (COLUMN, 3.1 if small else 2.2)
    figure = Figure(figsize=size, layout="constrained")
    count = 2 if small else 1
    panels = np.ravel(figure.subplots(1, count) if wide else figure.subplots(count, height_ratios=[3, 2][:count]))
    entries = [(draw_dip(panels[0], seeds, **style), label) for label, seeds, style in lines]
    if any(seed.bottom for _, seeds, _ in lines for seed in seeds):
        entries.append(search_key())
    drop_axes(panels[0])
    if small:
        for _, seeds, style in small:
            draw_dip(panels[1], seeds, **style)
        drop_axes(panels[1])
        panels[1].set_ylabel("close-up (points)")
        panels[0].set_xlabel(panels[1].get_xlabel() if wide else "")
    legend_below(figure, entries)
    return figure


def _dips(setting: RunGroup, readout: str) -> list[DropCurve]:
    return [dip for curves in setting.curves(readout) if (dip := deepest(curves))]


def _has_own_live(setting: RunGroup, shown: list[RunGroup]) -> bool:
    """The live network of `ncm` is already there, as `er`."""
    return not any(other.readout == LIVE and other.runs == setting.runs for other in shown)


def _label(setting: RunGroup) -> str:
    return setting.label + (f" ({setting.failures} of {len(setting.runs)} failed)" if setting.failures else "")


@for_print
def trade_off_figure(settings: list[RunGroup], featured: list[RunGroup]) -> Figure:
    """The `featured` settings by name, and the others in grey."""
    figure = Figure(figsize=(COLUMN, 2.4), layout="constrained")
    axes, entries = figure.add_subplot(), []
    rest = [setting for setting in settings if setting not in featured]
    for index, setting in enumerate(featured):
        style = {"color": strategy_colour(setting.strategy), "marker": MARKERS[index], "markersize": 5, "zorder": 3}
        drop, final = setting.estimate("worst_drop"), setting.estimate("final_acc")
        spreads = {"xerr": np.nan_to_num(drop.spread), "yerr": np.nan_to_num(final.spread)}
        axes.errorbar(drop.mean, final.mean, **spreads, color=style["color"], elinewidth=0.6, linestyle="none")
        entries.append((_points(axes, [setting], **style), _label(setting)))
        alike = (other for other in rest if (other.strategy, other.runs) == (setting.strategy, setting.runs))
        for twin in [other for other in alike if not other.main][:1]:
            rest.remove(twin)
            name = f"{setting.label}, live" if twin.readout == LIVE else twin.label
            entries.append((_points(axes, [twin], **style, markerfacecolor="none"), name))
    strategies = list(dict.fromkeys(setting.strategy for setting in rest))
    groups = {f"other {name}": [s for s in rest if s.strategy == name] for name in strategies}
    for marker, (name, members) in zip(
        "x+13", (groups if len(groups) <= 4 else {"others": rest}).items(), strict=False
    ):
        label = members[0].label if len(members) == 1 else name
        entries.append((_points(axes, members, color="0.5", marker=marker, markersize=4), label))
    drops = [setting.mean("worst_drop") for setting in settings]
    if max(drops) > 10 * max(1, min(drops)):
        axes.set_xscale("asinh", linear_width=0.5)
        ticks = [tick for tick in (0, 1, 3, 10, 30, 100) if tick < 1.3 * max(drops)]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", useOffset=False)
    tidy(axes, xlabel="worst drop (points)", ylabel="final accuracy (%)")
    legend_below(figure, entries)
    return figure


def _points(axes: Axes, settings: list[RunGroup], **style: Any) -> Artist:
    drops, finals = ([setting.mean(metric) for setting in settings] for metric in ("worst_drop", "final_acc"))
    return axes.plot(drops, finals, linestyle="none", markeredgewidth=0.8, **style)[0]


@for_print
def timeline_figure(timeline: ChainTimeline) -> Figure:
    """A chain of updates."""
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
