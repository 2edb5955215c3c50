"""A verdict as terminal lines, `check.json`, `check.md` and `check.html`."""

import json
from dataclasses import asdict, dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from jinja2 import Template

from mindgap.deploy.check.evidence import ClassChange, Figure
from mindgap.deploy.check.limits import KINDS, flag
from mindgap.deploy.check.pictures import dip_picture, thumbnail
from mindgap.deploy.check.verdict import Verdict
from mindgap.report.formats import escape_markdown
from mindgap.store.folder import CHECKS
from mindgap.store.migrations import FORMAT
from mindgap.store.predictions import Prediction
from mindgap.support.errors import UserError
from mindgap.support.files import replacing, write_json

COMMENT_ROWS, PAGE_ROWS, FLIPS_SHOWN = 5, 20, 48


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def refuse_foreign_pages(folder: Path) -> None:
    if existing := [name for name in CHECKS if (folder / name).exists()]:
        try:
            if {"format", "passed", "limits"} <= set(json.loads((folder / "check.json").read_text("utf-8"))):
                return
        except (OSError, ValueError, TypeError):
            pass
        raise UserError(f"{folder / existing[0]} was not written by a check, and would be replaced. Choose --out.")


def write_pages(verdict: Verdict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "check.json", _as_data(verdict))
    for name, text in (("check.md", _markdown(verdict)), ("check.html", _html(verdict))):
        with replacing(folder / name) as partial:
            partial.write_text(text, "utf-8")


def terminal_lines(verdict: Verdict) -> list[str]:
    limits = [f"  {limit}: {value} for {subject}: {state}" for limit, state, value, subject, _ in _limits(verdict).rows]
    return [" ".join(line.split("\n")) for line in (verdict.headline, *limits, *_paragraphs(verdict))]


def _paragraphs(verdict: Verdict) -> list[str]:
    return [*([verdict.explanation.sentence] if verdict.explanation else []), *verdict.advice, *verdict.notes]


def _with_interval(figure: Figure) -> str:
    value, low, high = (round(number, 2) + 0 for number in figure.interval)  # adding 0 turns -0.0 into 0.0
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def _limits(verdict: Verdict) -> Table:
    rows = [
        [f"{flag(o.name)} {o.limit:g}", o.verdict, _with_interval(o.worst), o.worst.subject, KINDS[o.name].meaning]
        for o in verdict.outcomes
    ]
    note = "Brackets hold 95% intervals over the test rows. A verdict is sure only if they do not straddle its limit."
    return Table("Limits", ["Limit", "Verdict", "Worst value", "Where", "What it limits"], rows, note)


def _mistakes(change: ClassChange) -> str:
    return ", ".join(f"{name} ({count})" for name, count in change.mistaken_for[:3])


def _tables(verdict: Verdict, most: int) -> list[Table]:
    evidence, explanation = verdict.evidence, verdict.explanation
    if evidence is None:
        return []
    losing = [change for change in evidence.classes if change.mistaken_for][:most]
    pairs = sorted(zip(evidence.drops, evidence.dips, strict=True), key=lambda pair: -pair[0].interval.value)
    tables = [
        _limits(verdict),
        Table(
            "Worst classes",
            ["Class", "Rows", "Right before", "Right after", "Loss in points", "Now mistaken for"],
            [
                [c.loss.subject, *map(str, (c.loss.rows, c.before, c.after)), _with_interval(c.loss), _mistakes(c)]
                for c in losing
            ],
            "On the earlier tasks' rows. The last column counts the rows that went from right to wrong.",
        ),
        Table(
            "Earlier tasks" + (f": the worst {most} of {len(pairs)}" if len(pairs) > most else ""),
            ["Task", "Rows", "Final loss in points", "Worst drop during the update"],
            [[drop.subject, str(drop.rows), _with_interval(drop), _with_interval(dip)] for drop, dip in pairs[:most]],
            f"A negative loss is a gain. The new task, {evidence.new[0].subject}, ends at "
            f"{_with_interval(evidence.new[0])} percent.",
        ),
    ]
    if explanation:
        model = "final model" if explanation.step is None else "model at the dip's lowest point"
        rows = [
            [
                p.name,
                f"{p.loss:.2f}",
                f"{explanation.returns(p):.0f}%" if p.loss <= explanation.loss else "none: it is worse",
            ]
            for p in explanation.parts[:most]
        ]
        note = f"On {explanation.rows} rows of {explanation.subject}, where the {model} loses {explanation.loss:.2f}."
        tables.insert(1, Table("Where the loss comes from", ["Put back", "Loss left", "Undone"], rows, note))
    return [table for table in tables if table.rows]


def _markdown(verdict: Verdict) -> str:
    blocks = [f"**{escape_markdown(verdict.headline)}**", *map(escape_markdown, _paragraphs(verdict))]
    for table in _tables(verdict, COMMENT_ROWS):
        header, *body = ([escape_markdown(cell) for cell in row] for row in (table.header, *table.rows))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
        blocks += [f"### {table.title}", grid, escape_markdown(table.note)]
    return "\n\n".join(blocks).replace("@", "@\u200b") + "\n"  # in a comment, @name would notify someone


def _flips(verdict: Verdict) -> list[tuple[Prediction, str | None]]:
    """The worst class's first, and some of each class."""
    evidence, kept = verdict.evidence, verdict.kept
    if evidence is None:
        return []
    by_class = [evidence.flipped(change.loss.members) for change in evidence.classes]
    shown = set(islice((place for place in chain(*zip_longest(*by_class)) if place is not None), FLIPS_SHOWN))
    places = [place for place in chain(*by_class) if place in shown]
    return [(evidence.predictions[place], thumbnail(kept.test.inputs[place]) if kept else None) for place in places]


def _html(verdict: Verdict) -> str:
    evidence = verdict.evidence
    return Template((Path(__file__).parent / "page.html").read_text("utf-8"), autoescape=True).render(
        verdict=verdict,
        paragraphs=_paragraphs(verdict),
        tables=_tables(verdict, PAGE_ROWS),
        dip=evidence and dip_picture(evidence),
        flips=_flips(verdict),
        flip_count=evidence and len(evidence.flipped(evidence.earlier_rows)),
    )


def _as_data(verdict: Verdict) -> dict[str, object]:
    def figure(own: Figure) -> dict[str, object]:
        value, *interval = own.interval
        return {"value": value, "interval": interval, "subject": own.subject, "rows": own.rows}

    limits = {
        o.name: {"limit": o.limit, **figure(o.worst), "passed": o.passed, "conclusive": o.conclusive}
        for o in verdict.outcomes
    }
    evidence = verdict.evidence
    return {
        "format": FORMAT,
        "passed": verdict.passed,
        "headline": verdict.headline,
        "limits": limits,
        "figures": evidence and {k.figures: list(map(figure, getattr(evidence, k.figures))) for k in KINDS.values()},
        "explanation": verdict.explanation and asdict(verdict.explanation),
        "advice": verdict.advice,
        "notes": verdict.notes,
    }
