"""Showing a judgement in the terminal, and writing it as `check.json`, `check.md` and `check.html`."""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mindgap.deploy.gate.check_json import judgement_to_json
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.figures import accuracy_picture, blends_picture, measures_picture, thumbnail
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.measures import MeasureCheck
from mindgap.deploy.gate.page_tables import blends_table, classes_table, limits_table, measures_table, tasks_table
from mindgap.deploy.gate.wording import describe_accuracy, describe_subject
from mindgap.metrics.measures import KL
from mindgap.report import render
from mindgap.report.measure_words import replies_table
from mindgap.report.page import Card, Gallery, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.report.table import format_significant
from mindgap.store.folder import CHECK_FILES, RunFolder
from mindgap.support.console import format_list
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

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


def refuse_to_overwrite_user_files(folder: Path) -> None:
    """Raise if writing a check's three files to `folder` would overwrite a file that mindgap did not write."""
    foreign_files = RunFolder(folder).foreign_files(CHECK_FILES)
    if foreign_files:
        raise UserError(
            f"{foreign_files[0]} was not written by mindgap, and would be replaced. Choose another folder with --out."
        )


def remove_pages(folder: Path) -> None:
    """Delete the files of an earlier check, so that a folder never holds files with different verdicts."""
    # check.json goes last, because it is what marks the other two as mindgap's.
    for name in reversed(CHECK_FILES):
        (folder / name).unlink(missing_ok=True)


def write_pages(judgement: Judgement, folder: Path) -> None:
    """Write `check.json`, `check.md` and `check.html` to `folder`."""
    markdown = render.markdown(_markdown_page(judgement))
    markdown = markdown.replace("@", f"@{ZERO_WIDTH_SPACE}")  # In a pull-request comment, @name would notify someone.
    html = render.html(f"mindgap: {judgement.verdict}", _html_page(judgement))
    may_show_test_images = judgement.get_input is not None

    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "check.json", judgement_to_json(judgement))
    render.write(folder / "check.md", markdown)
    render.write(folder / "check.html", html, private=may_show_test_images)


def show_judgement(judgement: Judgement) -> None:
    """Print the verdict, its reasons and the main tables to the terminal."""
    tables = [limits_table(judgement.limit_results, with_meanings=False)]
    if judgement.measures and judgement.measures.affects_verdict:
        tables.append(measures_table(judgement.measures))
    tables.append(blends_table(judgement.blends))
    render.show([_verdict_block(judgement), *_paragraphs(judgement), *(table for table in tables if table.rows)])


def _markdown_page(judgement: Judgement) -> Page:
    """Return the blocks of `check.md`, which has short tables and no pictures."""
    tables = _tables(judgement, max_rows=MAX_MARKDOWN_ROWS, max_replies=MAX_MARKDOWN_ROWS)
    return [_verdict_block(judgement), *_paragraphs(judgement), *tables]


def _html_page(judgement: Judgement) -> Page:
    """Return the blocks of `check.html`."""
    gallery = _gallery_of_flips(judgement)
    return [
        Title("mindgap check"),
        _verdict_block(judgement),
        *_paragraphs(judgement),
        *_pictures(judgement),
        *_tables(judgement, max_rows=MAX_HTML_ROWS, max_replies=None),
        *([gallery] if gallery else []),
    ]


def _verdict_block(judgement: Judgement) -> Verdict:
    """Return the block that opens each page: the verdict with its first reason, then further reasons and accuracies."""
    headline = judgement.headline
    bullets = []
    cautions = []
    if judgement.failures:
        first_failure, *further_failures = judgement.failures
        headline = f"{judgement.verdict}: {first_failure}"
        bullets += [f"Also failed: {failure}" for failure in further_failures]
        cautions = judgement.doubts  # Without a failure, the headline has them.
    if judgement.measures and judgement.measures.is_primary:
        bullets.append(_describe_measures_on_new_task(judgement.measures))
    if judgement.evidence:
        bullets += _describe_accuracies(judgement.evidence)
    return Verdict("", headline, bullets, cautions, status=_STATUS_OF_VERDICT[judgement.verdict])


def _describe_measures_on_new_task(measures: MeasureCheck) -> str:
    """Return a sentence such as "On the new task, mse went from 0.66 to 0.02"."""
    changes = []
    for name, measure in measures.by_name.items():
        if name == KL:  # It is a distance from the old model, so it says nothing about the new task.
            continue
        before = measure["before"][-1]
        after = measure["final"][-1]
        if before is None:
            changes.append(f"{name} is {format_significant(after)}")
        else:
            changes.append(f"{name} went from {format_significant(before)} to {format_significant(after)}")
    return f"On the new task, {format_list(changes, 4)}."


