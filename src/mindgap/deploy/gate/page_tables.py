"""The tables that show a judgement. Each has the values before and after, and no rows if there are no data."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, LimitResult, limit_flag
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.deploy.gate.table import PairedLabelSets
from mindgap.deploy.gate.wording import MAX_NAME_LENGTH, counted_things, describe_subject, quoted_list, task_name
from mindgap.metrics.measures import KL
from mindgap.metrics.statistics import Interval
from mindgap.report.page import EMPTY_CELL, Table
from mindgap.report.table import format_number, format_significant
from mindgap.support.console import shorten

MAX_CONFUSED_CLASSES = 3
_INTERVALS_NOTE = "Brackets hold 95% confidence intervals."


def limits_table(results: list[LimitResult], evidence: Evidence, with_meanings: bool) -> Table:
    """Return a table of each limit, whether it passed, and the task, class or slice that did worst on it."""
    rows = []
    for result in results:
        worst = result.worst
        subject = describe_subject(result.name, worst, evidence)
        row = {
            "Limit": f"{limit_flag(result.name)} {result.limit:g}",
            "Result": _describe_limit_result(result),
            "Worst on": f"precision on {subject}" if worst.quantity == "precision" else subject,
            **_before_and_after(worst),
            "Measured": _describe_measured_value(result),
        }
        rows.append(row)
    note = f"Before and after are accuracies, unless a row says precision. {_INTERVALS_NOTE}"
    if any(result.name in ("max_class_drop", "max_slice_drop") for result in results):
        note += " A class or a slice fails only if its drop is too large to be chance."
    if with_meanings:
        note += "".join(
            f" {limit_flag(result.name)} limits {LIMIT_DEFINITIONS[result.name].meaning}." for result in results
        )
    return Table("Limits", rows, note, text_columns=["Result", "Worst on", "Measured"])


def measures_table(evidence: Evidence, limits: Mapping[str, float], max_rows: int) -> Table:
    """Return a table of each measure other than accuracy, on up to `max_rows` tasks or slices, the worst first."""
    rows = []
    for name in dict.fromkeys(change.name for change in evidence.measures):
        limit = limits.get(name)
        changes = [change for change in evidence.measures if change.name == name]
        changes.sort(key=lambda change: (not change.fails(limit), change.role == "slice", -(change.drop or 0)))
        new_task = [change for change in changes if change.role == "new task"]
        others = [change for change in changes if change.role != "new task"]
        for change in (*others[:max_rows], *new_task):
            rows.append(
                {
                    "Measure": f"{name} {'↑' if change.higher_is_better else '↓'}",
                    "On": change.subject if change.role == "slice" else task_name(change.subject, evidence),
                    "Before": "0" if name == KL else format_significant(change.before),
                    "After": format_significant(change.after),
                    "Change": _describe_measure_change(change),
                    "Limit": EMPTY_CELL if change.role == "new task" else format_significant(limit),
                    "Result": _describe_measure_result(change, limit),
                }
            )
    note = "An arrow points the way in which a measure is better. A limit is on the change for the worse."
    return Table("Measures", rows, note, text_columns=["On", "Result"])


def blends_table(blends: list[Blend], best: Blend | None) -> Table:
    """Return a table of the results of each model that was tried as a repair."""
    rows = []
    for blend in blends:
        share = f"{blend.share:.0%}"
        if blend.is_distilled:
            share += " of the distilled update"
        if blend.new_class_share != blend.share:
            share += f" ({blend.new_class_share:.0%} for new classes)"
        row = {"Share kept": share}
        for result in blend.forgetting_results:
            row[limit_flag(result.name)] = format_number(result.worst.value)
        if blend.evidence.texts:
            *old_losses, new_loss = blend.evidence.measures
            rises = [change.drop for change in old_losses if change.drop is not None]
            row["Rise of the old loss"] = format_significant(max(rises, default=None))
            row["New loss"] = format_significant(new_loss.after)
        else:
            row["New task (%)"] = format_number(blend.evidence.new_task.value)
        row["Result"] = _describe_blend_result(blend) + (", best" if blend is best else "")
        rows.append(row)
    note = (
        "Each row is a model whose weights lie between the old ones (0%) and the updated ones (100%). It passes if it "
        "learns the new task and meets every limit. Limits on tasks and flips must hold by a margin of one standard "
        "error, and a class fails only if its drop is too large to be chance. A limit's column has the worst drop, "
        "so a negative number is a gain."
    )
    if any(blend.is_distilled for blend in blends):
        note += " The distilled update imitates the old model on old examples, and the updated model on new ones."
    return Table("Repairs that were tried", rows, note, text_columns=["Result"])


def classes_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the classes that dropped most, and of the classes that they are now mistaken for."""
    predictions = evidence.predictions
    rows = []
    for drop in [drop for drop in evidence.class_drops if drop.value > 0][:max_rows]:
        assert predictions
        row = _group_row("Class", drop, evidence)
        if not isinstance(predictions, PairedLabelSets):
            wrong_predictions = predictions.after[predictions.flipped(drop.indices)].tolist()
            confusions = Counter(wrong_predictions).most_common(MAX_CONFUSED_CLASSES)
            row["Now mistaken for"] = ", ".join(
                f"{quoted_list([predictions.classes[label]])} ({count:,}×)" for label, count in confusions
            )
        rows.append(row)
    note = "A class's accuracy is the share of its examples that a model finds, which is also called recall."
    return Table("Classes that dropped most", rows, note, text_columns=["Beyond chance", "Now mistaken for"])


