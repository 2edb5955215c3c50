"""Turn a page into HTML, Markdown, LaTeX or terminal text.

Every format escapes its texts, so a name that a user chose is never read as markup.
"""

import base64
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import rich.box
import rich.table
from jinja2 import Environment
from rich.text import Text

from mindgap.metrics.glossary import describe_terms
from mindgap.report.page import (
    Bold,
    Bullets,
    Gallery,
    Heading,
    Page,
    PageElement,
    Paragraph,
    Picture,
    Table,
    Title,
    Verdict,
)
from mindgap.support.console import out, say
from mindgap.support.files import atomic_write

_Item = TypeVar("_Item")

_MARKDOWN_SPECIAL = re.compile(
    r"""
    [\\`*<>|&$~]    # characters that always need escaping
    | \](?=\()      # a bracket that would close a link's text
    | (?<![^\W_])_  # an underscore that no letter or digit precedes, or ...
    | _(?![^\W_])   # ... follows. Inside a word, as in final_acc, it starts no emphasis.
    """,
    re.VERBOSE,
)
_LATEX_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": "--",
    "“": "``",
    "”": "''",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "°": r"$^\circ$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "₀": "$_0$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "η": r"$\eta$",
    "λ": r"$\lambda$",
    "ω": r"$\omega$",
}
_MAX_LATEX_ROWS = 36  # with a long caption, this many rows fill a page
_MAX_NARROW_LATEX_COLUMNS = 3  # a table with more columns spans both columns of a paper


def write(path: Path, text: str, private: bool = False) -> None:
    """Write a rendered page to a file atomically. Only the owner can read a `private` file."""
    with atomic_write(path, private) as temporary_path:
        # The text can hold a file's name, which need not be valid UTF-8.
        temporary_path.write_text(text, "utf-8", "backslashreplace")


