"""A judgement as terminal lines, `check.json`, `check.md` and `check.html`."""

from collections import Counter
from dataclasses import asdict
from itertools import chain, islice, zip_longest
from pathlib import Path

from mindgap.deploy.gate.evidence import Evidence, Quantity
from mindgap.deploy.gate.figures import cost_picture, dip_picture, measures_picture, thumbnail
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import KINDS, flag
from mindgap.deploy.gate.measures import FLAG
from mindgap.metrics.measures import KL
from mindgap.report import render
from mindgap.report.measure_words import HEADINGS, NOTE, answers_table, figures_of
from mindgap.report.page import Bullets, Card, Gallery, Page, Paragraph, Table, Title, Verdict
from mindgap.report.table import significant
from mindgap.store.folder import CHECKS, RunFolder
from mindgap.store.migrations import FORMAT
from mindgap.support.console import listed
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

COMMENT_ROWS, PAGE_ROWS, FLIPS_SHOWN = 5, 20, 48


def refuse_foreign_pages(folder: Path) -> None:
    for path in RunFolder(folder).foreign(CHECKS):
        raise UserError(f"{path} was not written by a check, and would be replaced. Choose --out.")


def remove_pages(folder: Path) -> None:
    """Before new ones are written, so that those in a folder never disagree. check.json shows whose the others are."""
    for name in reversed(CHECKS):
        (folder / name).unlink(missing_ok=True)


def write_pages(judgement: Judgement, folder: Path) -> None:
    comment = render.markdown([_verdict(judgement), *_paragraphs(judgement), *_tables(judgement, COMMENT_ROWS)])
    page = render.html(f"mindgap: {judgement.verdict}", _page(judgement))
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "check.json", _as_data(judgement))
    render.write(folder / "check.md", comment.replace("@", "@\u200b"))  # in a comment, @name would notify someone
    render.write(folder / "check.html", page, private=judgement.inputs is not None)  # it shows some of those rows


def show(judgement: Judgement) -> None:
    limits = [f"{limit}: {value} for {where}: {state}" for limit, state, value, where, _ in _limits(judgement).body]
    measures = [_measures(judgement)] if (own := judgement.measures) and (own.lead or own.limits) else []
    render.show([_verdict(judgement), Bullets(limits), *_paragraphs(judgement), *measures, *costs(judgement)])


def _page(judgement: Judgement) -> Page:
    opening: Page = [Title("mindgap check"), _verdict(judgement), *_paragraphs(judgement)]
    if (measures := judgement.measures) and measures.rows and measures.by_name:
        opening = [*opening, *[measures_picture(measures)] * (measures.lead or bool(measures.limits))]
    if (evidence := judgement.evidence) is None:
        return [*opening, *_tables(judgement, PAGE_ROWS)]
    pictures = [cost_picture(judgement.blends, judgement.best)] if judgement.blends else []
    pictures += [dip_picture(evidence, evidence.course)] if evidence.course else []
    return [*opening, *pictures, *_tables(judgement, PAGE_ROWS), *_flips(judgement, evidence)]


def _verdict(judgement: Judgement) -> Verdict:
    points = []
    if evidence := judgement.evidence:
        points += [f"The new task, {new.subject}: {_change(new)}." for new in evidence.new]
        if classes := [f"{own.subject} {own.interval.value:.2f}% of {own.rows:,} rows" for own in evidence.new_classes]:
            points.append(f"New classes: {'; '.join(classes)}.")
        points += [f"{own.subject.capitalize()}: {_change(own)}." for own in evidence.flips]
    if (measures := judgement.measures) and measures.lead:
        changes = ((name, own["before"][-1], own["final"][-1]) for name, own in measures.by_name.items() if name != KL)
        parts = [
            f"{name} {f'from {significant(then)} to ' * (then is not None)}{significant(now)}"
            for name, then, now in changes
        ]
        points.insert(0, f"The new task: {listed(parts, 4)}.")
    status = {"PASSED": "passed", "FAILED": "failed", "UNDECIDED": "undecided"}[judgement.verdict]
    return Verdict("", judgement.headline, points, judgement.doubts * bool(judgement.failures), status=status)  # type: ignore[arg-type]


def _change(figure: Quantity) -> str:
    before = "" if figure.before is None else f"from {100 * figure.before / figure.rows:.2f}% to "
    return f"{before}{100 * figure.after / figure.rows:.2f}% of {figure.rows:,} rows"


def _paragraphs(judgement: Judgement) -> list[Paragraph]:
    cause = judgement.explanation.sentence if judgement.explanation else ""
    return [Paragraph(text) for text in (cause, judgement.remedy, *judgement.notes) if text]


