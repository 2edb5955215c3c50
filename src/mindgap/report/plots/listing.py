"""Decide which figures a report has, and give each its name and caption."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from mindgap.metrics.glossary import describe_terms, look_up_terms
from mindgap.report.contents import Report, Subject
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.labels import value_sort_key
from mindgap.report.plots.details import curves_figure, heat_map_figure, recovery_figure
from mindgap.report.plots.leading import drop_figure, needs_live_line, trade_off_figure
from mindgap.report.plots.measures import MEASURES_CAPTION, MeasuredRun, measures_figure
from mindgap.report.plots.style import COLOURS, run_group_styles
from mindgap.report.plots.timeline import timeline_figure
from mindgap.report.ranking import MAX_FEATURED, choose_featured_groups, winner_per_category
from mindgap.report.render import split_evenly
from mindgap.report.significance import find_baselines
from mindgap.store.summary import searched_steps_of

# With more run groups than these limits, the figures show only the best group of each strategy and learning rate.
_MAX_GROUPS_IN_CURVES = 12
_MAX_GROUPS_IN_RECOVERY = 40
_MAX_ROWS_PER_CURVES_FIGURE = 4

_FAINT_LINE_REMARK = "A faint line only links two evaluations that are several steps apart, and is not a measurement."
_TIMELINE_CAPTION = (
    "Top: each task's accuracy after each update, and their mean. Middle and bottom: what each update did to the "
    "earlier tasks. Crosses are other attempts that the newest model does not build on. A cross on a panel's edge is "
    "off that panel's scale."
)
_DROP_CAPTION = (
    "How far the accuracy on an earlier task drops after training switches to a new task, in percentage points. At "
    "each step, the figure shows the largest drop over all earlier tasks and switches. Lines are means over seeds, and "
    "any shaded bands or bars span the seeds. Seeds reach their lowest point at different steps, so a line can be "
    f"shallower than the worst drop in the tables. {_FAINT_LINE_REMARK}"
)
_TRADE_OFF_CAPTION = (
    "Each marker is the mean of one run group, with bars of one standard deviation over seeds. Up and to the left is "
    f"better. {describe_terms(look_up_terms('worst_drop', 'final_acc'))}"
)
_CURVES_CAPTION = (
    "Left: each task's accuracy during training, as the mean over seeds in a band of ±1 standard deviation. Right: "
    "each earlier task's accuracy drop after the task switch that hurt it most. Each right panel has its own scale. "
    f"{_FAINT_LINE_REMARK}"
)
_HEAT_MAP_CAPTION = (
    "Each cell is the mean over the runs that completed. In both panels, lighter is better. "
    f"{describe_terms(look_up_terms('worst_drop', 'final_acc'))}"
)
_RECOVERY_CAPTION = (
    "How long earlier tasks take to recover after a task switch. There is one case for each seed, switch and earlier "
    "task, and a mark for each case that recovered. A task has recovered once its accuracy is back within one point of "
    "its level before the switch, and stays there until training on the new task ends. A task that was already "
    "forgotten at the switch, with less than half of the accuracy that it once had or none at all, never counts as "
    "recovered."
)
_LIVE_REMARK = "A dotted line is the live network (the one being trained) of a method that predicts in another way."
_SEARCH_REMARK = (
    "Lines join the scheduled evaluations. Between those, mindgap searched for lower accuracies: any dots are the "
    "extra evaluations, and a cross is the lowest point that it found in one run."
)
_SELECTION_REMARK = (
    "For each strategy and learning rate, only one run group is shown: the one with the smallest worst drop among "
    "those within one point of the best final accuracy."
)


class Plot(NamedTuple):
    """One figure of a report, with what it is about, its file name without an extension, and its caption."""

    subject: Subject
    name: str
    caption: str
    figure: Figure


def figures(report: Report) -> Iterator[Plot]:
    """Draw and yield the report's figures one at a time: those of the timelines, then of each comparison group."""
    for timeline in report.timelines:
        yield Plot(timeline, "timeline", _TIMELINE_CAPTION, timeline_figure(timeline))
    for comparison in report.comparison_groups:
        for plot in _comparison_plots(comparison, report.baseline):
            if comparison.is_sample:
                plot.figure.suptitle("SAMPLE of 5,000 digits", fontsize=8)
            yield plot


def _comparison_plots(comparison: ComparisonGroup, baseline: str | None) -> Iterator[Plot]:
    """Yield each figure that a comparison group has the data for."""
    featured_groups = choose_featured_groups(comparison, baseline)
    groups_with_drop = [group for group in comparison.run_groups if group.has_metric("worst_drop")]

    yield from _measures_plots(comparison, featured_groups)
    # Logs without a final accuracy are not ranked, so none is featured, but their drops can still be drawn.
    drawn_groups = featured_groups or [group for group in groups_with_drop if group.is_main][:MAX_FEATURED]
    if any(group.curves() for group in drawn_groups):
        yield _drop_plot(comparison, drawn_groups)
    if featured_groups:
        groups_with_both = [group for group in groups_with_drop if group.has_metric("final_acc")]
        yield Plot(comparison, "trade_off", _TRADE_OFF_CAPTION, trade_off_figure(groups_with_both, featured_groups))
    yield from _heat_map_plots(comparison, baseline)
    yield from _curves_plots(comparison)
    if groups_with_drop:
        yield _recovery_plot(comparison, groups_with_drop)


