"""A page as HTML, Markdown, LaTeX or terminal text. In each, the user's text stays text."""

import base64
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import rich.box
import rich.table
from jinja2 import Environment

from mindgap.metrics.glossary import in_words
from mindgap.report.page import Bullets, Gallery, Heading, Page, Paragraph, Picture, Table, Title, Verdict
from mindgap.support.console import out, say
from mindgap.support.files import replacing

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"${char}$" for char in "<>|"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"±": r"$\pm$", "η": r"$\eta$", "ω": r"$\omega$", "–": "--", "“": "``", "”": "''", "*": "{*}"}
_LATEX |= {
    "₀": "$_0$",
    "°": r"$^\circ$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "λ": r"$\lambda$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
}
LATEX_ROWS = 36  # with a long caption, they fill a page


def write(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")  # a path need not be UTF-8


def html(title: str, page: Page) -> str:
    """One file, with its pictures inside. The template has a macro for each kind of block."""
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["data_url"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    template = environment.from_string((Path(__file__).parent / "page.html").read_text("utf-8"))
    return template.render(title=title, page=[(type(block).__name__, block) for block in page])


def markdown(page: Page) -> str:
    """A picture appears only if it has a file."""
    return "\n\n".join(filter(None, _markdown_paragraphs(page))) + "\n"


def _markdown_paragraphs(page: Page) -> Iterator[str]:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", _one_line(text))

    def heading(text: str) -> str:
        return text and f"## {escape(text)}"

    def bullets(lines: Iterable[str]) -> str:
        return "\n".join(f"- {escape(line)}" for line in lines)

    for block in page:
        match block:
            case Title():
                yield from (f"# {escape(block.text)}", escape(block.remark))
            case Heading():
                yield heading(block.text)
            case Paragraph():
                yield escape(block.text)
            case Bullets():
                yield from (heading(block.title), bullets(block.lines))
            case Table():
                rows = block.header, ["---"] * len(block.header), *block.body
                grid = "\n".join(f"| {' | '.join(map(escape, row))} |" for row in rows)
                yield from (heading(block.title), grid, escape(_footnote(block)))
            case Picture() if block.stem:
                yield from (f"![{Path(block.stem).name}]({block.stem}.png)", escape(block.caption))
            case Gallery():
                yield from (heading(block.title), escape(block.note), bullets(_captions(block)))
            case Verdict():
                yield from (heading(block.title), f"**{escape(block.answer)}**")
                yield from (bullets([*block.points, *block.cautions]), escape(in_words(block.terms)))
                yield from _markdown_paragraphs([block.picture] if block.picture else [])


def latex(tables: Mapping[str, Table]) -> str:
    """By the names in their labels. A table that is too wide is scaled down, and one that is too long is continued."""
    floats = [r"% Needs \usepackage{booktabs,graphicx}."]
    for name, table in tables.items():
        pages = math.ceil(len(body := table.body) / LATEX_ROWS)
        for page in range(pages):
            rows = body[page * len(body) // pages : (page + 1) * len(body) // pages]
            caption = f"{table.title}, continued." if page else f"{table.title}. {_footnote(table)}"
            floats.append(_latex_float(table, rows, caption, name.replace("_", "-") + f"-{page + 1}" * (page > 0)))
    return "\n".join(floats)


def _latex_float(table: Table, rows: list[list[str]], caption: str, label: str) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in _one_line(text))

    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *rows))
    environment = "table*" if len(table.header) > 3 else "table"  # across both columns
    alignments = "".join("l" if words else "r" for words in table.holds_words)
    lines = [rf"\begin{{{environment}}}[tp]", r"\centering\small", rf"\caption{{{escape(caption)}}}"]
    lines += [rf"\label{{tab:{label}}}\smallskip", r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}}", rf"\end{{{environment}}}", ""])


def show(page: Page) -> None:
    """Print all but the pictures."""

    def lines(texts: Iterable[str], mark: str = "") -> None:
        for text in filter(None, texts):
            say(mark + " ".join(text.splitlines()))

    for block in page:
        match block:
            case Title():
                lines([block.text, block.remark])
            case Heading():
                lines([block.text], "\n")
            case Paragraph():
                lines([block.text])
            case Bullets():
                lines([block.title], "\n")
                lines(block.lines, "  ")
            case Table():
                lines([block.title], "\n")
                _show_grid(block)
                lines([_footnote(block)])
            case Gallery():
                show([Bullets(_captions(block), block.title), Paragraph(block.note)])
            case Verdict():
                show([Heading(f"{block.title}: {block.answer}") if block.title else Paragraph(block.answer)])
                lines([*block.points, *block.cautions], "- ")


def _show_grid(table: Table) -> None:
    if out.is_terminal:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading, words in zip(table.header, table.holds_words, strict=True):
            grid.add_column(heading, justify="left" if words else "right", overflow="fold")
        for row in table.body:
            grid.add_row(*row)
        out.print(grid)
    else:  # a log has no width to fit, and a name should not be cut in two
        rows = [list(map(_one_line, row)) for row in (table.header, *table.body)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say("\n".join(" ".join(map(str.rjust, row, widths)) for row in rows))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _footnote(table: Table) -> str:
    return f"{table.note} {in_words(table.terms)}".strip()


def _captions(gallery: Gallery) -> list[str]:
    return [f"{card.lead} {card.text} ({card.detail})" for card in gallery.cards]
