"""The tables that only a comparison of Hugging Face models has: its checkpoints, and the texts that got worse."""

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement
from mindgap.metrics.measures import LOSS
from mindgap.report.page import Table
from mindgap.report.table import format_number, format_significant
from mindgap.support.console import shorten

MAX_TEXT_LENGTH = 300


def old_and_new_results(evidence: Evidence) -> dict[str, tuple[float | None, float | None]]:
    """Return the base model's and the new model's result on the old data, and on any new data, by their headings.

    A language model's result is its loss, and a classifier's its accuracy.
    """
    results: dict[str, tuple[float | None, float | None]] = {}
    if texts := evidence.texts:
        is_old = texts.tasks < evidence.earlier_tasks.stop
        for name, mask in (("old", is_old), ("new", ~is_old)):
            if tokens := texts.token_counts[mask].sum():
                losses = texts.loss_before[mask].sum() / tokens, texts.loss_after[mask].sum() / tokens
                results[f"{LOSS.capitalize()} on the {name} data"] = losses
        return results
    statistics = {"old": evidence.flips, "new": [evidence.new_task] if evidence.is_update else []}
    for name, found in statistics.items():
        for statistic in found:
            results[f"Accuracy on the {name} data (%)"] = statistic.accuracy_before, statistic.accuracy_after
    return results


def checkpoints_table(judgement: Judgement, max_rows: int) -> Table:
    """Return a table of the checkpoints' results. Of more than `max_rows`, it has the chosen one and the last ones."""
    rows = []
    for index, checkpoint in enumerate(judgement.checkpoints):
        evidence = checkpoint.judgement.evidence
        assert evidence
        results = old_and_new_results(evidence)
        show = format_significant if evidence.texts else format_number
        if index == 0:
            rows.append({"Model": "the base model"} | {heading: show(pair[0]) for heading, pair in results.items()})
        is_chosen = checkpoint is judgement.chosen_checkpoint
        if is_chosen or index >= len(judgement.checkpoints) - max_rows:
            row = {"Model": checkpoint.name} | {heading: show(pair[1]) for heading, pair in results.items()}
            if evidence.flips:
                row["Turned wrong (%)"] = format_number(evidence.flips[0].value)
            is_best = is_chosen and checkpoint.judgement.verdict == "PASSED"
            rows.append(row | {"Verdict": checkpoint.judgement.verdict + (", best" if is_best else "")})
    left_out = len(judgement.checkpoints) + 1 - len(rows) if rows else 0
    note = f"{left_out:,} earlier checkpoints are left out here. check.json has them all." if left_out else ""
    return Table("Checkpoints", rows, note, text_columns=["Verdict"])


def worst_texts_table(evidence: Evidence, max_rows: int) -> Table:
    """Return a table of the old texts on which a language model's loss rose most."""
    rows = []
    if texts := evidence.texts:
        rises = np.nan_to_num(texts.loss_after - texts.loss_before)
        rises[texts.tasks >= evidence.earlier_tasks.stop] = 0
        for index in np.argsort(-rises, kind="stable")[:max_rows]:
            if rises[index] > 0:
                count = texts.token_counts[index]
                rows.append(
                    {
                        "Text": shorten(texts.example_names[index], MAX_TEXT_LENGTH),
                        "Tokens": f"{count:,}",
                        "Loss before": format_significant(texts.loss_before[index] / count),
                        "Loss after": format_significant(texts.loss_after[index] / count),
                    }
                )
    note = "The losses are means for a token, in nats. An arrow stands between a prompt and the text that is scored."
    return Table("Old texts that got worst", rows, note)
