"""How both `mindgap report` and `mindgap check` show measures other than accuracy, and a language model's replies."""

from collections.abc import Sequence

from mindgap.metrics.measures import MeasureSummary
from mindgap.report.page import Table
from mindgap.store.summary import PromptReplies

# The note under a table of measures.
MEASURES_NOTE = (
    "A drop is how much worse the measure got on an earlier task, in the measure's own unit. "
    "A negative drop is an improvement."
)
# The column headings of a table of measures, by the names of the CSV columns.
MEASURE_HEADINGS = {
    "worst_drop": "worst drop",
    "final_drop": "final drop",
    "new_before": "new task before",
    "new_after": "new task after",
}


def measure_numbers(measure: MeasureSummary) -> dict[str, float | None]:
    """Return the four numbers that a table shows for a measure. A number that is unknown is None.

    They are the earlier tasks' worst and final drop, and the last task's value before and after training on it.
    """
    return {
        "worst_drop": measure["worst_drop"],
        "final_drop": measure["final_drop"],
        "new_before": measure["before"][-1],
        "new_after": measure["final"][-1],
    }


def replies_table(prompts: Sequence[PromptReplies], title: str = "Replies before and after training") -> Table:
    """Return a table of a language model's replies to some prompts, before and after training."""
    rows = [
        {"Prompt": entry["prompt"], "Before": entry["before"] or "(nothing)", "After": entry["after"] or "(nothing)"}
        for entry in prompts
    ]
    note = "Each reply was generated greedily (always the most likely token), up to 48 tokens."
    return Table(title, rows, note, text_columns=["Before", "After"], wraps=True)
