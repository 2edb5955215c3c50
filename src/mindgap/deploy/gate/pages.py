"""Showing a judgement in the terminal, as Markdown and as HTML."""

from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Literal

import numpy as np

from mindgap.data.dataset import group_indices
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.page_tables import (
    blends_table,
    classes_table,
    limits_table,
    measures_table,
    precision_table,
    slices_table,
    tasks_table,
)
from mindgap.deploy.gate.table import PairedNumbers, PairedPredictions
from mindgap.deploy.gate.text_tables import MAX_TEXT_LENGTH, checkpoints_table, worst_texts_table
from mindgap.deploy.gate.wording import ALL_EXAMPLES, MAX_NAME_LENGTH, describe_accuracy, describe_subject
from mindgap.metrics.measures import KL
from mindgap.report import render
from mindgap.report.measure_words import replies_table
from mindgap.report.page import Card, Gallery, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.report.table import format_significant
from mindgap.support.console import format_list, shorten

if TYPE_CHECKING:
    from mindgap.run.interpolation import LayerAttribution  # imports torch

MAX_MARKDOWN_ROWS = 5  # check.md has to fit in a pull-request comment.
MAX_HTML_ROWS = 20
MAX_FLIPS_SHOWN = 48
ZERO_WIDTH_SPACE = "\u200b"
_STATUS_OF_VERDICT: dict[str, Literal["passed", "failed", "undecided"]] = {
    "PASSED": "passed",
    "FAILED": "failed",
    "UNDECIDED": "undecided",
}


def markdown_page(judgement: Judgement) -> str:
    """Return `check.md`, which has short tables and no pictures."""
    tables = _tables(judgement, max_rows=MAX_MARKDOWN_ROWS, is_detailed=False)
    markdown = render.markdown([*_verdict_blocks(judgement), *_advice(judgement), *tables, *_notes(judgement)])
    return markdown.replace("@", f"@{ZERO_WIDTH_SPACE}")  # In a pull-request comment, @name would notify someone.


def html_page(judgement: Judgement) -> str:
    """Return `check.html`."""
    gallery = _gallery_of_flips(judgement)
    page: Page = [
        Title("mindgap check" if not judgement.evidence or judgement.evidence.history else "mindgap compare"),
        *_verdict_blocks(judgement),
        *_advice(judgement),
        *_notes(judgement),
        *_pictures(judgement),
        *_tables(judgement, max_rows=MAX_HTML_ROWS, is_detailed=True),
        *([gallery] if gallery else []),
    ]
    return render.html(f"mindgap: {judgement.verdict}", page)


def show_judgement(judgement: Judgement) -> None:
    """Print the verdict, its reasons and the main tables to the terminal."""
    tables = [checkpoints_table(judgement, MAX_HTML_ROWS)]
    if evidence := judgement.evidence:
        tables.append(limits_table(judgement.limit_results, evidence, with_meanings=False))
        if _measures_matter(judgement):
            tables.append(measures_table(evidence, judgement.measure_limits, MAX_MARKDOWN_ROWS))
    tables.append(blends_table(judgement.blends, judgement.best_blend))
    shown_tables = [table for table in tables if table.rows]
    render.show([*_verdict_blocks(judgement), *_advice(judgement), *_notes(judgement), *shown_tables])


def _verdict_blocks(judgement: Judgement) -> list[Verdict | Paragraph]:
    """Return what opens each page: the verdict with one line for each reason, and then the overall results."""
    headline = judgement.headline
    reasons = []
    if len(judgement.reasons) > 1:
        headline = f"{judgement.verdict}: {judgement.lead or 'There are several reasons.'}"
        reasons = judgement.reasons
    cautions = [f"Also unclear: {doubt}" for doubt in judgement.doubts] if judgement.failures else []
    verdict = Verdict("", headline, reasons, cautions, status=_STATUS_OF_VERDICT[judgement.verdict])
    results = _describe_results(judgement.evidence) + _describe_unjudged_drops(judgement) if judgement.evidence else []
    return [verdict, Paragraph(" ".join(results))] if results else [verdict]


