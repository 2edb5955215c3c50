"""What a report says about runs whose settings `mindgap tune` chose."""

from collections.abc import Iterator

import pandas as pd

from mindgap.metrics.glossary import TERMS
from mindgap.report.groups import ComparisonGroup
from mindgap.report.page import Table
from mindgap.report.table import ReportTable, format_number
from mindgap.store.tuning import Tuning
from mindgap.support.console import count_of, format_list


def tuning_table(comparisons: list[ComparisonGroup]) -> ReportTable:
    """Return a table of each tuned run group's search space, budget and chosen values."""
    csv_rows = []
    text_rows = []
    tunings = []
    for comparison in comparisons:
        for group in comparison.main_groups:
            if not (tuning := group.tuning):
                continue
            tunings.append(tuning)
            space = "; ".join(f"{key}: {values}" for key, values in tuning.space.items())
            chosen = " ".join(f"{key}={value}" for key, value in tuning.chosen.items())
            untuned_settings = {key: value for key, value in group.shown_settings.items() if key not in tuning.space}
            csv_row = {"benchmark": comparison.title, "setting": group.label, "strategy": group.strategy}
            csv_rows.append(
                csv_row | tuning.model_dump(exclude={"format", "search"}) | {"space": space, "chosen": chosen}
            )
            text_rows.append(
                {
                    "benchmark": comparison.title,
                    "method": group.name_with(untuned_settings),
                    "trials": f"{tuning.trials} ({tuning.failed} failed)" if tuning.failed else str(tuning.trials),
                    "search space": space or "none",
                    "chosen": chosen or "the defaults",
                    "validation score": format_number(tuning.score),
                }
            )
    note = " ".join(
        [
            *describe_budgets(tunings),
            "The first trial has the method's default values, as far as they lie in the space.",
        ]
    )
    text = Table("How the settings were chosen", text_rows, note, text_columns=["method", "search space", "chosen"])
    return ReportTable("tuning", pd.DataFrame(csv_rows), text)


def describe_budgets(tunings: list[Tuning]) -> list[str]:
    """Return a sentence for each different budget and aim among some searches."""
    at_most = "at most " if any(tuning.trials < tuning.budget for tuning in tunings) else ""
    sentences = [
        f"Settings were chosen for the best {TERMS[tuning.metric].name} among {at_most}"
        f"{count_of(tuning.budget, 'trial')} a method, with seed {tuning.seed}, on a held-out "
        f"{100 * tuning.validation:g}% of the training examples."
        for tuning in tunings
    ]
    return list(dict.fromkeys(sentences))


def describe_unequal_tuning(comparison: ComparisonGroup) -> Iterator[str]:
    """Yield a note if the run groups that are compared were not all tuned with the same budget and aim."""
    tunings = [group.tuning for group in comparison.main_groups if group.tuning and group.tuning.space]
    untuned = [group.label for group in comparison.main_groups if not group.tuning or not group.tuning.space]
    if tunings and untuned:
        yield f"On {comparison.title}, some methods were tuned, but not {format_list(untuned)}."
    if hopeless := [
        group.strategy_name for group in comparison.main_groups if group.tuning and group.tuning.score is None
    ]:
        yield f"On {comparison.title}, no trial of {format_list(hopeless)} was complete, so its first trial is shown."
    if len(describe_budgets(tunings)) > 1:
        yield f"On {comparison.title}, the methods were not all tuned with the same budget, metric and examples."