def _number(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"  # adding 0 turns -0.0 into 0.0


def _with_interval(figure: Quantity) -> str:
    return "{} ({} to {})".format(*map(_number, figure.interval))


def _tables(judgement: Judgement, most: int) -> list[Table]:
    prompts = judgement.measures.summary.get("prompts", []) if judgement.measures else []
    tables = [_limits(judgement), _measures(judgement), answers_table(prompts if most == PAGE_ROWS else prompts[:most])]
    if evidence := judgement.evidence:
        sources = [judgement.explanation.table(most)] if judgement.explanation else []
        tables += [*costs(judgement), *sources, _classes(evidence, most), _tasks(evidence, most)]
    return [table for table in tables if table.rows]


def _measures(judgement: Judgement) -> Table:
    rows = []
    for name, own in (measures.by_name if (measures := judgement.measures) else {}).items():
        assert measures
        limit = measures.limits.get(name)
        verdict = "no limit" if limit is None else "holds" if measures.holds(name) else "fails"
        figures = {HEADINGS[key].capitalize(): significant(value) for key, value in figures_of(own).items()}
        rows.append({"Measure": name, "Limit": significant(limit), "Verdict": verdict} | figures)
    return Table("Measures", rows, f"{NOTE} {FLAG} limits the final one.", words=["Verdict"])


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
    note = "Brackets hold 95% intervals over the test rows. A class fails only if chance does not explain its loss."
    return Table("Limits", rows, note, words=["Verdict", "Where", "What it limits"])


def costs(judgement: Judgement) -> list[Table]:
    rows = [
        {
            "Kept": f"{blend.share:.0%}"
            + f", of new classes {blend.new_class_share:.0%}" * (blend.new_class_share != blend.share),
            **{flag(o.name): _number(o.worst.interval.value) for o in blend.judgement.outcomes if o.name != "min_new"},
            "New task": _number(blend.evidence.new[0].interval.value),
            "Verdict": "passes"
            if blend.is_good
            else "unlearned"
            if blend.is_safe
            else "fails"
            if blend.judgement.failures
            else "no margin",
        }
        for blend in judgement.blends
    ]
    note = "Each row is a blend of the weights before and after. One that passes keeps its limits by a standard error."
    return [Table("What taking back a part of the update costs", rows, note, words=["Verdict"])] if rows else []


def _classes(evidence: Evidence, most: int) -> Table:
    rows = []
    for loss in islice((loss for loss in evidence.class_drops if loss.lost), most):
        assert evidence.answers
        given = Counter(evidence.answers.after[evidence.flipped(loss.members)].tolist()).most_common(3)
        rows.append(
            {
                "Class": loss.subject,
                "Rows": str(loss.rows),
                "Right before": str(loss.before),
                "Right after": str(loss.after),
                "Loss in points": _with_interval(loss),
                "Beyond chance": "no" if loss.by_chance else "yes",
                "Now mistaken for": ", ".join(f"{evidence.answers.classes[c]} ({count})" for c, count in given),
            }
        )
    note = "The last column counts the rows that went from right to wrong."
    return Table("Worst classes", rows, note, words=["Beyond chance", "Now mistaken for"])


def _tasks(evidence: Evidence, most: int) -> Table:
    columns = {"Final loss in points": evidence.drops, "Below its best": evidence.total_drops}
    columns["Worst drop during the update"] = evidence.dips
    order = sorted(range(len(evidence.drops)), key=lambda task: -evidence.drops[task].interval.value)
    rows = [
        {"Task": evidence.names[task], "Rows": str(evidence.drops[task].rows)}
        | {heading: _with_interval(figures[task]) for heading, figures in columns.items() if figures}
        for task in order[:most]
    ]
    title = "Earlier tasks" if evidence.course else "Tasks"
    return Table(
        title + f": the worst {most} of {len(order)}" * (len(order) > most), rows, "A negative loss is a gain."
    )


def _flips(judgement: Judgement, evidence: Evidence) -> list[Gallery]:
    """The worst class's first, and some of each class."""
    if not (answers := evidence.answers):
        return []
    by_class = [evidence.flipped(loss.members)[:FLIPS_SHOWN].tolist() for loss in evidence.class_drops]
    shown = set(islice((place for place in chain(*zip_longest(*by_class)) if place is not None), FLIPS_SHOWN))
    cards = []
    for place in (place for place in chain(*by_class) if place in shown):
        label, answer = (answers.classes[column[place]] for column in (answers.labels, answers.after))
        cards.append(
            Card(judgement.inputs and thumbnail(judgement.inputs(place)), label, f"→ {answer}", answers.rows[place])
        )
    note = f"{len(cards)} of {sum(loss.lost for loss in evidence.class_drops):,}, as label → new answer."
    return [Gallery("Rows that went from right to wrong", note, cards)] if cards else []


def _as_data(judgement: Judgement) -> dict[str, object]:
    def figure(own: Quantity) -> dict[str, object]:
        value, *interval = own.interval
        counts = {"rows": own.rows, "right_before": own.before, "right_after": own.after}
        return {"value": value, "interval": interval, "subject": own.subject, **counts}

    def limits(own: Judgement) -> dict[str, object]:
        return {
            o.name: {"limit": o.limit, **figure(o.worst), "passed": o.passed, "conclusive": o.conclusive}
            for o in own.outcomes
        }

    evidence, kinds = judgement.evidence, [*(kind.figures for kind in KINDS.values()), "new_classes"]
    return {
        "format": FORMAT,
        "verdict": judgement.verdict,
        "passed": not judgement.exit_code,
        "headline": judgement.headline,
        "limits": limits(judgement),
        "measures": {
            name: {
                **own,
                "limit": measures.limits.get(name),
                "passed": name not in measures.limits or measures.holds(name),
            }
            for measures in filter(None, [judgement.measures])
            for name, own in measures.by_name.items()
        },
        "doubts": judgement.doubts,
        "figures": evidence and {kind: list(map(figure, getattr(evidence, kind))) for kind in kinds},
        "explanation": judgement.explanation and asdict(judgement.explanation),
        "blends": [
            {"share": b.share, "passed": b.is_good, "new": figure(b.evidence.new[0]), "limits": limits(b.judgement)}
            for b in judgement.blends
        ],
        "notes": judgement.notes,
    }
