"""Statistical tests of each run group against its baseline."""

import math
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from mindgap.metrics.glossary import HIGHER_IS_BETTER, TERMS, look_up_terms
from mindgap.metrics.statistics import PairedTestResult, holm_adjust, paired_t_test, welch_p_value
from mindgap.report.confounds import describe_unequal_averaging
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.overview import GROUP_HEADING, SEEDS_HEADING, identifying_columns
from mindgap.report.page import EMPTY_CELL, Table
from mindgap.report.table import ReportTable, format_number, format_p_value

_TESTED_METRICS = ("stability_gap", "worst_drop", "wc_acc", "final_acc")  # in the order of `tests.csv`
_METRIC_ORDER_ON_PAGE = ("worst_drop", "final_acc", "stability_gap", "wc_acc")
_DEFAULT_BASELINES = ("joint", "ncm", "er", "finetune")
SIGNIFICANCE_LEVEL = 0.05


def find_baselines(comparison: ComparisonGroup, name: str | None) -> list[RunGroup]:
    """Return the run groups whose strategy or label is `name`.

    Without a name, they are those of the first strategy present among `joint`, `ncm`, `er` and `finetune`.
    """
    candidate_names = (name,) if name else _DEFAULT_BASELINES
    for candidate in candidate_names:
        matches = [group for group in comparison.main_groups if candidate in (group.label, *group.typed_names())]
        if matches:
            return matches
    return []


def closest_baseline(group: RunGroup, baselines: list[RunGroup]) -> RunGroup:
    """Return the baseline most like `group`: one with the same learning rate if possible, then fewest differences."""

    def distance(baseline: RunGroup) -> tuple[bool, int]:
        shared_keys = baseline.settings.keys() & group.settings.keys()
        differing_keys = [key for key in shared_keys if group.settings[key] != baseline.settings[key]]
        return "lr" in differing_keys, len(differing_keys)

    return min(baselines, key=distance)


def welch_test_against(group: RunGroup, baseline: RunGroup, metric: str) -> float:
    """Return the one-tailed p-value of Welch's test that `group` is better than `baseline`.

    The stability gap has a sample for every switch of every seed, as in the LPR thesis. Others have one per seed.
    """

    def samples(run_group: RunGroup) -> list[float]:
        if metric == "stability_gap":
            return run_group.pooled_gaps()
        return list(run_group.values_by_seed(metric).values())

    return welch_p_value(samples(group), samples(baseline), HIGHER_IS_BETTER[metric])


@dataclass(frozen=True)
class BaselineTest:
    """A paired t-test of one run group against its baseline, on one metric.

    Attributes:
        group: The run group that is tested.
        baseline: The run group that it is compared with.
        metric: The metric's key, such as "worst_drop".
        shared_seeds: The number of seeds that both groups have. Each gives one difference.
        paired: The mean of group minus baseline, its 95% interval, and the uncorrected one-tailed p-value.
        p_one_tailed: The p-value that the group is better, with Holm's correction. NaN if it is undefined.
        p_two_sided: The p-value that the groups differ, with Holm's correction. NaN if it is undefined.
    """

    group: RunGroup
    baseline: RunGroup
    metric: str
    shared_seeds: int
    paired: PairedTestResult
    p_one_tailed: float
    p_two_sided: float

    @property
    def difference(self) -> float:
        """The group minus the baseline: over their shared seeds, or between their means if they share none."""
        if self.shared_seeds:
            return self.paired.difference
        return self.group.mean(self.metric) - self.baseline.mean(self.metric)

    @property
    def caveat(self) -> str:
        """Why the test does not show that the difference is real. Empty if the difference is significant."""
        if self.shared_seeds == 0:
            return "no seed in common"
        if self.shared_seeds == 1:
            return "only one seed"
        if math.isnan(self.p_two_sided):  # differences without any spread cannot be tested
            return "equally in every seed"
        return "" if self.p_two_sided < SIGNIFICANCE_LEVEL else "not significant"

    def describe(self) -> str:
        """Return the result in a few words, such as "better by 1.20 (not significant)"."""
        if math.isnan(self.difference):
            return EMPTY_CELL
        if round(self.difference, 2) == 0:
            return "the same"
        is_better = (self.difference > 0) == HIGHER_IS_BETTER[self.metric]
        text = f"{'better' if is_better else 'worse'} by {format_number(abs(self.difference))}"

        # If a group has further seeds, the difference is not that of the means which the reader sees.
        most_seeds = max(len(group.values_by_seed(self.metric)) for group in (self.group, self.baseline))
        if 0 < self.shared_seeds < most_seeds:
            text += " on the shared seed" if self.shared_seeds == 1 else " on the shared seeds"
        return f"{text} ({self.caveat})" if self.caveat else text


