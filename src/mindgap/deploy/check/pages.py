"""A judgement as terminal lines, `check.json`, `check.md` and `check.html`."""

import io
from dataclasses import asdict
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mindgap.data.pixels import to_bytes
from mindgap.deploy.check.evidence import Evidence, Quantity
from mindgap.deploy.check.findings import Explanation
from mindgap.deploy.check.judgement import KINDS, Judgement, flag
from mindgap.metrics.history import LIVE
from mindgap.report import render
from mindgap.report.page import Bullets, Card, Gallery, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.report.plots import COLOURS, line_style, plain, tidy
from mindgap.report.plots.style import cover_letters, shortened, whole_numbers
from mindgap.store.folder import CHECKS, RunFolder
from mindgap.store.kept import Kept
from mindgap.store.migrations import FORMAT
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

COMMENT_ROWS, PAGE_ROWS, FLIPS_SHOWN = 5, 20, 48
THUMBNAIL_SIDE = 96
TASKS_NAMED = 5


def refuse_foreign_pages(folder: Path) -> None:
    for path in RunFolder(folder).foreign(CHECKS):
        raise UserError(f"{path} was not written by a check, and would be replaced. Choose --out.")


def write_pages(judgement: Judgement, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "check.json", _as_data(judgement))
    comment = render.markdown([_verdict(judgement), *_paragraphs(judgement), *_tables(judgement, COMMENT_ROWS)])
    render.write(folder / "check.md", comment.replace("@", "@\u200b"))  # in a comment, @name would notify someone
    page = render.html(f"mindgap check: {_verdict(judgement).status}", _page(judgement))
    render.write(folder / "check.html", page, private=judgement.kept is not None)  # it shows some of those rows


def show(judgement: Judgement) -> None:
    limits = [f"{limit}: {value} for {where}: {state}" for limit, state, value, where, _ in _limits(judgement).body]
    render.show([_verdict(judgement), Bullets(limits), *_paragraphs(judgement)])


def _page(judgement: Judgement) -> Page:
    opening: Page = [Title("mindgap check"), _verdict(judgement), *_paragraphs(judgement)]
    if (evidence := judgement.evidence) is None:
        return opening
    return [*opening, _dip_picture(evidence), *_tables(judgement, PAGE_ROWS), *_flips(evidence, judgement.kept)]


def _verdict(judgement: Judgement) -> Verdict:
    return Verdict("", judgement.headline, status="passed" if judgement.passed else "failed")


def _paragraphs(judgement: Judgement) -> list[Paragraph]:
    cause = [judgement.explanation.sentence] if judgement.explanation else []
    return list(map(Paragraph, (*cause, *judgement.advice, *judgement.notes)))


def _with_interval(figure: Quantity) -> str:
    value, low, high = (round(number, 2) + 0 for number in figure.interval)  # adding 0 turns -0.0 into 0.0
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def _tables(judgement: Judgement, most: int) -> list[Table]:
    evidence, explanation = judgement.evidence, judgement.explanation
    if evidence is None:
        return []
    sources = [_sources(explanation, most)] if explanation else []
    tables = [_limits(judgement), *sources, _classes(evidence, most), _tasks(evidence, most)]
    return [table for table in tables if table.rows]


def _limits(judgement: Judgement) -> Table:
    rows = [
        {
            "Limit": f"{flag(outcome.name)} {outcome.limit:g}",
            "Verdict": outcome.verdict,
            "Worst value": _with_interval(outcome.worst),
            "Where": outcome.worst.subject,
            "What it limits": KINDS[outcome.name].meaning,
        }
        for outcome in judgement.outcomes
    ]
    note = "Brackets hold 95% intervals over the test rows. A verdict is sure only if they do not straddle its limit."
    return Table("Limits", rows, note, words=["Verdict", "Where", "What it limits"])


def _sources(explanation: Explanation, most: int) -> Table:
    rows = [
        {
            "Put back": part.name,
            "Loss left": f"{part.loss:.2f}",
            "Undone": f"{explanation.returns(part):.0f}%" if part.loss <= explanation.loss else "none: it is worse",
        }
        for part in explanation.parts[:most]
    ]
    model = "final model" if explanation.step is None else "model at the dip's lowest point"
    note = f"On {explanation.rows} rows of {explanation.subject}, where the {model} loses {explanation.loss:.2f}."
    return Table("Where the loss comes from", rows, note)


def _classes(evidence: Evidence, most: int) -> Table:
    rows = [
        {
            "Class": change.loss.subject,
            "Rows": str(change.loss.rows),
            "Right before": str(change.before),
            "Right after": str(change.after),
            "Loss in points": _with_interval(change.loss),
            "Now mistaken for": ", ".join(f"{name} ({count})" for name, count in change.mistaken_for[:3]),
        }
        for change in evidence.classes
        if change.mistaken_for
    ]
    note = "On the earlier tasks' rows. The last column counts the rows that went from right to wrong."
    return Table("Worst classes", rows[:most], note, words=["Now mistaken for"])


