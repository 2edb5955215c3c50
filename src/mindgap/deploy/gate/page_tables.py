"""The tables that show a judgement. A table for which there are no data has no rows."""

from collections import Counter

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, LimitResult, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureCheck
from mindgap.deploy.gate.wording import counted_things, describe_subject
from mindgap.report.measure_words import MEASURE_HEADINGS, MEASURES_NOTE, measure_numbers
from mindgap.report.page import Table
from mindgap.report.table import format_number, format_significant

MAX_CONFUSED_CLASSES = 3
_INTERVALS_NOTE = "Brackets hold 95% confidence intervals."


def limits_table(results: list[LimitResult], with_meanings: bool) -> Table:
    """Return a table of each limit, whether it passed, and the task or class that did worst on it."""
    rows = []
    for result in results:
        row = {
            "Limit": f"{limit_flag(result.name)} {result.limit:g}",
            "Result": _describe_limit_result(result),
            "Worst value": _format_with_interval(result.worst),
            "Measured on": describe_subject(result),
        }
        if with_meanings:
            row["What it limits"] = LIMIT_DEFINITIONS[result.name].meaning
        rows.append(row)
    note = _INTERVALS_NOTE
    if any(result.name == "max_class_drop" for result in results):
        note += " A class fails only if its drop is too large to be chance."
    return Table("Limits", rows, note, text_columns=["Result", "Measured on", "What it limits"])


def measures_table(measures: MeasureCheck) -> Table:
    """Return a table of each measure other than accuracy, with its limit and its drops."""
    rows = []
    for name, measure in measures.by_name.items():
        limit = measures.limits.get(name)
        if limit is None:
            result = "no limit"
        elif measures.meets_limit(name):
            result = "passed"
        else:
            result = "failed"
        row = {"Measure": name, "Limit": format_significant(limit), "Result": result}
        for key, value in measure_numbers(measure).items():
            row[MEASURE_HEADINGS[key].capitalize()] = format_significant(value)
        rows.append(row)
    return Table(
        "Measures", rows, f"{MEASURES_NOTE} {MEASURE_DROP_FLAG} limits the final drop.", text_columns=["Result"]
    )


def blends_table(blends: list[Blend]) -> Table:
    """Return a table of the results of each model between the old and the updated weights that was tried."""
    rows = []
    for blend in blends:
        share = f"{blend.share:.0%}"
        if blend.new_class_share != blend.share:
            share += f" ({blend.new_class_share:.0%} for new classes)"
        row = {"Share kept": share}
        for result in blend.forgetting_results:
            row[limit_flag(result.name)] = format_number(result.worst.value)
        row["New task (%)"] = format_number(blend.evidence.new_task.value)
        row["Result"] = _describe_blend_result(blend)
        rows.append(row)
    note = (
        "Each row is a model whose weights lie between the old ones (0%) and the updated ones (100%). It passes if it "
        "learns the new task and meets every limit. Limits on tasks and flips must hold by a margin of one standard "
        "error."
    )
    return Table("Keeping only a share of the update", rows, note, text_columns=["Result"])


def classes_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the classes that dropped most, and of the classes that they are now mistaken for."""
    predictions = evidence.predictions
    classes_with_flips = [drop for drop in evidence.class_drops if drop.turned_wrong]
    rows = []
    for drop in classes_with_flips[:max_rows]:
        assert predictions
        wrong_predictions = predictions.after[predictions.flipped(drop.indices)].tolist()
        confusions = Counter(wrong_predictions).most_common(MAX_CONFUSED_CLASSES)
        rows.append(
            {
                "Class": drop.subject,
                "Test examples": str(drop.total),
                "Right before": str(drop.correct_before),
                "Right after": str(drop.correct_after),
                "Drop (points)": _format_with_interval(drop),
                "Beyond chance": "no" if drop.by_chance else "yes",
                "Now mistaken for": ", ".join(f"{predictions.classes[label]} ({count})" for label, count in confusions),
            }
        )
    note = "The last column counts the examples that went from right to wrong, by the class that is now predicted."
    return Table("Classes that dropped most", rows, note, text_columns=["Beyond chance", "Now mistaken for"])


def tasks_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the earlier tasks' drops in accuracy, the largest final drop first."""
    final_drops = evidence.task_drops
    statistics_by_heading = {
        "Final drop": final_drops,
        "Drop from its best": evidence.drops_from_best,
        "Worst drop during the update": evidence.worst_drops,
    }
    order = sorted(range(len(final_drops)), key=lambda index: -final_drops[index].value)
    rows = []
    for index in order[:max_rows]:
        row = {"Task": evidence.task_names[index], counted_things(evidence).capitalize(): str(final_drops[index].total)}
        for heading, statistics in statistics_by_heading.items():
            if statistics:
                row[heading] = _format_with_interval(statistics[index])
        rows.append(row)
    title = "Earlier tasks" if evidence.is_update else "Tasks"
    if len(order) > max_rows:
        title += f": the worst {max_rows} of {len(order)}"
    return Table(title, rows, f"Drops are in points of accuracy, and a negative drop is a gain. {_INTERVALS_NOTE}")


def _describe_limit_result(result: LimitResult) -> str:
    """Return whether a limit passed, and say so if it passed only because chance explains the worst value."""
    if not result.passed:
        return "failed"
    if result.is_violated_by(result.worst.value):
        return "passed (the drop may be chance)"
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


def _format_with_interval(statistic: Statistic) -> str:
    """Return a value and its confidence interval, such as "8.00 (0.82 to 14.87)"."""
    value, low, high = map(format_number, statistic.interval)
    return f"{value} ({low} to {high})"
