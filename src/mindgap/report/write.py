"""Write a report's files, and print its main tables and verdicts."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mindgap.metrics.glossary import TERMS
from mindgap.report import render
from mindgap.report.contents import Report, Subject
from mindgap.report.measures import reply_tables
from mindgap.report.overview import ALL_RUNS_HEADING, GROUP_HEADING, SEEDS_HEADING
from mindgap.report.page import Bullets, Heading, Page, PageElement, Picture, Title, Verdict
from mindgap.report.plots.listing import figures
from mindgap.report.plots.style import PAGE_WIDTH, save
from mindgap.report.table import ReportTable
from mindgap.report.timeline_text import TIMELINE_TERMS
from mindgap.support.console import notice, say
from mindgap.support.files import atomic_write, escape_formula, write_json

_TITLE = "mindgap report"
# This file lists what a report wrote, so that the next report in its folder can remove outdated files and no others.
_MANIFEST = ".files.json"
_MAX_UNFOLDED_NOTES = 10
_MAX_UNFOLDED_ROWS = 40

# The section of the page that a figure goes in, by the figure's name. All other figures go in "details".
_FIGURE_SECTIONS = {"drop": "verdict", "timeline": "verdict", "trade_off": "trade_off", "measures": "measures"}

# These kinds of table are printed to the terminal, and are never folded on the page.
_MAIN_TABLE_KINDS = ("benchmarks", "tuning", "summary", "timeline", "measures", "problems")
# The columns that the terminal has room for. The other main tables are printed whole.
_TERMINAL_COLUMNS = {
    "summary": [
        GROUP_HEADING,
        SEEDS_HEADING,
        ALL_RUNS_HEADING,
        *(TERMS[key].name for key in ("worst_drop", "final_acc", "wc_acc")),
    ],
    "timeline": [
        "update",
        *(
            TIMELINE_TERMS[key].name
            for key in ("worst_drop", "lasting_loss", "negative_flips", "new_after", "mean_acc")
        ),
    ],
}


class _SavedFigure(NamedTuple):
    """A figure that was written to disk, with what it is about and the section of the page that it goes in."""

    subject: Subject
    section: str
    picture: Picture


def write_report(report: Report, folder: Path) -> None:
    """Write the report's pages, figures and tables into `folder`, and print its main results.

    Files that an earlier report wrote there, and that this one does not have, are removed.
    """
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    verdicts = report.verdicts()
    saved_figures = _write_figures(report, folder, verdicts)
    page = _lay_out_page(report, verdicts, saved_figures)
    render.write(folder / "report.html", render.html(_TITLE, page))
    render.write(folder / "report.md", render.markdown(page))
    latex_tables = {table.name: table.paper or table.text for table in report.tables if table.shown}
    render.write(folder / "report.tex", render.latex(latex_tables))

    file_names = _write_table_files(report, folder)
    for saved in saved_figures:
        file_names |= {f"{saved.picture.stem}.png", f"{saved.picture.stem}.pdf"}
    _remove_outdated_files(folder, file_names)

    _print_main_results(report, list(verdicts.values()))
    say(f"\nReport: {folder / 'report.html'}")


def _write_figures(report: Report, folder: Path, verdicts: dict[Subject, Verdict]) -> list[_SavedFigure]:
    """Save each figure as a PNG and a PDF, and return them in the order of the verdicts that they belong to."""
    saved_figures = []
    for subject, name, caption, figure in figures(report):
        stem = f"figures/{report.file_name(subject, name)}"
        png_path = folder / f"{stem}.png"
        save(figure, png_path, folder / f"{stem}.pdf")
        section = _FIGURE_SECTIONS.get(name, "details")
        if len(verdicts) > 1 and section != "verdict":  # away from its verdict, a figure has to say what it is about
            caption = f"{verdicts[subject].title}. {caption}"
        picture = Picture(png_path.read_bytes(), caption, wide=figure.get_figwidth() >= PAGE_WIDTH, stem=stem)
        saved_figures.append(_SavedFigure(subject, section, picture))
    subjects = list(verdicts)
    return sorted(saved_figures, key=lambda saved: subjects.index(saved.subject))


def _lay_out_page(report: Report, verdicts: dict[Subject, Verdict], saved_figures: list[_SavedFigure]) -> Page:
    """Return the elements of the report's page: verdicts, notes, the main figures, tables, and the other figures."""

    def figure_section(heading: str, section: str) -> Page:
        pictures = [saved.picture for saved in saved_figures if saved.section == section]
        return [Heading(heading), *pictures] if pictures else []

    page: list[PageElement] = [Title(_TITLE, report.headline)]
    tables = [table for table in report.tables if table.shown]
    if tables and tables[0].name == "benchmarks":  # It is the only result that covers the whole report.
        page.append(tables.pop(0).text)
    verdict_pictures = {saved.subject: saved.picture for saved in saved_figures if saved.section == "verdict"}
    for subject, verdict in verdicts.items():
        page.append(replace(verdict, picture=verdict_pictures.get(subject)))
    if report.notes:
        note_count = len(report.notes)
        page.append(Bullets(report.notes, f"Notes ({note_count})", folded=note_count > _MAX_UNFOLDED_NOTES))
    page += figure_section("Measures other than accuracy", "measures")
    for comparison in report.comparison_groups:
        page += reply_tables(comparison)
    page += figure_section("Worst drop against final accuracy", "trade_off")
    for table in tables:
        is_long = len(table.text.rows) > _MAX_UNFOLDED_ROWS
        page.append(replace(table.text, folded=is_long and _table_kind(table) not in _MAIN_TABLE_KINDS))
    page += figure_section("More figures", "details")
    return page