def _describe_unjudged_drops(judgement: Judgement) -> list[str]:
    """Return a sentence for each drop that a reviewer should know of, although it fails no limit."""
    evidence = judgement.evidence
    assert evidence
    sentences = []
    for result in judgement.limit_results:
        if result.passed and result.is_violated_by(result.worst.value):
            subject = describe_subject(result.name, result.worst, evidence)
            drop = f"{result.worst.quantity.capitalize()} on {subject} dropped by {result.worst.value:.2f} points"
            sentences.append(f"{drop}, which may be chance.")
    without_limit = dict.fromkeys(
        change.name
        for change in evidence.measures
        if change.name not in judgement.measure_limits and change.interval and change.interval.low > 0
    )
    if without_limit:
        sentences.append(f"These metrics got clearly worse, but have no limit: {', '.join(without_limit)}.")
    return sentences


def _measures_matter(judgement: Judgement) -> bool:
    """Return whether the user asked for measures, or they affect the verdict. An update records its loss anyway."""
    evidence = judgement.evidence
    if not evidence or not evidence.measures:
        return False
    return bool(judgement.measure_limits) or evidence.measures_come_first or not evidence.is_update


def _describe_results(evidence: Evidence) -> list[str]:
    """Return a sentence each on the new task, the new classes and the old examples, where known."""
    sentences = []
    if evidence.is_update and evidence.measures_come_first:
        sentences += _describe_measures_on_new_task(evidence)
    if evidence.is_update and evidence.has_accuracy:
        new_task = evidence.new_task
        sentences.append(f"Accuracy on the new task '{new_task.subject}' {describe_accuracy(new_task, evidence)}.")
    if evidence.new_classes:
        accuracies = [
            f"{new_class.value:.2f}% on '{new_class.subject}' ({new_class.total:,} test examples)"
            for new_class in evidence.new_classes
        ]
        sentences.append(f"Accuracy on the new classes is {format_list(accuracies, 10)}.")
    if evidence.flips:
        (pooled,) = evidence.flips  # This statistic has the counts of all old examples together.
        if evidence.is_update:
            subject = "the earlier tasks"
        elif evidence.new_classes:
            subject = "the classes that the old model knew"
        else:
            subject = ALL_EXAMPLES if evidence.has_one_unnamed_task else "all tasks"
        sentences.append(f"Accuracy on {subject} {describe_accuracy(pooled, evidence)}.")
    table = evidence.table
    if isinstance(table, PairedNumbers):
        sentences.append(f"The models were compared on {len(table.tasks):,} test examples.")
    if isinstance(table, PairedNumbers | PairedPredictions) and np.array_equal(table.before, table.after):
        sentences.append("The two models predict the same for every test example.")
    return sentences


def _describe_measures_on_new_task(evidence: Evidence) -> list[str]:
    """Return a sentence such as "On the new task, mse went from 0.66 to 0.02", if there is any measure."""
    phrases = []
    for change in evidence.measures:
        if change.role != "new task" or change.name == KL:  # A distance from the old model does not show learning.
            continue
        after = format_significant(change.after)
        if change.before is None:
            phrases.append(f"{change.name} is {after}")
        else:
            phrases.append(f"{change.name} went from {format_significant(change.before)} to {after}")
    return [f"On the new task, {format_list(phrases, 4)}."] if phrases else []


def _explanation_for_display(judgement: Judgement) -> "LayerAttribution | None":
    """Return the judgement's explanation, if it has one, worded for a reader: "the drop on class 'cat'"."""
    if not judgement.explanation or not judgement.evidence:
        return None
    failed = judgement.failed_forgetting_limits[0]
    subject = describe_subject(failed.name, failed.worst, judgement.evidence)
    return replace(judgement.explanation, subject=subject)


def _advice(judgement: Judgement) -> list[Paragraph]:
    """Return the paragraphs on the cause of a failure and on its remedy."""
    explanation = _explanation_for_display(judgement)
    cause = explanation.sentence if explanation else ""
    return [Paragraph(text) for text in (cause, judgement.remedy) if text]


def _notes(judgement: Judgement) -> list[Paragraph]:
    """Return the remarks on where the evidence comes from, as one paragraph."""
    return [Paragraph(" ".join(judgement.notes))] if judgement.notes else []


