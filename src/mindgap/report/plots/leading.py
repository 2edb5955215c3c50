"""The figures that lead a report: the drop after a switch, and the worst drop against the final accuracy.

A run group has the same colour and marker in both.
"""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mindgap.metrics.drops import DropCurve, worst_drop_curve
from mindgap.metrics.history import LIVE
from mindgap.report.groups import RunGroup
from mindgap.report.plots.accuracy import (
    draw_drop,
    format_drop_panel,
    lowest_point_legend_entry,
    skips_steps,
    unevaluated_legend_entry,
)
from mindgap.report.plots.style import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    LegendEntry,
    add_legend_below,
    round_number_ticks,
    run_group_styles,
    style_panel,
    with_print_style,
)

_CLOSE_UP_RATIO = 5  # a drop this many times smaller than the largest one would seem flat beside it
_MAX_GROUPS_WITH_BANDS = 5  # more bands would hide the lines
_LIVE_STYLE: dict[str, Any] = {"linestyle": (0, (1, 1.2)), "linewidth": 1.1}
_GREY_MARKERS = "x+13"  # matplotlib's codes for a cross, a plus and two three-pointed stars
_LOG_SCALE_RATIO = 10  # worst drops that span more than this factor get a logarithmic axis


class _DropLine(NamedTuple):
    """One line of the drop figure."""

    label: str
    curves_per_seed: list[DropCurve]
    style: dict[str, Any]  # keyword arguments for `draw_drop`

    @property
    def mean_depth(self) -> float:
        """The largest drop of each seed, in points, averaged over the seeds."""
        return fmean(curve.depth for curve in self.curves_per_seed)


@with_print_style
def drop_figure(groups: list[RunGroup], wide: bool = False) -> Figure:
    """Plot each run group's largest accuracy drop at each step after a switch, with a close-up of the small drops.

    A group that predicts with another read-out, such as averaged weights, also gets a dotted line for its live network.

    Args:
        groups: The run groups to overlay.
        wide: Whether the figure spans the page, with the close-up on the right instead of below.
    """
    lines = _list_drop_lines(groups)
    largest_depth = max((line.mean_depth for line in lines), default=0)
    small_lines = [line for line in lines if max(1, line.mean_depth) * _CLOSE_UP_RATIO < largest_depth]
    figure, panels = _create_drop_panels(wide, with_close_up=bool(small_lines))

    main_panel = panels[0]
    legend_entries = [(draw_drop(main_panel, line.curves_per_seed, **line.style), line.label) for line in lines]
    if any(curve.lowest_point for line in lines for curve in line.curves_per_seed):
        legend_entries.append(lowest_point_legend_entry())
    if any(skips_steps(curve) for line in lines for curve in line.curves_per_seed):
        legend_entries.append(unevaluated_legend_entry())
    format_drop_panel(main_panel)

    if small_lines:
        close_up = panels[1]
        for line in small_lines:
            draw_drop(close_up, line.curves_per_seed, **line.style)
        format_drop_panel(close_up)
        close_up.set_ylabel("close-up of small\ndrops (points)")
        if not wide:
            main_panel.set_xlabel("")
    add_legend_below(figure, legend_entries)
    return figure


def _create_drop_panels(wide: bool, with_close_up: bool) -> tuple[Figure, list[Axes]]:
    """Return an empty drop figure and its panels: the main one, and then the close-up if there is one."""
    if wide:
        figure = Figure(figsize=(PAGE_WIDTH, 2.3), layout="constrained")
        figure.subplots(1, 2 if with_close_up else 1)
    elif with_close_up:
        figure = Figure(figsize=(COLUMN_WIDTH, 3.1), layout="constrained")
        figure.subplots(2, height_ratios=[3, 2])
    else:
        figure = Figure(figsize=(COLUMN_WIDTH, 2.2), layout="constrained")
        figure.subplots()
    return figure, figure.axes


def _list_drop_lines(groups: list[RunGroup]) -> list[_DropLine]:
    """Return a line for each run group that has drop curves, and one for its live network unless a group shows that.

    The caller passes at most seven groups, so each has a marker of its own.
    """
    lines = []
    for group, group_style in zip(groups, run_group_styles([group.strategy for group in groups]), strict=True):
        style = group_style | {"linewidth": 1.3, "markersize": 2.5, "band": len(groups) <= _MAX_GROUPS_WITH_BANDS}
        lines.append(_DropLine(group.label_with_failures, _largest_drops(group, group.readout), style))
        if needs_live_line(group, groups):
            live_style = {"color": style["color"], **_LIVE_STYLE}
            lines.append(_DropLine(group.live_label, _largest_drops(group, LIVE), live_style))
    return [line for line in lines if line.curves_per_seed]