def _tasks(evidence: Evidence, most: int) -> Table:
    pairs = sorted(zip(evidence.drops, evidence.dips, strict=True), key=lambda pair: -pair[0].interval.value)
    rows = [
        {
            "Task": drop.subject,
            "Rows": str(drop.rows),
            "Final loss in points": _with_interval(drop),
            "Worst drop during the update": _with_interval(dip),
        }
        for drop, dip in pairs[:most]
    ]
    new = evidence.new[0]
    note = f"A negative loss is a gain. The new task, {new.subject}, ends at {_with_interval(new)} percent."
    return Table("Earlier tasks" + (f": the worst {most} of {len(pairs)}" if len(pairs) > most else ""), rows, note)


def _flips(evidence: Evidence, kept: Kept | None) -> list[Gallery]:
    """The worst class's first, and some of each class."""
    by_class = [evidence.flipped(change.loss.members) for change in evidence.classes]
    shown = set(islice((place for place in chain(*zip_longest(*by_class)) if place is not None), FLIPS_SHOWN))
    cards = []
    for place in (place for place in chain(*by_class) if place in shown):
        line, png = evidence.predictions[place], _thumbnail(kept.test.inputs[place]) if kept else None
        cards.append(Card(png, line.label, f"→ {line.after}", line.row))
    note = f"{len(cards)} of {sum(map(len, by_class))}, as label → new answer. predictions.csv has them all."
    return [Gallery("Rows that went from right to wrong", note, cards)] if cards else []


def _as_data(judgement: Judgement) -> dict[str, object]:
    def figure(own: Quantity) -> dict[str, object]:
        value, *interval = own.interval
        return {"value": value, "interval": interval, "subject": own.subject, "rows": own.rows}

    limits = {
        o.name: {"limit": o.limit, **figure(o.worst), "passed": o.passed, "conclusive": o.conclusive}
        for o in judgement.outcomes
    }
    evidence = judgement.evidence
    return {
        "format": FORMAT,
        "passed": judgement.passed,
        "headline": judgement.headline,
        "limits": limits,
        "figures": evidence and {k.figures: list(map(figure, getattr(evidence, k.figures))) for k in KINDS.values()},
        "explanation": judgement.explanation and asdict(judgement.explanation),
        "advice": judgement.advice,
        "notes": judgement.notes,
    }


def _dip_picture(evidence: Evidence) -> Picture:
    """Beside each other: the earlier tasks' change since the update began, and the new task's accuracy."""
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    old, new = figure.subplots(1, 2, width_ratios=[3, 2])
    served = evidence.summary["readout"]
    named = np.argsort([-dip.interval.value for dip in evidence.dips], kind="stable")[:TASKS_NAMED].tolist()
    for readout in dict.fromkeys([served, LIVE]):
        curves = evidence.curves(readout)
        during = curves.steps >= evidence.start
        steps, accuracy = curves.steps[during] - evidence.start, curves.accuracy[during]
        weight: dict[str, Any] = (
            {"marker": ".", "markersize": 4} if readout == served else {"alpha": 0.4, "linewidth": 0.8}
        )
        for task in range(len(evidence.earlier)):
            if task in named:
                label = plain(shortened(evidence.names[task + 1], 24)) if readout == served else None
                style = line_style(sorted(named).index(task)) | {"label": label and f" {label}"} | weight
                old.plot(steps, accuracy[:, task] - accuracy[0, task], **style)
            elif readout == served:
                old.plot(steps, accuracy[:, task] - accuracy[0, task], color="0.8", linewidth=0.7, zorder=1)
        if readout == served and (first := evidence.counts[len(evidence.names)].get(evidence.start)) is not None:
            accuracy[0, -1] = 100 * first / evidence.totals[len(evidence.names)]
        new.plot(steps, accuracy[:, -1], color=COLOURS[-1], label="served" if readout == served else "live", **weight)
    old.axhline(0, color="0.5", linewidth=0.7, zorder=0)
    tidy(old, title="Earlier tasks", xlabel="steps of the update", ylabel="change in accuracy (points)")
    tidy(new, title="New task", xlabel="steps of the update", ylabel="accuracy (%)")
    for axes in (old, new):
        axes.legend(fontsize=8, frameon=False)
        axes.xaxis.set_major_locator(whole_numbers(5))
    cover_letters(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    caption = "Dots mark the steps at which the served model was scored. "
    return Picture(buffer.getvalue(), caption + "Faint lines, if any, are the live network behind it.")


def _thumbnail(inputs: np.ndarray) -> bytes | None:
    """Of one (C, H, W) row. Feature vectors have none."""
    if inputs.ndim != 3:
        return None
    if inputs.dtype != np.uint8:
        low, high = min(0, inputs.min()), max(1, inputs.max())
        inputs = to_bytes((inputs - low) / (high - low))
    image, buffer = Image.fromarray(inputs[:3].transpose(1, 2, 0) if len(inputs) >= 3 else inputs[0]), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer, "png")
    return buffer.getvalue()