def _pictures(judgement: Judgement) -> list[Picture]:
    """Return the plot of a Trainer's checkpoints, or up to three plots of an update.

    Those show the measures other than accuracy, such as the loss, if those affect the verdict; the results of blending
    the weights from before and after the update; and the accuracy during the update.
    """
    evidence = judgement.evidence
    if not evidence or not (evidence.history or judgement.checkpoints):
        return []
    from mindgap.deploy.gate import figures  # imports matplotlib

    if not evidence.history:
        return [figures.checkpoints_picture(judgement)]
    pictures = []
    if evidence.history.measures and _measures_matter(judgement):
        pictures.append(figures.measures_picture(evidence.history))
    if len(judgement.blends) > 1:
        pictures.append(figures.blends_picture(judgement.blends, judgement.best_blend))
    if evidence.has_accuracy:
        pictures.append(figures.accuracy_picture(evidence, evidence.history))
    return pictures


def _tables(judgement: Judgement, max_rows: int, is_detailed: bool) -> list[Table]:
    """Return the tables for which the judgement has data, with up to `max_rows` tasks, classes and so on in each.

    Only a detailed page explains each limit, has all replies of a language model, and shows the search for a cause and
    a repair.
    """
    evidence = judgement.evidence
    if not evidence:
        return []
    tables = [
        checkpoints_table(judgement, len(judgement.checkpoints) if is_detailed else max_rows),
        limits_table(judgement.limit_results, evidence, with_meanings=is_detailed),
    ]
    if is_detailed or _measures_matter(judgement):
        tables.append(measures_table(evidence, judgement.measure_limits, max_rows))
    tables += [build(evidence, max_rows) for build in (tasks_table, slices_table, classes_table, precision_table)]
    if is_detailed:
        tables += [replies_table(evidence.replies), worst_texts_table(evidence, max_rows)]
    elif judgement.shows_texts:  # The other prompts come from the user's data, and check.md is for others to read.
        tables.append(replies_table([reply for reply in evidence.replies if reply["plain"]]))
    else:
        tables.append(replies_table(evidence.replies[:max_rows]))
    if is_detailed:
        tables.append(blends_table(judgement.blends, judgement.best_blend))
        if explanation := _explanation_for_display(judgement):
            tables.append(explanation.table(max_rows))
    return [table for table in tables if table.rows]


def _gallery_of_flips(judgement: Judgement) -> Gallery | Table | None:
    """Return some test examples that went from right to wrong, as a table unless they are images. None without any."""
    evidence = judgement.evidence
    if not evidence or not evidence.outcomes or not evidence.flips:
        return None
    outcomes = evidence.outcomes
    flipped = outcomes.flipped(evidence.flips[0].indices)
    groups = evidence.predictions.labels if evidence.predictions else outcomes.tasks
    flips_by_group = sorted((flipped[positions] for positions in group_indices(groups[flipped])), key=len, reverse=True)
    cards = []
    for index in _select_evenly([flips[:MAX_FLIPS_SHOWN].tolist() for flips in flips_by_group], MAX_FLIPS_SHOWN):
        label, prediction = (shorten(text, MAX_NAME_LENGTH) for text in outcomes.describe_example(index))
        image = _thumbnail(judgement.get_input(index)) if judgement.get_input else None
        name = shorten(outcomes.example_names[index], MAX_TEXT_LENGTH if judgement.shows_texts else 2 * MAX_NAME_LENGTH)
        cards.append(Card(image, label, f"→ {prediction}", name))
    if not cards:
        return None
    title = "Test examples that went from right to wrong"
    note = f"These are {len(cards)} of {len(flipped):,} such examples."
    if cards[0].png:
        return Gallery(title, f"{note} Each shows its label → the new prediction.", cards)
    rows = [
        {"Example": card.detail, "Label": card.lead, "New prediction": card.text.removeprefix("→ ")} for card in cards
    ]
    return Table(title, rows, note, text_columns=["Label", "New prediction"])


def _thumbnail(example: np.ndarray) -> bytes | None:
    from mindgap.deploy.gate.figures import thumbnail  # imports matplotlib

    return thumbnail(example)


def _select_evenly(groups: list[list[int]], count: int) -> list[int]:
    """Select up to `count` items by taking one from each group in turn, and return them group by group."""
    interleaved = [item for turn in zip_longest(*groups) for item in turn if item is not None]
    selected = set(interleaved[:count])
    return [item for group in groups for item in group if item in selected]