def needs_live_line(group: RunGroup, shown_groups: list[RunGroup]) -> bool:
    """Return whether none of the shown run groups is the live network of `group`'s runs.

    A group that predicts with its live network needs no second line. Nor does an `ncm` group whose live network is
    shown as `er`. The live network has no task labels, so it is not drawn beside a read-out that has.
    """
    if group.is_task_aware:
        return False
    return not any(other.readout == LIVE and other.runs == group.runs for other in shown_groups)


def _largest_drops(group: RunGroup, readout: str) -> list[DropCurve]:
    """Return, for each seed that has a switch, the largest drop over all switches at each step after a switch."""
    drop_curves = [worst_drop_curve(curves) for curves in group.curves(readout)]
    return [curve for curve in drop_curves if curve is not None]


@with_print_style
def trade_off_figure(groups: list[RunGroup], featured_groups: list[RunGroup]) -> Figure:
    """Plot each run group's final accuracy against its worst drop.

    The featured groups are in colour, with error bars of one standard deviation and a hollow marker for another
    read-out of the same runs. The other groups are grey.
    """
    figure = Figure(figsize=(COLUMN_WIDTH, 2.4), layout="constrained")
    axes = figure.add_subplot()
    legend_entries: list[LegendEntry] = []
    remaining_groups = [group for group in groups if group not in featured_groups]
    group_styles = run_group_styles([group.strategy for group in featured_groups])
    for group, group_style in zip(featured_groups, group_styles, strict=True):
        colour = group_style["color"]
        style = {"color": colour, "marker": group_style["marker"], "markersize": 5, "zorder": 3}
        _draw_error_bars(axes, group, colour)
        legend_entries.append((_draw_points(axes, [group], **style), group.label_with_failures))

        extra = _find_extra_readout(group, remaining_groups)
        if extra is not None:
            remaining_groups.remove(extra)
            label = group.live_label if extra.readout == LIVE else extra.label
            legend_entries.append((_draw_points(axes, [extra], **style, markerfacecolor="none"), label))
    legend_entries += _draw_grey_points(axes, remaining_groups)

    worst_drops = [group.mean("worst_drop") for group in groups]
    if max(worst_drops) > _LOG_SCALE_RATIO * max(1, min(worst_drops)):
        axes.set_xscale("asinh", linear_width=0.5)  # logarithmic, except near 0
        ticks = [tick for tick in (0, 1, 3, 10, 30, 100) if tick < 1.3 * max(worst_drops)]
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.minorticks_off()
    axes.yaxis.set_major_locator(round_number_ticks(5))
    axes.ticklabel_format(axis="y", useOffset=False)
    style_panel(axes, xlabel="worst drop (points)", ylabel="final accuracy (%)")
    add_legend_below(figure, legend_entries)
    return figure


def _find_extra_readout(group: RunGroup, candidates: list[RunGroup]) -> RunGroup | None:
    """Return the first candidate that scores the same runs as `group` with an extra read-out, if there is one."""
    for candidate in candidates:
        if candidate.strategy == group.strategy and candidate.runs == group.runs and not candidate.is_main:
            return candidate
    return None


def _draw_error_bars(axes: Axes, group: RunGroup, colour: str) -> None:
    """Draw bars of one standard deviation over seeds for a run group's worst drop and final accuracy."""
    drop = group.estimate("worst_drop")
    accuracy = group.estimate("final_acc")
    axes.errorbar(
        drop.mean,
        accuracy.mean,
        xerr=np.nan_to_num(drop.spread),  # a single seed has a spread of NaN
        yerr=np.nan_to_num(accuracy.spread),
        color=colour,
        elinewidth=0.6,
        linestyle="none",
    )


def _draw_grey_points(axes: Axes, groups: list[RunGroup]) -> list[LegendEntry]:
    """Draw run groups in grey and return their legend entries. Each strategy gets a marker, if there are enough."""
    groups_by_label: dict[str, list[RunGroup]] = {}
    for group in groups:
        groups_by_label.setdefault(f"other {group.strategy_name}", []).append(group)
    if len(groups_by_label) > len(_GREY_MARKERS):
        groups_by_label = {"others": groups}

    entries = []
    for marker, (shared_label, members) in zip(_GREY_MARKERS, groups_by_label.items(), strict=False):
        label = members[0].label if len(members) == 1 else shared_label
        entries.append((_draw_points(axes, members, color="0.5", marker=marker, markersize=4), label))
    return entries


def _draw_points(axes: Axes, groups: list[RunGroup], **style: Any) -> Artist:
    """Draw a marker at each run group's mean worst drop and final accuracy, and return them for the legend."""
    worst_drops = [group.mean("worst_drop") for group in groups]
    final_accuracies = [group.mean("final_acc") for group in groups]
    return axes.plot(worst_drops, final_accuracies, linestyle="none", markeredgewidth=0.8, **style)[0]