def compare_with_baselines(groups: list[RunGroup], baselines: list[RunGroup], metric: str) -> list[BaselineTest]:
    """Test each run group that is not itself a baseline against the baseline most like it."""
    if not baselines:
        return []
    groups_by_baseline = defaultdict(list)
    for group in groups:
        if group not in baselines:
            groups_by_baseline[closest_baseline(group, baselines)].append(group)
    tests = []
    for baseline, its_groups in groups_by_baseline.items():
        tests += _compare_with_one_baseline(its_groups, baseline, metric)
    return tests


def _compare_with_one_baseline(groups: list[RunGroup], baseline: RunGroup, metric: str) -> list[BaselineTest]:
    """Test each run group against `baseline`, with Holm's correction for the number of groups."""
    baseline_values = baseline.values_by_seed(metric)
    seed_counts = []
    results = []
    for group in groups:
        values = group.values_by_seed(metric)
        differences = [values[seed] - baseline_values[seed] for seed in values if seed in baseline_values]
        seed_counts.append(len(differences))
        results.append(paired_t_test(differences, HIGHER_IS_BETTER[metric]))
    one_tailed = holm_adjust([result.p for result in results])
    two_sided = holm_adjust([result.p_two_sided for result in results])
    return [
        BaselineTest(group, baseline, metric, seed_counts[index], results[index], one_tailed[index], two_sided[index])
        for index, group in enumerate(groups)
    ]


def tests_table(comparison: ComparisonGroup, baseline_name: str | None) -> ReportTable:
    """Return the table of statistical tests, with a row for each tested metric and run group."""
    baselines = find_baselines(comparison, baseline_name)
    tests_by_metric = {
        metric: compare_with_baselines(comparison.main_groups, baselines, metric) for metric in _TESTED_METRICS
    }
    csv_rows = []
    for tests in tests_by_metric.values():
        csv_rows += [identifying_columns(comparison, test.group) | _csv_columns(test) for test in tests]
    text_rows = []
    for metric in _METRIC_ORDER_ON_PAGE:
        text_rows += [_text_row(test) for test in tests_by_metric[metric] if not math.isnan(test.difference)]

    note = (
        "Each run group is compared with its baseline seed by seed. Differences are in percentage points, and the "
        "confidence interval is for the run group minus the baseline. The p-value is from a two-sided paired t-test, "
        f"with Holm's correction over the run groups that share a baseline. A p-value under {SIGNIFICANCE_LEVEL} "
        "counts as significant. tests.csv also has one-tailed tests."
    )
    text = Table(
        f"Comparison with the baseline on {comparison.title}",
        text_rows,
        " ".join([note, *describe_unequal_averaging(comparison)]),
        look_up_terms(*_METRIC_ORDER_ON_PAGE),
        text_columns=["metric", "result", "baseline"],
    )
    return ReportTable("tests", pd.DataFrame(csv_rows), text, shown=bool(text_rows))


def _csv_columns(test: BaselineTest) -> dict[str, object]:
    """Return a test's columns in `tests.csv`."""
    return {
        "baseline": test.baseline.label,
        "metric": test.metric,
        "result": test.describe(),
        "seeds": test.shared_seeds,
        "difference": test.paired.difference,
        "ci_low": test.paired.low,
        "ci_high": test.paired.high,
        "p_paired": test.paired.p,
        "p_holm": test.p_one_tailed,
        "p_two_sided_holm": test.p_two_sided,
        "p_welch": welch_test_against(test.group, test.baseline, test.metric),
    }


def _text_row(test: BaselineTest) -> dict[str, str]:
    """Return a test's formatted cells on the page, by column heading."""
    if math.isnan(test.paired.low):
        interval = EMPTY_CELL
    else:
        interval = f"{format_number(test.paired.low)} to {format_number(test.paired.high)}"
    return {
        GROUP_HEADING: test.group.label,
        "metric": TERMS[test.metric].name,
        "result": test.describe(),
        "baseline": test.baseline.label,
        SEEDS_HEADING: str(test.shared_seeds),
        "95% confidence interval": interval,
        "p-value": format_p_value(test.p_two_sided),
    }