def _describe_accuracies(evidence: Evidence) -> list[str]:
    """Return a sentence each on the accuracy of the new task, the new classes and the earlier tasks, where known."""
    sentences = []
    if evidence.is_update:
        new_task = evidence.new_task
        sentences.append(f"Accuracy on the new task '{new_task.subject}' {describe_accuracy(new_task, evidence)}.")
    if evidence.new_classes:
        accuracies = [
            f"{new_class.value:.2f}% on '{new_class.subject}' ({new_class.total:,} test examples)"
            for new_class in evidence.new_classes
        ]
        sentences.append(f"Accuracy on the new classes is {', '.join(accuracies)}.")
    if evidence.flips:
        (pooled,) = evidence.flips  # This statistic has the counts of all earlier tasks together.
        tasks = "the earlier tasks" if evidence.is_update else "all tasks"
        sentences.append(f"Accuracy on {tasks} {describe_accuracy(pooled, evidence)}.")
    return sentences


def _explanation_for_display(judgement: Judgement) -> "LayerAttribution | None":
    """Return the judgement's explanation, if it has one, worded for a reader: "the drop on class 'cat'"."""
    if not judgement.explanation:
        return None
    subject = describe_subject(judgement.failed_forgetting_limits[0])
    return replace(judgement.explanation, subject=subject, word="drop")


def _paragraphs(judgement: Judgement) -> list[Paragraph]:
    """Return the paragraphs under the verdict: the cause of a failure, its remedy, and any notes."""
    explanation = _explanation_for_display(judgement)
    cause = explanation.sentence if explanation else ""
    return [Paragraph(text) for text in (cause, judgement.remedy, *judgement.notes) if text]


def _pictures(judgement: Judgement) -> list[Picture]:
    """Return up to three plots, leaving out any that has no data.

    They show the measures other than accuracy, such as the loss, if those affect the verdict; the results of blending
    the weights from before and after the update; and the accuracy during the update.
    """
    pictures = []
    measures = judgement.measures
    if measures and measures.history and measures.by_name and measures.affects_verdict:
        pictures.append(measures_picture(measures))
    evidence = judgement.evidence
    if evidence and judgement.blends:
        pictures.append(blends_picture(judgement.blends, judgement.best_blend))
    if evidence and evidence.history:
        pictures.append(accuracy_picture(evidence, evidence.history))
    return pictures


def _tables(judgement: Judgement, max_rows: int, max_replies: int | None) -> list[Table]:
    """Return the tables for which the judgement has data.

    Args:
        judgement: The judgement to show.
        max_rows: The most layers, classes and tasks to list.
        max_replies: The most replies of a language model to list, or None for all.
    """
    tables = [limits_table(judgement.limit_results, with_meanings=True)]
    if judgement.measures:
        tables.append(measures_table(judgement.measures))
        tables.append(replies_table(judgement.measures.summary.get("prompts", [])[:max_replies]))
    if judgement.evidence:
        tables.append(blends_table(judgement.blends))
        explanation = _explanation_for_display(judgement)
        if explanation:
            tables.append(explanation.table(max_rows))
        tables.append(classes_table(judgement.evidence, max_rows))
        tables.append(tasks_table(judgement.evidence, max_rows))
    return [table for table in tables if table.rows]


def _gallery_of_flips(judgement: Judgement) -> Gallery | None:
    """Return thumbnails of test examples that went from right to wrong, or None if there are no such examples."""
    evidence = judgement.evidence
    if not evidence or not evidence.predictions:
        return None
    predictions = evidence.predictions
    flips_by_class = [predictions.flipped(drop.indices)[:MAX_FLIPS_SHOWN].tolist() for drop in evidence.class_drops]
    cards = []
    for index in _select_evenly(flips_by_class, MAX_FLIPS_SHOWN):
        image = thumbnail(judgement.get_input(index)) if judgement.get_input else None
        label = predictions.classes[predictions.labels[index]]
        prediction = predictions.classes[predictions.after[index]]
        cards.append(Card(image, label, f"→ {prediction}", predictions.example_names[index]))
    if not cards:
        return None
    flip_count = sum(drop.turned_wrong for drop in evidence.class_drops)
    note = f"These are {len(cards)} of {flip_count:,} such examples. Each shows its label → the new prediction."
    return Gallery("Test examples that went from right to wrong", note, cards)


def _select_evenly(groups: list[list[int]], count: int) -> list[int]:
    """Select up to `count` items by taking one from each group in turn, and return them group by group."""
    interleaved = [item for turn in zip_longest(*groups) for item in turn if item is not None]
    selected = set(interleaved[:count])
    return [item for group in groups for item in group if item in selected]
