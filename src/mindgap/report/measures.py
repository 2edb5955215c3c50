"""What a report says of measures other than accuracy, and of a language model's answers."""

from collections.abc import Sequence

import pandas as pd

from mindgap.metrics.measures import KL, PERPLEXITY
from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.measure_words import HEADINGS, NOTE, answers_table, figures_of
from mindgap.report.overview import identity
from mindgap.report.page import Table
from mindgap.report.table import ReportTable, columns, significant


def estimates(setting: RunGroup, spread: str = "sd") -> dict[str, dict[str, Estimate]]:
    """By measure, over the seeds."""
    by_run = [run.summary.get("measures", {}) for run in setting.complete]
    found = {}
    for name in dict.fromkeys(name for own in by_run for name in own):
        seeds = [figures_of(own[name]) for own in by_run if name in own]
        found[name] = {key: estimate([v for own in seeds if (v := own[key]) is not None], spread) for key in HEADINGS}
    return found


def measures_table(block: ComparisonGroup, spread: str) -> ReportTable:
    rows, text = [], []
    for setting in block.main:
        for name, values in estimates(setting, spread).items():
            numbers = {key: value for stem, own in values.items() for key, value in columns(stem, own, spread).items()}
            rows.append(identity(block, setting) | {"measure": name} | numbers)
            text.append(
                {"setting": setting.label, "measure": name} | {HEADINGS[key]: _cell(own) for key, own in values.items()}
            )
    note = f"{NOTE} Mean ± {spread.upper()} over the seeds that completed."
    table = Table(f"Measures on {block.title}", text, note, words=["measure"])
    return ReportTable("measures", pd.DataFrame(rows), table, shown=block.is_own_loop)


def _cell(value: Estimate) -> str:
    return significant(value.mean) + (f" ± {significant(value.spread)}" if value.n > 1 else "")


def in_sentences(settings: Sequence[RunGroup]) -> list[str]:
    """One for each setting, about its first measure."""
    sentences = []
    for setting in settings:
        for name, values in [item for item in estimates(setting).items() if item[0] not in (KL, PERPLEXITY)][:1]:
            worst, final, before, after = (significant(values[key].mean) for key in HEADINGS)
            drops = f"earlier tasks' {name} is worse by {worst} at most and by {final} at the end, and "
            start = f"goes from {before} to" if values["new_before"].n else "ends at"
            sentences.append(
                f"With {setting.label}, {drops * bool(values['worst_drop'].n)}the last task's {name} {start} {after}."
            )
    return sentences


def answers_tables(block: ComparisonGroup) -> list[Table]:
    """Of each setting's first seed."""
    firsts = ((setting, setting.runs[0].summary.get("prompts")) for setting in block.main)
    return [
        answers_table(prompts, f"Answers before and after {setting.label}") for setting, prompts in firsts if prompts
    ]
