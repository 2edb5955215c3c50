"""Writing a report's files, and showing its verdicts and main tables."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mindgap.report import render
from mindgap.report.contents import Report, Subject
from mindgap.report.measures import answers_tables
from mindgap.report.page import Bullets, Heading, Page, Picture, Title, Verdict
from mindgap.report.plots.listing import figures
from mindgap.report.plots.style import PAGE, save
from mindgap.report.table import ReportTable
from mindgap.support.console import notice, say
from mindgap.support.files import as_cell, replacing, write_json

MANIFEST = ".files.json"  # so that the next report here removes what it outdates, and nothing else
TITLE = "mindgap report"
NOTES_UNFOLDED, ROWS_UNFOLDED = 10, 40
_PLACES = {"drop": "answer", "timeline": "answer", "trade_off": "trade_off", "measures": "measures"}  # or last
# The tables that are never folded, by the end of their names, and their columns in a terminal.
_MAIN_TABLES = {
    "summary": ["setting", "n", "worst drop", "final accuracy", "final, all runs", "WC-ACC"],
    "timeline": ["update", "worst drop", "lasting loss", "flips", "new after", "mean accuracy"],
    "measures": None,
    "problems": None,
}


class _Placed(NamedTuple):
    subject: Subject
    place: str
    picture: Picture


def write_report(report: Report, folder: Path) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    verdicts = report.verdicts()
    placed = sorted(_write_figures(report, folder, verdicts), key=lambda own: list(verdicts).index(own.subject))
    page = _page(report, verdicts, placed)
    render.write(folder / "report.html", render.html(TITLE, page))
    render.write(folder / "report.md", render.markdown(page))
    in_latex = {table.name: table.paper or table.text for table in report.tables if table.shown}
    render.write(folder / "report.tex", render.latex(in_latex))
    main = {f"{table.name}.tex": render.latex({table.name: table.paper}) for table in report.tables if table.paper}
    for name, text in main.items():
        render.write(folder / name, text)
    frames = {f"{name}.csv": frame for name, frame in report.frames().items()}
    for name, frame in frames.items():
        _write_csv(frame, folder / name)
    _remove_outdated(
        folder, {*frames, *main, *(f"{own.picture.stem}.{kind}" for own in placed for kind in ("png", "pdf"))}
    )
    _show(report, list(verdicts.values()))
    say(f"\nReport: {folder / 'report.html'}")


def _write_figures(report: Report, folder: Path, verdicts: dict[Subject, Verdict]) -> Iterator[_Placed]:
    for subject, name, caption, figure in figures(report):
        stem, place = f"figures/{report.file_name(subject, name)}", _PLACES.get(name, "details")
        save(figure, png := folder / f"{stem}.png", folder / f"{stem}.pdf")
        caption = f"{verdicts[subject].title}. {caption}" if len(verdicts) > 1 and place != "answer" else caption
        yield _Placed(subject, place, Picture(png.read_bytes(), caption, figure.get_figwidth() >= PAGE, stem))


def _page(report: Report, verdicts: dict[Subject, Verdict], placed: list[_Placed]) -> Page:
    def pictures(heading: str, place: str) -> Page:
        found = [own.picture for own in placed if own.place == place]
        return [Heading(heading), *found] if found else []

    answers, notes = {own.subject: own.picture for own in placed if own.place == "answer"}, report.notes
    return [
        Title(TITLE, report.headline),
        *(replace(verdict, picture=answers.get(subject)) for subject, verdict in verdicts.items()),
        *([Bullets(notes, f"Notes ({len(notes)})", folded=len(notes) > NOTES_UNFOLDED)] if notes else []),
        *pictures("Other measures than accuracy", "measures"),
        *(table for block in report.blocks for table in answers_tables(block)),
        *pictures("Worst drop against final accuracy", "trade_off"),
        *(
            replace(table.text, folded=len(table.text.rows) > ROWS_UNFOLDED and _kind(table) not in _MAIN_TABLES)
            for table in report.tables
            if table.shown
        ),
        *pictures("More figures", "details"),
    ]


def _kind(table: ReportTable) -> str:
    return table.name.rpartition("_")[2]


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    def safe(value: object) -> object:
        return as_cell(value) if isinstance(value, str) else value

    with replacing(path) as partial:
        frame.map(safe).rename(columns=safe).to_csv(partial, index=False, float_format="%.6g", lineterminator="\n")


def _remove_outdated(folder: Path, current: set[str]) -> None:
    with suppress(OSError, ValueError):
        outdated = set(json.loads((folder / MANIFEST).read_text("utf-8"))) - current
        for path in [*folder.glob("*.csv"), *folder.glob("*.tex"), *folder.glob("figures/*")]:
            if path.relative_to(folder).as_posix() in outdated:
                path.unlink()
    write_json(folder / MANIFEST, sorted(current))


def _show(report: Report, verdicts: list[Verdict]) -> None:
    """The verdicts come last, where a terminal leaves them in view."""
    for table in (table for table in report.tables if _kind(table) in _MAIN_TABLES and table.shown):
        headings = None if report.columns and table.paper else _MAIN_TABLES[_kind(table)]
        render.show([table.text.only(headings) if headings else table.text])
    say(f"\n{report.headline}")
    for note in report.notes:
        notice(note)
    render.show(verdicts)
