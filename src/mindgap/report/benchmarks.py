"""A paper's main table: methods by benchmarks, with the best of each column in bold and its ties marked."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from mindgap.metrics.glossary import HIGHER_IS_BETTER, TERMS
from mindgap.report.confounds import describe_late_class_means, describe_unequal_averaging
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.labels import differing_keys, value_sort_key
from mindgap.report.page import EMPTY_CELL, Bold, Table
from mindgap.report.paper_names import paper_benchmark_title
from mindgap.report.significance import SIGNIFICANCE_LEVEL, compare_with_baselines
from mindgap.report.table import ReportTable, describe_spread, format_estimate
from mindgap.report.tuning import describe_budgets, describe_unequal_tuning
from mindgap.store.identity import SETTINGS_IN_NAME, flatten
from mindgap.store.summary import minima_in_words

TIE_MARK = "†"
_DEFAULT_METRICS = ("final_acc", "wc_acc")
_TITLE = "All benchmarks"
_METHOD_HEADING = "Method"


def benchmarks_table(comparisons: list[ComparisonGroup], spread: str, columns: Sequence[str]) -> ReportTable:
    """Return the table of all methods on all benchmarks. It has no rows unless some method has run on several.

    Args:
        comparisons: Each of these that measured accuracy gets a column for each metric.
        spread: "sd" for the standard deviation over seeds, or "sem" for the standard error.
        columns: The metrics to show. By default, they are the final and the worst-case accuracy.
    """
    comparisons = [comparison for comparison in comparisons if comparison.has_accuracy and comparison.main_groups]
    comparisons = _in_column_order(comparisons)
    method_names = _name_methods(comparisons)
    if len(set(method_names.values())) == len(method_names):
        nothing = Table(_TITLE, [], "", [])
        return ReportTable("benchmarks", pd.DataFrame(), nothing, paper=nothing)

    metrics = [metric for metric in columns if metric in HIGHER_IS_BETTER] or list(_DEFAULT_METRICS)
    seed_count = max(len(group.complete_runs) for group in method_names)

    csv_rows = []
    text_rows: dict[str, dict[str, str]] = {}
    split_headings = {}
    for comparison in comparisons:
        uses_paper_names = comparison.main_groups[0].uses_paper_names
        title = paper_benchmark_title(comparison.title) if uses_paper_names else comparison.title
        for metric in metrics:
            heading = f"{title}: {TERMS[metric].name}"
            split_headings[heading] = (title, TERMS[metric].name)
            ranks = _rank(comparison.main_groups, metric)
            for group in comparison.main_groups:
                name = method_names[group]
                estimate = group.estimate(metric, spread)
                cell = format_estimate(estimate, seed_count)
                if group.failure_count:
                    cell += f" ({group.failure_count} failed)"
                text_rows.setdefault(name, {_METHOD_HEADING: name})[heading] = _mark(cell, ranks.get(group, ""))
                csv_rows.append(
                    {"method": name, "benchmark": comparison.title, "setting": group.label, "metric": metric}
                    | {"mean": estimate.mean, spread: estimate.spread, "n": estimate.n, "rank": ranks.get(group, "")}
                )

    # Every row gets every column, so that the columns keep their order.
    rows = [
        {heading: row.get(heading, EMPTY_CELL) for heading in (_METHOD_HEADING, *split_headings)}
        for row in text_rows.values()
    ]
    note = _note(comparisons, spread, seed_count)
    text = Table(_TITLE, rows, note, [TERMS[metric] for metric in metrics], split_headings=split_headings)
    return ReportTable("benchmarks", pd.DataFrame(csv_rows), text, paper=text)


def _in_column_order(comparisons: list[ComparisonGroup]) -> list[ComparisonGroup]:
    """Return the comparison groups with the scenarios of each benchmark side by side, in rising order."""
    benchmarks = list(dict.fromkeys(comparison.protocol["benchmark"] for comparison in comparisons))
    keys = differing_keys([comparison.protocol for comparison in comparisons])

    def position(comparison: ComparisonGroup) -> tuple[int, list[tuple[float, str]]]:
        protocol = comparison.protocol
        return benchmarks.index(protocol["benchmark"]), [value_sort_key(protocol.get(key, "")) for key in keys]

    return sorted(comparisons, key=position)


def _name_methods(comparisons: list[ComparisonGroup]) -> dict[RunGroup, str]:
    """Return the name of the row that each run group goes in.

    A method keeps one row if only its hyperparameters differ between the benchmarks, as they do after tuning. So a name
    has those only if they tell apart the run groups of one strategy on some benchmark.
    """
    distinguishing_keys = defaultdict(set)
    for comparison in comparisons:
        for group in comparison.main_groups:
            rivals = [other for other in comparison.main_groups if other.strategy == group.strategy]
            for key, value in group.shown_settings.items():
                if any(other.shown_settings.get(key) != value for other in rivals):
                    distinguishing_keys[group.strategy].add(key)

    names = {}
    for comparison in comparisons:
        for group in comparison.main_groups:
            left_out = _hyperparameters(group) - distinguishing_keys[group.strategy]
            settings = {key: value for key, value in group.shown_settings.items() if key not in left_out}
            names[group] = group.custom_label or group.name_with(settings)
    return names


def _hyperparameters(group: RunGroup) -> set[str]:
    """Return the keys of the settings that were tuned for a run group, or that its strategy declares for tuning."""
    tune = group.runs[0].summary["config"].get("tune")
    declared = flatten(tune.get("space", {})) if isinstance(tune, dict) else {}
    return {*SETTINGS_IN_NAME, *declared, *(group.tuning.space if group.tuning else ())}


def _rank(groups: list[RunGroup], metric: str) -> dict[RunGroup, str]:
    """Return "best" for the groups with the best mean, and "tied" for those that the paired test cannot tell from it.

    A group with a failed run gets neither, because its mean leaves that run out.
    """
    eligible = [group for group in groups if group.has_metric(metric) and not group.failure_count]
    if len(groups) < 2 or not eligible:
        return {}
    direction = 1 if HIGHER_IS_BETTER[metric] else -1
    best = max(eligible, key=lambda group: direction * group.mean(metric))
    ranks = {best: "best"}
    for test in compare_with_baselines(eligible, [best], metric):
        if round(test.group.mean(metric), 2) == round(best.mean(metric), 2):
            ranks[test.group] = "best"
        elif test.caveat and test.shared_seeds > 1:
            ranks[test.group] = "tied"
    return ranks


def _mark(cell: str, rank: str) -> str:
    if rank == "best":
        return Bold(cell)
    return f"{TIE_MARK}{cell}" if rank == "tied" else cell


def _note(comparisons: list[ComparisonGroup], spread: str, seed_count: int) -> str:
    """Return the text that says how to read the table, and in which ways its comparison is unequal."""
    sentences = ["The best mean of each column is in bold."]
    if seed_count > 1:
        sentences.insert(0, f"Each cell is the {describe_spread(spread)} over {seed_count} seeds.")
        sentences.append(
            f"{TIE_MARK} marks a tie with it: a two-sided paired t-test over the seeds, with Holm's correction, does "
            f"not show a difference at the level {SIGNIFICANCE_LEVEL}."
        )
    else:
        sentences.append("The results are from one seed, so no difference can be tested.")
    groups = [group for comparison in comparisons for group in comparison.main_groups]
    sentences.append(minima_in_words([run.summary for group in groups for run in group.runs]))
    sentences += describe_budgets([group.tuning for group in groups if group.tuning])
    for comparison in comparisons:
        sentences += describe_unequal_tuning(comparison)
    sentences += _describe_shared_settings(comparisons)
    averaged = dict.fromkeys(group.strategy_name for group in groups if group.is_averaged)
    if any(describe_unequal_averaging(comparison) for comparison in comparisons):
        sentences.append(f"Averaged weights, which smooth a drop, are used only for {', '.join(averaged)}.")
    sentences += describe_late_class_means(comparisons)
    sentences.append("A method's hyperparameters may differ between the benchmarks.")
    return " ".join(sentences)


def _describe_shared_settings(comparisons: list[ComparisonGroup]) -> list[str]:
    """Return the settings that the user chose for whole columns: in one sentence if all columns have the same."""
    sentences = [" ".join(comparison.describe_shared_settings()) for comparison in comparisons]
    if len(set(sentences)) == 1:
        return [sentence for sentence in sentences[:1] if sentence]
    pairs = zip(comparisons, sentences, strict=True)
    return [f"On {comparison.title}: {sentence}" for comparison, sentence in pairs if sentence]
