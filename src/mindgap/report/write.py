"""Writing a report's files, and showing its main tables."""

import base64
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jinja2 import Template

from mindgap.report import formats
from mindgap.report.contents import Report
from mindgap.report.figures import figures
from mindgap.report.overview import HEADINGS, HEADLINE
from mindgap.store.plots import save
from mindgap.support.console import notice, say
from mindgap.support.errors import UserError
from mindgap.support.files import replacing, write_json

MANIFEST = ".files.json"  # so that the next report here removes what it outdates, and nothing else


def write_report(report: Report, folder: Path) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    captions = dict(_write_figures(report, folder))
    images = [(caption, base64.b64encode((folder / name).read_bytes()).decode()) for name, caption in captions.items()]
    template = Template((Path(__file__).parent / "page.html").read_text("utf-8"), autoescape=True)
    intro = [f"{formats.escape_markdown(line)}\n" for line in (report.headline, *report.notes)]
    pictures = [f"![{caption}]({name})\n" for name, caption in captions.items()]
    documents = {
        "report.html": template.render(
            headline=report.headline, notes=report.notes, tables=report.tables, images=images
        ),
        "report.md": "\n".join(["# mindgap report\n", *intro, *map(formats.markdown, report.tables), *pictures]),
        "report.tex": "\n".join(["% Needs \\usepackage{booktabs}.", *map(formats.latex, report.tables)]),
    }
    for name, text in documents.items():
        with replacing(folder / name) as partial:
            partial.write_text(text, "utf-8")
    frames = {f"{name}.csv": frame for name, frame in report.frames().items()}
    for name, frame in frames.items():
        formats.write_csv(frame, folder / name)
    _remove_outdated(folder, {*frames, *captions, *(name.removesuffix("png") + "pdf" for name in captions)})
    _show(report)
    say(f"\nReport: {folder / 'report.html'}")


def _write_figures(report: Report, folder: Path) -> Iterator[tuple[str, str]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        for block in report.blocks:
            try:
                for name, caption, figure in figures(block):
                    stem = f"figures/{report.file_name(block, name)}"
                    for suffix in ("png", "pdf"):
                        save(figure, folder / f"{stem}.{suffix}")
                    yield f"{stem}.png", caption
            except (UserError, FileNotFoundError) as error:
                report.notes.append(f"Figures for {block.title} are missing: {error}")


def _remove_outdated(folder: Path, current: set[str]) -> None:
    with suppress(OSError, ValueError):
        outdated = set(json.loads((folder / MANIFEST).read_text("utf-8"))) - current
        for path in [*folder.glob("*.csv"), *folder.glob("figures/*")]:
            if path.relative_to(folder).as_posix() in outdated:
                path.unlink()
    write_json(folder / MANIFEST, sorted(current))


def _show(report: Report) -> None:
    for table in report.tables:
        if table.name.endswith("summary"):
            formats.show(table, ["setting", "n", *(HEADINGS[name] for name in HEADLINE), "final, all runs"])
        elif table.name == "problems":
            formats.show(table)
    say(f"\n{report.headline}")
    for note in report.notes:
        notice(note)
