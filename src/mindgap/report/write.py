"""Writing a report's files, and showing its verdicts and main tables."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jinja2 import Template

from mindgap.metrics.glossary import in_words
from mindgap.report import formats
from mindgap.report.contents import Report, Subject
from mindgap.report.formats import escape_markdown
from mindgap.report.plots.listing import figures
from mindgap.report.plots.style import PAGE, save
from mindgap.report.table import Table
from mindgap.report.verdict import Verdict
from mindgap.support.console import notice, say
from mindgap.support.files import replacing, write_json

MANIFEST = ".files.json"  # so that the next report here removes what it outdates, and nothing else
_PLACES = {"drop": "answer", "timeline": "answer", "trade_off": "trade_off"}  # the others follow the tables
_IN_TERMINAL = ["setting", "n", "worst drop", "final accuracy", "final, all runs", "WC-ACC"]


class Image(NamedTuple):
    subject: Subject
    place: str
    path: str  # of the PNG file, within the report's folder
    caption: str
    wide: bool


def write_report(report: Report, folder: Path) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    verdicts, tables = report.verdicts(), [table for table in report.tables if table.shown]
    images = sorted(_write_figures(report, folder, verdicts), key=lambda image: list(verdicts).index(image.subject))
    template = Template((Path(__file__).parent / "page.html").read_text("utf-8"), autoescape=True)
    data = {image.path: base64.b64encode((folder / image.path).read_bytes()).decode() for image in images}
    documents = {
        "report.html": template.render(report=report, verdicts=verdicts, tables=tables, images=images, data=data),
        "report.md": "\n".join(_markdown(report, verdicts, tables, images)),
        "report.tex": "\n".join(["% Needs \\usepackage{booktabs}.", *map(formats.latex, tables)]),
    }
    for name, text in documents.items():
        with replacing(folder / name) as partial:
            partial.write_text(text, "utf-8")
    frames = {f"{name}.csv": frame for name, frame in report.frames().items()}
    for name, frame in frames.items():
        formats.write_csv(frame, folder / name)
    _remove_outdated(folder, {*frames, *data, *(name.removesuffix("png") + "pdf" for name in data)})
    _show(report, list(verdicts.values()))
    say(f"\nReport: {folder / 'report.html'}")


def _write_figures(report: Report, folder: Path, verdicts: dict[Subject, Verdict]) -> Iterator[Image]:
    for subject, name, caption, figure in figures(report):
        stem, place = f"figures/{report.file_name(subject, name)}", _PLACES.get(name, "details")
        save(figure, folder / f"{stem}.png", folder / f"{stem}.pdf")
        caption = f"{verdicts[subject].title}. {caption}" if len(verdicts) > 1 and place != "answer" else caption
        yield Image(subject, place, f"{stem}.png", caption, figure.get_figwidth() >= PAGE)


def _markdown(
    report: Report, verdicts: dict[Subject, Verdict], tables: list[Table], images: list[Image]
) -> Iterator[str]:
    def pictures(place: str, subject: Subject | None = None) -> Iterator[str]:
        for image in (image for image in images if image.place == place and subject in (None, image.subject)):
            yield f"![{Path(image.path).stem}]({image.path})\n\n{escape_markdown(image.caption)}\n"

    def bullets(*lines: str) -> list[str]:
        return ["".join(f"- {escape_markdown(line)}\n" for line in lines)] if lines else []

    yield f"# mindgap report\n\n{escape_markdown(report.headline)}\n"
    for subject, verdict in verdicts.items():
        yield f"## {escape_markdown(verdict.title)}\n\n**{escape_markdown(verdict.answer)}**\n"
        yield from bullets(*verdict.points, *verdict.cautions)
        yield f"{escape_markdown(in_words(verdict.terms))}\n"
        yield from pictures("answer", subject)
    if report.notes:
        yield from ["## Notes\n", *bullets(*report.notes)]
    if trade_offs := list(pictures("trade_off")):
        yield from ["## Worst drop against final accuracy\n", *trade_offs]
    yield from map(formats.markdown, tables)
    if details := list(pictures("details")):
        yield from ["## More figures\n", *details]


def _remove_outdated(folder: Path, current: set[str]) -> None:
    with suppress(OSError, ValueError):
        outdated = set(json.loads((folder / MANIFEST).read_text("utf-8"))) - current
        for path in [*folder.glob("*.csv"), *folder.glob("figures/*")]:
            if path.relative_to(folder).as_posix() in outdated:
                path.unlink()
    write_json(folder / MANIFEST, sorted(current))


def _show(report: Report, verdicts: list[Verdict]) -> None:
    """The verdicts come last, where a terminal leaves them in view."""
    for table in report.tables:
        if table.name.endswith("summary"):
            formats.show(table, _IN_TERMINAL)
        elif table.name.endswith("timeline"):
            formats.show(table, ["update", "worst drop", "lasting loss", "flips", "new after", "mean accuracy"])
        elif table.name == "problems":
            formats.show(table)
    say(f"\n{report.headline}")
    for note in report.notes:
        notice(note)
    for verdict in verdicts:
        say("\n- ".join([f"\n{verdict.title}: {verdict.answer}", *verdict.points, *verdict.cautions]))