def _table_kind(table: ReportTable) -> str:
    """Return the last word of a table's name, such as "summary" for "1_split_mnist_summary"."""
    return table.name.rpartition("_")[2]


def _write_table_files(report: Report, folder: Path) -> set[str]:
    """Write a CSV file for each table and a LaTeX file for each main table, and return the files' names."""
    file_names = set()
    for table in report.tables:
        if table.paper:
            render.write(folder / f"{table.name}.tex", render.latex({table.name: table.paper}))
            file_names.add(f"{table.name}.tex")
    for name, frame in report.frames().items():
        _write_csv(frame, folder / f"{name}.csv")
        file_names.add(f"{name}.csv")
    return file_names


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a data frame atomically, with its texts escaped so that a spreadsheet does not run them as formulas."""

    def escape(value: object) -> object:
        return escape_formula(value) if isinstance(value, str) else value

    escaped = frame.map(escape).rename(columns=escape)
    with atomic_write(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, float_format="%.6g", lineterminator="\n")


def _remove_outdated_files(folder: Path, current_files: set[str]) -> None:
    """Delete the tables and figures that the previous report wrote and this one did not, and update the manifest."""
    with suppress(OSError, ValueError):  # without a readable manifest, nothing is known to be outdated
        previous_files = set(json.loads((folder / _MANIFEST).read_text("utf-8")))
        outdated_files = previous_files - current_files
        for path in [*folder.glob("*.csv"), *folder.glob("*.tex"), *folder.glob("figures/*")]:
            if path.relative_to(folder).as_posix() in outdated_files:
                path.unlink()
    write_json(folder / _MANIFEST, sorted(current_files))


def _print_main_results(report: Report, verdicts: list[Verdict]) -> None:
    """Print the main tables, the notes and the verdicts. The verdicts come last, so that they stay on the screen."""
    for table in report.tables:
        kind = _table_kind(table)
        if not table.shown or kind not in _MAIN_TABLE_KINDS:
            continue
        user_chose_columns = kind == "summary" and bool(report.columns)
        if kind in _TERMINAL_COLUMNS and not user_chose_columns:
            render.show([table.text.select_columns(_TERMINAL_COLUMNS[kind])])
        else:
            render.show([table.text])
    say(f"\n{report.headline}")
    for note in report.notes:
        notice(note)
    render.show(verdicts)
