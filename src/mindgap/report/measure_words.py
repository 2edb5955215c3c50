"""How `report` and `check` both show a measure, and a language model's answers."""

from collections.abc import Sequence

from mindgap.metrics.measures import Measure
from mindgap.report.page import Table
from mindgap.store.summary import Prompted

NOTE = "A drop is a change for the worse on an earlier task, in the measure's own unit. A negative one is a gain."
HEADINGS = {
    "worst_drop": "worst drop",
    "final_drop": "final drop",
    "new_before": "new task before",
    "new_after": "new task after",
}


def figures_of(measure: Measure) -> dict[str, float | None]:
    drops = {"worst_drop": measure["worst_drop"], "final_drop": measure["final_drop"]}
    return drops | {"new_before": measure["before"][-1], "new_after": measure["final"][-1]}


def answers_table(prompts: Sequence[Prompted], title: str = "Answers before and after") -> Table:
    rows = [
        {"Prompt": own["prompt"], "Before": own["before"] or "(nothing)", "After": own["after"] or "(nothing)"}
        for own in prompts
    ]
    return Table(title, rows, "The likeliest token each time, up to 48 tokens.", words=["Before", "After"], wraps=True)