def _measures_plots(comparison: ComparisonGroup, featured_groups: list[RunGroup]) -> Iterator[Plot]:
    """Yield the figure of a Watcher's measures, or of the trainer's test loss, if the runs recorded any."""
    is_ranked = comparison.has_accuracy and bool(featured_groups)
    groups = featured_groups if is_ranked else comparison.main_groups[: len(COLOURS)]
    runs_by_label: dict[str, list[MeasuredRun]] = {}
    for group in groups:
        runs = [run for run in group.complete_runs if run.measures and "measures" in run.summary]
        if runs:
            runs_by_label[group.label] = [(run.summary, run.measures, group.readout) for run in runs]
    if runs_by_label:
        styles = run_group_styles([group.strategy for group in groups])
        style_by_label = {group.label: style for group, style in zip(groups, styles, strict=True)}
        name = "measures" if comparison.is_own_loop else "loss"
        caption = f"{MEASURES_CAPTION} Lines are means over seeds."
        yield Plot(comparison, name, caption, measures_figure(runs_by_label, styles=style_by_label))


def _drop_plot(comparison: ComparisonGroup, featured_groups: list[RunGroup]) -> Plot:
    """Return the figure of the featured run groups' accuracy drop after a switch."""
    figure = drop_figure(featured_groups)
    sentences = [_DROP_CAPTION]
    if any(needs_live_line(group, featured_groups) for group in featured_groups):
        sentences.append(_LIVE_REMARK)
    if _search_added_evaluations(comparison):
        sentences.append(_SEARCH_REMARK)
    return Plot(comparison, "drop", " ".join(sentences), figure)


def _heat_map_plots(comparison: ComparisonGroup, baseline: str | None) -> Iterator[Plot]:
    """Yield a heat map for each strategy that was run at several ω, if η and ω alone tell its run groups apart."""
    groups_by_strategy = defaultdict(list)
    for group in comparison.main_groups:
        if group.has_numeric_settings("lr", "omega"):
            groups_by_strategy[group.strategy].append(group)
    for strategy, groups in groups_by_strategy.items():
        omegas = {group.settings["omega"] for group in groups}
        cells = {(group.settings["lr"], group.settings["omega"]) for group in groups}
        if len(omegas) > 1 and len(cells) == len(groups):
            baselines = [group for group in find_baselines(comparison, baseline) if group not in groups]
            yield Plot(comparison, f"heat_map_{strategy}", _HEAT_MAP_CAPTION, heat_map_figure(groups, baselines))


def _curves_plots(comparison: ComparisonGroup) -> Iterator[Plot]:
    """Yield the figures of each task's accuracy curves, a few run groups in each, in order of learning rate."""
    sentences = [_CURVES_CAPTION]
    if _search_added_evaluations(comparison):
        sentences.append(_SEARCH_REMARK)
    groups = [group for group in comparison.run_groups if group.complete_runs]
    if len(groups) > _MAX_GROUPS_IN_CURVES:
        groups = _best_per_strategy_and_learning_rate(comparison)
        sentences.append(_SELECTION_REMARK)

    groups = [group for group in groups if group.curves()]
    groups.sort(key=lambda group: value_sort_key(group.settings.get("lr", 0)))
    for number, figure_groups in enumerate(split_evenly(groups, _MAX_ROWS_PER_CURVES_FIGURE), start=1):
        yield Plot(comparison, f"curves_{number}", " ".join(sentences), curves_figure(figure_groups))


def _recovery_plot(comparison: ComparisonGroup, groups: list[RunGroup]) -> Plot:
    """Return the figure of the run groups' recovery times."""
    caption = _RECOVERY_CAPTION
    if len(groups) > _MAX_GROUPS_IN_RECOVERY:
        best_groups = _best_per_strategy_and_learning_rate(comparison)
        groups = [group for group in groups if group in best_groups]
        caption += f" {_SELECTION_REMARK}"
    return Plot(comparison, "recovery", caption, recovery_figure(groups))


def _best_per_strategy_and_learning_rate(comparison: ComparisonGroup) -> list[RunGroup]:
    """Return one run group for each strategy and learning rate, chosen as the verdict chooses its winner."""
    return winner_per_category(comparison.main_groups, lambda group: (group.strategy, str(group.settings.get("lr"))))


def _search_added_evaluations(comparison: ComparisonGroup) -> bool:
    """Return whether the search for minima evaluated any run at a step outside its schedule."""
    return any(searched_steps_of(run.summary) for run in comparison.runs)