def precision_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the classes whose precision dropped by more than chance explains."""
    rows = []
    for drop in [drop for drop in evidence.precision_drops if drop.value > 0 and not drop.by_chance][:max_rows]:
        rows.append(
            {
                "Class": shorten(drop.subject, MAX_NAME_LENGTH),
                "Times predicted": f"{drop.total_before:,} → {drop.total:,}",
                **_before_and_after(drop),
                "Change (points)": _format_change(drop.interval),
            }
        )
    note = "A class's precision is the share of the predictions of it that are right."
    return Table("Classes whose precision dropped", rows, note)


def slices_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the slices' accuracies, the largest drop first."""
    rows = [_group_row("Slice", drop, evidence) for drop in evidence.slice_drops[:max_rows]]
    return Table(_title("Slices", evidence.slice_drops, max_rows), rows, text_columns=["Beyond chance"])


def tasks_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the accuracy on each earlier task, the largest drop first, and then on the new task."""
    drops = evidence.task_drops
    rows = []
    for index in sorted(range(len(drops)), key=lambda index: -drops[index].value)[:max_rows]:
        row = _accuracy_row("Task", drops[index], evidence)
        if evidence.history:
            row["Best so far (%)"] = format_number(evidence.drops_from_best[index].accuracy_before)
            row["Lowest during the update (%)"] = format_number(evidence.worst_drops[index].accuracy_after)
        rows.append(row)
    if rows and evidence.is_update:
        new_task = evidence.new_task
        row = _accuracy_row("Task", new_task, evidence) | {"Task": f"{new_task.subject} (new)"}
        before = new_task.accuracy_before
        row["Change (points)"] = EMPTY_CELL if before is None else _signed(new_task.accuracy_after - before)
        rows.append(row)
    return Table(_title("Tasks", drops, max_rows), [] if evidence.has_one_unnamed_task else rows)


def _title(things: str, drops: Sequence[Statistic], max_rows: int) -> str:
    return f"{things}: the worst {max_rows} of {len(drops)}" if len(drops) > max_rows else things


def _accuracy_row(heading: str, drop: Statistic, evidence: Evidence) -> dict[str, str]:
    """Return the cells with a task's, class's or slice's name and size, and its accuracy before and after."""
    return {
        heading: shorten(drop.subject, MAX_NAME_LENGTH),
        counted_things(evidence).capitalize(): f"{drop.total:,}",
        **_before_and_after(drop),
        "Change (points)": _format_change(drop.interval),
    }


def _group_row(heading: str, drop: Statistic, evidence: Evidence) -> dict[str, str]:
    return _accuracy_row(heading, drop, evidence) | {"Beyond chance": "no" if drop.by_chance else "yes"}


def _before_and_after(statistic: Statistic) -> dict[str, str]:
    return {
        "Before (%)": format_number(statistic.accuracy_before),
        "After (%)": format_number(statistic.accuracy_after),
    }


def _describe_measured_value(result: LimitResult) -> str:
    """Return the number that a limit applies to, in words that say which way it went."""
    interval = result.worst.interval
    if result.name in ("max_flips", "min_new"):
        value, low, high = map(format_number, interval)
        return f"{value}% {'turned wrong' if result.name == 'max_flips' else 'right'} ({low} to {high})"
    return _format_change(interval, unit=" points")


def _describe_measure_change(change: MeasureChange) -> str:
    """Return a measure's new value minus its old one, with the confidence interval if there is one."""
    if change.drop is None:
        return EMPTY_CELL
    if change.drop == 0 and not any(change.interval or ()):
        return "0"
    sign = -1 if change.higher_is_better else 1
    text = f"{sign * change.drop + 0:+.3g}"
    if change.interval:
        low, high = sorted((sign * change.interval.low + 0, sign * change.interval.high + 0))
        text += f" ({low:+.3g} to {high:+.3g})"
    return text


def _describe_measure_result(change: MeasureChange, limit: float | None) -> str:
    if change.role == "new task":
        return "new task"
    if change.fails(limit):
        return "failed"
    if change.drop is None:
        return "unknown"
    if limit is None:
        return "no limit"
    return "passed (may be chance)" if change.by_chance and change.drop > limit else "passed"


def _describe_limit_result(result: LimitResult) -> str:
    """Return whether a limit passed, and say so if it passed only because chance explains the worst value."""
    if not result.passed:
        return "failed"
    if result.is_violated_by(result.worst.value):
        return "passed (may be chance)"
    return "passed"


def _describe_blend_result(blend: Blend) -> str:
    """Return in a few words whether a blend passed, or why it did not."""
    if blend.passes:
        return "passed"
    if blend.protects_earlier_tasks:
        return "learned too little"
    if blend.has_failures:
        return "failed"
    return "too close to a limit"


def _format_change(drop: Interval, unit: str = "") -> str:
    """Return a drop as a change with its confidence interval. A drop of 8 gives "-8.00 (-14.87 to -0.82)"."""
    return f"{_signed(-drop.value)}{unit} ({_signed(-drop.high)} to {_signed(-drop.low)})"


def _signed(value: float) -> str:
    return f"+{format_number(value)}" if round(value, 2) > 0 else format_number(value)
