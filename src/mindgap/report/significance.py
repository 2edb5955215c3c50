"""Tests of each setting against the baseline."""

import math
from collections import defaultdict

import pandas as pd

from mindgap.metrics.statistics import holm, paired, welch
from mindgap.report.grouping import Block, Setting
from mindgap.report.overview import HEADINGS, identity
from mindgap.report.table import Table, number, p_value

HIGHER_IS_BETTER = {"stability_gap": False, "worst_drop": False, "wc_acc": True, "final_acc": True}
USUAL_BASELINES = ("joint", "ncm", "er", "finetune")


def baselines(block: Block, name: str | None) -> list[Setting]:
    """The settings of the strategy `name`, or the one with that label."""
    for wanted in [name] if name else USUAL_BASELINES:
        if found := [setting for setting in block.main if wanted in (setting.strategy, setting.label)]:
            return found
    return []


def counterpart(setting: Setting, candidates: list[Setting]) -> Setting:
    """The baseline with the same learning rate, and otherwise with the fewest differences."""

    def distance(other: Setting) -> tuple[bool, int]:
        differing = [key for key, value in other.values.items() if setting.values.get(key, value) != value]
        return "lr" in differing, len(differing)

    return min(candidates, key=distance)


def welch_p(setting: Setting, baseline: Setting, metric: str) -> float:
    ours, theirs = (
        side.pooled_gaps() if metric == "stability_gap" else list(side.by_seed(metric).values())
        for side in (setting, baseline)
    )
    return welch(ours, theirs, HIGHER_IS_BETTER[metric])


def tests_table(block: Block, baseline_name: str | None) -> Table:
    candidates = baselines(block, baseline_name)
    families = defaultdict(list)
    for setting in (setting for setting in block.main if candidates and setting not in candidates):
        families[counterpart(setting, candidates)].append(setting)
    rows, text = [], []
    for metric, higher in HIGHER_IS_BETTER.items():
        for baseline, family in families.items():
            theirs = baseline.by_seed(metric)
            differences = [
                [v - theirs[seed] for seed, v in s.by_seed(metric).items() if seed in theirs] for s in family
            ]
            results = [paired(values, higher) for values in differences]
            adjusted = holm([result.p for result in results])
            for setting, values, result, p_holm in zip(family, differences, results, adjusted, strict=True):
                p_welch = welch_p(setting, baseline, metric)
                test = {"baseline": baseline.label, "metric": metric, "p_welch": p_welch, "seeds": len(values)}
                test |= {"difference": result.difference, "ci_low": result.low, "ci_high": result.high}
                rows.append(identity(block, setting) | test | {"p_paired": result.p, "p_holm": p_holm})
                line = {"metric": HEADINGS[metric], "setting": setting.label, "baseline": baseline.label}
                line |= {
                    "Welch p": p_value(p_welch),
                    "seeds": str(len(values)),
                    "difference": number(result.difference),
                }
                line |= {
                    "95% interval": "–" if math.isnan(result.low) else f"{number(result.low)} to {number(result.high)}"
                }
                text.append(line | {"paired p": p_value(result.p), "Holm p": p_value(p_holm)})
    note = (
        "One-tailed tests that the setting is better. Welch's test of the gap pools every switch of every seed, though "
        "one run's gaps are not independent. The paired test has one difference for each seed, and Holm's correction "
        "is over the settings that share a baseline."
    )
    return Table("tests", f"Tests on {block.title}", note, pd.DataFrame(rows), pd.DataFrame(text))
