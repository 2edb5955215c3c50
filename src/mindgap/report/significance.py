"""Tests of each setting against the baseline."""

import math
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from mindgap.metrics.glossary import TERMS, terms
from mindgap.metrics.statistics import Paired, holm, paired, welch
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.overview import identity
from mindgap.report.page import Table
from mindgap.report.table import ReportTable, number, p_value

HIGHER_IS_BETTER = {"stability_gap": False, "worst_drop": False, "wc_acc": True, "final_acc": True}
USUAL_BASELINES = ("joint", "ncm", "er", "finetune")
SIGNIFICANT = 0.05


def baselines(block: ComparisonGroup, name: str | None) -> list[RunGroup]:
    """The settings of the strategy `name`, or the one with that label."""
    for wanted in [name] if name else USUAL_BASELINES:
        if found := [setting for setting in block.main if wanted in (setting.strategy, setting.label)]:
            return found
    return []


def counterpart(setting: RunGroup, candidates: list[RunGroup]) -> RunGroup:
    """The baseline with the same learning rate, and otherwise with the fewest differences."""

    def distance(other: RunGroup) -> tuple[bool, int]:
        differing = [key for key, value in other.values.items() if setting.values.get(key, value) != value]
        return "lr" in differing, len(differing)

    return min(candidates, key=distance)


def welch_p(setting: RunGroup, baseline: RunGroup, metric: str) -> float:
    ours, theirs = (
        side.pooled_gaps() if metric == "stability_gap" else list(side.by_seed(metric).values())
        for side in (setting, baseline)
    )
    return welch(ours, theirs, HIGHER_IS_BETTER[metric])


@dataclass(frozen=True)
class Comparison:
    setting: RunGroup
    baseline: RunGroup
    metric: str
    seeds: int  # that both have
    paired: Paired
    p_holm: float  # one-tailed, that the setting is better
    p_differs: float  # two-sided, with Holm's correction

    @property
    def difference(self) -> float:
        """Over the shared seeds; without any, between the means."""
        return (
            self.paired.difference if self.seeds else self.setting.mean(self.metric) - self.baseline.mean(self.metric)
        )

    @property
    def doubt(self) -> str:
        """Why the difference may be chance. Empty if the test says that it is not."""
        if self.seeds < 2:
            return "one seed" if self.seeds else "no shared seed"
        if math.isnan(self.p_differs):
            return "alike in all seeds"
        return "" if self.p_differs < SIGNIFICANT else "not significant"

    @property
    def reading(self) -> str:
        if math.isnan(self.difference):
            return "–"
        if not round(self.difference, 2):
            return "the same"
        better = (self.difference > 0) == HIGHER_IS_BETTER[self.metric]
        words = f"{'better' if better else 'worse'} by {number(abs(self.difference))}"
        if self.seeds and any(len(side.by_seed(self.metric)) > self.seeds for side in (self.setting, self.baseline)):
            words += f" on the shared seed{'s' * (self.seeds > 1)}"  # so it is not the difference of the means
        return f"{words} ({self.doubt})" if self.doubt else words


def compare(settings: list[RunGroup], candidates: list[RunGroup], metric: str) -> list[Comparison]:
    """Each setting against its counterpart among the `candidates`. Holm's correction is over those that share one."""
    families = defaultdict(list)
    for setting in (setting for setting in settings if candidates and setting not in candidates):
        families[counterpart(setting, candidates)].append(setting)
    found: list[Comparison] = []
    for baseline, family in families.items():
        theirs = baseline.by_seed(metric)
        differences = [[v - theirs[seed] for seed, v in s.by_seed(metric).items() if seed in theirs] for s in family]
        results = [paired(values, HIGHER_IS_BETTER[metric]) for values in differences]
        one_tailed, two_sided = holm([r.p for r in results]), holm([r.p_two_sided for r in results])
        for setting, values, *outcome in zip(family, differences, results, one_tailed, two_sided, strict=True):
            found.append(Comparison(setting, baseline, metric, len(values), *outcome))  # type: ignore[arg-type]
    return found


def tests_table(block: ComparisonGroup, baseline_name: str | None) -> ReportTable:
    candidates = baselines(block, baseline_name)
    by_metric = {metric: compare(block.main, candidates, metric) for metric in HIGHER_IS_BETTER}
    tests = [test for own in by_metric.values() for test in own]
    rows = [identity(block, test.setting) | _numbers(test) for test in tests]
    order = ("worst_drop", "final_acc", "stability_gap", "wc_acc")
    text = [_words(test) for metric in order for test in by_metric[metric] if not math.isnan(test.difference)]
    note = (
        "Each result is in points, from one difference for each seed. The interval is of the setting minus the "
        "baseline. p is that of a two-sided paired t-test, with Holm's correction over the settings that share a "
        f"baseline; under {SIGNIFICANT} counts as significant. tests.csv also has the one-tailed tests."
    )
    table = Table(f"Tests on {block.title}", text, note, terms(*order), words=["metric", "result", "baseline"])
    return ReportTable("tests", pd.DataFrame(rows), table, shown=bool(text))


def _numbers(test: Comparison) -> dict[str, object]:
    return {
        "baseline": test.baseline.label,
        "metric": test.metric,
        "result": test.reading,
        "seeds": test.seeds,
        "difference": test.paired.difference,
        "ci_low": test.paired.low,
        "ci_high": test.paired.high,
        "p_paired": test.paired.p,
        "p_holm": test.p_holm,
        "p_two_sided_holm": test.p_differs,
        "p_welch": welch_p(test.setting, test.baseline, test.metric),
    }


def _words(test: Comparison) -> dict[str, str]:
    _, low, high, _ = test.paired
    return {
        "setting": test.setting.label,
        "metric": TERMS[test.metric].name,
        "result": test.reading,
        "baseline": test.baseline.label,
        "seeds": str(test.seeds),
        "95% interval": "–" if math.isnan(low) else f"{number(low)} to {number(high)}",
        "p": p_value(test.p_differs),
    }