def html(title: str, page: Page) -> str:
    """Return the page as one self-contained HTML document, with its pictures embedded."""
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["data_url"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    template = environment.from_string((Path(__file__).parent / "page.html").read_text("utf-8"))
    # The template has one macro for each class of element, and finds it by the class's name.
    return template.render(title=title, page=[(type(element).__name__, element) for element in page])


def markdown(page: Page) -> str:
    """Return the page as Markdown. A picture appears only if it was also saved as a file."""
    paragraphs = [paragraph for element in page for paragraph in _markdown_paragraphs(element) if paragraph]
    return "\n\n".join(paragraphs) + "\n"


def _markdown_paragraphs(element: PageElement) -> list[str]:
    """Return the Markdown paragraphs of one element. Some of them may be empty."""
    match element:
        case Title():
            return [f"# {_escape_markdown(element.text)}", _escape_markdown(element.remark)]
        case Heading():
            return [_markdown_heading(element.text)]
        case Paragraph():
            return [_escape_markdown(element.text)]
        case Bullets():
            return [_markdown_heading(element.title), _markdown_bullets(element.lines)]
        case Table():
            return [_markdown_heading(element.title), _markdown_grid(element), _escape_markdown(_footnote(element))]
        case Picture() if element.stem:
            return [f"![{Path(element.stem).name}]({element.stem}.png)", _escape_markdown(element.caption)]
        case Gallery():
            captions = _markdown_bullets(_card_captions(element))
            return [_markdown_heading(element.title), _escape_markdown(element.note), captions]
        case Verdict():
            paragraphs = [
                _markdown_heading(element.title),
                f"**{_escape_markdown(element.answer)}**",
                _markdown_bullets([*element.points, *element.cautions]),
                _escape_markdown(describe_terms(element.terms)),
            ]
            if element.picture:
                paragraphs += _markdown_paragraphs(element.picture)
            return paragraphs
    return []


def _escape_markdown(text: str) -> str:
    """Return the text on one line, with a backslash before each character that Markdown would interpret."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _on_one_line(text))


def _markdown_heading(text: str) -> str:
    """Return a second-level heading, or an empty string if there is no text."""
    return f"## {_escape_markdown(text)}" if text else ""


def _markdown_bullets(lines: Iterable[str]) -> str:
    """Return a Markdown list with one bullet for each line."""
    return "\n".join(f"- {_escape_markdown(line)}" for line in lines)


def _markdown_grid(table: Table) -> str:
    """Return a table's header and cells as a Markdown table."""
    separator = ["---" for _ in table.header]
    rows = [table.header, separator, *table.body]
    return "\n".join(f"| {' | '.join(map(_markdown_cell, row))} |" for row in rows)


def _markdown_cell(cell: str) -> str:
    return f"**{_escape_markdown(cell)}**" if isinstance(cell, Bold) else _escape_markdown(cell)


def latex(tables: Mapping[str, Table]) -> str:
    """Return a LaTeX float for each table. The table named "per_task" gets the label `tab:per-task`.

    A table that is too wide is scaled down, and one that is too long continues in further floats.
    """
    floats = [r"% Needs \usepackage{booktabs,graphicx}."]
    for name, table in tables.items():
        label = name.replace("_", "-")
        for page_number, rows in enumerate(split_evenly(table.body, _MAX_LATEX_ROWS), start=1):
            if page_number == 1:
                floats.append(_latex_float(table, rows, f"{table.title}. {_footnote(table)}", label))
            else:
                floats.append(_latex_float(table, rows, f"{table.title}, continued.", f"{label}-{page_number}"))
    return "\n".join(floats)


def _latex_float(table: Table, rows: Sequence[list[str]], caption: str, label: str) -> str:
    """Return one LaTeX float that holds the table's header and these rows of it."""
    environment = "table*" if len(table.header) > _MAX_NARROW_LATEX_COLUMNS else "table"
    alignments = "".join("l" if is_left else "r" for is_left in table.left_aligned)
    lines = [
        rf"\begin{{{environment}}}[tp]",
        r"\centering\small",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *_latex_upper_header(table),
        _latex_row(table.lower_header),
        r"\midrule",
        *map(_latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _latex_upper_header(table: Table) -> list[str]:
    """Return the row of headings that span several columns, and the rules under them. Most tables have neither."""
    cells = []
    rules = []
    first_column = 1
    for part, span in table.upper_header:
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{_escape_latex(part)}}}")
        if part:
            rules.append(rf"\cmidrule(lr){{{first_column}-{first_column + span - 1}}}")
        first_column += span
    return [" & ".join(cells) + r" \\", " ".join(rules)] if cells else []


def _latex_cell(cell: str) -> str:
    return rf"\textbf{{\boldmath {_escape_latex(cell)}}}" if isinstance(cell, Bold) else _escape_latex(cell)


def _latex_row(cells: list[str]) -> str:
    """Return the cells as one row of a LaTeX table."""
    return " & ".join(map(_latex_cell, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    """Return the text on one line, with special characters and symbols replaced by LaTeX commands."""
    return "".join(_LATEX_REPLACEMENTS.get(character, character) for character in _on_one_line(text))


def show(page: Page) -> None:
    """Print the page to the terminal, without its pictures."""
    for element in page:
        match element:
            case Title():
                _print_lines([element.text, element.remark])
            case Heading():
                _print_lines([element.text], prefix="\n")
            case Paragraph():
                _print_lines([element.text])
            case Bullets():
                _print_lines([element.title], prefix="\n")
                _print_lines(element.lines, prefix="  ")
            case Table():
                _print_lines([element.title], prefix="\n")
                _print_grid(element)
                _print_lines([_footnote(element)])
            case Gallery():
                show([Bullets(_card_captions(element), element.title), Paragraph(element.note)])
            case Verdict():
                if element.title:
                    _print_lines([f"{element.title}: {element.answer}"], prefix="\n")
                else:
                    _print_lines([element.answer])
                _print_lines([*element.points, *element.cautions], prefix="- ")


def _print_lines(texts: Iterable[str], prefix: str = "") -> None:
    """Print each text that is not empty on a line of its own, after `prefix`."""
    for text in texts:
        if text:
            say(prefix + " ".join(text.splitlines()))


def _print_grid(table: Table) -> None:
    """Print a table's header and cells, fitted to the terminal's width if the output is a terminal."""
    if out.is_terminal:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading, is_left in zip(table.header, table.left_aligned, strict=True):
            grid.add_column(heading, justify="left" if is_left else "right", overflow="fold")
        for row in table.body:
            grid.add_row(*(Text(cell, "bold") if isinstance(cell, Bold) else cell for cell in row))
        out.print(grid)
    else:
        # A log file has no width to fit, and wrapping would cut names in two.
        rows = [
            [f"**{cell}**" if isinstance(cell, Bold) else _on_one_line(cell) for cell in row]
            for row in (table.header, *table.body)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say("\n".join(" ".join(map(str.rjust, row, widths)) for row in rows))


def split_evenly(items: Sequence[_Item], max_size: int) -> list[Sequence[_Item]]:
    """Split `items` into as few consecutive chunks of at most `max_size` as possible, all of nearly equal size."""
    count = math.ceil(len(items) / max_size)
    return [items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count)]


def _on_one_line(text: str) -> str:
    """Replace each stretch of white space, including line breaks, with one space."""
    return " ".join(text.split())


def _footnote(table: Table) -> str:
    """Return the text under a table: its note, then the definitions of its metrics."""
    return f"{table.note} {describe_terms(table.terms)}".strip()


def _card_captions(gallery: Gallery) -> list[str]:
    """Return one line of text for each card, for the formats that show no thumbnails."""
    return [f"{card.lead} {card.text} ({card.detail})" for card in gallery.cards]
